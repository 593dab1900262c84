"""Keeps each turn of the event loop short, however many clients arrive or leave at once.

A health check takes about a dozen turns, and asyncio runs everything that is ready in each of them. Starting a request
costs about a millisecond, so 5,000 that start together would make one turn last for seconds.
"""

import asyncio
from collections import deque
from collections.abc import Callable

_STOPS_PER_TURN, _STARTS_PER_TURN = 32, 8


class WorkGate:
    """Runs a few callbacks in each turn. Stops have a queue of their own, so that they never wait behind starts.

    A connection has at most one callback in each queue, so the limit on connections bounds both.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._stops: deque[Callable[[], None]] = deque()
        self._starts: deque[Callable[[], None]] = deque()
        self._is_scheduled = False

    def queue_start(self, callback: Callable[[], None]) -> None:
        self._starts.append(callback)
        self._schedule()

    def queue_stop(self, callback: Callable[[], None]) -> None:
        self._stops.append(callback)
        self._schedule()

    def _schedule(self) -> None:
        if not self._is_scheduled and (self._stops or self._starts):
            self._is_scheduled = True
            self._loop.call_soon(self._run_turn)

    def _run_turn(self) -> None:
        try:
            # The latest stops go first. The earliest requests are the running ones, and if they were stopped first, the
            # engine would start others whose clients have left too.
            for _ in range(min(len(self._stops), _STOPS_PER_TURN)):
                self._stops.pop()()
            for _ in range(min(len(self._starts), _STARTS_PER_TURN)):
                self._starts.popleft()()
        finally:
            self._is_scheduled = False
            self._schedule()
