"""The stand-in engine. A sitecustomize calls `plant` in every process of the server."""

import sys
import time
from typing import Any

STEP_S = 0.02


def plant() -> None:
    """The engine process keeps its real loop, scheduler, runner and messages. Only the model is gone."""
    if "steadylm.engine.process" not in sys.orig_argv:
        return
    from perf.serving.delivery.idle_engine import idle_engine
    from steadylm.engine.builder import EngineBuilder
    from steadylm.engine.engine import Engine
    from steadylm.scheduler.capacity import Capacity

    def start(loaded: EngineBuilder, *_: Any) -> Engine:
        engine = idle_engine(Capacity(loaded.settings.max_batch_size, 8192, 2048, 12000, 32), loaded.model.vocab_size)
        plan, due_at_s = engine.schedule, time.monotonic()

        def plan_when_due() -> Any:
            """A late step is made up for only within the next, as a device with one step queued would."""
            nonlocal due_at_s
            due_at_s = max(due_at_s + STEP_S, time.monotonic() - STEP_S)
            time.sleep(max(due_at_s - time.monotonic(), 0))
            return plan()

        engine.schedule = plan_when_due  # type: ignore[method-assign]
        return engine

    EngineBuilder.start = start  # type: ignore[method-assign, assignment]
