"""From a run's traces to the figures that are reported."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perf.load.closed_loop import Counts, Trace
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

    def figure(self, heading: str | None = None) -> float:
        """Without a heading, the workload's own figure."""
        figures = self.figures()
        return figures[heading or next(iter(figures))]

    def to_json(self) -> dict[str, Any]:
        traces = [vars(trace) | {"counts": trace.counts and trace.counts._asdict()} for trace in self.traces]
        return {"figures": self.figures()} | dataclasses.asdict(self) | {"traces": traces}

    @classmethod
    def from_json(cls, run: Mapping[str, Any]) -> "Run":
        workload = Workload(**run["workload"] | {"late_prompts": tuple(run["workload"]["late_prompts"])})
        traces = [Trace(**trace | {"counts": trace["counts"] and Counts(**trace["counts"])}) for trace in run["traces"]]
        return cls(run["round"], run["contender"], workload, traces, run["stolen"])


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
        return list(self._by_round(workload, contender, heading).values())

    def ratios(self, workload: Workload, ours: str, theirs: str, heading: str | None = None) -> list[float]:
        """One for each round in which both ran, since neighbours in time share the machine's drift."""
        our_figures, their_figures = (self._by_round(workload, name, heading) for name in (ours, theirs))
        return [figure / their_figures[number] for number, figure in our_figures.items() if number in their_figures]

    def _by_round(self, workload: Workload, contender: str, heading: str | None) -> dict[int, float]:
        runs = (run for run in self.runs if (run.workload, run.contender) == (workload, contender))
        return {run.round: run.figure(heading) for run in runs}


def _first_token_ms(traces: Sequence[Trace]) -> float:
    return 1000 * statistics.median(trace.first_token_s for trace in traces)
