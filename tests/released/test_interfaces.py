"""Nothing that the released commit offered has gone. Later releases may add to each list. See `record.py`."""

import importlib
import importlib.util
import json
import os
import re
from pathlib import Path

import pytest

from tests.released.interfaces import server_interfaces, static_interfaces
from tests.released.stored_requests import ask_triton

RELEASE = Path(__file__).parent / "0a32116"
STORED = json.loads((RELEASE / "interfaces.json").read_text())
SCRIPTS = (
    "scripts/generate scripts/gpu-check scripts/serve scripts/setup scripts/setup-prometheus scripts/setups"
    " scripts/simulate scripts/soak scripts/test perf/perf-analyzer perf/clients/aiperf perf/clients/llamaindex"
    " perf/clients/lm-eval"
)
BENCHMARKS = (
    "adapters benchmark delivery gateway general host kernels loading model_types observation perplexity products ranks"
    " real_models replicas scheduling setups slow_readers soak speculation locustfile locustfile_openai"
)


def missing(listed):
    return {kind: lost for kind, lines in listed.items() if (lost := set(STORED[kind]) - set(lines))}


def test_commands_flags_settings_tensors_and_client_names_remain(tmp_path):
    assert missing(static_interfaces(tmp_path, RELEASE / "settings.yaml")) == {}


def test_routes_fields_metrics_and_reports_remain(server):
    ask_triton(server, "greedy")
    assert missing(server_interfaces(server)) == {}


def test_the_modules_that_stored_repositories_import_remain():
    model_files = [path.read_text() for path in RELEASE.parent.glob("**/model.py")]
    modules = {module for text in model_files for module in re.findall(r"^from (steadylm\S+) import", text, re.M)}
    assert len(modules) >= 5
    assert [module for module in modules if not importlib.util.find_spec(module)] == []  # they import only in Triton


def test_the_application_that_kubernetes_manifests_name_remains():
    assert callable(importlib.import_module("steadylm.cli.ray_application").build)


@pytest.mark.parametrize("script", SCRIPTS.split())
def test_each_script_remains(script):
    assert os.access(RELEASE.parents[2] / script, os.X_OK)


@pytest.mark.parametrize("name", BENCHMARKS.split())
def test_python_m_finds_each_benchmark_under_its_released_name(name):
    spec = importlib.util.find_spec(f"perf.{name}")
    assert spec.submodule_search_locations is None or importlib.util.find_spec(f"perf.{name}.__main__")
