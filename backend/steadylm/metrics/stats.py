"""Statistics: records of steps and requests, the flight recorder, rolling windows, and the memory trend.

All times are on the monotonic clock and are passed in. Nothing here reads a clock.
"""

import itertools
import math
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from steadylm.checkpoint.lora import adapter_name
from steadylm.engine.messages import EngineReady
from steadylm.frontend.request_state import RequestState, SequenceState, SubmitState
from steadylm.protocol.errors import RefusalReason
from steadylm.protocol.outputs import SchedulerStats, WaitReason
from steadylm.protocol.request import MAX_CLIENT_ID_LENGTH
from steadylm.protocol.response import PerfMetrics
from steadylm.scheduler.capacity import Capacity
from steadylm.system.host import resident_bytes

_PHASES = ("decode", "prefill", "preempted", "queued")
"""A request is in the first of these phases that any of its sequences is in."""


class StepRecord(NamedTuple):
    began_at_s: float
    ended_at_s: float
    stats: SchedulerStats
    output_tokens: int
    num_started: int
    queue_time_s: float
    """The summed queue time of the sequences that started in this step."""
    num_ended: int
    num_verified: int
    draft_tokens: int
    accepted_tokens: int
    resident_bytes: int
    engine: int = 0


class EventRecord(NamedTuple):
    at_s: float
    name: str
    detail: str


class RequestPhase(NamedTuple):
    name: str
    began_at_s: float
    ended_at_s: float


class RequestRecord(NamedTuple):
    """A snapshot of a live or finished request. It contains none of the user's text."""

    id: str
    client_id: str
    state: str
    """The phase of a live request, or the finish reason of a finished one."""
    num_samples: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    preemptions: int
    arrived_at_s: float
    started_at_s: float | None
    first_token_at_s: float | None
    recorded_at_s: float
    first_step: int
    last_step: int
    perf: PerfMetrics
    """The metrics of the request's first sequence, as trtllm-serve reports them."""
    adapters: tuple[str, ...] = ()
    """The LoRA adapters in use. Each prompt of a batched request can have its own."""

    @classmethod
    def of(cls, request: RequestState, state: str, now_s: float) -> "RequestRecord":
        histories = [sequence.history for sequence in request.sequences]
        prompts = [sequence for sequence in request.sequences if sequence.request.is_first_sample]
        started_at_s = min(filter(None, (history.started_at_s for history in histories)), default=None)
        return cls(
            id=request.id,
            client_id=request.client_id[:MAX_CLIENT_ID_LENGTH],
            state=state,
            num_samples=len(request.sequences),
            prompt_tokens=sum(len(sequence.request.prompt_ids) for sequence in prompts),
            cached_tokens=sum(sequence.cached_tokens or 0 for sequence in prompts),
            output_tokens=sum(len(sequence.output_ids) for sequence in request.sequences),
            preemptions=sum(history.preemptions for history in histories),
            arrived_at_s=request.arrived_at_s,
            started_at_s=started_at_s and max(started_at_s, request.arrived_at_s),
            first_token_at_s=min(filter(None, (history.first_token_at_s for history in histories)), default=None),
            recorded_at_s=now_s,
            first_step=histories[0].first_step,
            last_step=histories[0].last_step,
            perf=request.perf_metrics(request.sequences[0]),
            adapters=tuple(sorted({adapter_name(sequence.request.lora_name) for sequence in prompts} - {""})),
        )

    @property
    def age_s(self) -> float:
        return self.recorded_at_s - self.arrived_at_s

    @property
    def queue_s(self) -> float:
        return (self.started_at_s or self.recorded_at_s) - self.arrived_at_s

    @property
    def first_token_s(self) -> float | None:
        return self.first_token_at_s and self.first_token_at_s - self.arrived_at_s

    @property
    def tokens_per_s(self) -> float | None:
        """The decode rate, not counting each sequence's first token."""
        tokens = self.output_tokens - self.num_samples
        decode_s = self.recorded_at_s - (self.first_token_at_s or self.recorded_at_s)
        return tokens / decode_s if tokens > 0 and decode_s > 0 else None

    def phases(self) -> list[RequestPhase]:
        starts = list(filter(None, (self.arrived_at_s, self.started_at_s, self.first_token_at_s)))
        ends = [*starts[1:], max(self.recorded_at_s, starts[-1])]
        return list(map(RequestPhase, ("queue", "prefill", "decode"), starts, ends))


