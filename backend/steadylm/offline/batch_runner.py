"""Sends a batch's requests to the gateway, many at a time, and hands over their outcomes in the input's order."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import aiohttp

from steadylm.offline.batch_input import BadLine, BatchRequest
from steadylm.offline.batch_output import Outcome
from steadylm.offline.retry import Retrier, Verdict

MAX_HELD_BYTES = 64 * 2**20
"""No new line starts while the requests in flight, and the outcomes that wait for an earlier line, are this large."""
_OVERHEAD_BYTES = 1024  # of the objects that hold a line
_RETRIED_STATUSES = (410, 429, 503)  # 410 is for a request that a stopping server has cancelled


class _Response(NamedTuple):
    status: int | None
    """None if the connection broke."""
    body: bytes

    def __str__(self) -> str:
        return self.body.decode(errors="replace")

    def verdict(self) -> Verdict:
        if self.status is None or self.status in _RETRIED_STATUSES:
            return Verdict.UNAVAILABLE
        return Verdict.FAILED if self.status >= 500 else Verdict.FINAL


class BatchRunner:
    """A slow line does not hold up the batch: later lines run, and their outcomes wait for it in memory."""

    def __init__(
        self,
        gateway_address: str,
        retrier: Retrier,
        max_in_flight: int,
        write: Callable[[Outcome], None],
        count_finished: Callable[[], object],
    ) -> None:
        self._url, self._retrier, self._max_in_flight = f"http://{gateway_address}", retrier, max_in_flight
        self._write, self._count_finished = write, count_finished
        self._unwritten: deque[asyncio.Task[Outcome]] = deque()
        self._finished: asyncio.Queue[asyncio.Task[Outcome]] = asyncio.Queue()
        self._num_in_flight = self._held_bytes = 0

    async def run(self, lines: Iterable[BatchRequest | BadLine]) -> None:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
        async with aiohttp.ClientSession(self._url, connector=connector, timeout=timeout) as session:
            try:
                for line in lines:
                    while self._num_in_flight and not self._has_room():
                        await self._take_finished()
                    self._start(session, line)
                while self._num_in_flight:
                    await self._take_finished()
            finally:
                for task in self._unwritten:
                    task.cancel()
                await asyncio.gather(*self._unwritten, return_exceptions=True)

    def _has_room(self) -> bool:
        return self._num_in_flight < self._max_in_flight and self._held_bytes < MAX_HELD_BYTES

    def _start(self, session: aiohttp.ClientSession, line: BatchRequest | BadLine) -> None:
        request_bytes = len(line.body) if isinstance(line, BatchRequest) else 0

        async def answer() -> Outcome:
            outcome = await self._answer(session, line)
            self._held_bytes += _size(outcome) - request_bytes
            return outcome

        self._held_bytes += request_bytes
        self._num_in_flight += 1
        self._unwritten.append(task := asyncio.create_task(answer()))
        task.add_done_callback(self._finished.put_nowait)

    async def _take_finished(self) -> None:
        (await self._finished.get()).result()  # raises if the server has ended
        self._num_in_flight -= 1
        self._count_finished()
        while self._unwritten and self._unwritten[0].done():
            outcome = self._unwritten.popleft().result()
            self._held_bytes -= _size(outcome)
            self._write(outcome)

    async def _answer(self, session: aiohttp.ClientSession, line: BatchRequest | BadLine) -> Outcome:
        if isinstance(line, BadLine):
            return Outcome(line.custom_id, error=_error(line, line.code, line.message))
        status, body = await self._retrier.until_final(partial(_post, session, line), _Response.verdict)
        if status == 200:
            return Outcome(line.custom_id, status, body)
        refusal = json.loads(body)["error"]
        error = _error(line, refusal["code"] or refusal["type"], refusal["message"])
        return Outcome(line.custom_id, status, body, error)


async def _post(session: aiohttp.ClientSession, request: BatchRequest) -> _Response:
    try:
        async with session.post(request.url, data=aiohttp.BytesPayload(request.body)) as response:
            return _Response(response.status, await response.read())
    except aiohttp.ClientError as error:
        return _Response(None, repr(error).encode())


def _error(line: BatchRequest | BadLine, code: str, message: str) -> dict[str, str]:
    return {"code": code, "message": f"Line {line.line_number}: {message}"}


def _size(outcome: Outcome) -> int:
    return len(outcome.body) + len(outcome.custom_id or "") + _OVERHEAD_BYTES
