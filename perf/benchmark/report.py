"""The benchmark's results as Markdown and as JSON."""

import dataclasses
import importlib.metadata
import json
import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from perf.benchmark.results import Results
from perf.load.workloads import Workload
from steadylm.system.host import allowed_cores


def describe_setup(model: str, runs: int) -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "numba"))
    return (
        f"{model} on {allowed_cores()} cores of {named[1] if named else platform.machine()}; {versions}.\n"
        f"Alternating runs of each: {runs}. Cells give the median, then the lowest and highest."
    )


def speed_report(results: Results, descriptions: Mapping[str, str], pairs: Sequence[tuple[str, str]]) -> str:
    sections = ["\n".join(f"- **{name}**: {description}" for name, description in descriptions.items())]
    stolen = spread([100 * run.stolen for run in results.runs], digits=0)
    sections.append(f"Percent of a run's CPU time that the hypervisor took: {stolen}.")
    for workload in results.workloads:
        sections += [f"### {workload.name}: {_describe(workload)}", speed_table(results, workload, pairs)]
    return "\n\n".join(sections)


def speed_table(results: Results, workload: Workload, pairs: Sequence[tuple[str, str]]) -> str:
    """Each contender's figures, then the ratios of those pairs that both took part."""
    names, headings = results.contenders(workload), results.headings(workload)
    columns = [{name: results.series(workload, name, heading) for name in names} for heading in headings]
    rows = [[name, *(spread(column[name], digits=1) for column in columns)] for name in names]
    for ours, theirs in pairs:
        if ours in names and theirs in names:
            ratios = (spread(_ratios(column[ours], column[theirs]), digits=2) for column in columns)
            rows.append([f"*{ours} / {theirs}*", *ratios])
    return table(["", *headings], rows)


def raw_figures(setup: str, results: Results, descriptions: Mapping[str, str]) -> str:
    runs = [{"figures": run.figures()} | dataclasses.asdict(run) for run in results.runs]
    for run, source in zip(runs, results.runs, strict=True):
        run["traces"] = [vars(trace) | {"counts": trace.counts and trace.counts._asdict()} for trace in source.traces]
    return json.dumps({"setup": setup, "contenders": descriptions, "runs": runs})


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column names the row, and the others are figures."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---", *["--:"] * (len(headings) - 1)], *rows))


def spread(values: Sequence[float], digits: int) -> str:
    median, low, high = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({low} to {high})" if len(values) > 1 else median


def _describe(workload: Workload) -> str:
    pace = "in turn" if workload.concurrency == 1 else f"{workload.concurrency} at a time"
    text = f"{workload.requests} requests, {pace}, of {workload.prompt_tokens:,} / {workload.output_tokens:,} tokens"
    if workload.shared_tokens:
        text += f", sharing {workload.shared_tokens:,}"
    if workload.late_prompts:
        text += f"; then prompts of {' and '.join(f'{length:,}' for length in workload.late_prompts)} arrive"
    return text


def _ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Run by run, since neighbours in time share the machine's drift."""
    return [our_figure / their_figure for our_figure, their_figure in zip(ours, theirs, strict=True)]