def has_batch_slot(sequence: SequenceState) -> bool:
    return sequence.submit_state is SubmitState.STARTED and not (
        sequence.history.is_preempted or sequence.finish_reason
    )


def sequence_phase(sequence: SequenceState) -> str:
    if not has_batch_slot(sequence):
        return "preempted" if sequence.history.is_preempted else "queued"
    return "prefill" if sequence.history.prefilled_tokens < len(sequence.request.prompt_ids) else "decode"


def blocks_held(sequence: SequenceState, capacity: Capacity) -> int:
    computed = sequence.history.prefilled_tokens if sequence_phase(sequence) == "prefill" else sequence.length
    return capacity.blocks_held(sequence.length, computed) if has_batch_slot(sequence) else 0


def kv_cache_usage(stats: SchedulerStats, capacity: Capacity) -> float:
    """The fraction of the blocks that are in use. An encoder has none."""
    return stats.used_blocks / capacity.num_blocks if capacity.num_blocks else 0.0


def request_phase(request: RequestState) -> str:
    states = {sequence_phase(sequence) for sequence in request.sequences if not sequence.finish_reason}
    return min(states, key=_PHASES.index, default=_PHASES[0])


def waiting_for(sequences: Collection[SequenceState], stats: SchedulerStats) -> WaitReason | None:
    """Returns what the first blocked sequence is waiting for. One that only awaits the next step is not blocked."""
    return next(
        filter(None, (_wait_reason(sequence, stats) for sequence in sequences if not sequence.finish_reason)), None
    )


def _wait_reason(sequence: SequenceState, stats: SchedulerStats) -> WaitReason | None:
    if sequence.submit_state is SubmitState.HELD:
        return WaitReason.ENGINE
    if has_batch_slot(sequence):
        return WaitReason.BLOCKS if sequence.request.id in stats.starved else None
    return stats.waiting_for or (WaitReason.GRAMMAR if sequence.request.grammar and stats.queued else None)


RING_SIZE = 4096


class Recording(NamedTuple):
    steps: list[StepRecord]
    requests: list[RequestRecord]
    events: list[EventRecord]
    model: str = ""
    """Empty unless the model is named."""


class FlightRecorder:
    """Ring buffers of the latest steps, requests and events. Any thread may copy one, as `deque.copy` holds the GIL."""

    def __init__(self) -> None:
        self.steps: deque[StepRecord] = deque(maxlen=RING_SIZE)
        self.requests: deque[RequestRecord] = deque(maxlen=RING_SIZE)
        self.events: deque[EventRecord] = deque(maxlen=RING_SIZE)

    def recording(self, live: list[RequestRecord]) -> Recording:
        return Recording(list(self.steps.copy()), [*self.requests.copy(), *live], list(self.events.copy()))


SHORT_WINDOW_S, LONG_WINDOW_S = 10, 60
_MAX_TIMINGS = 2048
_STEADY_RISE_BYTES, _FLAT_BYTES = 2e6, 32e6
_SHORTEST_RATE_S, _LATEST_S = 300, 600


@dataclass
class Totals:
    """Counters that only grow. Subtracting two snapshots gives what happened between them."""

    seconds: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    computed_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted: int = 0
    refused: int = 0
    refused_as_overloaded: int = 0
    ended: int = 0
    aborted: int = 0
    batch_slot_wait_s: float = 0
    block_wait_s: float = 0
    reservation_wait_s: float = 0
    lora_slot_wait_s: float = 0
    token_budget_wait_s: float = 0

    def __sub__(self, earlier: "Totals") -> "Totals":
        return Totals(**{name: value - getattr(earlier, name) for name, value in vars(self).items()})


class RollingWindow:
    """One snapshot of the totals for each second of the last minute."""

    def __init__(self, now_s: float) -> None:
        self.totals = Totals(now_s)
        self._snapshots = deque([Totals(now_s)], maxlen=LONG_WINDOW_S + 1)

    def snapshot(self, now_s: float) -> Totals:
        """Takes a snapshot, and returns the change since the previous one."""
        self._snapshots.append(replace(self.totals, seconds=now_s))
        return self.last(1)

    def last(self, seconds: int) -> Totals:
        snapshots = self._snapshots.copy()
        return snapshots[-1] - snapshots[max(len(snapshots) - 1 - seconds, 0)]


