"""The requests that `llm` has accepted: how they get their tokens, and the one way in which they end."""

from collections import OrderedDict
from collections.abc import Callable

from steadylm.core.errors import RequestError, Status, quoted
from steadylm.core.results import FinishReason, StepReport
from steadylm.core.settings import Settings
from steadylm.engine.protocol import Add, Cancel
from steadylm.scheduling.scheduler import Capacity
from steadylm.serving.call import Call, Sample
from steadylm.serving.metrics import Metrics
from steadylm.serving.pacing import Pacer
from steadylm.serving.reply import Reply, Update

# A probe through the ensemble is a response, and costs as much.
_PROBES_PER_S = 200
_PROBE_AFTER_S = 0.4

_NO_CHOICE = "no token could be chosen: the model's logits are not finite, or bad words and min_tokens ban every token"


class Calls:
    """Not thread-safe, and it reads no clock: `Dispatcher` holds the lock and passes the time in."""

    def __init__(
        self, settings: Settings, capacity: Capacity, metrics: Metrics, to_engine: Callable[[Add | Cancel], None]
    ) -> None:
        self._settings, self._metrics, self._to_engine = settings, metrics, to_engine
        self._max_sequences = capacity.max_batch_size + settings.max_queued_requests
        self._max_tokens = capacity.num_blocks * capacity.block_size + settings.max_queued_tokens
        self._by_ticket: OrderedDict[str, Call] = OrderedDict()  # the least recently probed first
        self._by_sequence: dict[int, tuple[Call, Sample]] = {}  # unfinished samples only
        self._pacer = Pacer(settings.stream_interval)
        self._prompt_tokens = 0
        self._probed_at_s = 0.0

    def __len__(self) -> int:
        return len(self._by_ticket)

    def accept(self, call: Call) -> None:
        tokens = sum(len(sample.request.prompt_ids) for sample in call.samples)
        if call.delivery.ticket in self._by_ticket:
            raise RequestError(
                f"ticket {quoted(call.delivery.ticket)} belongs to a request in progress; it must be unique"
            )
        if len(self._by_sequence) + len(call.samples) > self._max_sequences:
            raise _queue_full("max_queued_requests", self._settings.max_queued_requests)
        if self._prompt_tokens + tokens > self._max_tokens:
            raise _queue_full("max_queued_tokens", self._settings.max_queued_tokens)

        call.probed_at_s = call.arrived_at_s
        self._by_ticket[call.delivery.ticket] = call
        self._by_sequence |= {sample.request.id: (call, sample) for sample in call.samples}
        self._prompt_tokens += tokens
        self._to_engine(Add(tuple(sample.request for sample in call.samples)))
        self._metrics.accepted(len(self))
        if call.delivery.acknowledge:
            self._send(call, call.reply([Update()]), call.arrived_at_s)

    def stop(self, now_s: float, ticket: str, client_id: str) -> None:
        """A stop for a request that is not live is nothing."""
        if ticket:
            calls = [self._by_ticket[ticket]] if ticket in self._by_ticket else []
        else:
            calls = [call for call in self._by_ticket.values() if call.client_id == client_id]
        for call in calls:
            self._end(call, FinishReason.CANCELLED, now_s)

    def end_all(self, now_s: float, error: str = "") -> None:
        for call in list(self._by_ticket.values()):
            self._end(call, FinishReason.ERROR if error else FinishReason.CANCELLED, now_s, error)

    def resubmit(self) -> None:
        """Hand every unfinished sample, with its output so far, to a new engine."""
        for _, sample in self._by_sequence.values():
            self._to_engine(Add((sample.resumed(),)))

    def take_report(self, report: StepReport, now_s: float) -> None:
        """The engine runs ahead of us, so it may report on samples that have ended here. Those are passed over."""
        for sequence_id, cached_tokens in report.started:
            call, sample = self._by_sequence.get(sequence_id, (None, None))
            if call and sample and sample.cached_tokens is None:
                sample.cached_tokens = cached_tokens
                self._metrics.started(call.arrived_at_s, report.began_at_s)
        self._metrics.step_began(report.began_at_s)

        longest_gap_s = 0.0
        for output in report.outputs:
            if output.sequence_id not in self._by_sequence:
                continue
            call, sample = self._by_sequence[output.sequence_id]
            if sample.token_at_s is None:
                self._metrics.first_token(now_s - call.arrived_at_s)
            else:
                longest_gap_s = max(longest_gap_s, report.ended_at_s - sample.token_at_s)
            sample.token_at_s = report.ended_at_s
            sample.extend(output)
            if sample.finish_reason is FinishReason.ERROR:
                self._end(call, FinishReason.ERROR, now_s, _NO_CHOICE)
            elif sample.finish_reason:
                self._finish(call, sample, now_s, engine_knows=output.finish_reason is not None)
            elif call.delivery.stream and (
                not sample.num_sent
                or self._pacer.is_due(now_s, sample.sent_at_s, sample.num_unsent, report.stats.running)
            ):
                self._stream(call, sample, now_s)
        if longest_gap_s:
            self._metrics.token_gap(longest_gap_s)

    def probe(self, now_s: float) -> None:
        """Triton announces no cancel, so each request is checked for one every so often."""
        budget = int(min(now_s - self._probed_at_s, 0.1) * _PROBES_PER_S)
        self._probed_at_s = now_s if budget else self._probed_at_s
        for _ in range(budget):
            call = next(iter(self._by_ticket.values()), None)
            if call is None or now_s - call.probed_at_s < _PROBE_AFTER_S:
                return
            self._mark_probed(call, now_s)
            if not call.caller.probe(call.reply()):
                self._end(call, FinishReason.CANCELLED, now_s)

    def _stream(self, call: Call, sample: Sample, now_s: float, last: bool = False) -> None:
        sample.sent_at_s = now_s
        self._send(call, call.reply([sample.take_update()], last=last), now_s)

    def _end(self, call: Call, reason: FinishReason, now_s: float, error: str = "") -> None:
        for sample in [sample for sample in call.samples if sample.request.id in self._by_sequence]:
            sample.finish_reason = reason
            self._finish(call, sample, now_s, engine_knows=False, error=error)

    def _finish(self, call: Call, sample: Sample, now_s: float, engine_knows: bool, error: str = "") -> None:
        """The only exit, for a sample and, with its last sample, for a request."""
        del self._by_sequence[sample.request.id]
        self._prompt_tokens -= len(sample.request.prompt_ids)
        if not engine_knows:
            self._to_engine(Cancel((sample.request.id,)))
        last = not any(other.request.id in self._by_sequence for other in call.samples)
        if error:
            if last:
                self._send(call, call.failure(error), now_s)
        elif call.delivery.stream:
            self._stream(call, sample, now_s, last)
        elif last:
            self._send(call, call.reply(map(Sample.take_update, call.samples), last=True), now_s)
        if last:
            del self._by_ticket[call.delivery.ticket]
            self._metrics.ended(call, sample.finish_reason, len(self))

    def _send(self, call: Call, reply: Reply, now_s: float) -> None:
        if call.caller.probed_by_replies:
            self._mark_probed(call, now_s)
        self._pacer.spend(now_s)
        call.caller.send(reply)

    def _mark_probed(self, call: Call, now_s: float) -> None:
        call.probed_at_s = now_s
        self._by_ticket.move_to_end(call.delivery.ticket)


def _queue_full(setting: str, limit: int) -> RequestError:
    return RequestError(
        f"the queue has no room for this request ({setting} is {limit}); try again soon", Status.UNAVAILABLE
    )
