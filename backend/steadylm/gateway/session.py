"""The gateway's end of a session with `llm`. `protocol/session.py` describes the messages.

A request waits in a `_TokenizerQueue`, and then in the `_Session`. Each of them has one call to Triton in flight, and
sends whatever has gathered meanwhile as the next batch. So the gateway never fills Triton's unbounded queues, and a
request whose client leaves while it waits here costs the server nothing.
"""

import asyncio
import contextlib
import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from steadylm.gateway.triton_client import InputValues, RequestOrigin, TritonClient, to_input_rows
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.fields import check_request_size, input_fields
from steadylm.protocol.request import PromptInputs
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.session import (
    MAX_UNACKNOWLEDGED,
    NO_SESSION,
    SHORT_PROMPTS,
    TOKENIZER_LANES,
    SequenceDelta,
    SessionInputs,
    SessionOutputs,
    Submission,
    TokenizeBatch,
    TokenizedBatch,
    TokenizerLane,
    decode,
    encode,
    tokenizer_lane,
)

_PROMPT_INPUTS = input_fields(PromptInputs).keys()
# A health check waits in Triton behind at most one batch, so these keep a batch to tens of milliseconds.
_MAX_BATCH_REQUESTS, _MAX_BATCH_BYTES, _MAX_BATCH_STOPS = 32, 2**18, 256
_MAX_UNSENT = 8192
DELTAS_PER_TURN = 32
"""Each delta becomes a chunk in the event loop's next turn, and a health check has to wait for a dozen turns."""
_HEARTBEAT_S = 1
"""After this long with nothing to send, a session tells `llm` that it is alive, or closes if it has no requests."""


Result = TypeVar("Result")


class SessionClient:
    """Admits and tokenizes requests, and opens a session whenever there are any."""

    def __init__(self, triton: TritonClient) -> None:
        self._triton = triton
        self._tokenizer_queues = {lane: _TokenizerQueue(triton, lane) for lane in TOKENIZER_LANES}
        self._session: _Session | None = None
        self._num_live: Counter[tuple[str, int | None]] = Counter()  # by user and priority

    async def generate(
        self,
        rows: Sequence[InputValues],
        origin: RequestOrigin,
        on_delta: Callable[[SequenceDelta], None],
        server_info: ServerInfo,
    ) -> None:
        peers = origin.user, rows[0].get("priority")
        if refusal := self.certain_refusal(*peers, server_info):
            raise refusal
        self._num_live[peers] += 1
        try:
            submission = await self._tokenize(rows, origin, server_info.max_prompt_bytes)
            try:
                await self._open_session().run(submission, on_delta)
            except _NotDelivered:
                await self._open_session().run(submission, on_delta)
        finally:
            self._num_live[peers] -= 1
            if not self._num_live[peers]:
                del self._num_live[peers]

    def certain_refusal(self, user: str, priority: int | None, server_info: ServerInfo) -> RequestError | None:
        """If one user's requests of one priority fill the server on their own, `llm` has no room for another."""
        if self._num_live[user, priority] >= server_info.max_sequences > 0:
            return RequestError.queue_full("max_queued_requests", server_info.max_queued_requests)
        return None

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    def _open_session(self) -> "_Session":
        if self._session is None or not self._session.accepts_requests:
            self._session = _Session(self._triton)
        return self._session

    async def _tokenize(self, rows: Sequence[InputValues], origin: RequestOrigin, max_bytes: int) -> Submission:
        input_rows = to_input_rows(rows)
        prompt_rows = [{name: row.pop(name) for name in _PROMPT_INPUTS & row.keys()} for row in input_rows]
        check_request_size(prompt_rows, max_bytes)
        prompt = encode(prompt_rows)
        tokenized = await self._tokenizer_queues[tokenizer_lane(prompt_rows, len(prompt))].tokenize(prompt)
        trace_context = dict(origin.trace_context)
        return Submission(tokenized, input_rows, origin.client_id, trace_context, origin.user)


