"""`python -m perf targets`: the table of speed targets. Progress goes to stderr, and Markdown to stdout."""

import time
from collections.abc import Collection, Sequence
from pathlib import Path

import click

from perf.benchmark.contenders.interface import Contender
from perf.benchmark.contenders.llama_cpp import LlamaCpp, llama_cpp_option
from perf.benchmark.contenders.openvino import multiplies_in_float32
from perf.benchmark.contenders.roster import CONTENDER_NAMES, roster
from perf.benchmark.report import describe_machine
from perf.benchmark.rounds import take_turn, turns
from perf.benchmark.targets.record import Record, merge
from perf.benchmark.targets.rows import MIN_ROUNDS, MODELS, ROWS, WORKLOAD_NAMES, Row
from perf.benchmark.targets.tables import describe
from perf.load.workloads import workloads_for
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.system.errors import SetupError


def line_up(
    rows: Sequence[Row], extras: Collection[str], has_bfloat16: bool, llama: LlamaCpp
) -> list[tuple[str, Contender]]:
    """One round's models and contenders. A contender that is in several rows of a model runs once."""
    wanted = {(row.model, name) for row in rows for name in extras}
    for row in rows:
        if has_bfloat16 or not row.needs_bfloat16:
            wanted |= {(row.model, row.ours), (row.model, row.peer)}
    return [(model, each) for model in MODELS for each in roster(llama).values() if (model, each.name) in wanted]


def measure(
    entries: Sequence[tuple[str, Contender]], names: Collection[str], rounds: int, record: Record, path: Path
) -> None:
    checkpoints = {model: open_checkpoint(MODELS[model], weights=True) for model in dict(entries)}
    for model, contender in entries:
        contender.prepare(checkpoints[model])
    for round_number, (model, contender) in turns(entries, rounds):
        workloads = [workload for name, workload in workloads_for(checkpoints[model]).items() if name in names]
        description, runs = take_turn(contender, checkpoints[model], workloads, round_number, model)
        record.descriptions[f"{model}, {contender.name}"] = description
        record.add(model, runs)
        record.write(path)  # after each turn, so that a later failure loses nothing


_ROW_LIST = "\n".join(
    f"{number}: {row.model}, {row.precision}, against {row.peer_title}" for number, row in ROWS.items()
)


@click.command(
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True}, epilog=f"\b\nRows:\n{_ROW_LIST}"
)
@click.option("--model", type=click.Choice(MODELS), help="Only this model's rows.")
@click.option("--row", "-r", "numbers", type=click.Choice(ROWS), multiple=True, default=tuple(ROWS), help="Repeatable.")
@click.option(
    "--workload",
    "-w",
    "names",
    type=click.Choice(WORKLOAD_NAMES),
    multiple=True,
    default=WORKLOAD_NAMES,
    help="Repeatable.",
)
@click.option(
    "--also",
    "extras",
    type=click.Choice(CONTENDER_NAMES),
    multiple=True,
    help="A further contender, to run on each model of the chosen rows. Repeatable.",
)
@click.option("--runs", type=click.IntRange(1), default=MIN_ROUNDS, help="Runs of each contender on each workload.")
@llama_cpp_option
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    default=lambda: time.strftime("build/targets/%Y%m%d-%H%M%S.json"),
    show_default="build/targets/TIME.json",
    help="The file that keeps the runs.",
)
@click.argument("stored", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(
    model: str | None,
    numbers: tuple[int, ...],
    names: tuple[str, ...],
    extras: tuple[str, ...],
    runs: int,
    llama: LlamaCpp,
    output: Path,
    stored: tuple[Path, ...],
) -> None:
    """Measure steadylm against its speed targets. Keep the machine otherwise idle.

    Given STORED files from earlier measurements, it runs nothing, and prints one table of all their rounds.
    """
    rows = [row for number, row in ROWS.items() if number in numbers and model in (None, row.model)]
    if not rows:
        raise click.UsageError(f"None of these rows is of the {model} model; leave out --model or --row.")
    try:
        if stored:
            record = merge([Record.read(path) for path in stored])
        else:
            record = Record(describe_machine(), has_bfloat16=not multiplies_in_float32())
            output.parent.mkdir(parents=True, exist_ok=True)
            click.echo(f"The runs are kept in {output}", err=True)
            measure(line_up(rows, extras, record.has_bfloat16, llama), names, runs, record, output)
    except (OSError, RuntimeError, SetupError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(describe(record, rows))


if __name__ == "__main__":
    main()
