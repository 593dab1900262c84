"""A request from sending to its end, however it ends. Both clients and both transports share this."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from steadylm_client._errors import ClientError, Status
from steadylm_client._request import Request
from steadylm_client._results import Reader
from steadylm_client._transport import Transport, transport_for

_STOP_RETRY_S = 0.1
_STOP_TIMEOUT_S = 2.0

Item = TypeVar("Item")
Event: TypeAlias = Item | Exception | None
"""A call delivers its items and then exactly one ending: its error, or None."""


class Call(Generic[Item]):
    """It can be made on any thread, but its methods belong to the event loop."""

    def __init__(self, request: Request, reader: Reader[Item], deliver: Callable[[Event[Item]], None]) -> None:
        self._request, self._reader, self._deliver = request, reader, deliver
        self._cancelled = asyncio.Event()

    def cancel(self) -> None:
        self._cancelled.set()

    async def run(self, transport: Transport, timeout_s: float | None) -> None:
        ending: Exception | None = ClientError(Status.CANCELLED, "the request was cancelled before the server ended it")
        reading = asyncio.create_task(self._read(transport))
        cancelled = asyncio.create_task(self._cancelled.wait())
        try:
            in_time, _ = await asyncio.wait((reading, cancelled), timeout=timeout_s, return_when="FIRST_COMPLETED")
            await self._stop(transport, reading)
            if not in_time:
                ending = ClientError(Status.DEADLINE_EXCEEDED, f"the request took over {timeout_s:g} s (timeout_s)")
            elif reading.done():
                ending = reading.result()
        finally:
            reading.cancel()  # which closes the call
            cancelled.cancel()
            self._deliver(ending)

    async def _read(self, transport: Transport) -> Exception | None:
        try:
            async with contextlib.aclosing(transport.send(self._request)) as responses:
                async for response in responses:
                    for item in self._reader.read(response):
                        self._deliver(item)
        except Exception as error:  # whatever it is, it belongs to the caller and not to the event loop
            return error
        if self._reader.complete:
            return None
        return ClientError(Status.UNAVAILABLE, "the server broke off its answer")

    async def _stop(self, transport: Transport, reading: asyncio.Task[Exception | None]) -> None:
        """Closing the call is not enough: the server learns of that late, and over /infer never.

        A stop that overtakes its request on the way to `llm` does nothing, so it is repeated until the answer ends.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT_S):
                while self._request.stop and not reading.done():
                    with contextlib.suppress(ClientError):
                        async for _ in transport.send(self._request.stop):
                            pass
                    await asyncio.wait([reading], timeout=_STOP_RETRY_S)


class Connection:
    """A transport and the calls in progress on it."""

    def __init__(self, url: str, timeout_s: float | None) -> None:
        if timeout_s is not None and not timeout_s > 0:
            raise ValueError(f"timeout_s must be above 0 or None, not {timeout_s}")
        self._transport, self._timeout_s = transport_for(url), timeout_s
        self._calls: dict[asyncio.Task[None], Call[Any]] = {}

    def start(self, call: Call[Any]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(call.run(self._transport, self._timeout_s))
        self._calls[task] = call
        task.add_done_callback(self._calls.pop)
        return task

    async def close(self) -> None:
        for call in self._calls.values():
            call.cancel()
        try:
            if self._calls:
                await asyncio.wait(self._calls)
        finally:
            await self._transport.close()
