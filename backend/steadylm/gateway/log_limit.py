"""Keeps clients from filling the log through the messages of uvicorn and asyncio."""

import logging
import time
from collections import Counter
from collections.abc import Callable

_LINES_PER_WINDOW, _WINDOW_S = 10, 60


class RateLimitFilter(logging.Filter):
    """Each level has its own allowance, so that warnings about bad requests cannot hide a traceback."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock, self._window_began_s = clock, clock()
        self._passed: Counter[int] = Counter()
        self._dropped = 0

    def filter(self, record: logging.LogRecord) -> bool:
        if self._clock() - self._window_began_s >= _WINDOW_S:
            self._window_began_s = self._clock()
            self._passed.clear()
        if self._passed[record.levelno] >= _LINES_PER_WINDOW:
            self._dropped += 1
            return False
        self._passed[record.levelno] += 1
        if self._dropped:
            record.msg, record.args = f"({self._dropped} earlier messages were left out.) {record.getMessage()}", ()
            self._dropped = 0
        return True
