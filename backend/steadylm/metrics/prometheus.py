"""Metrics on Triton's metrics port: TensorRT-LLM's families under their own names, and ours.

Updates reach Triton through a `MetricPublisher`, a moment later.
"""

import bisect
import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from steadylm.engine.messages import EngineReady
from steadylm.metrics.findings import RULES
from steadylm.metrics.publisher import MetricPublisher, TritonMetric
from steadylm.metrics.stats import RequestRecord, Totals, kv_cache_usage
from steadylm.protocol.errors import RefusalReason
from steadylm.protocol.outputs import EngineOutputs, FinishReason, SchedulerStats

MAX_ADAPTER_LABELS, _OTHER_ADAPTERS = 512, "(other)"
"""Once this many names have been served, the requests of any further one are counted together."""
_IMAGE_COUNTERS = {
    "total_images": ("steadylm_images_total", "Images of the prompts begun"),
    "total_images_in_prefix": ("steadylm_images_in_cached_prefix_total", "Images inside a prefix cache hit"),
    "total_encoder_cache_hits": ("steadylm_encoder_cache_hits_total", "Other images that the encoder cache had"),
    "total_images_encoded": ("steadylm_images_encoded_total", "Images that the vision tower has encoded"),
    "total_encoder_failures": ("steadylm_encoder_failures_total", "Images that could not be encoded"),
}
"""By the field of `SchedulerStats`. They exist only for a model that takes images."""
_PERIOD_S = 0.1
"""How stale the iteration and draft counts, the timestamp and the memory may be while nothing else changes."""
_MANY_SEQUENCES = 64
"""With more running sequences, nearly every step changes a gauge, so all gauges update only every `_PERIOD_S`."""
_MAX_PROMPT_FLUSHES, _PROMPT_FLUSH_WINDOW_S = 500, 10

_GAUGE_FAMILIES = {  # name: (label, description)
    "nv_trt_llm_request_metrics": ("request_type", "Sequences in the batch"),
    "nv_trt_llm_runtime_memory_metrics": ("memory_type", "The engine's memory, in bytes"),
    "nv_trt_llm_kv_cache_block_metrics": ("kv_cache_block_type", "KV cache blocks"),
    "nv_trt_llm_inflight_batcher_metrics": ("inflight_batcher_specific_metric", "The last iteration's work"),
    "nv_trt_llm_general_metrics": ("general_type", "The last iteration's number, and its time in microseconds"),
    "steadylm_encoder_cache_bytes": ("type", "The vision tower's outputs that are kept, and their limit"),
    "steadylm_sequences": ("state", "Sequences in the engine"),
    "steadylm_finding": ("rule", "1 while the status has that finding"),
}
_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60)
_TOKENS = (10, 50, 100, 500, 1000)
_STEPS = (0, 1, 2, 4, 8, 32, 128, 1024)


