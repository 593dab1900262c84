"""The one record of a request in the `llm` process: a `RequestState`, with a `SequenceState` for each output."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from steadylm.frontend.pacer import Pacer
from steadylm.protocol.errors import RequestError
from steadylm.protocol.outputs import NO_TOKEN, FinishReason, TokenLogprobs, TokenOutput
from steadylm.protocol.request import ResponseOptions, SequenceRequest
from steadylm.protocol.response import PerfMetrics, Reply, SequenceUpdate, TextSpan
from steadylm.system.errors import short_repr
from steadylm.text.detokenizer import IncrementalDetokenizer
from steadylm.text.reasoning_counter import ReasoningCounter

OutputCheck = Callable[[Sequence[int]], Future[str | None]]
"""Starts to validate a finished output. The result is the `stop_reason` that describes a mismatch, or None."""


class Caller(Protocol):
    """The receiver of a request's replies. Triton does not announce a cancel, so its clients are probed for one."""

    pacer: Pacer
    """Shared by all the callers whose replies take the same route."""
    counts_own_refusals: bool
    """Whether the caller is a gateway. It reports all of its refusals, so they are not counted where they are made."""
    needs_probes: bool
    """False for a caller that sends a stop whenever its client leaves."""
    probed_by_replies: bool
    """Whether sending any reply also detects a cancel, so that a busy stream needs no `probe`."""

    def send(self, reply: Reply) -> None: ...

    def close(self) -> None:
        """End the request without a last reply, because nobody would read it."""

    def probe(self, heartbeat: Reply) -> bool:
        """Return False if the caller is known to have cancelled."""


class SubmitState(IntEnum):
    """How far a sequence has got in its current engine."""

    HELD = 0
    """The engine does not have the sequence: not yet, or no longer."""
    SUBMITTED = 1
    STARTED = 2


@dataclass(slots=True)
class SequenceHistory:
    """What has happened to a sequence in the engine. Only metrics use it, and no answer depends on it."""

    started_at_s: float | None = None
    first_token_at_s: float | None = None
    first_step: int = 0
    last_step: int = 0
    block_size: int = 0
    reused_blocks: int = 0
    prefilled_tokens: int = 0
    """How far the current prefill has got. It starts over after a preemption."""
    preemptions: int = 0
    is_preempted: bool = False
    draft_tokens: int = 0
    accepted_tokens: int = 0

    def on_admitted(self, at_s: float, cached_tokens: int, block_size: int) -> None:
        if self.started_at_s is None:
            self.started_at_s, self.block_size, self.reused_blocks = at_s, block_size, cached_tokens // block_size
        self.prefilled_tokens, self.is_preempted = cached_tokens, False

    def blocks(self, num_tokens: int) -> int:
        """The blocks that so many tokens fill in one block table. Computing it here saves the engine a report."""
        return math.ceil(num_tokens / self.block_size) if self.block_size else 0


