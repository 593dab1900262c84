"""The asyncio client."""

import asyncio
import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Self, Unpack

from steadylm_client._call import Call, Connection, Event, Item
from steadylm_client._options import EmbedOptions, Options, Prompt, ScoreOptions
from steadylm_client._request import Request, embedding, generation, scoring
from steadylm_client._results import (
    Embedding,
    EmbeddingReader,
    Output,
    OutputReader,
    Reader,
    Result,
    Score,
    ScoreReader,
)
from steadylm_client._transport import DEFAULT_URL


class AsyncClient:
    """`Client` for asyncio. Any number of tasks may share it, on one event loop."""

    def __init__(self, url: str = DEFAULT_URL, *, timeout_s: float | None = None) -> None:
        self._connection = Connection(url, timeout_s)
        self._closed = False

    async def generate(self, prompt: Prompt, *, model: str | None = None, **options: Unpack[Options]) -> Result:
        """The whole answer. Cancelling the task cancels the request."""
        stream = AsyncStream(self, generation(prompt, options, model, stream=False), OutputReader())
        return Result(outputs=tuple([output async for output in stream]))

    def stream(self, prompt: Prompt, *, model: str | None = None, **options: Unpack[Options]) -> "AsyncStream":
        """Send the request now, and read its answer as it is generated."""
        return AsyncStream(self, generation(prompt, options, model, stream=True), OutputReader())

    async def embed(
        self, texts: str | Iterable[str | Sequence[int]], *, model: str | None = None, **options: Unpack[EmbedOptions]
    ) -> list[Embedding]:
        """An embedding for each text or list of token ids, in order, from one request."""
        return [each async for each in _AsyncAnswer(self, embedding(texts, options, model), EmbeddingReader())]

    async def score(
        self, query: str, documents: str | Iterable[str], *, model: str | None = None, **options: Unpack[ScoreOptions]
    ) -> list[Score]:
        """A reranker's score for each document, in order, from one request."""
        return [each async for each in _AsyncAnswer(self, scoring(query, documents, options, model), ScoreReader())]

    async def close(self) -> None:
        """Cancel the requests in progress and disconnect."""
        self._closed = True
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _start(self, call: Call[Any]) -> asyncio.Task[None]:
        if self._closed:
            raise RuntimeError("the client is closed")
        return self._connection.start(call)


class _AsyncAnswer(Generic[Item]):
    """The items that one request yields."""

    def __init__(self, client: AsyncClient, request: Request, reader: Reader[Item]) -> None:
        self._events: asyncio.Queue[Event[Item]] = asyncio.Queue()
        self._call = Call(request, reader, self._events.put_nowait)
        self._task = client._start(self._call)
        weakref.finalize(self, _abandon, self._task.get_loop(), self._call)

    async def cancel(self) -> None:
        """Return once the server has ended the request. What it had generated can still be read."""
        self._call.cancel()
        await asyncio.wait([self._task])

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        try:
            event = await self._events.get()
        except asyncio.CancelledError:
            await self.cancel()
            raise
        if event is not None and not isinstance(event, Exception):
            return event
        self._events.put_nowait(None)  # an iterator that has ended stays ended
        raise event or StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.cancel()


class AsyncStream(_AsyncAnswer[Output]):
    """The pieces of one answer, from `AsyncClient.stream`. Leaving its `async with` block cancels the rest."""


def _abandon(loop: asyncio.AbstractEventLoop, call: Call[Any]) -> None:
    """The garbage collector may call this on any thread, and after the loop has closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(call.cancel)
