"""Writes the reports that `llm` returns for its `inspect` input: the status, trtllm-serve's statistics, and the trace.

The status is what `/status` and `steadylm top --json` show, so its field names are a public interface.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from steadylm.config.settings import Settings
from steadylm.engine.messages import EngineReady
from steadylm.frontend.request_state import RequestState
from steadylm.metrics import trtllm_stats
from steadylm.metrics.collector import MetricsCollector
from steadylm.metrics.findings import Finding
from steadylm.metrics.stats import (
    LONG_WINDOW_S,
    SHORT_WINDOW_S,
    LatencySamples,
    RequestRecord,
    blocks_held,
    percentiles,
    request_phase,
    waiting_for,
)
from steadylm.metrics.traces import json_list, timeline_json
from steadylm.protocol.fingerprint import Fingerprint

MAX_LISTED_REQUESTS = 512


@dataclass(frozen=True)
class LatencyPercentiles:
    p50_s: float
    p90_s: float
    p99_s: float


@dataclass(frozen=True)
class RequestStatus:
    id: str
    client_id: str
    state: str
    waiting_for: str | None
    age_s: float
    samples: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    tokens_per_s: float | None
    blocks: int
    preemptions: int
    prompt: str | None = None
    """The end of the prompt. This and `output` are None unless `show_text` is set."""
    output: str | None = None


@dataclass(frozen=True)
class ServerStatus:
    """Rates are of the last ten seconds. Latencies and prefix hits are of the last minute."""

    model: str
    uptime_s: float
    trouble: str
    """Why requests would not be served now, or "" if the server is healthy."""
    output_tokens_per_s: float
    prompt_tokens_per_s: float
    requests_per_s: float
    first_token: LatencyPercentiles | None
    between_tokens: LatencyPercentiles | None
    whole_request: LatencyPercentiles | None
    used_blocks: int
    num_blocks: int
    prefix_hit_rate: float | None
    running: int
    """`running`, `queued` and `max_batch_size` count sequences, not requests."""
    queued: int
    max_batch_size: int
    memory_bytes: int
    memory_span_s: float
    memory_growth_bytes_per_hour: float | None
    memory_risen_bytes: float
    """How far memory has risen, if its growth is not steady."""
    findings: list[Finding]
    num_requests: int
    requests: list[RequestStatus]
    """The oldest live requests, up to `MAX_LISTED_REQUESTS`."""
    # The status of an earlier release lacks the fields below.
    refused_per_s: float = 0
    refused: dict[str, int] = field(default_factory=dict)
    """The requests refused since the start, by reason."""
    weights_version: str = ""
    """Empty unless the weights can be replaced."""
    system_fingerprint: str = ""
    """The fingerprint that a new request gets without an adapter."""
    fingerprint_parts: dict[str, str] = field(default_factory=dict)


_Entry = TypeVar("_Entry")


class _ReadCursor:
    """trtllm-serve returns each entry only once. A cursor does the same without removing entries from the ring."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._last: object = None

    def unread(self, ring: Sequence[_Entry]) -> Sequence[_Entry]:
        start = next((index + 1 for index, entry in enumerate(ring) if entry is self._last), 0)
        self._last = ring[-1] if ring else None
        return ring[start if self._limit < 0 else max(start, len(ring) - self._limit) :]


