import re
import subprocess
import sys
from collections import Counter

import pytest

from perf.reliability.soak.faults import inflict_faults
from perf.reliability.soak.verdict import Reading, compare_speed, judge


@pytest.mark.long
def test_a_short_soak_loses_nothing_and_frees_everything(tiny_model, tmp_path):
    """This soak is too short to show a trend in memory or speed, so the test ignores whether those checks pass."""
    command = [sys.executable, "-m", "perf.reliability.soak", tiny_model, "--requests=1000", f"--out={tmp_path}"]
    command += ["--fault=kill-gateway", "--fault=freeze-engine"]
    result = subprocess.run(command, capture_output=True, text=True)
    checks = [line for line in result.stdout.splitlines() if line.startswith(("pass", "FAIL"))]
    lasting = [line[:4] for line in checks if "memory" not in line and " time" not in line]
    assert lasting == ["pass"] * 10, result.stdout + result.stderr
    assert len(re.findall(r"soaked server [\d.]+ ms, fresh server [\d.]+ ms", result.stdout)) == 2
    assert (tmp_path / "soak.png").stat().st_size > 0


def test_no_request_hangs_or_changes_when_triton_freezes(tiny_model):
    checks = inflict_faults(tiny_model, ["kill-sandbox", "freeze-tritonserver"])
    assert [check.passed for check in checks] == [True] * 3, checks


@pytest.mark.parametrize(("leak", "answers", "failed"), [(0, 1, []), (1e6, 1, ["memory"]), (0, 2, ["9"])])
def test_the_verdict_notices_wear(leak, answers, failed):
    idle = ["steadylm_requests_accepted_total", "steadylm_engine_restarts_total", "steadylm_sequences{running}"]
    metrics = dict.fromkeys([*idle, "nv_trt_llm_kv_cache_block_metrics{used}"], 0)
    readings = [Reading(t, 1e9 + leak * t, 0, metrics) for t in range(100)]
    checks = judge(readings, Counter(completed=5, canary=9, canary_answers=answers), requests=5, kills=0)
    assert [check.text.split()[0] for check in checks if not check.passed] == failed


def reading(count, step_s, cpu_s, restarts):
    totals = {"steps": count, "requests_accepted": count, "step_seconds": step_s, "engine_restarts": restarts}
    return Reading(0, 0, cpu_s, {f"steadylm_{name}_total": value for name, value in totals.items()})


def readings_of(step_s=1, cpu_s=1, restarts=0, earlier_s=1):
    """A server's readings before and after 100 steps and requests."""
    return reading(100, earlier_s, earlier_s, 3), reading(200, earlier_s + step_s, earlier_s + cpu_s, 3 + restarts)


@pytest.mark.parametrize(
    ("soaked", "lost", "failed"),
    [
        ({"step_s": 1.1, "cpu_s": 0.9, "earlier_s": 9}, 0, []),
        ({"step_s": 1.25}, 0, ["step"]),
        ({"step_s": 0.75}, 0, ["step"]),
        ({"cpu_s": 1.25}, 0, ["CPU"]),
        ({"restarts": 1}, 0, ["0"]),
        ({}, 3, ["3"]),
    ],
)
def test_the_soaked_server_must_be_as_fast_as_a_fresh_one(soaked, lost, failed):
    checks = compare_speed(readings_of(**soaked), readings_of(), lost)
    assert [check.text.split()[0] for check in checks if not check.passed] == failed
