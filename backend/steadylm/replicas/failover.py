"""Moves a request from a lost replica to another, which continues from the tokens generated so far."""

import asyncio
import contextlib
import hashlib
import math
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec

from steadylm.gateway.triton_client import InputValues
from steadylm.protocol.errors import ErrorCode, RequestError, Status
from steadylm.protocol.request import random_seed
from steadylm.protocol.session import SequenceDelta
from steadylm.replicas.worker import (
    ReplicaLost,
    ReplicaRequest,
    ReplicaTransport,
    RequestAccepted,
    RequestDeclined,
    RequestFailed,
)
from steadylm.scheduler.prefix_affinity import prefix_keys

_UNSTREAMED_GAP_S = 2.0
"""Replicas stream even a non-streaming request to us, at this interval, so a loss costs about this much work."""
_PROMPT_INPUTS = ("chat_template", "tools", "messages", "text_input")
_SALT_INPUTS = ("cache_salt", "adapter")
_IMAGE_PART = b'{"type":"image"}'
"""As the gateway writes it. Within a message's text, the quotes would be escaped."""
_DIGESTS_PER_IMAGE = 32
"""An image then weighs as much as a kilobyte of text, which has about as many tokens."""


class GenerationProgress:
    """Tracks the tokens that a request has generated, and builds the request that would continue from them."""

    def __init__(self, prompts: Sequence[InputValues]) -> None:
        # A replay cannot be resumed. It is answered in one delta, so that after a loss it simply starts again.
        streaming = {"stream": not prompts[0].get("replay_ids"), "return_output_ids": True}
        gap = {} if prompts[0].get("stream") else {"stream_gap_s": _UNSTREAMED_GAP_S}
        self._prompts = [{**prompt, **streaming, **gap, **_fixed_inputs(prompt)} for prompt in prompts]
        self._samples_per_prompt: int = prompts[0].get("num_return_sequences") or 1
        self._outputs: dict[tuple[int, int], array[int] | None] = {}  # by prompt and sample; None once finished
        self._cached_tokens: dict[int, int] = {}  # by prompt
        self._started_prompts: frozenset[int] = frozenset()  # the prompts that an earlier replica began
        self._unfinished = len(prompts) * self._samples_per_prompt

    def remaining_prompts(self) -> Sequence[InputValues]:
        """Returns the prompts to send now, or an empty list if every sample has finished."""
        self._started_prompts = frozenset(self._cached_tokens)
        if not self._outputs:
            return self._prompts
        return [prompt | self._resumed(index) for index, prompt in enumerate(self._prompts)] if self._unfinished else []

    def record(self, delta: SequenceDelta) -> SequenceDelta:
        """Records a delta, and returns it as the first replica would have sent it."""
        prompt, sample = delta.batch_index, delta.sequence_index
        output = self._outputs.setdefault((prompt, sample), array("i"))
        assert output is not None, "a sample has one last delta"
        output.extend(delta.output_ids)
        if delta.finish_reason:
            self._outputs[prompt, sample] = None
            self._unfinished -= 1
        if prompt in self._started_prompts:
            return msgspec.structs.replace(delta, num_cached_tokens=self._cached_tokens[prompt])
        cached = delta.num_cached_tokens
        self._cached_tokens[prompt] = min(self._cached_tokens.get(prompt, cached), cached)
        return delta

    def _resumed(self, prompt: int) -> dict[str, list[int]]:
        outputs = [self._outputs.get((prompt, sample), ()) for sample in range(self._samples_per_prompt)]
        return {
            "resumed_ids": [token for output in outputs for token in output or ()],
            "resumed_lengths": [-1 if output is None else len(output) for output in outputs],
        }


def _fixed_inputs(prompt: InputValues) -> dict[str, int | str]:
    """Chooses what the request leaves open, which each replica would otherwise choose for itself."""
    fixed: dict[str, int | str] = {}
    if prompt.get("seed") is None:
        fixed["seed"] = random_seed()
    if prompt.get("messages") is not None and prompt.get("template_time") is None:
        fixed["template_time"] = datetime.now().astimezone().isoformat()
    return fixed


def prompt_keys(prompt: InputValues) -> list[bytes]:
    """Hashes the prefixes of the untokenized prompt. That is enough, as a chat's JSON starts as it did a turn ago."""
    text = "".join(prompt.get(name) or "" for name in _PROMPT_INPUTS).encode(errors="replace")
    for image in prompt.get("images") or ():
        text = text.replace(_IMAGE_PART, hashlib.sha256(image).digest() * _DIGESTS_PER_IMAGE, 1)
    salt = repr([prompt.get(name) for name in _SALT_INPUTS]).encode()
    return prefix_keys(text + array("i", prompt.get("input_ids") or ()).tobytes(), salt)


