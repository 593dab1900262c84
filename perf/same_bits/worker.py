"""The process that computes one column: `python -m perf.same_bits.worker COLUMN FOLDER ROW...`.

The kernels choose their instructions as they are imported, so each column needs a process of its own. FOLDER holds the
checkpoints. The process prints each row's name and digest, and ends at the first error.
"""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from perf.same_bits.columns import COLUMNS, Column
from perf.same_bits.digest import digest_of, settings_for
from perf.same_bits.instruction_sets import prepare_kernels
from perf.same_bits.rows import Row
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.engine.builder import EngineBuilder, load_engine
from steadylm.engine.distributed import BroadcastingRunner, reload_tp_group, start_tp_group
from steadylm.engine.engine import Engine
from steadylm.engine.messages import LoadEngine


class CellRunner:
    """Loads one model after another. Several ranks start once, and then reload as they do for an update of weights."""

    def __init__(self, column: Column, lifetime: contextlib.ExitStack) -> None:
        self._column, self._lifetime = column, lifetime
        self._reload_ranks: Callable[[Checkpoint, LoadEngine], tuple[EngineBuilder, Engine]] | None = None

    @torch.no_grad()
    def digest(self, row: Row, folder: Path) -> str:
        load = LoadEngine(str(folder), settings_for(row, folder, **self._column.settings), None, None)
        return digest_of(row, *self._load(Checkpoint.open(folder), load))

    def _load(self, checkpoint: Checkpoint, load: LoadEngine) -> tuple[EngineBuilder, Engine]:
        if load.settings.tp_size == 1:
            return load_engine(checkpoint, load.settings, lambda text: None)
        if self._reload_ranks:
            return self._reload_ranks(checkpoint, load)
        builder, engine = start_tp_group(checkpoint, load, lambda message: None, _fail, self._lifetime)
        assert isinstance(engine.runner, BroadcastingRunner)
        self._reload_ranks = partial(reload_tp_group, tp_group=builder.tp_group, connections=engine.runner.connections)
        return builder, engine


def _fail(cause: str) -> NoReturn:
    print(cause, file=sys.stderr, flush=True)
    os._exit(1)


def main() -> NoReturn:
    name, folder, *rows = sys.argv[1:]
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # some releases of gloo print to stdout
    prepare_kernels(COLUMNS[name].instruction_set)
    try:
        with contextlib.ExitStack() as lifetime:
            runner = CellRunner(COLUMNS[name], lifetime)
            for row in map(Row.parse, rows):
                print(row, runner.digest(row, Path(folder, row.model)), file=results, flush=True)
    except Exception:
        _fail(traceback.format_exc())
    os._exit(0)  # the other ranks end with this one


if __name__ == "__main__":
    main()