@dataclass(eq=False, slots=True)
class SequenceState:
    """One output of one prompt."""

    request: SequenceRequest
    batch_index: int
    detokenizer: IncrementalDetokenizer | None
    """None for a pooling sequence, which generates no text."""
    echoed_ids: tuple[int, ...]
    """The prompt, if the output is to begin with it."""
    charged_tokens: int
    """How much this sequence counts toward `max_queued_tokens`."""
    charged_samples: int = 1
    """The same for `max_queued_requests`. A search's first returned beam also pays for those that are not returned."""
    charged_image_bytes: int = 0
    """The same for `max_queued_image_bytes`. The samples of a prompt share its images, so only the first pays."""
    prompt_tail_ids: tuple[int, ...] = ()
    client_stop_token_ids: Mapping[int, int | str] = field(default_factory=dict)
    """The stop tokens that the client named, each with its `stop_reason`: the id, or the string that spells it."""
    ignores_eos: bool = False
    num_rows: int = 1
    """The number of batch rows in the whole request."""
    returns_token_ids: bool = False
    reasoning_counter: ReasoningCounter | None = None
    check_output: OutputCheck | None = None
    fingerprint_of: Callable[[str], str] | None = None
    """Gives the `system_fingerprint` of the current weights with the adapter of this key. It is called for the first
    response, because a request may be held back for new weights. They cannot change again while it runs."""

    output_ids: list[int] = field(default_factory=list)
    cum_log_prob: float = 0.0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    """These begin with the prompt's second token, because the first has no logprob."""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    end_token: int = NO_TOKEN
    pooled: bytes = b""
    error: str = ""
    """Why the engine has failed the sequence, if it has said."""
    cached_tokens: int | None = None
    """Prompt tokens found in the prefix cache. None until the engine has admitted the sequence."""
    history: SequenceHistory = field(default_factory=SequenceHistory)
    last_token_at_s: float | None = None

    has_responded: bool = False
    num_sent_tokens: int = 0
    unsent_logprobs: list[TokenLogprobs] = field(default_factory=list)
    sent_at_s: float = 0.0

    engine: int = 0
    submit_state: SubmitState = SubmitState.HELD
    num_crashes: int = 0
    """Engines that died while running this sequence. See `poison_detector`."""
    num_tokens_at_crash: int = 0

    # Copies from `request.sampling`, which would be two cache misses away for every token.
    _min_tokens: int = field(init=False)
    _wants_logprobs: bool = field(init=False)

    def __post_init__(self) -> None:
        sampling = self.request.sampling
        self._min_tokens = sampling.min_tokens
        self._wants_logprobs = sampling.return_log_probs or sampling.return_token_scores

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.output_ids)

    @property
    def num_unsent_tokens(self) -> int:
        return len(self.output_ids) - self.num_sent_tokens

    def engine_request(self) -> SequenceRequest:
        """The request with the output so far, from which any engine can continue."""
        return dataclasses.replace(self.request, output_ids=tuple(self.output_ids))

    def resume_after(self, output_ids: Sequence[int]) -> None:
        """Continue an output that another server has sent. Text that it held back is held back here too."""
        assert self.detokenizer is not None
        for token in output_ids:
            self.output_ids.append(token)
            if self.detokenizer.add(token, may_stop=len(self.output_ids) >= self._min_tokens):
                stop_string = short_repr(self.detokenizer.stopped_by)
                raise RequestError.invalid("resumed_ids", f"has the stop word {stop_string}, so it has ended")
        self.detokenizer.take(final=False)
        self._count_reasoning(output_ids)
        self.num_sent_tokens = len(output_ids)

    def append_output(self, output: TokenOutput) -> None:
        _, token, logprob, self.finish_reason, top_logprobs, end_token, self.pooled, self.error = output
        if self.finish_reason:
            self.submit_state = SubmitState.HELD  # the engine has dropped it, so it needs no cancel
        sampled_token = end_token if token == NO_TOKEN else token
        if self._wants_logprobs and sampled_token != NO_TOKEN:
            self.unsent_logprobs.append(TokenLogprobs(sampled_token, logprob, top_logprobs))
        if token == NO_TOKEN:
            self.end_token, self.stop_reason = end_token, self.client_stop_token_ids.get(end_token)
            return
        assert self.detokenizer is not None
        self.cum_log_prob += logprob
        self.output_ids.append(token)
        if self.detokenizer.add(token, len(self.output_ids) >= self._min_tokens):
            self.finish_reason, self.stop_reason = FinishReason.STOP, self.detokenizer.stopped_by

    def take_update(self, perf: PerfMetrics | None) -> SequenceUpdate:
        """Return everything that has not been sent yet, and mark it as sent."""
        sampling, is_first = self.request.sampling, not self.num_sent_tokens
        new_ids, logprobs = self.output_ids[self.num_sent_tokens :], tuple(self.unsent_logprobs)
        prompt_logprobs = None
        if is_first and sampling.return_prompt_scores:
            prompt_logprobs = (TokenLogprobs(self.request.prompt_ids[0], math.nan), *self.prompt_logprobs)
        self.num_sent_tokens, self.unsent_logprobs, self.prompt_logprobs = len(self.output_ids), [], []
        used_seed, fingerprint = None, ""
        if not self.has_responded:
            self.has_responded, used_seed = True, sampling.seed
            fingerprint = self.fingerprint_of(self.request.lora_name) if self.fingerprint_of else ""
        return SequenceUpdate(
            batch_index=self.batch_index,
            sequence_index=self.request.sample_index,
            token_ids=(*self.echoed_ids, *new_ids),
            log_probs=tuple(each.logprob for each in logprobs[: len(new_ids)]) if sampling.return_log_probs else (),
            cum_log_prob=self.cum_log_prob,
            text=self.detokenizer.take(final=self.finish_reason is not None) if self.detokenizer else TextSpan(),
            finish_reason=self.finish_reason,
            num_input_tokens=len(self.request.prompt_ids),
            num_cached_tokens=self.cached_tokens or 0,
            num_output_tokens=len(new_ids),
            stop_reason="" if self.stop_reason is None else json.dumps(self.stop_reason),
            token_logprobs=logprobs if sampling.return_token_scores else None,
            prompt_logprobs=prompt_logprobs,
            prompt_tail_ids=self.prompt_tail_ids if is_first else (),
            perf=perf,
            num_reasoning_tokens=self._count_reasoning(new_ids),
            prompt_token_ids=self.request.prompt_ids if is_first and self.returns_token_ids else (),
            end_token_id=self.end_token if self.returns_token_ids else NO_TOKEN,
            pooled=self.pooled,
            used_seed=used_seed,
            system_fingerprint=fingerprint,
        )

    def _count_reasoning(self, new_ids: Sequence[int]) -> int:
        """Returns the count for the whole output so far."""
        if self.reasoning_counter is None:
            return 0
        self.reasoning_counter.add(new_ids, final=self.finish_reason is not None)
        return self.reasoning_counter.count


