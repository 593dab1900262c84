"""`python -m perf.benchmark`: steadylm beside its peers. Progress goes to stderr, and Markdown to stdout."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from perf.benchmark import report
from perf.benchmark.contenders.interface import Contender
from perf.benchmark.contenders.llama_cpp import LlamaCpp, llama_cpp_option
from perf.benchmark.contenders.roster import CONTENDER_NAMES, DEFAULT_CONTENDERS, PAIRS, SERVED, roster
from perf.benchmark.growth import describe_growth
from perf.benchmark.memory import describe_footprint, describe_weights
from perf.benchmark.plot import plot
from perf.benchmark.results import Results, Run
from perf.benchmark.rounds import take_turn, turns
from perf.benchmark.start_up import describe_start_up
from perf.cpu.kernels import kernel_table
from perf.load.workloads import WORKLOADS, Workload, workloads_for
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.hub import open_checkpoint, short_name
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.system.errors import SetupError
from tests.support.server import flags_for


def compare(
    checkpoint: Checkpoint,
    contenders: Sequence[Contender],
    workloads: Sequence[Workload],
    rounds: int,
    output: Path,
    setup: str,
    model_name: str,
) -> str:
    for contender in contenders:
        contender.prepare(checkpoint)
    runs, descriptions = list[Run](), dict[str, str]()
    for round_number, contender in turns(contenders, rounds):
        descriptions[contender.name], new_runs = take_turn(contender, checkpoint, workloads, round_number, model_name)
        runs += new_runs
        # After each turn, so that a later failure loses nothing.
        (output / "speed.json").write_text(report.raw_figures(setup, Results(runs), descriptions))
    plot(Results(runs), setup.splitlines()[0], output / "speed.png")
    return report.speed_report(Results(runs), descriptions, PAIRS)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option(
    "--workload", "-w", "names", type=click.Choice(WORKLOADS), multiple=True, help="Repeatable.  [default: all]"
)
@click.option(
    "--contender",
    "-c",
    "chosen",
    type=click.Choice(CONTENDER_NAMES),
    multiple=True,
    default=DEFAULT_CONTENDERS,
    help="Repeatable.",
)
@click.option("--runs", type=click.IntRange(1), default=3, help="Runs of each contender on each workload.")
@click.option(
    "--output",
    "-o",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/benchmark",
    help="The folder for report.md, speed.json and speed.png.",
)
@click.option("--speed/--no-speed", default=True, help="Compare the contenders on the workloads.")
@click.option("--memory/--no-memory", default=True, help="Measure the server's memory, and the weights' part of it.")
@click.option("--kernels/--no-kernels", default=True, help="Give each kernel's share of the machine's ceilings.")
@click.option("--start-up", is_flag=True, help="Measure the seconds to ready on a second start.")
@click.option("--growth", is_flag=True, help="Measure ten times the prompt length, and ten times the requests.")
@llama_cpp_option
def main(
    model: str,
    names: tuple[str, ...],
    chosen: tuple[str, ...],
    runs: int,
    output: Path,
    speed: bool,
    memory: bool,
    kernels: bool,
    start_up: bool,
    growth: bool,
    llama: LlamaCpp,
) -> None:
    """Measure steadylm end to end beside its peers. Keep the machine otherwise idle.

    Peers are installed, and the model is converted for them, on first use, in steadylm's cache folder.
    A model with over 2 GB of weights gets smaller sizes of W1 to W3.
    Memory, start-up and growth are measured for those contenders that are steadylm's server.
    """
    contenders = [contender for name, contender in roster(llama).items() if name in chosen]
    servers = {name: settings for name, settings in SERVED.items() if name in chosen}
    if not servers and (start_up or growth or not speed):
        raise click.UsageError(f"Only --speed measures these contenders; add --contender {' or '.join(SERVED)}.")

    def sections(checkpoint: Checkpoint) -> Iterator[str]:
        workloads = [workload for name, workload in workloads_for(checkpoint).items() if name in names or not names]
        yield (setup := report.describe_setup(short_name(model), runs))
        if speed:
            yield compare(checkpoint, contenders, workloads, runs, output, setup, short_name(model))
        for name, settings in servers.items():
            if memory:
                footprint = describe_footprint(checkpoint, settings, workloads)
                yield f"### Memory of {name}\n\n{footprint}\n{describe_weights(checkpoint, settings)}"
            if start_up:
                yield f"### Start-up of {name}\n\n{describe_start_up(checkpoint, flags_for(settings), runs)}"
            if growth:
                yield f"### Growth of {name}\n\n{describe_growth(checkpoint, flags_for(settings), runs)}"

        if kernels:  # last, as its weights stay in this process
            yield f"### Kernels\n\n{kernel_table(checkpoint)}"

    try:
        checkpoint = open_checkpoint(model, weights=True)
        output.mkdir(parents=True, exist_ok=True)
        with (output / "report.md").open("w") as file:
            for section in sections(checkpoint):
                click.echo(f"{section}\n")
                click.echo(f"{section}\n", file)
    except (OSError, RuntimeError, SetupError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
