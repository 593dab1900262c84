"""The gateway's end of a session with `llm`. `protocol/session.py` describes the messages.

A request waits in a `_TokenizerQueue`, and then in the `_Session`. Each of them has one call to Triton in flight, and
sends whatever has gathered meanwhile as the next batch. So the gateway never fills Triton's unbounded queues, and a
request whose client leaves while it waits here costs the server nothing.
"""

import asyncio
import contextlib
import itertools
import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from steadylm.gateway.triton_client import InputValues, RequestOrigin, TritonClient, to_input_rows
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.fields import check_request_size, input_fields
from steadylm.protocol.request import PromptInputs
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.session import (
    MAX_UNACKNOWLEDGED,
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
_DELTAS_PER_TURN = 32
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
        # If requests like this one fill the server on their own, `llm` is sure to refuse it, so it is not tokenized.
        peers = origin.user, rows[0].get("priority")
        if self._num_live[peers] >= server_info.max_sequences:
            raise RequestError.queue_full("max_queued_requests", server_info.max_queued_requests)
        self._num_live[peers] += 1
        try:
            submission = await self._tokenize(rows, origin, server_info.max_prompt_bytes)
            if self._session is None or self._session.is_closed:
                self._session = _Session(self._triton)
            await self._session.run(submission, on_delta)
        finally:
            self._num_live[peers] -= 1
            if not self._num_live[peers]:
                del self._num_live[peers]

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    async def _tokenize(self, rows: Sequence[InputValues], origin: RequestOrigin, max_bytes: int) -> Submission:
        input_rows = to_input_rows(rows)
        prompt_rows = [{name: row.pop(name) for name in _PROMPT_INPUTS & row.keys()} for row in input_rows]
        check_request_size(prompt_rows, max_bytes)
        prompt = encode(prompt_rows)
        tokenized = await self._tokenizer_queues[tokenizer_lane(prompt_rows, len(prompt))].tokenize(prompt)
        trace_context = dict(origin.trace_context)
        return Submission(uuid.uuid4().hex, tokenized, input_rows, origin.client_id, trace_context, origin.user)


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


class _LiveRequest(NamedTuple):
    on_delta: Callable[[SequenceDelta], None]
    ended: asyncio.Future[None]


class _Session:
    """One long-lived request to `llm`.

    It closes when it has been idle for a second, because Triton can neither unload `llm` nor exit while it is open.
    """

    def __init__(self, triton: TritonClient) -> None:
        self._triton, self._id = triton, uuid.uuid4().hex
        self.is_closed = False
        self._requests: dict[str, _LiveRequest] = {}  # by ticket
        self._unsent: OrderedDict[str, Submission] = OrderedDict()
        self._stops: list[str] = []
        self._num_received = self._num_acknowledged = 0
        self._is_open, self._has_news = asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._run())

    async def run(self, submission: Submission, on_delta: Callable[[SequenceDelta], None]) -> None:
        """Return when the request has ended. Cancelling this coroutine stops the request."""
        if len(self._unsent) >= _MAX_UNSENT:
            raise RequestError.overloaded(f"{_MAX_UNSENT} requests are waiting in the gateway")
        ticket, request = submission.ticket, _LiveRequest(on_delta, asyncio.Future())
        self._requests[ticket], self._unsent[ticket] = request, submission
        self._has_news.set()
        try:
            await request.ended
        finally:
            del self._requests[ticket]
            was_sent = self._unsent.pop(ticket, None) is None
            if was_sent and request.ended.cancelled():
                self._stops.append(ticket)
                self._has_news.set()

    async def close(self) -> None:
        """`llm` aborts the requests that are left."""
        self.is_closed = True
        self._has_news.set()
        await asyncio.wait([self._task], timeout=1)

    async def _run(self) -> None:
        """If either direction fails, the other is cancelled, and every request gets the error."""
        error = RequestError("the gateway's session with the model has ended", ErrorCode.UNAVAILABLE)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._read_outputs())
                tasks.create_task(self._send_inputs())
        except* RequestError as failures:
            first = failures.exceptions[0]
            error = first if isinstance(first, RequestError) else error
        finally:
            self.is_closed = True
            for request in self._requests.values():
                _resolve(request.ended, error.copy())

    async def _read_outputs(self) -> None:
        async for data in self._triton.stream_batches("llm", self._take_inputs(opens=True)):
            self._is_open.set()
            outputs = decode(data, SessionOutputs)
            for count, delta in enumerate(outputs.deltas, 1):
                if request := self._requests.get(delta.ticket):
                    request.on_delta(delta)
                if count % _DELTAS_PER_TURN == 0:
                    await asyncio.sleep(0)
            for ticket, error in outputs.ended.items():
                if request := self._requests.get(ticket):
                    _resolve(request.ended, RequestError.from_wire(error) if error else None)
            self._num_received += len(outputs.deltas)
            if self._num_received - self._num_acknowledged >= MAX_UNACKNOWLEDGED // 4:
                self._has_news.set()
        if not self.is_closed:
            raise RequestError("Triton broke off its answer", ErrorCode.UNAVAILABLE)

    async def _send_inputs(self) -> None:
        await self._is_open.wait()
        has_sent_close = False
        while not has_sent_close:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_S):
                    await self._has_news.wait()
            if not self._has_news.is_set() and not self._requests:
                self.is_closed = True
            has_sent_close = self.is_closed
            await self._triton.ask_batch("llm", self._take_inputs(opens=False))

    def _take_inputs(self, opens: bool) -> bytes:
        stops, self._stops = self._stops[:_MAX_BATCH_STOPS], self._stops[_MAX_BATCH_STOPS:]
        # Submissions wait for all the stops, which make room for them in the server's queue.
        submissions = [] if self._stops or self.is_closed else self._take_submissions()
        if not self._stops and not self._unsent:
            self._has_news.clear()
        self._num_acknowledged = self._num_received
        return encode(SessionInputs(self._id, opens, self.is_closed, stops, submissions, self._num_received))

    def _take_submissions(self) -> list[Submission]:
        submissions, size = [], 0
        for ticket in list(itertools.islice(self._unsent, _MAX_BATCH_REQUESTS)):
            if size >= _MAX_BATCH_BYTES:
                break
            submissions.append(self._unsent.pop(ticket))
            size += len(submissions[-1].tokenized)
        return submissions


def _resolve(future: asyncio.Future[Result], outcome: Result | RequestError) -> None:
    """Does nothing if the request has been cancelled, or has ended already."""
    if future.done():
        return
    if isinstance(outcome, RequestError):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