class RefusalCounts:
    """The requests refused since the start, by reason. Any thread may use it."""

    def __init__(self) -> None:
        self._counts = Counter(dict.fromkeys(RefusalReason, 0))
        self._lock = threading.Lock()

    def add(self, reason: RefusalReason, count: int) -> None:
        with self._lock:
            self._counts[reason] += count

    def copy(self) -> Counter[RefusalReason]:
        with self._lock:
            return self._counts.copy()


class LatencySamples:
    def __init__(self) -> None:
        self._ring: deque[tuple[float, float]] = deque(maxlen=_MAX_TIMINGS)

    def add(self, now_s: float, duration_s: float) -> None:
        self._ring.append((now_s, duration_s))

    def since(self, earliest_s: float) -> list[float]:
        return [duration_s for at_s, duration_s in self._ring.copy() if at_s >= earliest_s]


def percentiles(values: Iterable[float], *quantiles: float) -> list[float]:
    """Uses the nearest-rank method. Returns an empty list if there are no values."""
    ordered = sorted(values)
    return [ordered[math.ceil(quantile * len(ordered)) - 1] for quantile in quantiles] if ordered else []


class MemoryTrend(NamedTuple):
    span_s: float = 0
    bytes_per_hour: float | None = None
    """0 if there is no steady growth, and None if it is too early to tell."""
    risen_bytes: float = 0
    """How far the minimum has risen, if the growth is not steady."""

    def __str__(self) -> str:
        if self.bytes_per_hour is None:
            return "has no trend yet"
        if self.bytes_per_hour:
            change = f"grows by {self.bytes_per_hour / 1e6:,.0f} MB an hour"
        else:
            change = f"rose by {self.risen_bytes / 1e6:,.0f} MB" if self.risen_bytes else "is flat"
        return f"{change} over the last {format_duration(self.span_s)}, apart from the KV cache"


def memory_trend(readings: Sequence[float], period_s: float) -> MemoryTrend:
    """Returns the trend of all readings, or of the last ten minutes if a leak shows only there."""
    whole, latest = _trend(readings, period_s), _trend(readings[-int(_LATEST_S / period_s) :], period_s)
    return latest if latest.bytes_per_hour and not whole.bytes_per_hour else whole


def _trend(readings: Sequence[float], period_s: float) -> MemoryTrend:
    """A leak raises the minimum in each quarter of the readings. A burst or a warm-up does not."""
    size = len(readings) // 4
    if not size:
        return MemoryTrend()
    recent = readings[len(readings) - 4 * size :]
    floors = [min(recent[start : start + size]) for start in range(0, len(recent), size)]
    span_s, rise = len(recent) * period_s, min(later - earlier for earlier, later in itertools.pairwise(floors))
    if rise >= _STEADY_RISE_BYTES and span_s >= _SHORTEST_RATE_S:
        return MemoryTrend(span_s, rise / (size * period_s) * 3600)
    risen = floors[-1] - floors[0]
    return MemoryTrend(span_s, 0, risen if risen >= _FLAT_BYTES else 0)


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


_MEMORY_PERIOD_S, _MEMORY_SPAN_S = 5, 3600


class MemoryMonitor:
    """Tracks the resident memory of the engine, `llm` and Triton together, over the last hour."""

    def __init__(self, ready: EngineReady, engine_bytes: Callable[[], int]) -> None:
        self._read_engine = engine_bytes
        # On a CPU, the caches become resident as they are first used, which looks just like a leak.
        self._is_gpu = ready.gpu_bytes > 0
        self._block_bytes = 0 if self._is_gpu else ready.kv_cache_bytes / max(ready.capacity.num_blocks, 1)
        self._readings: deque[float] = deque(maxlen=_MEMORY_SPAN_S // _MEMORY_PERIOD_S)
        self._due_at_s = 0.0
        self.engine_bytes = self.total_bytes = 0
        self.trend = MemoryTrend()

    def tick(self, now_s: float, touched_blocks: int, encoder_cache_bytes: int = 0) -> None:
        if now_s >= self._due_at_s:
            self._due_at_s = now_s + _MEMORY_PERIOD_S
            self.engine_bytes = self._read_engine()
            self.total_bytes = self.engine_bytes + resident_bytes(os.getpid()) + resident_bytes(os.getppid())
            cache_bytes = touched_blocks * self._block_bytes + (0 if self._is_gpu else encoder_cache_bytes)
            self._readings.append(self.total_bytes - cache_bytes)
            self.trend = memory_trend(list(self._readings), _MEMORY_PERIOD_S)

    def reset(self) -> None:
        self._readings.clear()
        self._due_at_s = 0.0
