"""How often a process may be started again."""

import time
from collections import deque


class Restarts:
    def __init__(self, most: int, window_s: float) -> None:
        self._times_s: deque[float] = deque(maxlen=most)
        self._window_s = window_s

    def take(self) -> bool:
        """Count one more. False if the window has no room for it."""
        now_s = time.monotonic()
        if len(self._times_s) == self._times_s.maxlen and now_s - self._times_s[0] < self._window_s:
            return False
        self._times_s.append(now_s)
        return True