@dataclass(eq=False, slots=True)
class RequestState:
    options: ResponseOptions
    sequences: list[SequenceState]
    """Ordered by batch row, then by sample. A resumed request leaves out those that had already finished."""
    caller: Caller
    client_id: str
    """Triton's request id. Clients choose it, so it may be empty or repeated."""
    arrived_at_s: float
    deadline_s: float
    id: str = ""
    """The unique id that the server assigns, and that `steadylm top` and `steadylm cancel` use."""
    trace_context: Mapping[str, str] = field(default_factory=dict)
    """The caller's `traceparent` and `tracestate` headers."""
    probed_at_s: float = 0.0
    next_cancel_check_s: float = 0.0
    """Streamed replies ask `detokenizer` to check for a cancel only from this time on."""
    num_finished: int = 0
    aborted: bool = False
    """Whether its own client cancelled it, rather than an operator or a shutdown."""
    has_client_left: bool = False

    def take_update(self, sequence: SequenceState) -> SequenceUpdate:
        wants_perf = self.options.return_perf_metrics or self.options.return_kv_cache_reuse_stats
        return sequence.take_update(self.perf_metrics(sequence) if wants_perf else None)

    def perf_metrics(self, sequence: SequenceState) -> PerfMetrics:
        history = sequence.history
        # A step can admit a request that arrived just after the step's start time was taken.
        started_at_s = history.started_at_s and max(history.started_at_s, self.arrived_at_s)
        return PerfMetrics(
            kv_cache_alloc_new_blocks=history.blocks(sequence.length) - history.reused_blocks,
            kv_cache_reused_blocks=history.reused_blocks,
            arrival_time_ns=_nanoseconds(self.arrived_at_s),
            first_scheduled_time_ns=_nanoseconds(started_at_s),
            first_token_time_ns=_nanoseconds(history.first_token_at_s),
            last_token_time_ns=_nanoseconds(sequence.last_token_at_s),
            total_accepted_draft_tokens=history.accepted_tokens,
            total_draft_tokens=history.draft_tokens,
        )

    def reply(self, updates: Iterable[SequenceUpdate] = (), *, last: bool = False, check_cancel: bool = True) -> Reply:
        with_log_probs = any(sequence.request.sampling.return_log_probs for sequence in self.sequences)
        num_rows = self.sequences[0].num_rows
        return Reply(self.options, num_rows, with_log_probs, tuple(updates), last, check_cancel=check_cancel)

    def cancelled_replies(self) -> list[Reply]:
        """The whole answer to a request that was stopped before it could be accepted."""
        for sequence in self.sequences:
            sequence.finish_reason = FinishReason.CANCELLED
        updates = list(map(self.take_update, self.sequences))
        if not self.options.stream:
            return [self.reply(updates, last=True)]
        return [self.reply([update], last=update is updates[-1]) for update in updates]

    def error_reply(self, error: RequestError) -> Reply:
        if self.options.acknowledge:  # the error goes as data: see `serving/triton_workarounds.py`
            update = SequenceUpdate(finish_reason=FinishReason.ERROR, error_message=error.to_wire(as_json=False))
            return self.reply([update], last=True)
        return dataclasses.replace(self.reply(last=True), error=error.to_wire())


def _nanoseconds(at_s: float | None) -> int:
    return round((at_s or 0) * 1e9)
