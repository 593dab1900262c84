"""One request to the server, from sending it until it finishes or its client leaves."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from steadylm.gateway.errors import ApiError, from_triton
from steadylm.gateway.request_body import JsonObject
from steadylm.gateway.session import DELTAS_PER_TURN
from steadylm.gateway.triton_client import InputValues, RequestOrigin
from steadylm.gateway.upstream import Upstream
from steadylm.protocol.errors import RequestError
from steadylm.protocol.logprobs import LogprobEntry, decode_logprobs
from steadylm.protocol.outputs import NO_TOKEN, FinishReason
from steadylm.protocol.response import CANCELLED_BY_OPERATOR
from steadylm.protocol.session import SequenceDelta

Logprobs = list[LogprobEntry]

MAX_UNREAD_RESPONSES = 2**14
_OPENAI_FINISH_REASONS = (None, FinishReason.STOP, FinishReason.LENGTH)
_LARGE_OUTPUTS = ("return_token_scores", "return_prompt_scores")
_NOTHING_GENERATED = {
    "text": "",
    "finish_reason": "length",
    "stop_reason": "",
    "num_output_tokens": 0,
    "output_ids": (),
    "token_scores": "",
    "end_token_id": NO_TOKEN,
}


@dataclass(frozen=True)
class GenerateRequest:
    """The ensemble's input tensors for one API request."""

    rows: Sequence[InputValues]
    fields: Mapping[str, str]
    """From a tensor's name to the API field that it came from, for error messages."""
    prompt_logprobs_only: bool = False
    """For `max_tokens=0`. The engine always generates one token, which is then dropped."""
    seed: int | str | list[int | str] | None = None
    """What the response gives as its `seed`."""
    on_delta: Callable[[SequenceDelta], SequenceDelta] | None = None
    """Sees each delta before the reader does, and returns what the reader is to get of it."""
    make_receipt: Callable[[], JsonObject] | None = None


@dataclass(slots=True)
class OutputDelta:
    """What one response adds to one choice."""

    index: int
    text: str
    finish_reason: str | None
    """OpenAI's API has no `repetition` or `timeout`. They become `length`, with our name as the `stop_reason`."""
    stop_reason: str | int | None
    num_tokens: int
    token_ids: list[int]
    logprobs: Logprobs
    prompt_logprobs: Logprobs
    prompt_text: str
    prompt_token_ids: tuple[int, ...] = ()
    end_token_id: int = NO_TOKEN
    """This field and the one above need `return_token_ids`."""

    @property
    def sampled_ids(self) -> list[int]:
        """The new tokens, and then the end token if one was sampled."""
        return self.token_ids if self.end_token_id == NO_TOKEN else [*self.token_ids, self.end_token_id]

    @staticmethod
    def joined(outputs: Sequence["OutputDelta"]) -> "OutputDelta":
        """Merge all the deltas of one choice."""
        return replace(
            outputs[0],
            text="".join(output.text for output in outputs),
            finish_reason=outputs[-1].finish_reason,
            stop_reason=outputs[-1].stop_reason,
            end_token_id=outputs[-1].end_token_id,
            num_tokens=sum(output.num_tokens for output in outputs),
            token_ids=[token for output in outputs for token in output.token_ids],
            logprobs=[score for output in outputs for score in output.logprobs],
        )


