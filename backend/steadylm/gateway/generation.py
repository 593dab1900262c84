"""One request to the ensemble, from sending it until it finishes or its client leaves."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from steadylm.gateway.errors import ApiError, from_triton
from steadylm.gateway.triton_client import InputValues, OutputValues, RequestOrigin, Upstream
from steadylm.protocol.errors import RequestError
from steadylm.protocol.logprobs import LogprobEntry, decode_logprobs
from steadylm.protocol.outputs import FinishReason
from steadylm.protocol.response import CANCELLED_BY_OPERATOR

Logprobs = list[LogprobEntry]

MAX_UNREAD_RESPONSES = 2**14
_NOTHING_GENERATED = {
    "text_output": "",
    "finish_reason": "length",
    "stop_reason": "null",
    "num_output_tokens": 0,
    "token_scores": "[]",
}


@dataclass(frozen=True)
class GenerateRequest:
    """The ensemble's input tensors for one API request."""

    rows: Sequence[InputValues]
    fields: Mapping[str, str]
    """From a tensor's name to the API field that it came from, for error messages."""
    prompt_logprobs_only: bool = False
    """For `max_tokens=0`. The engine always generates one token, which is then dropped."""


@dataclass(frozen=True)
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

    @staticmethod
    def joined(outputs: Sequence["OutputDelta"]) -> "OutputDelta":
        """Merge all the deltas of one choice."""
        return replace(
            outputs[0],
            text="".join(output.text for output in outputs),
            finish_reason=outputs[-1].finish_reason,
            stop_reason=outputs[-1].stop_reason,
            num_tokens=sum(output.num_tokens for output in outputs),
            token_ids=[token for output in outputs for token in output.token_ids],
            logprobs=[score for output in outputs for score in output.logprobs],
        )


class Generation:
    """Iterate over it for the deltas. A separate task reads Triton's responses, however slowly the client reads."""

    def __init__(self, upstream: Upstream, request: GenerateRequest, origin: RequestOrigin) -> None:
        self._origin, self._last_read_at_s = origin, time.monotonic()
        self._upstream, self._request = upstream, request
        self._samples_per_row = request.rows[0].get("num_return_sequences") or 1
        self._unfinished = len(request.rows) * self._samples_per_row
        self._prompt_counts: dict[int, tuple[int, int]] = {}  # by row: the prompt's tokens, and the cached ones
        self.output_tokens = 0
        self._responses: asyncio.Queue[OutputValues | ApiError | None] = asyncio.Queue()
        self._first_response: OutputValues | None = None
        self.is_aborted = False
        self.task = asyncio.create_task(self._read())

    @property
    def input_tokens(self) -> int:
        return sum(tokens for tokens, _ in self._prompt_counts.values())

    @property
    def cached_tokens(self) -> int:
        return sum(cached for _, cached in self._prompt_counts.values())

    @property
    def unread_s(self) -> float:
        """How long responses have waited without the client taking any."""
        return 0 if self._responses.empty() else time.monotonic() - self._last_read_at_s

    def abort(self) -> None:
        """Stop any work that is left."""
        if self._unfinished and not self.is_aborted:
            self.task.cancel()
        self.is_aborted = True

    async def wait_until_accepted(self) -> None:
        """Wait for the first response, so that a refusal can still become the HTTP status."""
        self._first_response = await self._next_response()

    async def __aiter__(self) -> AsyncIterator[OutputDelta]:
        while self._unfinished:
            response = self._first_response or await self._next_response()
            self._first_response = None
            for output in self._to_deltas(response):
                self._unfinished -= output.finish_reason is not None
                yield output
                await asyncio.sleep(0)  # give other requests a turn, as nothing else in this loop may have to wait

    async def _next_response(self) -> OutputValues:
        response = await self._responses.get()
        self._last_read_at_s = time.monotonic()
        if not isinstance(response, dict):
            raise response or ApiError(503, "Triton broke off its answer")
        if FinishReason.CANCELLED in response["finish_reason"]:
            if json.dumps(CANCELLED_BY_OPERATOR) in response["stop_reason"]:  # not 503, which clients retry
                raise ApiError(410, "the server's operator has cancelled this request", code="cancelled")
            raise ApiError(503, "the server is shutting down")
        # Each sample has one JSON string, which is an empty list if the sample ended before its first token.
        if "[]" in response.get("prompt_scores", ()):
            raise ApiError(408, "the request ran out of time before its prompt was scored", code="timeout")
        return response

    def _to_deltas(self, response: OutputValues) -> Iterator[OutputDelta]:
        count = len(response["text_output"])
        for sample in range(count):
            values = {name: column[sample] for name, column in response.items() if name != "output_ids"}
            values |= _NOTHING_GENERATED if self._request.prompt_logprobs_only else {}
            row, reason = values.get("batch_index", 0), values["finish_reason"] or None
            tokens, cached = values["num_input_tokens"], values["num_cached_tokens"]
            # A prompt counts once, as its first sample found it. Its later samples always hit the cache.
            self._prompt_counts[row] = min(self._prompt_counts.get(row, (tokens, cached)), (tokens, cached))
            self.output_tokens += values["num_output_tokens"]
            ids = response.get("output_ids", [])
            start = sample * len(ids) // count  # `output_ids` is flattened, with one padded row for each sample
            is_standard = reason in (None, FinishReason.STOP, FinishReason.LENGTH)
            yield OutputDelta(
                index=row * self._samples_per_row + values.get("sequence_index", 0),
                text=values["text_output"],
                finish_reason=reason if is_standard else "length",
                stop_reason=json.loads(values.get("stop_reason", "null")) if is_standard else reason,
                num_tokens=values["num_output_tokens"],
                token_ids=ids[start : start + values["num_output_tokens"]],
                logprobs=decode_logprobs(values.get("token_scores", "")),
                prompt_logprobs=decode_logprobs(values.get("prompt_scores", "")),
                prompt_text=values.get("prompt_text", ""),
            )

    async def _read(self) -> None:
        required = dict.fromkeys(
            ("return_num_input_tokens", "return_num_output_tokens", "return_stop_reason", "exclude_input_in_output"),
            True,
        )
        # Logprobs are always streamed. One huge response would hold up all other requests inside Triton.
        required |= {"stream": True} if self._request.rows[0].get("return_token_scores") else {}
        try:
            await self._upstream.generate(
                [{**row, **required} for row in self._request.rows], self._origin, self._enqueue
            )
        except RequestError as error:
            self._responses.put_nowait(from_triton(error, self._request.fields))
        finally:
            self._responses.put_nowait(None)

    def _enqueue(self, response: OutputValues) -> None:
        if self.is_aborted:
            return
        if self._responses.empty():
            self._last_read_at_s = time.monotonic()
        self._responses.put_nowait(response)
        if self._responses.qsize() > MAX_UNREAD_RESPONSES:
            self.abort()
            self._responses = asyncio.Queue()
            cause = f"the stream was given up, as its reader was over {MAX_UNREAD_RESPONSES} chunks behind"
            self._responses.put_nowait(ApiError(408, cause, code="slow_reader"))
