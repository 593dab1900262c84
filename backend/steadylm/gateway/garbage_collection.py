"""Schedules Python's garbage collector, so that it does not pause the streams for long.

Python collects once allocations exceed deallocations by a threshold. Under a steady load that takes long, and by then
the young generations hold the objects of every open stream. For 1,000 streams, that is a pause of 0.25 s.
"""

import gc
import time

_THRESHOLDS = (10_000, 5, 2**30)
"""For bursts between two of our collections. Python never starts a full collection itself."""
_TICKS_PER_COLLECTION = 10
_FEW_CONNECTIONS = 128
_FULL_PERIOD_S, _BUSY_FULL_PERIOD_S = 60, 3600


class GarbageCollector:
    """Collects the young generations every second, which keeps them small. A full collection waits for a lull."""

    def __init__(self) -> None:
        gc.freeze()  # the imported modules need never be scanned
        gc.set_threshold(*_THRESHOLDS)
        self._num_ticks, self._full_at_s = 0, time.monotonic()

    def tick(self, num_connections: int) -> None:
        """Call this about ten times a second."""
        self._num_ticks += 1
        period_s = _FULL_PERIOD_S if num_connections <= _FEW_CONNECTIONS else _BUSY_FULL_PERIOD_S
        if time.monotonic() - self._full_at_s > period_s:
            self._full_at_s = time.monotonic()
            gc.collect()
        elif self._num_ticks % _TICKS_PER_COLLECTION == 0:
            gc.collect(1)
