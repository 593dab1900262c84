"""From a run's traces to the figures that are reported."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from perf.load.closed_loop import Trace
from perf.load.workloads import Workload

FIRST_TOKEN = "first token, ms"


@dataclass(frozen=True)
class Run:
    """One workload on one contender."""

    round: int
    contender: str
    workload: Workload
    traces: Sequence[Trace]
    stolen: float = 0.0
    """The share of the machine's CPU time that its hypervisor gave to others meanwhile."""

    @property
    def took_s(self) -> float:
        return max(trace.outputs_at_s[-1] for trace in self.traces)

    def figures(self) -> dict[str, float]:
        """By heading, with the workload's own figure first."""
        workload = self.workload
        traces, latecomers = self.traces[: workload.requests], self.traces[workload.requests :]
        if workload.shared_tokens:
            cold_ms, warm_ms = _first_token_ms(traces[:1]), _first_token_ms(traces[1:])
            return {"cold / warm": cold_ms / warm_ms, "cold first token, ms": cold_ms, "warm first token, ms": warm_ms}
        if latecomers:
            return {
                "longest gap, ms": 1000 * max(trace.longest_gap_s for trace in traces),
                # Short gaps are easily had by making the long prompts wait.
                "long prompts' first token, ms": _first_token_ms(latecomers),
            }
        rate = "all tokens/s" if workload.counts_prompts else "output tokens/s"
        return {rate: workload.counted_tokens / self.took_s, FIRST_TOKEN: _first_token_ms(traces)}


@dataclass(frozen=True)
class Results:
    runs: Sequence[Run]

    @property
    def workloads(self) -> list[Workload]:
        return sorted({run.workload for run in self.runs}, key=lambda workload: workload.name)

    def contenders(self, workload: Workload) -> list[str]:
        return list(dict.fromkeys(run.contender for run in self.runs if run.workload == workload))

    def headings(self, workload: Workload) -> list[str]:
        return list(next(run for run in self.runs if run.workload == workload).figures())

    def series(self, workload: Workload, contender: str, heading: str) -> list[float]:
        """Round by round."""
        return [run.figures()[heading] for run in self.runs if (run.workload, run.contender) == (workload, contender)]


def _first_token_ms(traces: Sequence[Trace]) -> float:
    return 1000 * statistics.median(trace.first_token_s for trace in traces)
