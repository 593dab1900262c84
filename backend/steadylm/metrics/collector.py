"""Passes step and request events to Prometheus, the flight recorder and the log, and evaluates the findings once a
second.
"""

import functools
import heapq
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from steadylm.config.settings import Settings
from steadylm.engine.messages import EngineReady
from steadylm.frontend.request_state import RequestState, SequenceState
from steadylm.metrics.findings import (
    LONG_OUTPUT_TOKENS,
    EngineRestart,
    Finding,
    LongOutput,
    RecentStats,
    evaluate_rules,
    loop_period,
)
from steadylm.metrics.request_log import RequestLogger
from steadylm.metrics.stats import (
    LONG_WINDOW_S,
    RING_SIZE,
    SHORT_WINDOW_S,
    EventRecord,
    FlightRecorder,
    LatencySamples,
    MemoryMonitor,
    Recording,
    RefusalCounts,
    RequestRecord,
    RollingWindow,
    StepRecord,
    request_phase,
)
from steadylm.metrics.traces import save_timeline
from steadylm.metrics.trtllm_stats import RequestStats
from steadylm.protocol.errors import RefusalReason
from steadylm.protocol.outputs import NO_TOKEN, EngineOutputs, FinishReason, SchedulerStats, WaitReason
from steadylm.system.host import cache_folder

if TYPE_CHECKING:  # the first imports only inside Triton, and the second is slow to import
    from steadylm.metrics.prometheus import PrometheusMetrics
    from steadylm.metrics.spans import RequestTracer

_MAX_TYPICAL_LENGTHS, _MAX_LONG_OUTPUTS = 256, 8
_EXCERPT_TOKENS = 24
_STALLED_READERS_TTL_S = 3
_OVERLOAD_REASONS = (RefusalReason.OVERLOADED, RefusalReason.TOO_MANY_CONNECTIONS)

LiveRequests = Callable[[], list[RequestState]]


class TokenDecoder(Protocol):
    def decode(self, token_ids: tuple[int, ...], skip_special_tokens: bool, /) -> str: ...