class Generation:
    """Iterate over it for the deltas. They are buffered here, however slowly the client reads."""

    def __init__(self, upstream: Upstream, request: GenerateRequest, origin: RequestOrigin) -> None:
        self._origin, self._last_read_at_s = origin, time.monotonic()
        self._upstream, self._request = upstream, request
        self._samples_per_row = request.rows[0].get("num_return_sequences") or 1
        self._unfinished = len(request.rows) * self._samples_per_row
        self._prompt_counts: dict[int, tuple[int, int]] = {}  # by row: the prompt's tokens, and the cached ones
        self._reasoning_counts: dict[int, int] = {}  # by choice
        self.input_tokens = self.cached_tokens = self.output_tokens = self.reasoning_tokens = 0
        self._unread: deque[SequenceDelta | ApiError] = deque()
        self._has_unread = asyncio.Event()
        self.is_aborted = False
        self.seed = request.seed
        self.system_fingerprint: str | None = None
        """Known once the request is accepted, unless the server is of an earlier release."""
        self.task = asyncio.create_task(self._run())

    @property
    def unread_s(self) -> float:
        """How long deltas have waited without the client taking any."""
        return time.monotonic() - self._last_read_at_s if self._unread else 0

    def abort(self) -> None:
        """Stop any work that is left."""
        if self._unfinished and not self.is_aborted:
            self.task.cancel()
        self.is_aborted = True

    async def wait_until_accepted(self) -> None:
        """Wait for the first delta, so that a refusal can still become the HTTP status."""
        await self._has_unread.wait()
        self.system_fingerprint = _check(self._unread[0]).system_fingerprint or None

    def provenance(self) -> JsonObject:
        """The fields with which a client can get the same answer again."""
        return {"system_fingerprint": self.system_fingerprint, "seed": self.seed}

    def receipt_field(self) -> JsonObject:
        """Empty unless the client has asked for a receipt. Every delta must have been read."""
        return {"receipt": self._request.make_receipt()} if self._request.make_receipt else {}

    async def __aiter__(self) -> AsyncIterator[OutputDelta]:
        num_taken = 0
        while self._unfinished:
            num_taken += 1
            if not self._unread:
                await self._has_unread.wait()
                num_taken = 0
            elif num_taken % DELTAS_PER_TURN == 0:
                await asyncio.sleep(0)  # give other requests a turn, as nothing else in this loop may have to wait
            delta, self._last_read_at_s = _check(self._unread.popleft()), time.monotonic()
            if not self._unread:
                self._has_unread.clear()
            output = self._to_output(delta)
            self._unfinished -= output.finish_reason is not None
            yield output

    def _to_output(self, delta: SequenceDelta) -> OutputDelta:
        if self._request.on_delta:
            delta = self._request.on_delta(delta)
        if self._request.prompt_logprobs_only:
            delta = msgspec.structs.replace(delta, **_NOTHING_GENERATED)
        row, counts = delta.batch_index, (delta.num_input_tokens, delta.num_cached_tokens)
        # A prompt counts once, as its first sample found it. Its later samples always hit the cache.
        if row not in self._prompt_counts or counts < self._prompt_counts[row]:
            self._prompt_counts[row] = counts
            self.input_tokens, self.cached_tokens = map(sum, zip(*self._prompt_counts.values(), strict=True))
        self.output_tokens += delta.num_output_tokens
        index = row * self._samples_per_row + delta.sequence_index
        if delta.num_reasoning_tokens:
            self.reasoning_tokens += delta.num_reasoning_tokens - self._reasoning_counts.get(index, 0)
            self._reasoning_counts[index] = delta.num_reasoning_tokens
        finish_reason, stop_reason = (
            delta.finish_reason or None,
            json.loads(delta.stop_reason) if delta.stop_reason else None,
        )
        if finish_reason not in _OPENAI_FINISH_REASONS:
            finish_reason, stop_reason = "length", finish_reason
        return OutputDelta(
            index=index,
            text=delta.text,
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            num_tokens=delta.num_output_tokens,
            token_ids=list(delta.output_ids),
            logprobs=decode_logprobs(delta.token_scores),
            prompt_logprobs=decode_logprobs(delta.prompt_scores),
            prompt_text=delta.prompt_text,
            prompt_token_ids=delta.prompt_token_ids,
            end_token_id=delta.end_token_id,
        )

    async def _run(self) -> None:
        required = {"exclude_input_in_output": True}
        if any(map(self._request.rows[0].get, _LARGE_OUTPUTS)):
            required["stream"] = True  # one huge response would hold up all other requests in `llm`
        # This error is read only if a sequence has not finished.
        ending = ApiError(503, "the answer was broken off, as Triton or the gateway is stopping")
        try:
            await self._upstream.generate([{**row, **required} for row in self._request.rows], self._origin, self._add)
        except RequestError as error:
            ending = from_triton(error, self._request.fields)
        finally:
            self._add(ending)

    def _add(self, item: SequenceDelta | ApiError) -> None:
        if self.is_aborted:
            return
        if not self._unread:
            self._last_read_at_s = time.monotonic()
            self._has_unread.set()
        self._unread.append(item)
        if len(self._unread) > MAX_UNREAD_RESPONSES:
            self.abort()
            cause = f"the stream was given up, as its reader was over {MAX_UNREAD_RESPONSES} chunks behind"
            self._unread = deque([ApiError(408, cause, code="slow_reader")])


def _check(item: SequenceDelta | ApiError) -> SequenceDelta:
    """Raise an error, or the error that a delta amounts to."""
    if isinstance(item, ApiError):
        raise item
    if item.finish_reason == FinishReason.CANCELLED:
        if item.stop_reason == json.dumps(CANCELLED_BY_OPERATOR):  # not 503, which clients retry
            raise ApiError(410, "the server's operator has cancelled this request", code="cancelled")
        raise ApiError(503, "the server is shutting down", after_acceptance=True)
    if item.prompt_scores == "[]":  # the sequence ended before its first token
        raise ApiError(408, "the request ran out of time before its prompt was scored", code="timeout")
    return item
