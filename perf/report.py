"""The benchmark's results as Markdown."""

import importlib.metadata
import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from perf.memory import Footprint
from perf.workloads import Workload
from steadylm.core.host import allowed_cores

Rates = Mapping[str, Sequence[float]]
"""Tokens a second in each run, by contender. The first contender is compared with each of the others."""


def describe_setup(model: str, runs: int) -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "numba"))
    return (
        f"{model} on {allowed_cores()} cores of {named[1] if named else platform.machine()}; {versions}.\n"
        f"Alternating runs of each: {runs}. Cells give the median, then the lowest and highest."
    )


def speed_table(results: Mapping[Workload, Rates]) -> str:
    ours, *peers = next(iter(results.values()))
    figures = [ours, *peers, *(f"Ratio to {peer}" for peer in peers)]
    rows = [["Workload", "Load", "Prompt / output tokens", "Figure", *figures], ["---"] * 4 + ["--:"] * len(figures)]
    for workload, rates in results.items():
        speeds = (_spread(runs, digits=1) for runs in rates.values())
        ratios = (_spread(_ratios(rates[ours], rates[peer]), digits=2) for peer in peers)
        rows.append([*_describe(workload), *speeds, *ratios])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def describe_footprint(footprint: Footprint) -> str:
    return (
        f"The server's {footprint.processes} processes hold {footprint.proportional_bytes / 1e6:,.0f} MB"
        f" (proportional set size), including a minimal KV pool of {footprint.pool_tokens:,} tokens.\n"
        f"Their resident sizes, which count shared pages repeatedly, sum to {footprint.resident_bytes / 1e6:,.0f} MB."
    )


def _describe(workload: Workload) -> Iterable[str]:
    pace = "in turn" if workload.concurrency == 1 else f"{workload.concurrency} at a time"
    return (
        workload.name,
        f"{workload.requests} requests, {pace}",
        f"{workload.prompt_tokens:,} / {workload.output_tokens:,}",
        "all tokens/s" if workload.counts_prompts else "output tokens/s",
    )


def _ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Run by run, since neighbours in time share the machine's drift."""
    return [our_rate / their_rate for our_rate, their_rate in zip(ours, theirs, strict=True)]


def _spread(values: Sequence[float], digits: int) -> str:
    median, low, high = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({low} to {high})" if len(values) > 1 else median
