"""The blocking client. Its calls run on a separate thread, where Ctrl-C cannot interrupt one halfway."""

import asyncio
import queue
import threading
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


class Client:
    """A client of the server at `url`: `grpc://HOST:PORT`, `http://HOST:PORT`, or `HOST:PORT` for gRPC.

    A request that takes over `timeout_s` is cancelled. Any number of threads may share the client. On a server with
    named models, each method's `model` says which one to call.
    """

    def __init__(self, url: str = DEFAULT_URL, *, timeout_s: float | None = None) -> None:
        self._thread = _ConnectionThread(Connection(url, timeout_s))
        weakref.finalize(self, self._thread.close)  # also at exit, so that no request outlives the program

    def generate(self, prompt: Prompt, *, model: str | None = None, **options: Unpack[Options]) -> Result:
        """The whole answer. Ctrl-C cancels the request."""
        with Stream(self, generation(prompt, options, model, stream=False), OutputReader()) as stream:
            return Result(outputs=tuple(stream))

    def stream(self, prompt: Prompt, *, model: str | None = None, **options: Unpack[Options]) -> "Stream":
        """Send the request now, and read its answer as it is generated."""
        return Stream(self, generation(prompt, options, model, stream=True), OutputReader())

    def embed(
        self, texts: str | Iterable[str | Sequence[int]], *, model: str | None = None, **options: Unpack[EmbedOptions]
    ) -> list[Embedding]:
        """An embedding for each text or list of token ids, in order, from one request."""
        with _Answer(self, embedding(texts, options, model), EmbeddingReader()) as answer:
            return list(answer)

    def score(
        self, query: str, documents: str | Iterable[str], *, model: str | None = None, **options: Unpack[ScoreOptions]
    ) -> list[Score]:
        """A reranker's score for each document, in order, from one request."""
        with _Answer(self, scoring(query, documents, options, model), ScoreReader()) as answer:
            return list(answer)

    def close(self) -> None:
        """Cancel the requests in progress and disconnect."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Answer(Generic[Item]):
    """The items that one request yields."""

    def __init__(self, client: Client, request: Request, reader: Reader[Item]) -> None:
        self._client = client  # which would close if nothing held it
        self._inbox = _Inbox[Item]()
        self._call = Call(request, reader, self._inbox.deliver)
        weakref.finalize(self, client._thread.cancel, self._call)
        client._thread.start(self._call)

    def cancel(self) -> None:
        """Return once the server has ended the request. What it had generated can still be read. Thread-safe."""
        self._client._thread.cancel(self._call)
        self._inbox.ended.wait()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        try:
            event = self._inbox.events.get()
        except BaseException:  # Ctrl-C, or whatever else a signal handler raises
            self.cancel()
            raise
        if event is not None and not isinstance(event, Exception):
            return event
        self._inbox.events.put(None)  # an iterator that has ended stays ended
        raise event or StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()


class Stream(_Answer[Output]):
    """The pieces of one answer, from `Client.stream`. Leaving its `with` block cancels the rest."""


class _Inbox(Generic[Item]):
    """Holds a stream's events. It is separate from `Stream`, so that a running call does not keep an abandoned stream
    alive.
    """

    def __init__(self) -> None:
        self.events: queue.Queue[Event[Item]] = queue.Queue()
        self.ended = threading.Event()

    def deliver(self, event: Event[Item]) -> None:
        self.events.put(event)
        if event is None or isinstance(event, Exception):
            self.ended.set()


class _ConnectionThread:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._loop = connection, asyncio.new_event_loop()
        self._lock = threading.RLock()  # re-entrant, as a finalizer can run anywhere
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="steadylm_client", daemon=True)
        self._thread.start()

    def start(self, call: Call[Any]) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError("the client is closed")
            self._loop.call_soon_threadsafe(self._connection.start, call)

    def cancel(self, call: Call[Any]) -> None:
        with self._lock:
            if not self._closed:  # closing cancels them all
                self._loop.call_soon_threadsafe(call.cancel)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            self._loop.run_forever()
            self._loop.run_until_complete(self._connection.close())
        finally:
            self._loop.close()