class StatusReporter:
    """Works on copies, without the dispatcher's lock, so a report delays no stream and works while the engine hangs."""

    def __init__(
        self,
        settings: Settings,
        ready: EngineReady,
        collector: MetricsCollector,
        live: Callable[[], list[RequestState]],
        trouble: Callable[[], str],
        fingerprint: Callable[[], Fingerprint],
    ) -> None:
        self._fingerprint = fingerprint
        self._ready, self._collector, self._live, self._trouble = ready, collector, live, trouble
        self._steps = _ReadCursor(settings.iter_stats_max_iterations if settings.enable_iter_perf_stats else 0)
        self._requests = _ReadCursor(settings.perf_metrics_max_requests if settings.return_perf_metrics else 0)

    def write(self, name: str) -> str:
        writers: dict[str, Callable[[], str]] = {
            "status": lambda: json.dumps(self._status(), default=vars),
            "iterations": self._iterations,
            "perf_metrics": self._perf_metrics,
            "trace": lambda: timeline_json(self._collector.recording(self._live(), time.monotonic())),
        }
        return writers[name]()

    def _iterations(self) -> str:
        steps, request_stats = (
            self._steps.unread(list(self._collector.recorder.steps.copy())),
            self._collector.request_stats,
        )
        samples = request_stats.by_end_of_step() if request_stats else {}
        return json_list(
            trtllm_stats.iteration_stats(step, self._ready, samples.get(step.ended_at_s, ())) for step in steps
        )

    def _perf_metrics(self) -> str:
        return json_list(
            map(trtllm_stats.perf_metrics, self._requests.unread(list(self._collector.recorder.requests.copy())))
        )

    def _status(self) -> ServerStatus:
        collector, live, now_s = self._collector, self._live(), time.monotonic()
        short, long = collector.window.last(SHORT_WINDOW_S), collector.window.last(LONG_WINDOW_S)
        seconds, stats, capacity = short.seconds or 1, collector.stats, self._ready.capacity
        fingerprint = self._fingerprint()
        return ServerStatus(
            model=collector.model_name,
            uptime_s=now_s - collector.began_at_s,
            trouble=self._trouble(),
            output_tokens_per_s=short.output_tokens / seconds,
            prompt_tokens_per_s=short.prompt_tokens / seconds,
            requests_per_s=short.ended / seconds,
            first_token=_latency(collector.ttft, now_s),
            between_tokens=_latency(collector.inter_token_latency, now_s),
            whole_request=_latency(collector.e2e_latency, now_s),
            used_blocks=stats.used_blocks,
            num_blocks=capacity.num_blocks,
            prefix_hit_rate=long.cached_tokens / long.prompt_tokens if long.prompt_tokens else None,
            running=stats.running,
            queued=stats.queued,
            max_batch_size=capacity.max_batch_size,
            memory_bytes=collector.memory.total_bytes,
            memory_span_s=collector.memory.trend.span_s,
            memory_growth_bytes_per_hour=collector.memory.trend.bytes_per_hour,
            memory_risen_bytes=collector.memory.trend.risen_bytes,
            findings=collector.findings,
            num_requests=len(live),
            requests=[self._request(request, now_s) for request in live[:MAX_LISTED_REQUESTS]],
            refused_per_s=short.refused / seconds,
            refused={reason.value: count for reason, count in collector.refusals.copy().items()},
            weights_version=collector.weights_version,
            system_fingerprint=fingerprint.digest,
            fingerprint_parts=dict(fingerprint.parts),
        )

    def _request(self, request: RequestState, now_s: float) -> RequestStatus:
        record = RequestRecord.of(request, request_phase(request), now_s)
        return RequestStatus(
            id=record.id,
            client_id=record.client_id,
            state=record.state,
            waiting_for=waiting_for(request.sequences, self._collector.stats),
            age_s=record.age_s,
            samples=record.num_samples,
            prompt_tokens=record.prompt_tokens,
            cached_tokens=record.cached_tokens,
            output_tokens=record.output_tokens,
            tokens_per_s=record.tokens_per_s,
            blocks=sum(blocks_held(sequence, self._ready.capacity) for sequence in request.sequences),
            preemptions=record.preemptions,
            **self._collector.excerpts(request),
        )


def merge_status(own: str, of_peers: Sequence[str]) -> str:
    """Adds the live requests of the processes that Triton is replacing. The rates and the latencies stay our own."""
    if not of_peers:
        return own
    status = json.loads(own)
    for peer in map(json.loads, of_peers):
        for name in ("running", "queued", "num_requests", "requests"):
            status[name] += peer[name]
    status["requests"] = sorted(status["requests"], key=lambda request: -request["age_s"])[:MAX_LISTED_REQUESTS]
    return json.dumps(status)


def _latency(timings: LatencySamples, now_s: float) -> LatencyPercentiles | None:
    values = percentiles(timings.since(now_s - LONG_WINDOW_S), 0.5, 0.9, 0.99)
    return LatencyPercentiles(*values) if values else None
