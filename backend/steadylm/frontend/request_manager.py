"""The live requests: how they are accepted, when their replies are sent, and the one place where they finish."""

import bisect
import functools
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

from steadylm.config.settings import Settings
from steadylm.frontend.admission import AdmissionControl
from steadylm.frontend.cancel_prober import CancelProber
from steadylm.frontend.dp_router import DPRouter, SendToEngine
from steadylm.frontend.pacer import Pacer
from steadylm.frontend.request_state import RequestState, SequenceState, SubmitState
from steadylm.protocol.errors import ErrorCode, RefusalReason, RequestError
from steadylm.protocol.outputs import EngineOutputs, FinishReason, StepStarted
from steadylm.protocol.response import CANCELLED_BY_OPERATOR, Reply, SequenceUpdate
from steadylm.scheduler.capacity import Capacity
from steadylm.system.errors import short_repr

_TICK_S = 0.04

_POISON_MESSAGE = "this request crashed or stalled the engine each time that it ran"


class RequestObserver(Protocol):
    """Receives the events of each request, for metrics and logs."""

    def on_request_accepted(self, num_live: int, /) -> None: ...

    def on_refused(self, reason: RefusalReason, count: int = 1, /) -> None: ...

    def on_sequence_started(self, request: RequestState, sequence: SequenceState, began_at_s: float, /) -> None: ...

    def on_preemption(self, request: RequestState, at_s: float, /) -> None: ...

    def on_first_token(self, now_s: float, latency_s: float, /) -> None: ...

    def on_token_gap(self, now_s: float, gap_s: float, /) -> None: ...

    def on_request_finished(self, request: RequestState, why: FinishReason, num_live: int, now_s: float, /) -> None: ...


