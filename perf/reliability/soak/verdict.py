"""What a soak's readings say, in words and in a plot."""

import statistics
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from perf.reliability.checks import Check


class Reading(NamedTuple):
    time_s: float
    memory_bytes: int
    """The proportional set size of all the server's processes."""
    cpu_s: float
    """The CPU time that those processes have used."""
    metrics: dict[str, float]

    @property
    def accepted(self) -> float:
        return self.metrics["steadylm_requests_accepted_total"]


def judge(readings: list[Reading], tally: Counter[str], requests: int, kills: int) -> list[Check]:
    """The last reading is of the idle server."""
    *loaded, idle = readings
    early, late = (_tenth(loaded, index) for index in (1, 9))
    memory = [statistics.median(reading.memory_bytes for reading in tenth) / 1e6 for tenth in (early, late)]
    answered = sum(tally[kind] for kind in ("completed", "hung_up", "stopped", "invalid"))
    ended = sum(value for name, value in idle.metrics.items() if name.startswith("steadylm_requests_ended_total"))
    used_blocks, rows = (
        idle.metrics[n] for n in ("nv_trt_llm_kv_cache_block_metrics{used}", "steadylm_sequences{running}")
    )
    restarts = idle.metrics["steadylm_engine_restarts_total"]
    return [
        Check(
            answered == requests and not tally["lost"],
            f"{answered:,} of {requests:,} requests in {idle.time_s:.0f} s, {tally['lost']} lost",
        ),
        Check(
            tally["canary_answers"] == 1, f"{tally['canary']:,} canaries, {tally['canary_answers']} distinct answers"
        ),
        Check(restarts == kills, f"{kills} engine kills, {restarts:.0f} restarts"),
        Check(abs(memory[1] / memory[0] - 1) <= 0.05, f"memory from {memory[0]:,.0f} to {memory[1]:,.0f} MB"),
        Check(idle.accepted == ended, f"{idle.accepted:,.0f} accepted, {ended:,.0f} ended"),
        Check(not used_blocks and not rows, f"{used_blocks:.0f} blocks and {rows:.0f} rows in use at the end"),
    ]


def compare_speed(soaked: tuple[Reading, Reading], fresh: tuple[Reading, Reading], lost: int) -> list[Check]:
    """Compares two servers' speeds. `soaked` and `fresh` each hold the readings before and after the load."""
    # After a restart, the soaked server's engine would be as new as the fresh server's.
    name = "steadylm_engine_restarts_total"
    restarts = sum(after.metrics[name] - before.metrics[name] for before, after in (soaked, fresh))
    checks = [Check(not lost and not restarts, f"{lost} lost and {restarts:.0f} restarts side by side")]
    # CPU time also shows wear outside the step, such as a busy thread, which would slow both servers' steps alike.
    for label, measure in (("step time", _step_ms), ("CPU time per request", _cpu_ms_per_request)):
        soaked_ms, fresh_ms = measure(*soaked), measure(*fresh)
        text = f"{label}: soaked server {soaked_ms:.2f} ms, fresh server {fresh_ms:.2f} ms"
        checks.append(Check(abs(soaked_ms / fresh_ms - 1) <= 0.2, text))
    return checks


def plot(readings: list[Reading], path: Path) -> None:
    figure = Figure(figsize=(9, 7), layout="constrained")
    pairs = list(zip(readings, readings[5:], strict=False))
    curves = {
        "Memory, MB": [(reading.time_s, reading.memory_bytes / 1e6) for reading in readings],
        "Step time, ms": [(last.time_s, _step_ms(first, last)) for first, last in pairs],
        "Free KV blocks": [(r.time_s, r.metrics["nv_trt_llm_kv_cache_block_metrics{free}"]) for r in readings],
    }
    for axes, (label, points) in zip(figure.subplots(3, sharex=True), curves.items(), strict=True):
        axes.plot(*zip(*points, strict=True))
        axes.set(ylabel=label, ylim=(0, None))
    figure.supxlabel("Seconds")
    figure.savefig(path)


def _tenth(readings: list[Reading], index: int) -> list[Reading]:
    start = len(readings) * index // 10
    return readings[start : max(len(readings) * (index + 1) // 10, start + 1)]


def _step_ms(first: Reading, last: Reading) -> float:
    seconds, steps = (
        last.metrics[n] - first.metrics[n] for n in ("steadylm_step_seconds_total", "steadylm_steps_total")
    )
    return 1000 * seconds / steps if steps else float("nan")


def _cpu_ms_per_request(first: Reading, last: Reading) -> float:
    requests = last.accepted - first.accepted
    return 1000 * (last.cpu_s - first.cpu_s) / requests if requests else float("nan")
