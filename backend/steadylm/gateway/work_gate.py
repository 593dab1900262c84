"""Keeps each turn of the event loop short, however many clients arrive or leave at once.

A health check takes about a dozen turns, and asyncio runs everything that is ready in each of them. Starting a request
costs about a millisecond, so 5,000 that start together would make one turn last for seconds.

While the server is overloaded, the gate also gathers new requests for a moment. Many clients send a request's headers
and its body apart, and the `LoadShedder` needs both. It also costs less to refuse several requests in one turn.
"""

import asyncio
from collections import deque
from collections.abc import Callable

_STOPS_PER_TURN, _STARTS_PER_TURN = 8, 2
_GATHER_S = 0.02


class WorkGate:
    """Runs a few callbacks in each turn. Stops have a queue of their own, so that they never wait behind starts.

    A connection has at most one callback in each queue, so the limit on connections bounds both.
    """

    def __init__(self, is_overloaded: Callable[[], bool]) -> None:
        self._loop, self._is_overloaded = asyncio.get_running_loop(), is_overloaded
        self._stops: deque[Callable[[], None]] = deque()
        self._starts: deque[Callable[[], None]] = deque()
        self._gathered: list[Callable[[], None]] = []  # starts that have yet to join their queue
        self._is_scheduled = False

    def queue_start(self, callback: Callable[[], None]) -> None:
        self._starts.append(callback)
        self._schedule()

    def queue_new_request(self, callback: Callable[[], None]) -> None:
        """Like `queue_start`, for the first bytes of a request. Only those are gathered."""
        self._gathered.append(callback)
        if len(self._gathered) > 1:
            return  # the timer is running
        if self._is_overloaded():
            self._loop.call_later(_GATHER_S, self._queue_gathered)
        else:
            self._queue_gathered()

    def queue_stop(self, callback: Callable[[], None]) -> None:
        self._stops.append(callback)
        self._schedule()

    def _queue_gathered(self) -> None:
        self._starts += self._gathered
        self._gathered.clear()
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
