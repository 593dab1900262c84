"""The benchmark's results as Markdown and as JSON."""

import importlib.metadata
import json
import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from perf.benchmark.results import Results, Run
from perf.load.workloads import Workload
from steadylm.system.host import allowed_cores


def describe_machine() -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "numba"))
    return f"{allowed_cores()} cores of {named[1] if named else platform.machine()}; {versions}"


def describe_setup(model: str, runs: int) -> str:
    return (
        f"{model} on {describe_machine()}.\n"
        f"Alternating runs of each: {runs}. Cells give the median, then the lowest and highest."
    )


def describe_contenders(descriptions: Mapping[str, str], runs: Sequence[Run]) -> str:
    if not runs:
        return "Nothing has run."
    listing = "\n".join(f"- **{name}**: {description}" for name, description in descriptions.items())
    stolen = spread([100 * run.stolen for run in runs], digits=0)
    return f"{listing}\n\nPercent of a run's CPU time that the hypervisor took: {stolen}."


def speed_report(results: Results, descriptions: Mapping[str, str], pairs: Sequence[tuple[str, str]]) -> str:
    sections = [describe_contenders(descriptions, results.runs)]
    for workload in results.workloads:
        sections += [f"### {workload.name}: {_describe(workload)}", speed_table(results, workload, pairs)]
    return "\n\n".join(sections)


def speed_table(results: Results, workload: Workload, pairs: Sequence[tuple[str, str]]) -> str:
    """Each contender's figures, then the ratios of those pairs that both took part."""
    names, headings = results.contenders(workload), results.headings(workload)
    rows = [[name, *(spread(results.series(workload, name, each), digits=1) for each in headings)] for name in names]
    for ours, theirs in pairs:
        if ours in names and theirs in names:
            ratios = (spread(results.ratios(workload, ours, theirs, each), digits=2) for each in headings)
            rows.append([f"*{ours} / {theirs}*", *ratios])
    return table(["", *headings], rows)


def raw_figures(setup: str, results: Results, descriptions: Mapping[str, str]) -> str:
    return json.dumps({"setup": setup, "contenders": descriptions, "runs": [run.to_json() for run in results.runs]})


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], name_columns: int = 1) -> str:
    """The first columns name the row, and the others are figures."""
    alignments = ["---"] * name_columns + ["--:"] * (len(headings) - name_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, alignments, *rows))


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
