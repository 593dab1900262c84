"""A record as Markdown: the ratios beside their targets, then each contender's own figures."""

import statistics
from collections.abc import Sequence

from perf.benchmark.report import describe_contenders, spread, table
from perf.benchmark.results import FIRST_TOKEN, Results
from perf.benchmark.targets.record import Record
from perf.benchmark.targets.rows import MIN_ROUNDS, WORKLOAD_NAMES, Row

_ABSENT = "not measured"


def describe(record: Record, rows: Sequence[Row]) -> str:
    sections = (
        f"On {record.machine}.\nCells give the median of the rounds, then the lowest and highest.",
        "steadylm's speed over the peer's. The last column is its time to first token over the peer's.",
        ratio_table(record, rows),
        "Tokens a second. W1 and W2 count output tokens, and W3 counts all tokens.",
        figure_table(record),
        describe_contenders(record.descriptions, [run for runs in record.runs.values() for run in runs]),
    )
    return "\n\n".join(sections)


def ratio_table(record: Record, rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        if row.needs_bfloat16 and not record.has_bfloat16:
            cells = [*(f"target {target}: this CPU cannot show it" for target in row.targets), ""]
        else:
            results = Results(record.runs.get(row.model, []))
            cells = [
                _verdict(_ratios(results, row, name), target)
                for name, target in zip(WORKLOAD_NAMES, row.targets, strict=True)
            ]
            cells.append(_cell(_ratios(results, row, "W3", FIRST_TOKEN), digits=2))
        lines.append([f"{row.model}, {row.precision}", row.peer_title, *cells])
    return table(["Model and precision", "Peer", *WORKLOAD_NAMES, "W3, first token"], lines, name_columns=2)


def figure_table(record: Record) -> str:
    lines = []
    for model, runs in record.runs.items():
        for contender in dict.fromkeys(run.contender for run in runs):
            own = {
                name: [run for run in runs if (run.contender, run.workload.name) == (contender, name)]
                for name in WORKLOAD_NAMES
            }
            rates = (_cell([run.figure() for run in own[name]], digits=1) for name in WORKLOAD_NAMES)
            first_token = _cell([run.figure(FIRST_TOKEN) / 1000 for run in own["W3"]], digits=2)
            lines.append([model, contender, str(max(map(len, own.values()))), *rates, first_token])
    return table(["Model", "Contender", "Rounds", *WORKLOAD_NAMES, "W3, first token, s"], lines, name_columns=2)


def _ratios(results: Results, row: Row, workload_name: str, heading: str | None = None) -> list[float]:
    workloads = (workload for workload in results.workloads if workload.name == workload_name)
    return [ratio for workload in workloads for ratio in results.ratios(workload, row.ours, row.peer, heading)]


def _verdict(ratios: Sequence[float], target: float) -> str:
    if not ratios:
        return f"target {target}: {_ABSENT}"
    outcome = "met" if statistics.median(ratios) >= target else "**missed**"
    if len(ratios) < MIN_ROUNDS:
        outcome += f" ({MIN_ROUNDS} rounds are needed, and {len(ratios)} ran)"
    return f"{spread(ratios, digits=2)}, target {target}: {outcome}"


def _cell(values: Sequence[float], digits: int) -> str:
    return spread(values, digits) if values else _ABSENT
