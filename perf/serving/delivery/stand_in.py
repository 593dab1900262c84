"""The stand-in engine. A sitecustomize calls `plant` in every process of the server."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # every process of the server imports this module
    from tests.support.server import Server

_MAX_SEQ_LEN, _BLOCK_SIZE = 1024, 32


@contextlib.contextmanager
def stand_in_server(model: str | Path, max_batch_size: int, step_s: float) -> Iterator["Server"]:
    from tests.support.server import running_server

    flags = ["--device=cpu", "--kernels=reference", "--threads=1", f"--max_batch_size={max_batch_size}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(f"from {__name__} import plant\nplant({step_s})\n")
        with running_server(model, *flags, environment={"PYTHONPATH": f"{folder}:{os.getcwd()}"}) as server:
            yield server


def plant(step_s: float) -> None:
    """The engine process keeps its real loop, scheduler, runner and messages. Only the model is gone."""
    if "steadylm.engine.process" not in sys.orig_argv:
        return
    from perf.serving.delivery.idle_engine import idle_engine
    from steadylm.engine.builder import EngineBuilder
    from steadylm.engine.engine import Engine
    from steadylm.scheduler.capacity import Capacity

    def start(loaded: EngineBuilder, *_: Any) -> Engine:
        slots = loaded.settings.max_batch_size
        capacity = Capacity(slots, 8192, _MAX_SEQ_LEN, slots * _MAX_SEQ_LEN // _BLOCK_SIZE, _BLOCK_SIZE)
        engine = idle_engine(capacity, loaded.model.vocab_size)
        plan, due_at_s = engine.schedule, time.monotonic()

        def plan_when_due() -> Any:
            """A late step is made up for only within the next, as a device with one step queued would."""
            nonlocal due_at_s
            due_at_s = max(due_at_s + step_s, time.monotonic() - step_s)
            time.sleep(max(due_at_s - time.monotonic(), 0))
            return plan()

        engine.schedule = plan_when_due  # type: ignore[method-assign]
        return engine

    EngineBuilder.start = start  # type: ignore[method-assign, assignment]
