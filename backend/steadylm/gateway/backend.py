"""The gateway's state for one served model: its description, its health, and its generations in progress."""

import asyncio
import contextlib
import json
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Generic, TypeVar

from steadylm.gateway.errors import ApiError, from_triton
from steadylm.gateway.generation import GenerateRequest, Generation
from steadylm.gateway.images import read_images
from steadylm.gateway.triton_client import ANONYMOUS, InputValues, OutputValues, RequestOrigin
from steadylm.gateway.upstream import Upstream
from steadylm.protocol.errors import ErrorCode, RefusalReason, RequestError
from steadylm.protocol.fingerprint import Fingerprint
from steadylm.protocol.images import IMAGES
from steadylm.protocol.pooling_request import health_probe
from steadylm.protocol.request import STALLED_READER_S
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.session import encode

_DESCRIBE_TIMEOUT_S, _GENERATE_TIMEOUT_S, _CONTROL_TIMEOUT_S = 5, 30, 15
_STALE_S = 5
_OVERLOAD_LASTS_S = 0.2
_OUTDATED = "the model repository predates the gateway; run `steadylm upgrade` on it"

Result = TypeVar("Result")


class Backend:
    def __init__(self, upstream: Upstream, host: str = "llm") -> None:
        """`host` is the Triton model that runs the engine."""
        self.upstream, self.host = upstream, host
        self._tasks: set[asyncio.Task[Any]] = set()
        self._describe_call, self._generation_probe = (
            SingleFlight(self._describe),
            SingleFlight(self._run_one_step),
        )
        self._described_at_s = self._generated_at_s = self._overloaded_at_s = -math.inf
        self.last_server_info: ServerInfo | None = None
        """It stays while the model is down, so that the model's name is still known."""
        self._is_reachable = False
        self._generations: set[Generation] = set()
        self._num_pooling: Counter[tuple[str, int | None]] = Counter()  # live requests, by user and priority
        self.refusals: Counter[RefusalReason] = Counter()
        """The requests that this gateway has answered with an error status, and has yet to report to `llm`."""
        self.has_stopped = False
        self._closing = asyncio.Event()
        self._track(asyncio.create_task(self._report_periodically()))

    def start(self, request: GenerateRequest, origin: RequestOrigin = ANONYMOUS) -> Generation:
        """The caller must call `abort` on the result once it is done with it."""
        if self.has_stopped:  # nothing would end this generation before the process exits
            raise ApiError.shutting_down()
        generation = Generation(self.upstream, request, origin)
        self._generations.add(generation)
        self._track(generation.task)
        return generation

    def count_refusal(self, reason: RefusalReason) -> None:
        self.refusals[reason] += 1
        if reason is RefusalReason.OVERLOADED:
            self._overloaded_at_s = time.monotonic()

    def is_overloaded(self) -> bool:
        """Whether a request has just been refused for overload."""
        return time.monotonic() - self._overloaded_at_s < _OVERLOAD_LASTS_S

    def certain_refusal(self, user: str, priority: int | None) -> RequestError | None:
        """If one user's requests of one priority fill a pooling model on their own, it has no room for another."""
        if (info := self.last_server_info) and self._num_pooling[user, priority] >= info.max_sequences > 0:
            return RequestError.queue_full("max_queued_requests", info.max_queued_requests)
        return self.upstream.certain_refusal(user, priority)

    @contextlib.contextmanager
    def admit_pooling(self, user: str, priority: int | None) -> Iterator[None]:
        """Counts a request to a pooling model as live, or refuses it before it costs Triton anything."""
        if refusal := self.certain_refusal(user, priority):
            raise from_triton(refusal, {})
        self._num_pooling[user, priority] += 1
        try:
            yield
        finally:
            self._num_pooling[user, priority] -= 1
            if not self._num_pooling[user, priority]:
                del self._num_pooling[user, priority]

    async def with_image_files(self, request: GenerateRequest) -> GenerateRequest:
        """A request must pass through this before `start`."""
        return await read_images(request, await self.server_info()) if IMAGES in request.rows[0] else request

    async def tokenize(self, request: GenerateRequest, output: str) -> OutputValues:
        request = await self.with_image_files(request)
        task = asyncio.create_task(self.upstream.ask("tokenizer", request.rows[0], [output]))
        self._track(task)
        try:
            return await asyncio.shield(task)
        except RequestError as error:
            raise from_triton(error, request.fields) from None

    async def control(self, inputs: InputValues, timeout_s: float | None = _CONTROL_TIMEOUT_S) -> str:
        """Send a control request to `llm`, and return the JSON that it answers."""
        task = asyncio.create_task(self.upstream.ask("llm", inputs))
        self._track(task)
        try:
            answer: str = (await asyncio.wait_for(asyncio.shield(task), timeout_s))["description"][0]
        except TimeoutError:
            raise ApiError(503, f"the model has not answered for {timeout_s} s") from None
        except RequestError as error:
            raise (
                ApiError(503, _OUTDATED) if error.code is ErrorCode.OUTDATED_REPOSITORY else from_triton(error, {})
            ) from None
        return answer

    async def ask_batch(self, message: bytes) -> bytes:
        """Send one message to a pooling model. Raises RequestError. If the caller is cancelled, the call goes on."""
        if self.has_stopped:
            raise ApiError.shutting_down()
        task = asyncio.create_task(self.upstream.ask_batch(message))
        self._track(task)
        return await asyncio.shield(task)

    async def metrics(self) -> str | None:
        try:
            return await self.upstream.metrics()
        except RequestError as error:
            raise from_triton(error, {}) from None

    async def server_info(self) -> ServerInfo:
        """Return the cached copy and refresh it in the background, so that requests do not wait for a second call."""
        if self.last_server_info is None or not self._is_reachable:
            return await self._describe_call.result(_DESCRIBE_TIMEOUT_S)
        if time.monotonic() - self._described_at_s > _STALE_S:
            self._describe_call.start()
        return self.last_server_info

    def start_describing(self) -> asyncio.Task[ServerInfo]:
        return self._describe_call.start()

    async def refresh(self) -> ServerInfo:
        """Ask anew, after a change. A call that is in flight may have been answered before that change."""
        self._describe_call = SingleFlight(self._describe)
        return await self._describe_call.result(_DESCRIBE_TIMEOUT_S)

    async def find_fingerprint(self, digest: str, adapter: str) -> Fingerprint | None:
        """The parts of a response's `system_fingerprint`. None if the server that describes itself has other ones."""
        if known := self.last_server_info and self.last_server_info.find_fingerprint(digest, adapter):
            return known
        try:
            return (await self.refresh()).find_fingerprint(digest, adapter)
        except ApiError:
            return None

    async def check_health(self) -> None:
        """Ask `llm` itself, because Triton 2.51 reports ready even if a model has died."""
        if trouble := (await self._describe_call.result(_DESCRIBE_TIMEOUT_S)).trouble:
            raise ApiError(503, trouble)

    async def check_generation(self) -> None:
        """The probe needs no key, and preempts others in a full server. So a success is reused for a few seconds."""
        if time.monotonic() - self._generated_at_s < _STALE_S:
            await self.check_health()
        else:
            await self._generation_probe.result(_GENERATE_TIMEOUT_S)

    async def reconnect(self, upstream: Upstream) -> None:
        """End every call to the present upstream with 503, and use a new one."""
        old, self.upstream, self._is_reachable = self.upstream, upstream, False
        await old.close()

    def stop(self) -> None:
        """The gateway is shutting down, and the drain is over. Each generation ends with 503 for its client."""
        self.has_stopped = True
        for generation in self._generations:
            generation.task.cancel()

    async def close(self) -> None:
        self.stop()
        self._closing.set()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        await self.upstream.close()

    def _track(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(_raise_if_bug)

    async def _report_periodically(self) -> None:
        """Tell `llm`, which keeps the metrics and the log, what only the gateway can see."""
        while not self._closing.is_set():
            with contextlib.suppress(RequestError):
                await self._report_stalled_readers()
                await self._report_refusals()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), 1)

    async def _report_stalled_readers(self) -> None:
        self._generations = {each for each in self._generations if not each.is_aborted}
        if count := sum(generation.unread_s >= STALLED_READER_S for generation in self._generations):
            await self.upstream.ask("llm", {"stalled_readers": count})

    async def _report_refusals(self) -> None:
        """The counts are kept until `llm` has them, so refusals while it is down are counted once it is back."""
        if reported := self.refusals.copy():
            await self.upstream.ask("llm", {"refused": json.dumps(reported)})
            self.refusals -= reported

    async def _describe(self) -> ServerInfo:
        asked_at_s = time.monotonic()
        try:
            outputs = await self.upstream.ask("llm", {"describe": True})
        except RequestError as error:
            self._is_reachable = False
            raise ApiError(503, _OUTDATED if error.code is ErrorCode.OUTDATED_REPOSITORY else str(error)) from None
        server_info = ServerInfo.from_json(outputs["description"][0])
        if asked_at_s > self._described_at_s:  # `refresh` may have overtaken this call
            self.last_server_info, self._described_at_s, self._is_reachable = server_info, asked_at_s, True
        return server_info

    async def _run_one_step(self) -> None:
        if (task := (await self.server_info()).task) == "generate":
            await self._generate_one_token()
        else:
            try:
                await self.ask_batch(encode(health_probe(task)))
            except RequestError as error:
                raise ApiError(503, str(error)) from None
        self._generated_at_s = time.monotonic()

    async def _generate_one_token(self) -> None:
        generation = self.start(
            GenerateRequest([{"text_input": "Hi", "max_tokens": 1, "priority": 1}], {}),
            RequestOrigin("health_generate"),
        )
        try:
            async for _ in generation:
                pass
        except ApiError as error:
            raise ApiError(503, str(error)) from None
        finally:
            generation.abort()


class SingleFlight(Generic[Result]):
    """Concurrent callers share one call. Health probes need no API key, so a flood of them must cost Triton little."""

    def __init__(self, call: Callable[[], Coroutine[Any, Any, Result]]) -> None:
        self._call = call
        self._task: asyncio.Task[Result] | None = None

    def start(self) -> asyncio.Task[Result]:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._call())
            self._task.add_done_callback(_raise_if_bug)
        return self._task

    async def result(self, timeout_s: float) -> Result:
        done, _ = await asyncio.wait([self.start()], timeout=timeout_s)
        if not done:
            raise ApiError(503, f"the model has not answered for {timeout_s} s")
        return done.pop().result()


def _raise_if_bug(task: asyncio.Task[Any]) -> None:
    """An expected error may have nobody left to await it. Any other exception is a bug, and should reach the log."""
    # Asking a cancelled task for its result also frees its traceback, which would keep the task in a reference cycle.
    with contextlib.suppress(asyncio.CancelledError):
        if task.cancelled() or not isinstance(task.exception(), ApiError | RequestError):
            task.result()