class MetricsCollector:
    """The `on_*` methods are called one at a time, and cost a few appends. Other threads may read the public
    attributes.
    """

    def __init__(
        self,
        settings: Settings,
        model_name: str,
        ready: EngineReady,
        metrics: "PrometheusMetrics",
        vocabulary: TokenDecoder,
        engine_bytes: Callable[[], int],
        group_name: str = "",
    ) -> None:
        """`group_name` is a named model's name, which its log lines and its trace files carry."""
        self._group_name = group_name
        self._settings, self._capacity, self._metrics, self._vocabulary = settings, ready.capacity, metrics, vocabulary
        self.model_name, self.began_at_s = model_name, time.monotonic()
        self.recorder = FlightRecorder()
        self.window = RollingWindow(self.began_at_s)
        self.memory = MemoryMonitor(ready, engine_bytes)
        self.ttft, self.inter_token_latency, self.e2e_latency = LatencySamples(), LatencySamples(), LatencySamples()
        self.request_stats = RequestStats() if settings.enable_iter_req_stats else None
        self.refusals = RefusalCounts()
        self.stats = SchedulerStats()
        self.findings: list[Finding] = []
        self.weights_version = ""
        """Empty unless the weights can be replaced."""

        self._logger = RequestLogger(sys.stderr, settings.log_format == "json", group_name)
        self._tracer = _create_tracer(settings.otlp_traces_endpoint, model_name)
        self._typical_lengths: deque[float] = deque(maxlen=_MAX_TYPICAL_LENGTHS)
        self._waits: dict[WaitReason, SchedulerStats] = {}
        self._num_started, self._queue_time_s, self._num_ended = 0, 0.0, 0  # since the last step
        self._stalled_readers, self._readers_reported_at_s = 0, -math.inf
        self._restart, self._lost_at_s = EngineRestart(0, 0, "", ""), -math.inf
        self._last_step_at_s = self._last_tick_at_s = self.began_at_s
        self._engines: set[int] = set()  # the indices of the engines that are loaded

    def on_refused(self, reason: RefusalReason, count: int = 1) -> None:
        """Unlike the other `on_*` methods, this one may be called from any thread."""
        self.refusals.add(reason, count)
        self._metrics.on_refused(reason, count)

    def on_request_accepted(self, live: int) -> None:
        self.window.totals.accepted += 1
        self._metrics.on_request_accepted(live)

    def on_sequence_started(self, request: RequestState, sequence: SequenceState, began_at_s: float) -> None:
        self._metrics.on_sequence_started(request.arrived_at_s, began_at_s)
        self._num_started += 1
        self._queue_time_s += max(began_at_s - request.arrived_at_s, 0)
        if sequence.request.is_first_sample:
            self.window.totals.prompt_tokens += len(sequence.request.prompt_ids)
            self.window.totals.cached_tokens += sequence.cached_tokens or 0

    def on_preemption(self, request: RequestState, at_s: float) -> None:
        self.window.totals.preemptions += 1
        self.recorder.events.append(EventRecord(at_s, "preemption", f"request {request.id}"))

    def on_first_token(self, now_s: float, latency_s: float) -> None:
        self._metrics.on_first_token(latency_s)
        self.ttft.add(now_s, latency_s)

    def on_token_gap(self, now_s: float, gap_s: float) -> None:
        self._metrics.on_token_gap(gap_s)
        self.inter_token_latency.add(now_s, gap_s)

    def on_request_finished(self, request: RequestState, outcome: FinishReason, live: int, now_s: float) -> None:
        record, totals = RequestRecord.of(request, outcome.value, now_s), self.window.totals
        self._metrics.on_request_finished(record, outcome, live)
        self.recorder.requests.append(record)
        self._num_ended += 1
        totals.ended += 1
        if request.aborted:
            totals.aborted += 1
        if outcome in (FinishReason.STOP, FinishReason.LENGTH) and not _is_probe(request):
            self._typical_lengths.append(record.output_tokens / record.num_samples)
            self.e2e_latency.add(now_s, record.age_s)
        if self.request_stats:
            self.request_stats.on_request_finished(request)
        if self._settings.log_requests:
            version = {"weights_version": self.weights_version} if self.weights_version else {}
            self._logger.request(record, version | self.excerpts(request))
        if self._tracer:
            self._tracer.add(record, request.trace_context)

    def on_step(self, outputs: EngineOutputs, live: LiveRequests, engine: int = 0) -> None:
        """Call this after the outputs have been applied to the requests."""
        self._metrics.on_step(outputs)
        step = StepRecord(
            outputs.began_at_s,
            outputs.ended_at_s,
            outputs.stats,
            sum(output.token != NO_TOKEN for output in outputs.outputs),
            self._num_started,
            self._queue_time_s,
            self._num_ended,
            len(outputs.verified),
            sum(each.draft_tokens for each in outputs.verified),
            sum(each.accepted_tokens for each in outputs.verified),
            self.memory.engine_bytes,
            engine,
        )
        self._add_to_totals(step)
        self.stats = outputs.stats
        if outputs.stats.scheduled or outputs.stats.encoding:
            self._last_step_at_s = outputs.ended_at_s
        if outputs.stats.scheduled:
            self._num_started, self._queue_time_s, self._num_ended = 0, 0.0, 0
            if self.request_stats:
                self.request_stats.on_step(step, live())
            self.recorder.steps.append(step)
            if self._settings.print_iter_log:
                self._logger.step(step, self._capacity.num_blocks)

    def on_engine_ready(self, now_s: float, engine: int = 0) -> None:
        self._last_step_at_s = now_s
        self._engines.add(engine)
        self._metrics.engines(len(self._engines))
        self.recorder.events.append(EventRecord(now_s, "engine ready", ""))
        self.memory.reset()
        self.memory.tick(now_s, 0)

    def on_engine_unloaded(self, engine: int) -> None:
        self._engines.discard(engine)
        self._metrics.engines(len(self._engines))

    def on_update(self, now_s: float, action: str, summary: str) -> None:
        """Any thread may call this."""
        self.recorder.events.append(EventRecord(now_s, action, summary))
        self._metrics.on_update(action)

    def on_engine_lost(
        self, now_s: float, cause: str, live: list[RequestState], engine: int = 0, stats: SchedulerStats | None = None
    ) -> None:
        """`stats` covers the engines that are still running."""
        self.stats = stats or SchedulerStats()
        self._engines.discard(engine)
        self._metrics.engines(len(self._engines))
        self.recorder.events.append(EventRecord(now_s, "engine fault", cause))
        try:
            timeline = str(save_timeline(self.recording(live, now_s), self._trace_folder))
            self._logger.warn(f"The engine has failed, and its last steps are in {timeline}.")
        except OSError as error:
            timeline = ""
            self._logger.warn(f"The timeline cannot be written to trace_dir: {error}.")
        self._restart, self._lost_at_s = EngineRestart(self._restart.number + 1, 0, cause, timeline), now_s

    def on_stalled_readers(self, now_s: float, count: int) -> None:
        self._stalled_readers, self._readers_reported_at_s = count, now_s

    def tick(self, now_s: float, live: LiveRequests) -> None:
        if now_s - self._last_tick_at_s < 1:
            return
        self._last_tick_at_s, requests = now_s, live()
        if not requests or not self._engines:
            self._last_step_at_s = now_s
        refusals = self.refusals.copy()
        self.window.totals.refused = refusals.total()
        self.window.totals.refused_as_overloaded = sum(refusals[reason] for reason in _OVERLOAD_REASONS)
        self._logger.refusals(refusals, now_s)
        self._metrics.count_tokens(self.window.snapshot(now_s))
        self.memory.tick(now_s, self.stats.touched_blocks, self.stats.encoder_cache_bytes)
        findings = evaluate_rules(self._recent(now_s, requests))
        self._metrics.set_findings([finding.rule for finding in findings])
        for finding in self._logger.findings(findings, now_s):
            self.recorder.events.append(EventRecord(now_s, f"finding {finding.rule}", finding.evidence))
        self.findings = findings

    def close(self) -> None:
        self._metrics.close()
        self._logger.refusals(self.refusals.copy(), math.inf)
        self._logger.close()
        if self._tracer:
            self._tracer.close()

    def recording(self, live: list[RequestState], now_s: float) -> Recording:
        records = [RequestRecord.of(request, request_phase(request), now_s) for request in live[:RING_SIZE]]
        return self.recorder.recording(records)._replace(model=self._group_name)

    def excerpts(self, request: RequestState) -> dict[str, str]:
        """Returns the ends of the prompt and the output, if `show_text` is set. No other user text is ever recorded."""
        if not self._settings.show_text:
            return {}
        tokens = {"prompt": request.sequences[0].request.prompt_ids, "output": request.sequences[0].output_ids}
        return {name: self._vocabulary.decode(tuple(ids[-_EXCERPT_TOKENS:]), False) for name, ids in tokens.items()}

    @functools.cached_property
    def _trace_folder(self) -> Path:
        return Path(os.path.expanduser(self._settings.trace_dir or cache_folder("traces")))

    def _add_to_totals(self, step: StepRecord) -> None:
        totals, stats = self.window.totals, step.stats
        step_s = (step.ended_at_s - step.began_at_s) / self._settings.dp_size
        totals.output_tokens += step.output_tokens
        totals.computed_tokens += stats.prefill_tokens + stats.scheduled - stats.prefilling
        totals.recomputed_tokens += max(stats.total_recomputed_tokens - self.stats.total_recomputed_tokens, 0)
        totals.draft_tokens += step.draft_tokens
        totals.accepted_tokens += step.accepted_tokens
        if wait := WaitReason.BLOCKS if stats.starved else stats.waiting_for:
            self._waits[wait] = stats
            match wait:
                case WaitReason.BATCH_SLOT:
                    totals.batch_slot_wait_s += step_s
                case WaitReason.BLOCKS:
                    totals.block_wait_s += step_s
                case WaitReason.RESERVATIONS:
                    totals.reservation_wait_s += step_s
                case WaitReason.TOKEN_BUDGET:
                    totals.token_budget_wait_s += step_s
                case WaitReason.LORA_SLOT:
                    totals.lora_slot_wait_s += step_s

    def _recent(self, now_s: float, requests: list[RequestState]) -> RecentStats:
        long = (
            (request, sequence)
            for request in requests
            for sequence in request.sequences
            if len(sequence.output_ids) >= LONG_OUTPUT_TOKENS and not sequence.finish_reason
        )
        longest = heapq.nlargest(_MAX_LONG_OUTPUTS, long, key=lambda pair: len(pair[1].output_ids))
        return RecentStats(
            self._capacity,
            self.window.last(SHORT_WINDOW_S),
            self.window.last(LONG_WINDOW_S),
            self._waits,
            [self._long_output(request, sequence, now_s) for request, sequence in longest],
            self._typical_lengths,
            self.memory.trend,
            self._stalled_readers if now_s - self._readers_reported_at_s < _STALLED_READERS_TTL_S else 0,
            now_s - self._last_step_at_s,
            self._restart._replace(age_s=now_s - self._lost_at_s),
        )

    def _long_output(self, request: RequestState, sequence: SequenceState, now_s: float) -> LongOutput:
        room, asked = (
            self._capacity.max_seq_len - len(sequence.request.prompt_ids),
            sequence.request.sampling.max_tokens,
        )
        tokens, age_s = sequence.output_ids, now_s - request.arrived_at_s
        return LongOutput(
            request.id, age_s, len(tokens), min(room, asked or room), sequence.ignores_eos, loop_period(tokens)
        )


def _is_probe(request: RequestState) -> bool:
    """Health checks and prompt logprob requests ask for at most one token, which says nothing about typical lengths."""
    return request.sequences[0].request.sampling.max_tokens in (0, 1)


def _create_tracer(endpoint: str | None, model_name: str) -> "RequestTracer | None":
    if endpoint is None:
        return None
    from steadylm.metrics.spans import RequestTracer

    return RequestTracer(endpoint, model_name)
