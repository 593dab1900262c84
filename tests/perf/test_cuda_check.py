"""scripts/gpu-check at toy size, and the benchmark of the host, so that neither can rot while no GPU is at hand."""

import json
import os
import re
import subprocess
import sys

from perf.gpu.__main__ import PARTS
from perf.host import step_times_ms
from steadylm.core.request import Sampling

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


def test_every_part_passes(tmp_path):
    status, report = gpu_check(tmp_path)
    assert (status, re.findall(r"- (\w+): passed", report)) == (0, list(PARTS))
    assert all(
        text in report for text in ("of the bandwidth", "a cost of", "from the host cache: the same bits", "| Kernel |")
    )


def test_it_goes_on_after_a_failure(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1}))
    status, report = gpu_check(tmp_path, "--config", tmp_path / "config.json", "--part=graphs", "--part=machine")
    assert (status, re.findall(r"- (\w+): (FAILED|passed)", report)) == (
        1,
        [("graphs", "FAILED"), ("machine", "passed")],
    )
    assert "hidden_size" in report


def test_the_hosts_benchmark_runs():
    assert len(step_times_ms(Sampling(max_tokens=512, seed=0, frequency_penalty=0.1, return_log_probs=True), 20)) == 20
