"""scripts/gpu-check at toy size and against the stub, so that it cannot rot while no GPU is at hand."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from perf.gpu import stages
from perf.gpu.checks import compare, fast_paths, invariance, kernel_tests, sanitizer
from perf.gpu.checks.engines import check_settings, load, new_engine, random_requests, run, with_sampling
from perf.gpu.checks.families import check_logits
from perf.gpu.job import Job, Skipped
from perf.gpu.report import Report
from perf.gpu.shapes import FAMILIES
from perf.gpu.stages import PARTS, STAGE_LIMIT_S, STAGES, Task
from perf.gpu.workers import Workers
from steadylm.checkpoint.config_defaults import NATIVE_MODEL_DEFAULTS
from steadylm.config.settings import Settings
from steadylm.engine.engine import Engine
from steadylm.kernels.platform import KernelOptions
from steadylm.scheduler.kv_cache.spec import FULL_ATTENTION
from steadylm.scheduler.output import ModelRunnerOutput
from steadylm.scheduler.scheduler import Scheduler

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
@pytest.mark.timeout(1200)
def test_every_part_passes(tmp_path):
    status, report = gpu_check(tmp_path)
    assert (status, re.findall(r"- (\w+): passed", report)) == (0, list(PARTS))
    assert all(
        text in report for text in ("of the bandwidth", "a cost of", "From the host cache: the same bits", "| Kernel |")
    )
    assert f"The tile table is `{tmp_path / 'tile-table.mock.json'}`" in report


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("stage", STAGES)
def test_every_part_runs_at_its_real_sizes_against_the_stub(tmp_path, stage):
    command = ["scripts/gpu-check", "--dry-run", f"--stage={stage}", "--report", tmp_path / "report.md"]
    status = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}).returncode
    passed = re.findall(r"- (\w+): passed", (tmp_path / "report.md").read_text())
    assert (status, passed) == (0, list(dict.fromkeys(task.part for task in STAGES[stage])))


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
    status, output = kernel_tests.run_pytest(["--disable-plugin-autoload", str(tmp_path)], 15)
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
        return lambda: ModelRunnerOutput(tokens, [0.0] * len(tokens))

    def ended_copies(self, wait):
        ended, self.copies = self.copies, []
        return ended


def disturb_at_full_size(**capacity_changes):
    def engine(capacity):
        return Engine(Scheduler(dataclasses.replace(capacity, **capacity_changes)), CountingRunner(), overlap=True)

    job = Job.of(None, False, None)
    settings, model = Settings(**check_settings(job)), SimpleNamespace(context_length=131_072)
    loaded = SimpleNamespace(settings=settings, model=model, kv_cache_groups=(FULL_ATTENTION,), build=engine)
    requests, used = invariance.varied_requests(job), new_engine(job, loaded)
    return dict(invariance.disturbed_answers(job, loaded, used, requests, run(used, *requests)[0]))


def test_at_full_size_requests_are_preempted_and_come_from_the_host_cache():
    assert {"Preempted", "From the host cache"} <= disturb_at_full_size().keys()


def test_at_full_size_a_host_cache_that_is_never_hit_fails():
    with pytest.raises(AssertionError, match="host cache"):
        disturb_at_full_size(num_cpu_blocks=0)


def test_the_released_parts_remain():
    released = "machine logits invariance graphs overlap speed profile transformers kernels"
    assert set(released.split()) <= set(PARTS)


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_is_estimated_to_fit_its_limit_which_is_under_nine_minutes(stage):
    assert stages.estimated_duration_s(STAGES[stage], most_tasks=16) < STAGE_LIMIT_S < 9 * 60


def test_every_family_and_every_kernel_option_is_checked():
    of_the_same_layers = """gemma3 gemma4 gemma4_unified gemma4_unified_text idefics3 smolvlm lfm2_moe qwen3_5
        qwen3_5_moe qwen3_5_moe_text qwen3_vl qwen3_vl_moe"""
    assert {*FAMILIES, *of_the_same_layers.split()} == NATIVE_MODEL_DEFAULTS.keys()
    assert set(stages.FAST_PATHS) == fast_paths.FAST_PATHS.keys()
    assert {field.name for field in dataclasses.fields(KernelOptions)} <= {"deterministic", *stages.FAST_PATHS, *PARTS}


def test_every_test_that_can_launch_a_kernel_on_a_card_is_selected():
    """Such tests are the kernel tests that take their device from `cases`, and any test marked `on_card`."""
    patterns = {"tests/kernels": r"import cases|cuda\.cases import", "tests": r"mark\.on_card|\bon_card\("}
    files = {
        path
        for folder, pattern in patterns.items()
        for path in Path(folder).rglob("test_*.py")
        if re.search(pattern, path.read_text()) and path.name != "test_on_card.py"  # it runs the others on the stub
    }
    assert Path("tests/kernels/test_grouped_and_quantized_matmul.py") in files

    def is_selected(path, arguments):
        ignored = [each.removeprefix("--ignore=") for each in arguments if each.startswith("--ignore=")]
        return any(path.is_relative_to(each) for each in arguments) and str(path) not in ignored

    selections = [kernel_tests.SELECTIONS[task.arguments["tests"]] for task in stages.tasks_of(["kernels"])]
    assert [path for path in files if not any(is_selected(path, each) for each in selections)] == []


@pytest.fixture
def toy_job(tmp_path):
    return dataclasses.replace(Job.of(None, True, tmp_path / "report.md"), scratch=tmp_path)


def test_tied_embeddings_match_transformers(toy_job):
    check_logits(dataclasses.replace(toy_job, config=toy_job.config | {"tie_word_embeddings": True}), "float32", False)
    assert not toy_job.failures


def test_a_kernel_that_drops_some_inputs_fails_every_comparison(toy_job):
    right, wrong = (load(toy_job, toy_job.config, deterministic=True) for _ in range(2))
    linear = wrong.kernels.linear
    wrong.kernels.linear = lambda x, matrix: linear(x.index_fill(1, torch.arange(0, x.shape[1], 8), 0), matrix)
    requests, reference = random_requests(70, [8], 1), new_engine(toy_job, right)
    requests = [with_sampling(requests[0], return_prompt_scores=True)]
    (answers, _), (expected, _) = run(new_engine(toy_job, wrong), *requests), run(reference, *requests)

    compare.expect_close(toy_job, "right", requests, expected, reference, compare.FLOAT32)
    compare.expect_same_bits(toy_job, "bits", answers, expected)
    for name in ("BFLOAT16", "FP8"):
        compare.expect_close(toy_job, name, requests, answers, reference, getattr(compare, name))
    assert [failure.partition(":")[0] for failure in toy_job.failures] == ["bits", "BFLOAT16", "FP8"]


def test_nan_is_within_no_limit():
    assert not compare.Error.between([0.0, float("nan")], [0.0, 0.0]).is_within(compare.FP8)


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ("echo '========= ERROR SUMMARY: 0 errors'", "passed"),
        ("echo '========= Invalid __global__ write'; echo '========= ERROR SUMMARY: 10 errors'; exit 1", "FAILED"),
        ("echo 'Traceback'; echo '========= ERROR SUMMARY: 0 errors'; exit 1", "FAILED"),
        ("true", "FAILED"),
        ("echo '========= Error: Device not supported.'; exit 1", "skipped"),
    ],
)
def test_only_a_clean_run_of_the_sanitizer_passes(tmp_path, monkeypatch, script, outcome):
    (tool := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    job = Job.of(None, False, tmp_path / "report.md")
    with pytest.raises(Skipped) if outcome == "skipped" else contextlib.nullcontext():
        sanitizer.run_sanitizer(job, deterministic=False)
    assert bool(job.failures) == (outcome == "FAILED")


def test_a_task_is_timed_only_when_the_others_have_left_the_gpu(toy_job):
    def measure():
        job = dataclasses.replace(toy_job, _locks=[])
        with job.sharing_the_gpu():
            job.wait_until_alone()

    timed = threading.Thread(target=measure)
    with toy_job.sharing_the_gpu():
        timed.start()
        timed.join(0.3)
        assert timed.is_alive()
    timed.join()


@pytest.mark.long
def test_a_stage_ends_at_its_limit_and_keeps_what_was_found(tmp_path, monkeypatch):
    (tmp_path / "planted_tasks.py").write_text(
        "import os, time\n"
        "def dies(job): job.say('- Last words'); os._exit(1)\n"
        "def is_wrong(job): job.expect(False, 'One'); job.expect(True, 'Two')\n"
        "def hangs(job): job.say('- So far, so good'); time.sleep(600)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    names = ("dies", "is_wrong", "hangs", "unreached")
    tasks = [Task(name, f"planted_tasks:{name}", 1, 600, 1 if name != "unreached" else 72) for name in names]
    job = dataclasses.replace(Job.of(None, False, tmp_path / "report.md"), scratch=tmp_path)
    with contextlib.closing(Workers(most_tasks=3)) as workers:
        workers.run(tasks, job, Report(job.report, tmp_path), limit_s=30)
    report = job.report.read_text()
    assert re.findall(r"- (\w+): FAILED", report) == list(names)
    for text in ("Last words", "process died", "**WRONG:** One\n- Two", "so good", "was stopped", "no time left"):
        assert text in report
