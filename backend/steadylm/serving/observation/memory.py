"""The memory of the engine, `llm` and Triton together, over the last hour."""

import os
from collections import deque
from collections.abc import Callable

from steadylm.core.host import resident_bytes
from steadylm.engine.protocol import Ready
from steadylm.serving.observation.statistics import Trend, memory_trend

_PERIOD_S, _SPAN_S = 5, 3600


class Memory:
    def __init__(self, ready: Ready, engine_bytes: Callable[[], int]) -> None:
        self._read_engine = engine_bytes
        # On a CPU, blocks become resident as they are first used, which looks just like a leak.
        self._block_bytes = 0 if ready.gpu_bytes else ready.pool_bytes / ready.capacity.num_blocks
        self._readings: deque[float] = deque(maxlen=_SPAN_S // _PERIOD_S)
        self._due_at_s = 0.0
        self.engine_bytes = self.total_bytes = 0
        self.trend = Trend()

    def tick(self, now_s: float, touched_blocks: int) -> None:
        if now_s >= self._due_at_s:
            self._due_at_s = now_s + _PERIOD_S
            self.engine_bytes = self._read_engine()
            self.total_bytes = self.engine_bytes + resident_bytes(os.getpid()) + resident_bytes(os.getppid())
            self._readings.append(self.total_bytes - touched_blocks * self._block_bytes)
            self.trend = memory_trend(list(self._readings), _PERIOD_S)

    def start_over(self) -> None:
        self._readings.clear()
        self._due_at_s = 0.0
