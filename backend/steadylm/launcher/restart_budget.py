"""Limits how often a failed process is started again."""

import time
from collections import deque


class RestartBudget:
    """Allows at most `max_restarts` within any `window_s` seconds."""

    def __init__(self, max_restarts: int, window_s: float) -> None:
        self._times_s: deque[float] = deque(maxlen=max_restarts)
        self._window_s = window_s

    def take(self) -> bool:
        """Counts one restart. Returns False if that would exceed the budget."""
        now_s = time.monotonic()
        if len(self._times_s) == self._times_s.maxlen and now_s - self._times_s[0] < self._window_s:
            return False
        self._times_s.append(now_s)
        return True