class _TokenizerQueue:
    """The prompts of one lane that wait for `tokenizer`."""

    def __init__(self, triton: TritonClient, lane: TokenizerLane) -> None:
        self._triton, self._lane = triton, lane
        self._batch_size = _MAX_BATCH_REQUESTS if lane is SHORT_PROMPTS else 1
        self._waiting: OrderedDict[asyncio.Future[bytes], tuple[bytes, float]] = OrderedDict()  # prompt and deadline
        self._sending: asyncio.Task[None] | None = None

    async def tokenize(self, prompt: bytes) -> bytes:
        if len(self._waiting) >= self._lane.max_queued:
            raise self._overloaded()
        result: asyncio.Future[bytes] = asyncio.Future()
        self._waiting[result] = prompt, time.monotonic() + self._lane.max_wait_s
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send_batches())
        try:
            return await result
        finally:
            self._waiting.pop(result, None)

    async def _send_batches(self) -> None:
        while batch := self._take_batch():
            try:
                answer = await self._triton.ask_batch("tokenizer", encode(TokenizeBatch(list(batch.values()))))
                prompts = decode(answer, TokenizedBatch).prompts
                outcomes = [RequestError.from_wire(each.error) if each.error else each.rows for each in prompts]
            except RequestError as error:
                outcomes = [error.copy() for _ in batch]
            for result, outcome in zip(batch, outcomes, strict=True):
                _resolve(result, outcome)

    def _take_batch(self) -> dict[asyncio.Future[bytes], msgspec.Raw]:
        batch: dict[asyncio.Future[bytes], msgspec.Raw] = {}
        while self._waiting and len(batch) < self._batch_size:
            result, (prompt, deadline_s) = self._waiting.popitem(last=False)
            if time.monotonic() > deadline_s:
                _resolve(result, self._overloaded())
            else:
                batch[result] = msgspec.Raw(prompt)
        return batch

    def _overloaded(self) -> RequestError:
        return RequestError.overloaded(f"too many {self._lane.name} are waiting")


@dataclass(slots=True)
class _LiveRequest:
    on_delta: Callable[[SequenceDelta], None]
    ended: asyncio.Future[None]
    is_delivered: bool = False
    """Whether `llm` is known to have the request."""


class _NotDelivered(RequestError):
    """A session has failed before `llm` had this request, so another session may take it."""


