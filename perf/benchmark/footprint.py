"""`python -m perf footprint`: each contender's seconds to ready on a second start, and its memory."""

import random
import time

import click
import psutil

from perf.benchmark.contenders.interface import Contender
from perf.benchmark.contenders.llama_cpp import LlamaCpp, llama_cpp_option
from perf.benchmark.contenders.roster import CONTENDER_NAMES, SERVED, roster
from perf.benchmark.contenders.served import served
from perf.benchmark.memory import proportional_bytes
from perf.benchmark.report import describe_machine, table
from perf.load.workloads import Workload
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.hub import open_checkpoint, short_name
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.system.errors import SetupError

_ONE_REQUEST = Workload("", requests=1, concurrency=1, prompt_tokens=32, output_tokens=4)
_KV_CACHE_TOKENS = 256
"""As many as llama.cpp's smallest slot. steadylm's default depends on the machine's free memory."""


def _ready_s(contender: Contender, checkpoint: Checkpoint) -> float:
    began_at_s = time.monotonic()
    with contender.start(checkpoint):
        return time.monotonic() - began_at_s


def _memory_bytes(contender: Contender, checkpoint: Checkpoint) -> int:
    if contender.name in SERVED:
        contender = served(contender.name, **SERVED[contender.name], kv_cache_max_tokens=str(_KV_CACHE_TOKENS))
    others = set(psutil.Process().children(recursive=True))
    with contender.start(checkpoint) as running:
        running.run(_ONE_REQUEST.load(random.Random(0), checkpoint.size("vocab_size")))
        return proportional_bytes(set(psutil.Process().children(recursive=True)) - others)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option(
    "--contender",
    "-c",
    "chosen",
    type=click.Choice(CONTENDER_NAMES),
    multiple=True,
    default=tuple(SERVED),
    help="Repeatable.",
)
@click.option("--cached", is_flag=True, help="Skip the untimed first start, as each has started on this model before.")
@llama_cpp_option
def main(model: str, chosen: tuple[str, ...], cached: bool, llama: LlamaCpp) -> None:
    """Time a second start, then measure the memory of a third after one short request.

    Memory is the proportional set size of all the contender's processes. For it, steadylm has a minimal KV cache.
    """
    contenders, rows = [roster(llama)[name] for name in chosen], []
    try:
        checkpoint = open_checkpoint(model, weights=True)
        for contender in contenders:
            contender.prepare(checkpoint)
        for contender in contenders:
            if not cached:
                _ready_s(contender, checkpoint)
            ready_s, megabytes = _ready_s(contender, checkpoint), _memory_bytes(contender, checkpoint) / 1e6
            click.echo(f"{contender.name}: ready in {ready_s:.1f} s; {megabytes:,.0f} MB", err=True)
            rows.append([contender.name, f"{ready_s:.1f}", f"{megabytes:,.0f}"])
    except (OSError, RuntimeError, SetupError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"{short_name(model)} on {describe_machine()}.\n\n{table(['', 'Second start, s', 'Memory, MB'], rows)}")


if __name__ == "__main__":
    main()
