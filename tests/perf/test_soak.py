import subprocess
import sys
from collections import Counter

import pytest

from perf.reliability.soak.verdict import Reading, StepTimes, judge, step_ms


@pytest.mark.long
def test_a_short_soak_loses_nothing_and_frees_everything(tiny_model, tmp_path):
    """This soak is too short to show a trend in memory or step time, so those two are left to the long run."""
    command = [sys.executable, "-m", "perf.reliability.soak", tiny_model, "--requests=1000", f"--out={tmp_path}"]
    result = subprocess.run(command, capture_output=True, text=True)
    checks = [line for line in result.stdout.splitlines() if line.startswith(("pass", "FAIL"))]
    lasting = [line[:4] for line in checks if "memory" not in line and "step time" not in line]
    assert lasting == ["pass"] * 5, result.stdout + result.stderr
    assert (tmp_path / "soak.png").stat().st_size > 0


@pytest.mark.parametrize(
    ("leak", "soaked_ms", "answers", "failed"),
    [(0, 1.1, 1, []), (1e6, 1, 1, ["memory"]), (0, 1.25, 1, ["step"]), (0, 1, 2, ["9"])],
)
def test_the_verdict_notices_wear(leak, soaked_ms, answers, failed):
    idle = ["steadylm_requests_accepted_total", "steadylm_engine_restarts_total", "steadylm_sequences{running}"]
    metrics = dict.fromkeys([*idle, "nv_trt_llm_kv_cache_block_metrics{used}"], 0)
    readings = [Reading(t, 1e9 + leak * t, metrics) for t in range(100)]
    tally = Counter(completed=5, canary=9, canary_answers=answers)
    checks = judge(readings, StepTimes(1, soaked_ms), tally, requests=5, kills=0)
    assert [check.text.split()[0] for check in checks if not check.passed] == failed


def test_step_time_counts_only_the_steps_between_two_scrapes():
    before = {"steadylm_steps_total": 100, "steadylm_step_seconds_total": 5}
    after = {"steadylm_steps_total": 600, "steadylm_step_seconds_total": 6}
    assert step_ms(before, after) == 2
