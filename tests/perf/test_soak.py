import subprocess
import sys
from collections import Counter

import pytest

from perf.reliability.soak.verdict import Reading, judge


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
    ("leak", "slowing", "answers", "failed"),
    [(0, 0, 1, []), (1e6, 0, 1, ["memory"]), (0, 0.01, 1, ["step"]), (0, 0, 2, ["9"])],
)
def test_the_verdict_notices_wear(leak, slowing, answers, failed):
    idle = ["steadylm_requests_accepted_total", "steadylm_engine_restarts_total", "steadylm_sequences{running}"]
    metrics = dict.fromkeys([*idle, "nv_trt_llm_kv_cache_block_metrics{used}"], 0)
    readings = [
        Reading(
            t, 1e9 + leak * t, metrics | {"steadylm_steps_total": t, "steadylm_step_seconds_total": t + slowing * t * t}
        )
        for t in range(100)
    ]
    checks = judge(readings, Counter(completed=5, canary=9, canary_answers=answers), requests=5, kills=0)
    assert [check.text.split()[0] for check in checks if not check.passed] == failed