class PrometheusMetrics:
    def __init__(
        self,
        labels: Mapping[str, str],
        ready: EngineReady,
        resident_bytes: Callable[[], int],
    ) -> None:
        """Every series has the `labels`, which say whose it is."""
        self._labels = dict(labels)
        self._ready, self._resident_bytes = ready, resident_bytes
        self._families: dict[str, Any] = {}
        self._gauges: dict[tuple[str, str], TritonMetric] = {}
        self._gauge_values: dict[tuple[str, str], float] = {}
        self._stats, self._published_at_s = SchedulerStats(), 0.0
        self._steps_began_at_s: deque[float] = deque(maxlen=_STEPS[-1] + 1)
        self._flushed_at_s = deque([-math.inf] * _MAX_PROMPT_FLUSHES, maxlen=_MAX_PROMPT_FLUSHES)
        self._publisher = MetricPublisher(
            self._metric("COUNTER", "steadylm_observations_dropped_total", "Observations missing from the histograms")
        )

        self._uncounted_steps_s: list[float] = []
        self._steps = self._metric("COUNTER", "steadylm_steps_total", "Engine steps")
        self._step_time = self._metric("COUNTER", "steadylm_step_seconds_total", "Time spent in engine steps")
        self._was_ready, self._checked_at_s = False, 0.0
        self._readiness = self._metric("GAUGE", "steadylm_ready", "1 if requests are accepted and make progress")
        self._heartbeat = self._metric("GAUGE", "steadylm_heartbeat_seconds", "When steadylm_ready was last checked")
        self._engines = self._metric("GAUGE", "steadylm_engines", "Engines that are loaded, of dp_size")
        self._live = self._metric("GAUGE", "steadylm_requests_live", "Requests accepted and not yet ended")
        self._accepted = self._metric("COUNTER", "steadylm_requests_accepted_total", "Requests accepted")
        self._refused = {
            reason: self._metric("COUNTER", "steadylm_requests_refused_total", "Requests refused", reason=reason.value)
            for reason in RefusalReason
        }
        self._ended = {
            reason: self._metric("COUNTER", "steadylm_requests_ended_total", "Requests ended", outcome=reason.value)
            for reason in FinishReason
        }
        self._ended_by_adapter: dict[str, TritonMetric] = {}
        self._updates: dict[str, TritonMetric] = {}
        self._weights_version: TritonMetric | None = None
        self._preemptions = self._metric("COUNTER", "steadylm_preemptions_total", "Sequences preempted")
        self._drafted = self._metric("COUNTER", "steadylm_draft_tokens_total", "Draft tokens checked")
        self._drafts_accepted = self._metric("COUNTER", "steadylm_draft_tokens_accepted_total", "Draft tokens accepted")
        self._image_counters = {
            field: self._metric("COUNTER", name, description)
            for field, (name, description) in (_IMAGE_COUNTERS if ready.capacity.vision else {}).items()
        }
        self._restarts = self._metric("COUNTER", "steadylm_engine_restarts_total", "Engine processes replaced")
        self._prompt_tokens = self._metric("COUNTER", "steadylm_prompt_tokens_total", "Tokens of the prompts begun")
        self._cached_tokens = self._metric(
            "COUNTER", "steadylm_cached_prompt_tokens_total", "Prompt tokens that came from the prefix cache"
        )
        self._output_tokens = self._metric("COUNTER", "steadylm_output_tokens_total", "Tokens generated")
        self._queue_time = self._histogram(
            "steadylm_queue_seconds", "From arrival to a sequence's first step", _SECONDS
        )
        self._queue_steps = self._histogram(
            "steadylm_queue_steps", "Steps that began without a sequence after it had arrived", _STEPS
        )
        self._first_token = self._histogram(
            "steadylm_time_to_first_token_seconds", "From arrival to a first token", _SECONDS
        )
        self._token_gap = self._histogram(
            "steadylm_time_between_tokens_seconds", "For each step, the longest that one of its tokens took", _SECONDS
        )
        self._input_length = self._histogram(
            "nv_llm_input_token_len", "Prompt tokens of a request", _TOKENS, response_metric_type="total_input_tokens"
        )
        self._output_length = self._histogram(
            "nv_llm_output_token_len", "Output tokens of a request", _TOKENS, response_metric_type="total_output_tokens"
        )
        self._findings: Collection[str] | None = None
        self.set_findings([])

    def add_adapter(self, name: str) -> None:
        """A series is never removed. During a reload two processes share it, and Triton would free it under one."""
        label = name if len(self._ended_by_adapter) < MAX_ADAPTER_LABELS else _OTHER_ADAPTERS
        if name not in self._ended_by_adapter and label not in self._ended_by_adapter:
            description = "Requests ended, by adapter"
            counter = self._metric("COUNTER", "steadylm_adapter_requests_total", description, adapter=label)
            self._ended_by_adapter[label] = counter

    def set_weights_version(self, num_updates: int) -> None:
        """The version's name is no label, because every update would add a series."""
        if self._weights_version is None:
            description = "How many times the weights have been replaced"
            self._weights_version = self._metric("GAUGE", "steadylm_weights_version", description)
        self._publisher.set(self._weights_version, num_updates)

    def on_update(self, action: str) -> None:
        if action not in self._updates:
            description = "Updates of the adapters and the weights"
            self._updates[action] = self._metric("COUNTER", "steadylm_updates_total", description, action=action)
        self._publisher.increment(self._updates[action])
        self._publisher.flush()

    def on_request_accepted(self, live: int) -> None:
        self._publisher.increment(self._accepted)
        self._publisher.set(self._live, live)
        if live == 1:
            self._flush_promptly()

    def on_refused(self, reason: RefusalReason, count: int) -> None:
        """Any thread may call this."""
        self._publisher.increment(self._refused[reason], count)

    def on_step(self, outputs: EngineOutputs) -> None:
        if outputs.stats.scheduled or outputs.stats.encoding:
            self._steps_began_at_s.append(outputs.began_at_s)
            self._uncounted_steps_s.append(outputs.ended_at_s - outputs.began_at_s)

    def on_sequence_started(self, arrived_at_s: float, began_at_s: float) -> None:
        self._publisher.observe(self._queue_time, max(began_at_s - arrived_at_s, 0))
        self._publisher.observe(
            self._queue_steps, len(self._steps_began_at_s) - bisect.bisect(self._steps_began_at_s, arrived_at_s)
        )

    def on_first_token(self, latency_s: float) -> None:
        self._publisher.observe(self._first_token, latency_s)

    def on_token_gap(self, gap_s: float) -> None:
        self._publisher.observe(self._token_gap, gap_s)

    def on_request_finished(self, record: RequestRecord, outcome: FinishReason, live: int) -> None:
        self._publisher.observe(self._input_length, record.prompt_tokens)
        self._publisher.observe(self._output_length, record.output_tokens)
        self._publisher.increment(self._ended[outcome])
        for adapter in record.adapters:
            label = adapter if adapter in self._ended_by_adapter else _OTHER_ADAPTERS
            self._publisher.increment(self._ended_by_adapter[label])
        self._publisher.set(self._live, live)
        if live == 0:
            self._flush_promptly()

    def heartbeat(self, ready: bool, now_s: float) -> None:
        """Publishes readiness and the step counters, once a second and whenever readiness changes.

        This hangs while Triton is frozen. `llm` then falls silent, which is how the launcher notices.
        """
        self._publisher.wait_if_stuck()
        if ready != self._was_ready or now_s - self._checked_at_s >= 1:
            has_changed, self._was_ready, self._checked_at_s = ready != self._was_ready, ready, now_s
            self._publisher.set(self._readiness, ready)
            self._publisher.set(self._heartbeat, time.time())
            self._publisher.increment(self._steps, len(self._uncounted_steps_s))
            self._publisher.increment(self._step_time, sum(self._uncounted_steps_s))
            self._uncounted_steps_s.clear()
            if has_changed:
                self._flush_promptly()

    def count_tokens(self, new: Totals) -> None:
        self._publisher.increment(self._prompt_tokens, new.prompt_tokens)
        self._publisher.increment(self._cached_tokens, new.cached_tokens)
        self._publisher.increment(self._output_tokens, new.output_tokens)

    def set_findings(self, rules: Collection[str]) -> None:
        if rules != self._findings:
            self._findings = rules
            for rule in RULES:
                self._set("steadylm_finding", rule, rule in rules)
            self._flush_promptly()

    def engines(self, loaded: int) -> None:
        self._publisher.set(self._engines, loaded)

    def on_engine_restart(self) -> None:
        self._publisher.increment(self._restarts)

    def update_gauges(self, stats: SchedulerStats, now_s: float) -> None:
        is_idle = not stats.running and not stats.queued
        if is_idle:  # no further step will come to clear this one's work
            stats = dataclasses.replace(stats, scheduled=0, prefilling=0, prefill_tokens=0)
        last = self._stats
        unchanged = last == dataclasses.replace(
            stats,
            iteration=last.iteration,
            total_new_blocks=last.total_new_blocks,
            waiting_for=last.waiting_for,
            starved=last.starved,
            total_draft_tokens=last.total_draft_tokens,
            total_accepted_tokens=last.total_accepted_tokens,
        )
        throttled = stats.running > _MANY_SEQUENCES or (unchanged and stats.running > 0)
        if throttled and now_s - self._published_at_s < _PERIOD_S:
            return
        for counter, growth in (
            (self._preemptions, stats.total_preemptions - last.total_preemptions),
            (self._drafted, stats.total_draft_tokens - last.total_draft_tokens),
            (self._drafts_accepted, stats.total_accepted_tokens - last.total_accepted_tokens),
            *((each, getattr(stats, field) - getattr(last, field)) for field, each in self._image_counters.items()),
        ):
            if growth > 0:  # a new engine counts from 0
                self._publisher.increment(counter, growth)
        self._stats, self._published_at_s = stats, now_s
        for family, values in self._gauge_readings(stats).items():
            for label, value in values.items():
                self._set(family, label, value)
        if is_idle:
            self._flush_promptly()

    def close(self) -> None:
        """Triton goes on serving the last values of a model that it has unloaded."""
        self._publisher.set(self._readiness, False)
        self._publisher.close()

    def _flush_promptly(self) -> None:
        """Publishes now, so that a script that sends one request and then scrapes finds that request counted.

        This is for changes between idle and busy, when no other request can be held up, and for changes of health. A
        stream of such changes is left to the publisher's thread.
        """
        now_s, times_s = time.monotonic(), self._flushed_at_s
        if now_s - times_s[0] >= _PROMPT_FLUSH_WINDOW_S:
            times_s.append(now_s)
            self._publisher.flush()

    def _gauge_readings(self, stats: SchedulerStats) -> dict[str, dict[str, float]]:
        capacity = self._ready.capacity
        active = max(stats.running, stats.scheduled)  # includes the sequences that finished in this step
        readings: dict[str, dict[str, float]] = {
            "nv_trt_llm_request_metrics": {
                "active": active,
                "max": capacity.max_batch_size,
                "scheduled": stats.scheduled,
                "context": stats.prefilling,
                "waiting": active - stats.scheduled,
            },
            "nv_trt_llm_runtime_memory_metrics": {
                "cpu": self._resident_bytes(),
                "gpu": self._ready.gpu_bytes,
                "pinned": self._ready.pinned_bytes,
            },
            "nv_trt_llm_kv_cache_block_metrics": {
                "max": capacity.num_blocks,
                "free": capacity.num_blocks - stats.used_blocks,
                "used": stats.used_blocks,
                "reused": stats.total_reused_blocks,
                "tokens_per": capacity.block_size,
                "fraction": kv_cache_usage(stats, capacity),
            },
            "nv_trt_llm_inflight_batcher_metrics": {
                "total_context_tokens": stats.prefill_tokens,
                "generation_requests": stats.scheduled - stats.prefilling,
                "micro_batch_id": 0,
                "paused_requests": stats.preempted,
            },
            "steadylm_sequences": {"running": stats.running, "queued": stats.queued},
            "nv_trt_llm_general_metrics": {"iteration_counter": stats.iteration, "timestamp": time.time_ns() // 1000},
        }
        if vision := capacity.vision:
            readings["steadylm_encoder_cache_bytes"] = {"used": stats.encoder_cache_bytes, "max": vision.cache_bytes}
        return readings

    def _set(self, family: str, label: str, value: float) -> None:
        key = (family, label)
        if key not in self._gauges:
            label_name, description = _GAUGE_FAMILIES[family]
            self._gauges[key] = self._metric("GAUGE", family, description, None, **{label_name: label})
        if self._gauge_values.get(key) != value:
            self._gauge_values[key] = value
            self._publisher.set(self._gauges[key], value)

    def _histogram(self, name: str, description: str, buckets: Sequence[float], **labels: str) -> Any:
        return self._metric("HISTOGRAM", name, description, [float(bound) for bound in buckets], **labels)

    def _metric(self, kind: str, name: str, description: str, buckets: list[float] | None = None, **labels: str) -> Any:
        if name not in self._families:
            self._families[name] = pb_utils.MetricFamily(name, description, getattr(pb_utils.MetricFamily, kind))
        return self._families[name].Metric(labels=self._labels | labels, buckets=buckets)
