"""scripts/gpu-check at toy size, and the benchmark of the host, so that neither can rot while no GPU is at hand."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from perf.gpu import checks
from perf.gpu.__main__ import PARTS
from perf.gpu.job import Job
from steadylm.core.settings import Settings
from steadylm.engine.engine import Engine
from steadylm.scheduling.plan import StepResult
from steadylm.scheduling.scheduler import Scheduler

LACKING = [
    "pydantic",
    "pydantic_core",
    "llguidance",
    "fastapi",
    "uvicorn",
    "tritonclient",
    "pytriton",
    "openai",
    "numba",
]


def gpu_check(folder, *arguments):
    """The exit status and the report, where the packages that a bare GPU machine may lack cannot be imported."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({LACKING}))\n")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}
    environment.pop("TRITON_INTERPRET", None)
    result = subprocess.run(
        ["scripts/gpu-check", "--toy", "--report", folder / "report.md", *arguments], env=environment
    )
    return result.returncode, (folder / "report.md").read_text()


@pytest.mark.long
def test_every_part_passes(tmp_path):
    status, report = gpu_check(tmp_path)
    assert (status, re.findall(r"- (\w+): passed", report)) == (0, list(PARTS))
    assert all(
        text in report for text in ("of the bandwidth", "a cost of", "from the host cache: the same bits", "| Kernel |")
    )


@pytest.mark.long
def test_it_goes_on_after_a_failure(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1})
    )
    status, report = gpu_check(tmp_path, "--config", tmp_path / "config.json", "--part=graphs", "--part=machine")
    assert (status, re.findall(r"- (\w+): (FAILED|passed)", report)) == (
        1,
        [("graphs", "FAILED"), ("machine", "passed")],
    )
    assert "hidden_size" in report


def test_without_a_gpu_it_says_so_once_and_keeps_the_last_report(tmp_path):
    (report := tmp_path / "report.md").write_text("From a card")
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(["scripts/gpu-check", "--report", report], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout, report.read_text()) == (1, "", "From a card")
    assert "finds no GPU" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.long
def test_kernel_tests_that_run_out_of_time_still_tell_of_their_failures(tmp_path):
    tests = "import time\ndef test_wrong(): assert 6 * 7 == 43\ndef test_slow(): time.sleep(200)\n"
    (tmp_path / "test_late.py").write_text(tests)
    status, output = checks.run_pytest(["--disable-plugin-autoload", str(tmp_path)], 15)
    assert status == pytest.ExitCode.INTERRUPTED
    assert "(6 * 7) == 43" in output


class CountingRunner:
    """Each token is its own position."""

    def __init__(self):
        self.copies = []

    def forward(self, plan):
        self.copies += [copy.id for copy in plan.copies]

    def sample(self, plan, forward):
        tokens = (plan.starts + plan.counts)[plan.sampled].tolist()
        return lambda: StepResult(tokens, [0.0] * len(tokens))

    def ended_copies(self, wait):
        ended, self.copies = self.copies, []
        return ended


def disturb_at_full_size(**capacity_changes):
    def engine(capacity):
        return Engine(Scheduler(dataclasses.replace(capacity, **capacity_changes)), CountingRunner(), overlap=True)

    job = Job.of(None, False, None)
    loaded = SimpleNamespace(settings=Settings(), model=SimpleNamespace(context_length=131_072), engine=engine)
    requests, used = checks._requests(job), checks._engine(job, loaded)
    return checks._disturbed(job, loaded, used, requests, checks._run(used, *requests)[0])


def test_at_full_size_requests_are_preempted_and_come_from_the_host_cache():
    assert {"preempted", "from the host cache"} <= disturb_at_full_size().keys()


def test_at_full_size_a_host_cache_that_is_never_hit_fails():
    with pytest.raises(AssertionError, match="host cache"):
        disturb_at_full_size(num_host_blocks=0)
