"""Throughput against latency, with a panel for each workload that measures a rate."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from perf.benchmark.results import FIRST_TOKEN, Results

_MARKERS = "osD^vP*Xh<"


def plot(results: Results, title: str, path: Path) -> None:
    """Writes nothing if there is no such workload."""
    workloads = [workload for workload in results.workloads if workload.measures_rate]
    if not workloads:
        return
    figure = Figure(figsize=(max(4 * len(workloads), 7), 4.6), layout="constrained")
    figure.suptitle(f"{title}\nMedians, with bars from the lowest to the highest. Up and left is better.", size=10)
    for axes, workload in zip(figure.subplots(1, len(workloads), squeeze=False)[0], workloads, strict=True):
        rate = results.headings(workload)[0]
        for index, name in enumerate(results.contenders(workload)):
            x, x_bar = _median_and_bar(results.series(workload, name, FIRST_TOKEN))
            y, y_bar = _median_and_bar(results.series(workload, name, rate))
            axes.errorbar(x, y, y_bar, x_bar, fmt=_MARKERS[index % len(_MARKERS)], capsize=3, label=name)
        axes.set(
            title=f"{workload.name}: {workload.concurrency} at a time", xlabel="time to first token, ms", ylabel=rate
        )
        axes.update_datalim([(0, 0)])
        axes.margins(0.08)
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2 + len(workloads), frameon=False
    )
    figure.savefig(path, dpi=130)


def _median_and_bar(values: Sequence[float]) -> tuple[float, list[list[float]]]:
    median = statistics.median(values)
    return median, [[median - min(values)], [max(values) - median]]
