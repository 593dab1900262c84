"""`python -m perf.reliability.setups [NAME ...]`: starts a server for each set-up, prints its notices, and plays its
traffic.
"""

import asyncio
import math
import re
import sys
import tempfile
import traceback
from pathlib import Path

import click

from perf.reliability.setups.traffic import play
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.serving.repository import write_repository
from tests.support.reported_setups import SETUPS
from tests.support.server import running_server

_TRITON_LINE = re.compile(r"[IWE]\d{4} |[+|]|Error: Failed to initialize NVML|$")  # shown by --log_level debug


def _run(name: str, model: str, folder: Path) -> None:
    heads = open_checkpoint(model, weights=False).size("num_attention_heads")
    setup = SETUPS[name].with_tp_size(math.gcd(SETUPS[name].ranks, heads))
    arguments = setup.arguments(folder)
    if setup.parameters:
        write_repository(folder / "repository", setup.parameters)
        arguments += ["--model-repository", str(folder / "repository")]
    print(f"\n== {name}: steadylm serve {model} {' '.join(arguments)}", flush=True)
    with running_server(model, *arguments, environment={"HF_HUB_DISABLE_PROGRESS_BARS": "1"}) as server:
        for line in server.log().partition("steadylm is ready")[0].splitlines():
            if not _TRITON_LINE.match(line):
                print(f"| {line}")
        asyncio.run(play(name, server))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SETUPS)))
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="An instruction-tuned model.")
def main(names: tuple[str, ...], model: str) -> None:
    chosen, failed = names or SETUPS, 0
    for name in chosen:
        with tempfile.TemporaryDirectory(prefix="steadylm-") as folder:
            try:
                _run(name, model, Path(folder))
            except Exception:
                traceback.print_exc(file=sys.stdout)
                failed += 1
    print(f"\n{len(chosen) - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
