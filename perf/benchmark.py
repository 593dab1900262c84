"""`python -m perf.benchmark`: steadylm beside its peers. Progress goes to stderr, and Markdown to stdout."""

import random
import time

import click

from perf import report
from perf.contenders.interface import Contender
from perf.contenders.served import STEADYLM
from perf.contenders.static_batch import TRANSFORMERS
from perf.memory import measure_footprint
from perf.workloads import WORKLOADS, Workload
from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError
from steadylm.core.hub import open_checkpoint
from steadylm.core.settings import DEFAULT_MODEL

CONTENDERS = (STEADYLM, TRANSFORMERS)


def measure_rate(contender: Contender, checkpoint: Checkpoint, workload: Workload, seed: int) -> float:
    """Tokens a second. The contender lives for this run alone, so it takes nothing from the next and keeps no cache."""
    rng, vocab_size, warm_up = random.Random(seed), checkpoint.size("vocab_size"), workload.warm_up()
    prompts = workload.prompts(rng, vocab_size)
    with contender.start(checkpoint.folder) as generate:
        generate(warm_up, warm_up.prompts(rng, vocab_size))
        began_at_s = time.perf_counter()
        generate(workload, prompts)
        return workload.counted_tokens / (time.perf_counter() - began_at_s)


def compare(checkpoint: Checkpoint, workload: Workload, runs: int) -> report.Rates:
    """The contenders take turns on the same prompts, because a machine's speed drifts."""
    rates: dict[str, list[float]] = {contender.name: [] for contender in CONTENDERS}
    for run in range(1, runs + 1):
        for contender in CONTENDERS:
            rate = measure_rate(contender, checkpoint, workload, seed=run)
            rates[contender.name].append(rate)
            click.echo(f"{workload.name}, run {run} of {runs}, {contender.name}: {rate:,.1f} tokens/s", err=True)
    return rates


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option(
    "--workload", "-w", "names", type=click.Choice(WORKLOADS), multiple=True, help="Repeatable.  [default: all]"
)
@click.option("--runs", type=click.IntRange(1), default=3, help="Runs of each contender on each workload.")
@click.option("--speed/--no-speed", default=True, help="Compare tokens a second.")
@click.option("--memory/--no-memory", default=True, help="Measure the server's memory.")
def main(model: str, names: tuple[str, ...], runs: int, speed: bool, memory: bool) -> None:
    """Measure steadylm end to end beside its peers. Keep the machine otherwise idle."""
    try:
        checkpoint = open_checkpoint(model, weights=True)
    except SetupError as error:
        raise click.ClickException(str(error)) from None
    workloads = [workload for name, workload in WORKLOADS.items() if name in names or not names]
    if speed:
        results = {workload: compare(checkpoint, workload, runs) for workload in workloads}
        click.echo(f"{report.describe_setup(model, runs)}\n\n{report.speed_table(results)}\n")
    if memory:
        click.echo(report.describe_footprint(measure_footprint(checkpoint, workloads)))


if __name__ == "__main__":
    main()