MAX_LOSSES = 2
"""A request that has seen more replicas die may be the cause, so it is not given to another."""
MAX_WAIT_S = 120
"""How long a request waits for a replica to accept it."""
_MIN_WAIT_S = 2  # even past the request's time limit, so that a replica can end it in the usual way
_MIN_BACKOFF_S, _MAX_BACKOFF_S = 0.01, 1


class _Retry(Exception):
    """A replica has declined the request. Another replica, or the same one later, may accept it."""


class Failover:
    def __init__(
        self, replicas: ReplicaTransport, request: ReplicaRequest, on_failover: Callable[[ReplicaRequest, str], None]
    ) -> None:
        """`on_failover` is called, with the cause, for each lost replica that the request survives."""
        self._replicas, self._request, self._on_failover = (
            replicas,
            replace(request, began_at_s=time.time()),
            on_failover,
        )
        self._deadline_s = time.monotonic() + (request.prompts[0].get("time_limit_s") or math.inf)
        self._losses = 0
        self._begin_waiting()

    async def run(
        self, remaining_prompts: Callable[[], Sequence[InputValues]], on_response: Callable[[Any], None]
    ) -> None:
        """`remaining_prompts` returns what is still to be answered, given the responses that `on_response` has had."""
        prompts = remaining_prompts()
        while True:
            try:
                await self._attempt(replace(self._request, prompts=prompts), on_response)
                loss = "it broke off its answer"
            except ReplicaLost as lost:
                loss = str(lost)
            except _Retry as retry:
                await self._back_off(str(retry))
                continue
            if not (prompts := remaining_prompts()):
                return
            self._count_loss(loss)

    async def _attempt(self, request: ReplicaRequest, on_response: Callable[[Any], None]) -> None:
        async with contextlib.aclosing(self._replicas.run(request)) as messages:
            try:
                async with asyncio.timeout(self._wait_until_s - time.monotonic()):
                    first = await anext(messages)
            except TimeoutError:
                raise self._timeout_error() from None
            except ReplicaLost as lost:  # before it had the request
                raise _Retry(str(lost)) from None
            assert isinstance(first, RequestAccepted | RequestDeclined)
            self._request = replace(self._request, tried_replicas=self._request.tried_replicas | {first.replica})
            if isinstance(first, RequestDeclined):
                raise _Retry(first.cause)
            async for message in messages:
                if isinstance(message, RequestFailed):
                    raise self._translate_error(message.error)
                assert isinstance(message, list)
                if not self._request.failover_key:
                    self._request = replace(self._request, failover_key=first.failover_key)
                for response in message:
                    on_response(response)

    def _translate_error(self, error: RequestError) -> Exception:
        """A full queue refuses a new request at once, but a request that is under way waits for room."""
        if error.code is ErrorCode.OVERLOADED:
            return _Retry(str(error)) if self._losses else error
        is_down = error.code.status is Status.UNAVAILABLE or error.code is ErrorCode.SERVER_FAILED
        return ReplicaLost("its Triton has stopped") if is_down else error

    def _count_loss(self, loss: str) -> None:
        self._losses += 1
        if self._losses > MAX_LOSSES:
            cause = f"{self._losses} replicas were lost while they ran this request, so it is not given to another"
            raise RequestError(cause, ErrorCode.INTERNAL)
        self._on_failover(self._request, loss)
        self._begin_waiting()

    def _begin_waiting(self) -> None:
        now_s = time.monotonic()
        self._max_wait_s = min(MAX_WAIT_S, max(self._deadline_s - now_s, _MIN_WAIT_S))
        self._wait_until_s, self._backoff_s, self._last_refusal = now_s + self._max_wait_s, _MIN_BACKOFF_S, ""

    async def _back_off(self, refusal: str) -> None:
        self._last_refusal = refusal
        if time.monotonic() + self._backoff_s >= self._wait_until_s:
            raise self._timeout_error()
        await asyncio.sleep(self._backoff_s)
        self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_S)

    def _timeout_error(self) -> RequestError:
        what = (
            "this request's replica was lost, and no other took it" if self._losses else "no replica took this request"
        )
        why = f" (the last that was asked: {self._last_refusal})" if self._last_refusal else ""
        return RequestError(f"{what} within {self._max_wait_s:.0f} s{why}", ErrorCode.UNAVAILABLE)