class RequestManager:
    """This class is not thread-safe and reads no clock. `Dispatcher` holds the lock and passes the time in.

    An engine runs ahead of its reports, so they can mention sequences that have already finished here. Those
    entries are ignored.
    """

    def __init__(
        self,
        settings: Settings,
        capacity: Capacity,
        observer: RequestObserver,
        engines: Sequence[SendToEngine],
    ) -> None:
        self._observer, self._block_size = observer, capacity.block_size
        self._admission = AdmissionControl(settings, capacity)
        self._requests: dict[str, RequestState] = {}  # by ticket
        self._by_client_id: dict[str, dict[RequestState, None]] = {}
        self._by_deadline: list[RequestState] = []  # the earliest first
        self._sequences: dict[int, tuple[RequestState, SequenceState]] = {}  # the unfinished ones, by id
        self._due: OrderedDict[int, None] = OrderedDict()  # ids of sequences whose response is due, oldest first
        self._checks: dict[int, Future[str | None]] = {}  # by the id of a sequence whose output is being validated
        self._prober = CancelProber()
        self._step = 0
        self._ticked_at_s = 0.0
        self.router = DPRouter(self._generating, engines)

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def has_delayed_responses(self) -> bool:
        return bool(self._due or self._checks)

    def live(self) -> list[RequestState]:
        """The live requests, oldest first. Any thread may call this, because `dict.copy` is atomic."""
        return list(dict.fromkeys(request for request, _ in self._sequences.copy().values()))

    def add_request(self, request: RequestState) -> None:
        """Accept the request, or raise a `RequestError`. In a full queue it may displace others."""
        if (ticket := request.options.ticket) in self._requests:
            problem = f"{short_repr(ticket)} belongs to a request in progress; it must be unique"
            raise RequestError.invalid("ticket", problem)
        displaced = self._admission.find_room(request)
        is_poison = not self.router.crash_history.restore(request.sequences, request.arrived_at_s)
        if is_poison:
            raise RequestError(_POISON_MESSAGE, ErrorCode.INTERNAL)
        for other, error in displaced.items():  # they end as cancelled, because nothing has failed
            self._finish_request(other, FinishReason.CANCELLED, max(request.arrived_at_s, other.arrived_at_s), error)
            if not other.caller.counts_own_refusals:
                self._observer.on_refused(RefusalReason.OVERLOADED)

        self._prober.add(request)
        self._requests[ticket] = request
        self._by_client_id.setdefault(request.client_id, {})[request] = None
        bisect.insort(self._by_deadline, request, key=_deadline_key)
        self._sequences |= {sequence.request.id: (request, sequence) for sequence in request.sequences}
        self._admission.add(request)
        self.router.add(request.sequences)
        self._observer.on_request_accepted(len(self))
        if request.options.acknowledge:
            self._send(request, request.reply([SequenceUpdate()]), request.arrived_at_s)

    def stop(self, now_s: float, ticket: str, client_id: str, asked_at_s: float = math.inf) -> None:
        """Abort the request with this ticket or, without a ticket, all with this client id.

        A stop does nothing to a request that has finished, or that arrived after the stop did.
        """
        if ticket:
            requests = [self._requests[ticket]] if ticket in self._requests else []
        else:
            requests = list(self._by_client_id.get(client_id, ()))
        for request in requests:
            if request.arrived_at_s <= asked_at_s:
                self._abort(request, now_s)

    def abandon(self, now_s: float, ticket: str) -> None:
        """Abort a request whose client has left. It gets no last reply."""
        if request := self._requests.get(ticket):
            request.has_client_left = True
            self._abort(request, now_s)

    def cancel(self, now_s: float, request_id: str) -> bool:
        """Cancel a request for an operator. Return False if no live request has that id."""
        request = next((each for each in self._requests.values() if each.id == request_id), None)
        if request is None:
            return False
        for sequence in request.sequences:
            if not sequence.finish_reason:
                sequence.stop_reason = CANCELLED_BY_OPERATOR
        self._finish_request(request, FinishReason.CANCELLED, now_s)
        return True

    def end_all(self, now_s: float, error: RequestError | None = None) -> None:
        for request in list(self._requests.values()):
            self._finish_request(request, FinishReason.ERROR if error else FinishReason.CANCELLED, now_s, error)

    def engine_ready(self, engine: int = 0) -> None:
        self.router.engine_ready(engine)

    def engine_lost(self, now_s: float, engine: int = 0) -> bool:
        """The engine's requests continue in another, but a poison request fails. Return whether there was one."""
        poison = self.router.engine_lost(engine)
        if poison is not None:
            request, _ = self._sequences[poison.request.id]
            self._finish_request(request, FinishReason.ERROR, now_s, RequestError(_POISON_MESSAGE, ErrorCode.INTERNAL))
        self.router.reassign_held()
        return poison is not None

    def process_step_started(self, step: StepStarted) -> None:
        for sequence_id in step.preempted:
            if sequence_id in self._sequences:
                request, sequence = self._sequences[sequence_id]
                sequence.history.preemptions += 1
                sequence.history.is_preempted = True
                self._observer.on_preemption(request, step.began_at_s)
        for sequence_id, cached_tokens in step.admitted:
            if sequence_id in self._sequences:
                request, sequence = self._sequences[sequence_id]
                sequence.submit_state = SubmitState.STARTED
                self._admission.protect(request)
                sequence.history.on_admitted(step.began_at_s, cached_tokens, self._block_size)
                if sequence.cached_tokens is None:
                    sequence.cached_tokens = min(cached_tokens, len(sequence.request.prompt_ids))
                    self._observer.on_sequence_started(request, sequence, step.began_at_s)

    def process_outputs(self, step: EngineOutputs, now_s: float) -> None:
        """Give each sequence its new tokens from one engine step, and send the responses that are due."""
        self._record_progress(step)
        step_s = step.ended_at_s - step.began_at_s
        gap_s = functools.cache(lambda pacer: pacer.gap_s(now_s, step.stats.running, step_s))
        earliest_previous_token_s = step.ended_at_s
        for output in step.outputs:
            if (entry := self._sequences.get(output.sequence_id)) is None:
                continue
            request, sequence = entry
            if sequence.last_token_at_s is None:
                sequence.history.first_token_at_s = step.ended_at_s
                self._observer.on_first_token(now_s, now_s - request.arrived_at_s)
            elif sequence.last_token_at_s < earliest_previous_token_s:
                earliest_previous_token_s = sequence.last_token_at_s
            sequence.last_token_at_s = step.ended_at_s
            sequence.append_output(output)
            if sequence.num_crashes:
                self.router.on_output(sequence)

            if sequence.finish_reason:
                self._on_sequence_end(request, sequence, now_s)
            elif request.options.stream:
                waited_s, pacer = now_s - sequence.sent_at_s, request.caller.pacer
                if not sequence.num_sent_tokens:  # the first token never waits
                    self._stream(request, sequence, now_s)
                elif (
                    waited_s >= gap_s(pacer)
                    and waited_s >= request.options.stream_gap_s
                    and sequence.num_unsent_tokens >= pacer.min_tokens
                ):
                    self._due[output.sequence_id] = None
        self._send_due(now_s)
        if longest_gap_s := step.ended_at_s - earliest_previous_token_s:
            self._observer.on_token_gap(now_s, longest_gap_s)

    def tick(self, now_s: float) -> None:
        """Send delayed responses, time out overdue requests, and probe quiet ones for a cancel."""
        self._send_due(now_s)
        self._finish_checked(now_s)
        elapsed_s = now_s - self._ticked_at_s
        if elapsed_s < _TICK_S:
            return
        self._ticked_at_s = now_s
        while self._by_deadline and self._by_deadline[0].deadline_s <= now_s:
            self._finish_request(self._by_deadline[0], FinishReason.TIMEOUT, now_s)
        for request in self._prober.find_cancelled(now_s, elapsed_s):
            self._abort(request, now_s)

    def _record_progress(self, step: EngineOutputs) -> None:
        """Record what a step did besides generating tokens."""
        self._step = step.stats.iteration
        for sequence_id, position in step.prefilled:
            if sequence_id in self._sequences:
                history = self._sequences[sequence_id][1].history
                history.first_step, history.prefilled_tokens = history.first_step or self._step, position
        for sequence_id, draft_tokens, accepted_tokens in step.verified:
            if sequence_id in self._sequences:
                history = self._sequences[sequence_id][1].history
                history.draft_tokens += draft_tokens
                history.accepted_tokens += accepted_tokens
        for sequence_id, position, logprobs in step.prompt_logprobs:
            if sequence_id in self._sequences:
                self._sequences[sequence_id][1].prompt_logprobs[position - 1 :] = logprobs

    def _on_sequence_end(self, request: RequestState, sequence: SequenceState, now_s: float) -> None:
        if sequence.finish_reason is FinishReason.ERROR:
            self._finish_request(request, FinishReason.ERROR, now_s, _sequence_error(sequence))
        elif (
            sequence.check_output
            and sequence.finish_reason is FinishReason.STOP
            and not (sequence.detokenizer and sequence.detokenizer.stopped_by)
        ):
            sequence.finish_reason = None  # until the check is over, a stop or a timeout can still end it
            self._due.pop(sequence.request.id, None)
            self._checks[sequence.request.id] = sequence.check_output(sequence.output_ids)
            self.router.remove(sequence, now_s)  # it needs no engine now, so it must not keep one isolated
        else:
            self._finish_sequence(request, sequence, now_s)

    def _finish_checked(self, now_s: float) -> None:
        for sequence_id, check in [each for each in self._checks.items() if each[1].done()]:
            request, sequence = self._sequences[sequence_id]
            sequence.finish_reason, sequence.stop_reason = FinishReason.STOP, check.result() or sequence.stop_reason
            self._finish_sequence(request, sequence, now_s)

    def _generating(self) -> Iterator[SequenceState]:
        """The sequences that still need an engine."""
        return (sequence for each_id, (_, sequence) in self._sequences.items() if each_id not in self._checks)

    def _send_due(self, now_s: float) -> None:
        """While a route is congested, its tokens accumulate here. That keeps first and last responses from queueing."""
        congested: set[Pacer] = set()
        for sequence_id in list(self._due):
            request, sequence = self._sequences[sequence_id]
            if (pacer := request.caller.pacer) in congested or pacer.is_congested(now_s):
                congested.add(pacer)
            else:
                del self._due[sequence_id]
                self._stream(request, sequence, now_s)

    def _stream(self, request: RequestState, sequence: SequenceState, now_s: float, last: bool = False) -> None:
        sequence.sent_at_s = now_s
        check_cancel = self._prober.is_check_due(request, now_s)
        reply = request.reply([request.take_update(sequence)], last=last, check_cancel=check_cancel)
        self._send(request, reply, now_s)

    def _abort(self, request: RequestState, now_s: float) -> None:
        request.aborted = True
        self._finish_request(request, FinishReason.CANCELLED, now_s)

    def _finish_request(
        self, request: RequestState, reason: FinishReason, now_s: float, error: RequestError | None = None
    ) -> None:
        for sequence in [each for each in request.sequences if each.request.id in self._sequences]:
            sequence.finish_reason = reason
            self._finish_sequence(request, sequence, now_s, error)

    def _finish_sequence(
        self, request: RequestState, sequence: SequenceState, now_s: float, error: RequestError | None = None
    ) -> None:
        """The only exit. It releases the sequence and, after a request's last sequence, the request."""
        del self._sequences[sequence.request.id]
        self._due.pop(sequence.request.id, None)
        if check := self._checks.pop(sequence.request.id, None):
            check.cancel()
        else:
            self.router.remove(sequence, now_s)
        self._admission.release(request, sequence)
        sequence.history.last_step = self._step
        request.num_finished += 1
        last = request.num_finished == len(request.sequences)
        if request.has_client_left:
            if last:
                request.caller.close()
        elif error:
            if last:
                self._send(request, request.error_reply(error), now_s)
        elif request.options.stream:
            self._stream(request, sequence, now_s, last)
        elif last:
            self._send(request, request.reply(map(request.take_update, request.sequences), last=True), now_s)
        if last:
            del self._requests[request.options.ticket]
            self._prober.remove(request)
            del self._by_deadline[bisect.bisect_left(self._by_deadline, _deadline_key(request), key=_deadline_key)]
            del self._by_client_id[request.client_id][request]
            if not self._by_client_id[request.client_id]:
                del self._by_client_id[request.client_id]
            assert sequence.finish_reason
            self._observer.on_request_finished(request, sequence.finish_reason, len(self), now_s)

    def _send(self, request: RequestState, reply: Reply, now_s: float) -> None:
        self._prober.on_reply(request, now_s)
        request.caller.pacer.record_response(now_s)
        request.caller.send(reply)


def _deadline_key(request: RequestState) -> tuple[float, int]:
    return request.deadline_s, request.sequences[0].request.id


def _sequence_error(sequence: SequenceState) -> RequestError:
    """If the engine names no cause, the sampler found no token to choose. The message then lists every possible one."""
    if sequence.error:
        return RequestError(sequence.error, ErrorCode.INTERNAL)
    if sequence.request.pooling:
        return RequestError("the model's output is not finite", ErrorCode.INTERNAL)
    causes = []
    if sequence.request.grammar:
        causes.append("the grammar allows no further token, or has become too costly to follow")
        if sequence.client_stop_token_ids:
            causes.append("stop_token_ids has a token that the grammar needs")
    if sequence.request.bad_words:
        causes.append("bad words ban every token that is left")
    if causes and sequence.request.sampling.allowed_token_ids:
        causes.append("allowed_token_ids has no token that may come next")
    code = ErrorCode.INVALID_INPUT if causes else ErrorCode.INTERNAL
    if sequence.request.beam_search and sequence.output_ids:
        causes.append("the beam search was resumed, and no longer agrees with the tokens that have been sent")
    causes.append("the model's logits are not finite")
    return RequestError(f"no token could be chosen: {'; or '.join(causes)}", code)
