"""`steadylm.LLM`: a private server, and calls that take any number of inputs and return their results in order."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import numbers
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from tqdm import tqdm

from steadylm.config.settings import Settings
from steadylm.config.sources import RawSetting, environment_source, resolve_settings
from steadylm.config.yaml_file import parsed_yaml_source
from steadylm.offline.private_server import PrivateServer, ServerEnded, offline_settings
from steadylm.offline.retry import Retrier, Verdict, max_in_flight
from steadylm.system.errors import short_repr
from steadylm_client import (
    AsyncClient,
    ClientError,
    Embedding,
    EmbedOptions,
    Message,
    Options,
    Prompt,
    Result,
    Score,
    ScoreOptions,
    Status,
)

_TEXTS_PER_REQUEST = 32
_BAR_DELAY_S, _CLOSE_TIMEOUT_S = 2, 3
_VERDICTS = {Status.UNAVAILABLE: Verdict.UNAVAILABLE, Status.INTERNAL: Verdict.FAILED, Status.CANCELLED: Verdict.FAILED}

Item = TypeVar("Item")
_Send = Callable[[list[Any]], Awaitable[list[Item]]]
Texts = str | Sequence[int] | Iterable[str | Sequence[int]]
Prompts = Prompt | Iterable[Prompt]
Conversations = Sequence[Message] | Iterable[Sequence[Message]]


class LLM:
    """Starts a server of `model` with the settings of `steadylm serve`, or raises `SetupError` with the cause.

    The server stops on `close()`, at the end of a `with` block, and when this object or its process is gone.
    Threads may share the object.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._settings = _resolve(model, settings)
        self._loop = _event_loop(os.getpid())
        self._server = PrivateServer(self._settings, _show)
        self.url = f"grpc://{self._server.grpc_address}"
        self.openai_url = f"http://{self._server.gateway_address}/v1"
        self._client, self._owner_pid = AsyncClient(self.url), os.getpid()
        self._finalizer = weakref.finalize(self, _close, self._server, self._client, self._loop, self._owner_pid)

    @overload
    def generate(
        self, prompts: Prompts, *, return_exceptions: Literal[False] = False, **options: Unpack[Options]
    ) -> list[Result]: ...

    @overload
    def generate(
        self, prompts: Prompts, *, return_exceptions: bool, **options: Unpack[Options]
    ) -> list[Result | ClientError]: ...

    def generate(self, prompts: Prompts, *, return_exceptions: bool = False, **options: Unpack[Options]) -> list[Any]:
        """A result for each prompt. With `return_exceptions`, a failed prompt's `ClientError` takes its place."""
        options = _reusable({"return_seed": True, "return_system_fingerprint": True, **options})

        async def send(chunk: list[Prompt]) -> list[Result]:
            return [await self._client.generate(chunk[0], **options)]

        return self._map(_Job("prompts", "generate", _listed(prompts), send, 1, return_exceptions))

    @overload
    def chat(
        self, conversations: Conversations, *, return_exceptions: Literal[False] = False, **options: Unpack[Options]
    ) -> list[Result]: ...

    @overload
    def chat(
        self, conversations: Conversations, *, return_exceptions: bool, **options: Unpack[Options]
    ) -> list[Result | ClientError]: ...

    def chat(
        self, conversations: Conversations, *, return_exceptions: bool = False, **options: Unpack[Options]
    ) -> list[Any]:
        """Like `generate`, for lists of messages, which go through the model's chat template."""
        listed = _listed(conversations)
        for each in listed:
            if not (isinstance(each, Sequence) and all(isinstance(message, Mapping) for message in each)):
                example = "[{'role': 'user', 'content': 'Hello'}]"
                raise TypeError(f"a conversation is a list of messages, as in {example}, not {short_repr(each)}")
        return self.generate(listed, return_exceptions=return_exceptions, **options)

    @overload
    def embed(
        self, texts: Texts, *, return_exceptions: Literal[False] = False, **options: Unpack[EmbedOptions]
    ) -> list[Embedding]: ...

    @overload
    def embed(
        self, texts: Texts, *, return_exceptions: bool, **options: Unpack[EmbedOptions]
    ) -> list[Embedding | ClientError]: ...

    def embed(self, texts: Texts, *, return_exceptions: bool = False, **options: Unpack[EmbedOptions]) -> list[Any]:
        """An embedding for each text or list of token ids."""
        send = functools.partial(self._client.embed, **options)
        return self._map(_Job("texts", "embed", _listed(texts), send, self._chunk_size, return_exceptions))

    def score(self, query: str, documents: str | Iterable[str], **options: Unpack[ScoreOptions]) -> list[Score]:
        """A reranker's score for each document, in the documents' order."""
        send = functools.partial(self._client.score, query, **options)
        scores = self._map(_Job("documents", "score", _listed(documents), send, self._chunk_size, False))
        return [dataclasses.replace(score, index=index) for index, score in enumerate(scores)]

    def rerank(
        self, query: str, documents: str | Iterable[str], *, top_n: int | None = None, **options: Unpack[ScoreOptions]
    ) -> list[Score]:
        """Like `score`, with the best document first."""
        if top_n is not None and top_n < 1:
            raise ValueError(f"top_n must be at least 1, not {top_n}")
        return sorted(self.score(query, documents, **options), key=lambda score: -score.value)[:top_n]

    def close(self) -> None:
        """Stop the server, and return once it has gone."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _chunk_size(self) -> int:
        return min(_TEXTS_PER_REQUEST, self._settings.max_batch_size)

    def _map(self, job: "_Job[Any]") -> list[Any]:
        if os.getpid() != self._owner_pid:
            raise RuntimeError("an LLM cannot be used in a forked process; connect to its `url` from a spawned one")
        if not self._finalizer.alive:
            raise RuntimeError("the LLM is closed")
        if job.task != self._server.task:
            problem = f"this model's task is `{self._server.task}`, and the call needs one whose task is `{job.task}`"
            raise ClientError(Status.NOT_FOUND, problem)
        num_workers = max(max_in_flight(self._settings) // job.chunk_size, 1)
        future = asyncio.run_coroutine_threadsafe(job.run(Retrier(self._server, _show), num_workers), self._loop)
        try:
            return future.result()
        except ServerEnded as error:
            raise ClientError(Status.UNAVAILABLE, str(error)) from None
        finally:
            future.cancel()  # on Ctrl-C


class _DelayedBar:
    """Under tqdm's own `delay`, a line of the server's log would draw the bar early, and nothing would end its line."""

    def __init__(self, total: int, task: str, unit: str) -> None:
        self._options: dict[str, Any] = {"total": total, "desc": task, "unit": f" {unit}"}
        self._bar: tqdm[Any] | None = None
        self._num_done = 0
        self._timer = asyncio.get_running_loop().call_later(_BAR_DELAY_S, self._draw)

    def update(self, count: int) -> None:
        self._num_done += count
        if self._bar is not None:
            self._bar.update(count)

    def close(self) -> None:
        self._timer.cancel()
        if self._bar is not None:
            self._bar.close()

    def _draw(self) -> None:
        self._bar = tqdm(initial=self._num_done, **self._options)


@dataclasses.dataclass
class _Job(Generic[Item]):
    """One call's inputs, which a fixed number of workers send in chunks."""

    argument: str
    task: str
    inputs: list[Any]
    send: _Send[Item]
    chunk_size: int
    return_exceptions: bool

    async def run(self, retrier: Retrier, num_workers: int) -> list[Item | ClientError]:
        results: list[Any] = [None] * len(self.inputs)
        starts = iter(range(0, len(self.inputs), self.chunk_size))

        async def work() -> None:
            for start in starts:
                answers = await self._answer(retrier, start, self.inputs[start : start + self.chunk_size])
                results[start : start + len(answers)] = answers
                bar.update(len(answers))

        with contextlib.closing(_DelayedBar(len(self.inputs), self.task, self.argument)) as bar:
            try:
                async with asyncio.TaskGroup() as workers:  # the first error cancels the other requests
                    for _ in range(min(num_workers, len(self.inputs))):
                        workers.create_task(work())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return results

    async def _answer(self, retrier: Retrier, start: int, chunk: list[Any]) -> Sequence[Item | ClientError]:
        answer = await retrier.until_final(functools.partial(self._attempt, chunk), _judge)
        if not isinstance(answer, ClientError):
            return answer
        if len(chunk) > 1:  # find the inputs that are at fault
            return [(await self._answer(retrier, start + offset, [each]))[0] for offset, each in enumerate(chunk)]
        error = ClientError(answer.status, f"{self.argument}[{start}]: {answer.message}")
        if not self.return_exceptions:
            raise error
        return [error]

    async def _attempt(self, chunk: list[Any]) -> list[Item] | ClientError:
        try:
            return await self.send(chunk)
        except ClientError as error:
            return error


