"""How many requests an offline job keeps in flight, and when it sends one again."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import TypeVar

from steadylm.config.settings import Settings
from steadylm.offline.private_server import PrivateServer

MAX_IN_FLIGHT = 4096
_MAX_FAILURES = 3
_FIRST_DELAY_S, _MAX_DELAY_S = 0.05, 2.0
_NOTICE_PERIOD_S = 60

Answer = TypeVar("Answer")


def max_in_flight(settings: Settings) -> int:
    """Twice the batch slots, so that a request is already waiting whenever a slot comes free."""
    slots = settings.max_live_sequences - settings.max_queued_requests
    return min(2 * slots, settings.max_live_sequences, MAX_IN_FLIGHT)


class Verdict(Enum):
    FINAL = auto()
    """The answer belongs to the request: a result, or a refusal of its content."""
    UNAVAILABLE = auto()
    """The server is full or is restarting. That says nothing about the request."""
    FAILED = auto()
    """An internal error, which may be the request's or that of a dying server."""


class Retrier:
    """The launcher limits its restarts and then exits, so waiting for a server that is down comes to an end."""

    def __init__(self, server: PrivateServer, show: Callable[[str], None]) -> None:
        self._server, self._show = server, show
        self._quiet_since_s = time.monotonic()

    async def until_final(self, send: Callable[[], Awaitable[Answer]], judge: Callable[[Answer], Verdict]) -> Answer:
        """An internal error is final once a healthy server has given it three times. Raises `ServerEnded`."""
        num_failures, delay_s = 0, _FIRST_DELAY_S
        for attempt in itertools.count():
            if (verdict := judge(answer := await send())) is Verdict.FINAL:
                break
            await asyncio.sleep(delay_s * random.uniform(0.5, 1))
            delay_s = min(2 * delay_s, _MAX_DELAY_S)
            self._server.check_running()
            if verdict is Verdict.FAILED and await asyncio.to_thread(self._server.is_healthy):
                num_failures += 1
                if num_failures == _MAX_FAILURES:
                    break
            if attempt and time.monotonic() - self._quiet_since_s > _NOTICE_PERIOD_S:
                self._quiet_since_s = time.monotonic()
                self._show(f"Still trying a request that the server has not served: {answer}")
        self._quiet_since_s = time.monotonic()
        return answer
