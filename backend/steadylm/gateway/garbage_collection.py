"""Schedules Python's garbage collector, so that it does not pause the streams for long.

Python collects once allocations exceed deallocations by a threshold. Under a steady load that takes long, and by then
the young generations hold the objects of every open stream. For 1,000 streams, that is a pause of 0.25 s.
"""

import gc
import time

_THRESHOLDS = (10_000, 5, 2**30)
"""When Python collects by itself, for each of its three generations.

The first two still apply if a burst of requests allocates much between two of our collections. The third is out of
reach, so a full collection happens only when `tick` chooses one.
"""
_TICKS_PER_COLLECTION = 10
_FEW_CONNECTIONS = 128
_FULL_PERIOD_S, _BUSY_FULL_PERIOD_S = 60, 3600


class GarbageCollector:
    """Collects the young generations every second, which keeps them small. A full collection waits for a lull."""

    def __init__(self) -> None:
        gc.freeze()  # the imported modules need never be scanned
        gc.set_threshold(*_THRESHOLDS)
        self._full_at_s = time.monotonic()

    def tick(self, tick_number: int, num_connections: int) -> None:
        """Call this about ten times a second, with consecutive numbers."""
        period_s = _FULL_PERIOD_S if num_connections <= _FEW_CONNECTIONS else _BUSY_FULL_PERIOD_S
        if time.monotonic() - self._full_at_s > period_s:
            self._full_at_s = time.monotonic()
            gc.collect()
        elif tick_number % _TICKS_PER_COLLECTION == 0:
            gc.collect(1)