def _judge(answer: list[Any] | ClientError) -> Verdict:
    if isinstance(answer, ClientError):
        return _VERDICTS.get(answer.status, Verdict.FINAL)
    if isinstance(answer[0], Result) and any(output.finish_reason == "cancelled" for output in answer[0].outputs):
        return Verdict.FAILED  # as by a server that is stopping
    return Verdict.FINAL


def _listed(inputs: Any) -> list[Any]:
    """One text, one list of token ids or one conversation becomes a list of one input."""
    if isinstance(inputs, str | bytes | Mapping):
        return [inputs]
    items = list(inputs)
    return [items] if items and isinstance(items[0], numbers.Integral | Mapping) else items


def _reusable(option: Any) -> Any:
    """Every prompt's request reads the options, so an iterator among them would reach only the first."""
    if isinstance(option, dict):
        return {name: _reusable(value) for name, value in option.items()}
    if isinstance(option, Iterator | list | tuple):
        return [_reusable(item) for item in option]
    return option


def _resolve(model: str | os.PathLike[str], keywords: Mapping[str, Any]) -> Settings:
    """The keywords are read as the keys of a YAML file are, and override the variables."""
    source = parsed_yaml_source(json.loads(json.dumps(keywords, default=_plain)), "LLM()")
    if not (name := os.fspath(model)).strip():
        source.refusals.append("model is empty; give a hub name or a folder.")
    source.given = [
        RawSetting("model", name, "model"),
        *(dataclasses.replace(raw, location="") for raw in source.given),
    ]
    resolved = resolve_settings(environment_source(os.environ), source)
    for notice in resolved.notices:
        _show(notice)
    return offline_settings(resolved)


def _plain(value: object) -> object:
    """For paths, NumPy's numbers and torch's data types. The setting's own type refuses what makes no sense."""
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value).removeprefix("torch.")


def _show(line: str) -> None:
    tqdm.write(line, file=sys.stderr)


def _close(server: PrivateServer, client: AsyncClient, loop: asyncio.AbstractEventLoop, owner_pid: int) -> None:
    """The garbage collector may call this on any thread, even the event loop's, so the wait has a limit."""
    if os.getpid() == owner_pid:
        try:
            closing = asyncio.run_coroutine_threadsafe(client.close(), loop)
            concurrent.futures.wait([closing], timeout=_CLOSE_TIMEOUT_S)
        finally:
            server.close()


_loops: dict[int, asyncio.AbstractEventLoop] = {}
_loops_lock = threading.Lock()


def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """It has its own thread, because a notebook's is running a loop already. All `LLM`s of a process share it, because
    gRPC logs errors if several loops use it.
    """
    with _loops_lock:
        if pid not in _loops:
            _loops[pid] = asyncio.new_event_loop()
            threading.Thread(target=_loops[pid].run_forever, name="steadylm.LLM", daemon=True).start()
        return _loops[pid]