class _Session:
    """One long-lived request to `llm`.

    It closes when it has been idle for a second, because Triton can neither unload `llm` nor exit while it is open.
    If Triton is unloading or replacing `llm`, the session's inputs no longer arrive, but its requests still finish.
    """

    def __init__(self, triton: TritonClient) -> None:
        self._triton, self._id = triton, uuid.uuid4().hex
        self.accepts_requests = True
        self._requests: dict[str, _LiveRequest] = {}  # by ticket
        self._unsent: OrderedDict[str, Submission] = OrderedDict()
        self._stops: list[str] = []  # until `llm` has them
        self._num_received = self._num_acknowledged = 0
        self._has_news = asyncio.Event()
        self._sending: asyncio.Task[None] | None = None
        self._reading = asyncio.create_task(self._read_outputs())

    async def run(self, submission: Submission, on_delta: Callable[[SequenceDelta], None]) -> None:
        """Return when the request has ended. Cancelling this coroutine stops the request."""
        if len(self._unsent) >= _MAX_UNSENT:
            raise RequestError.overloaded(f"{_MAX_UNSENT} requests are waiting in the gateway")
        ticket, request = uuid.uuid4().hex, _LiveRequest(on_delta, asyncio.Future())
        self._requests[ticket], self._unsent[ticket] = request, msgspec.structs.replace(submission, ticket=ticket)
        self._has_news.set()
        try:
            await request.ended
        finally:
            del self._requests[ticket]
            if ticket in self._unsent:
                del self._unsent[ticket]
            elif request.ended.cancelled():
                self._stops.append(ticket)
                self._has_news.set()

    async def close(self) -> None:
        """`llm` aborts the requests that are left."""
        self.accepts_requests = False
        self._has_news.set()
        await asyncio.wait([self._reading], timeout=1)

    async def _read_outputs(self) -> None:
        error, opening = (
            RequestError("Triton broke off its answer", ErrorCode.UNAVAILABLE),
            self._take_inputs(opens=True),
        )
        try:
            async for data in self._triton.stream_batches("llm", encode(opening)):
                if self._sending is None:  # the first response says that the session is open
                    self._on_delivered(opening)
                    self._sending = asyncio.create_task(self._send_inputs())
                await self._dispatch(decode(data, SessionOutputs))
        except RequestError as failure:
            error = failure
        finally:
            self._retire(error)
            for request in self._requests.values():
                _resolve(request.ended, error.copy())

    async def _dispatch(self, outputs: SessionOutputs) -> None:
        for count, delta in enumerate(outputs.deltas, 1):
            if request := self._requests.get(delta.ticket):
                request.is_delivered = True
                request.on_delta(delta)
            if count % DELTAS_PER_TURN == 0:
                await asyncio.sleep(0)
        for ticket, error in outputs.ended.items():
            if request := self._requests.get(ticket):
                _resolve(request.ended, RequestError.from_wire(error) if error else None)
        self._num_received += len(outputs.deltas)
        if self._num_received - self._num_acknowledged >= MAX_UNACKNOWLEDGED // 4:
            self._has_news.set()

    async def _send_inputs(self) -> None:
        while True:
            await self._wait_for_news()
            if self._reading.done():
                return
            inputs = self._take_inputs(opens=False)
            try:
                await self._triton.ask_batch("llm", encode(inputs))
            except RequestError as error:
                self._retire(error)
                await self._send_stops_after_retiring()
                return
            self._on_delivered(inputs)
            if inputs.closes:
                return

    async def _wait_for_news(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_S):
                await self._has_news.wait()
        if not self._has_news.is_set() and not self._requests:
            self.accepts_requests = False

    def _retire(self, error: RequestError) -> None:
        """No more inputs can reach `llm`."""
        self.accepts_requests = False
        for request in self._requests.values():
            if not request.is_delivered:
                _resolve(request.ended, _NotDelivered(str(error), error.code, error.field))

    async def _send_stops_after_retiring(self) -> None:
        """If Triton has replaced `llm`, the new process passes stops on to the old one.

        If Triton has unloaded it, only cancelling the whole call stops a request. Without stops, `llm` ends the call.
        """
        while not self._reading.done():
            self._has_news.clear()
            try:
                while stops := self._stops[:_MAX_BATCH_STOPS]:
                    await self._triton.ask_batch("llm", encode(SessionInputs(NO_SESSION, False, False, stops, [], 0)))
                    del self._stops[: len(stops)]
            except RequestError:
                if not self._requests:
                    self._reading.cancel()
            await self._wait_for_news()

    def _take_inputs(self, opens: bool) -> SessionInputs:
        has_more_stops = len(self._stops) > _MAX_BATCH_STOPS
        # Submissions wait for all the stops, which make room for them in the server's queue.
        submissions = self._take_submissions() if self.accepts_requests and not has_more_stops else []
        if not has_more_stops and not self._unsent:
            self._has_news.clear()
        self._num_acknowledged, stops = self._num_received, self._stops[:_MAX_BATCH_STOPS]
        return SessionInputs(self._id, opens, not self.accepts_requests, stops, submissions, self._num_received)

    def _take_submissions(self) -> list[Submission]:
        submissions: list[Submission] = []
        size = 0
        while self._unsent and len(submissions) < _MAX_BATCH_REQUESTS and size < _MAX_BATCH_BYTES:
            _, submission = self._unsent.popitem(last=False)
            submissions.append(submission)
            size += len(submission.tokenized)
        return submissions

    def _on_delivered(self, inputs: SessionInputs) -> None:
        del self._stops[: len(inputs.stops)]
        for submission in inputs.submissions:
            if request := self._requests.get(submission.ticket):
                request.is_delivered = True


def _resolve(future: asyncio.Future[Result], outcome: Result | RequestError) -> None:
    """Does nothing if the request has been cancelled, or has ended already."""
    if future.done():
        return
    if isinstance(outcome, RequestError):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
