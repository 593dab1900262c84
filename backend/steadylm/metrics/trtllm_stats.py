"""Step and request statistics in the format of trtllm-serve's `/metrics` and `/perf_metrics`."""

import itertools
import time
from collections import deque
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from steadylm.engine.messages import EngineReady
from steadylm.frontend.request_state import RequestState, SequenceState
from steadylm.metrics.stats import RequestRecord, StepRecord, has_batch_slot, sequence_phase
from steadylm.protocol.outputs import SchedulerStats

_MAX_SEQUENCES_PER_STEP, _MAX_ENTRIES_KEPT = 1024, 16384
_STAGES = {"prefill": "CONTEXT_IN_PROGRESS", "decode": "GENERATION_IN_PROGRESS"}


class SequenceStats(NamedTuple):
    request_id: str
    stage: str
    prefilled_tokens: int
    output_tokens: int
    accepted_tokens: int
    scheduled: bool
    paused: bool
    new_blocks: int
    reused_blocks: int

    @classmethod
    def of(cls, request: RequestState, sequence: SequenceState, stats: SchedulerStats) -> "SequenceStats":
        history, ended = sequence.history, sequence.finish_reason is not None
        return cls(
            request.id,
            "GENERATION_COMPLETE" if ended else _STAGES.get(sequence_phase(sequence), "QUEUED"),
            min(history.prefilled_tokens, len(sequence.request.prompt_ids)),
            len(sequence.output_ids),
            history.accepted_tokens,
            history.last_step == stats.iteration
            if ended
            else has_batch_slot(sequence) and sequence.request.id not in stats.starved,
            history.is_preempted,
            history.blocks(sequence.length) - history.reused_blocks,
            history.reused_blocks,
        )


class RequestStats:
    """Records every sequence after every step, for `enable_iter_req_stats`. Only the latest steps are kept."""

    def __init__(self) -> None:
        self._steps: deque[tuple[float, list[SequenceStats]]] = deque()
        self._num_kept = 0
        self._ended: deque[RequestState] = deque(maxlen=_MAX_SEQUENCES_PER_STEP)

    def on_request_finished(self, request: RequestState) -> None:
        self._ended.append(request)

    def on_step(self, step: StepRecord, live: list[RequestState]) -> None:
        every = (
            SequenceStats.of(request, sequence, step.stats)
            for request in (*self._ended, *live)
            for sequence in request.sequences
        )
        if sequences := list(itertools.islice(every, _MAX_SEQUENCES_PER_STEP)):
            self._steps.append((step.ended_at_s, sequences))
        self._ended.clear()
        self._num_kept += len(sequences)
        while self._num_kept > _MAX_ENTRIES_KEPT:
            self._num_kept -= len(self._steps.popleft()[1])

    def by_end_of_step(self) -> dict[float, list[SequenceStats]]:
        return dict(self._steps.copy())


def iteration_stats(step: StepRecord, ready: EngineReady, sequences: Iterable[SequenceStats]) -> dict[str, Any]:
    stats, capacity, latency_ms = step.stats, ready.capacity, (step.ended_at_s - step.began_at_s) * 1000
    decoding = stats.scheduled - stats.prefilling
    ended_at = datetime.fromtimestamp(step.ended_at_s + time.time() - time.monotonic())
    drafts = {
        "numDraftTokens": step.draft_tokens,
        "numAcceptedTokens": step.accepted_tokens,
        "numRequestsWithDraftTokens": step.num_verified,
        "acceptanceLength": 1 + step.accepted_tokens / max(step.num_verified, 1),
        "iterLatencyMS": 0.0,
        "draftOverhead": 0.0,
    }
    request_stats = list(map(_request_stats, sequences))
    return {
        "timestamp": ended_at.strftime("%m-%d-%Y %H:%M:%S.%f"),
        "iter": stats.iteration,
        "iterLatencyMS": latency_ms,
        "newActiveRequestsQueueLatencyMS": step.queue_time_s * 1000,
        "numNewActiveRequests": step.num_started,
        "numActiveRequests": max(stats.running, stats.scheduled),
        "numQueuedRequests": stats.queued,
        "numCompletedRequests": step.num_ended,
        "maxNumActiveRequests": capacity.max_batch_size,
        "maxBatchSizeStatic": capacity.max_batch_size,
        "maxBatchSizeTunerRecommended": 0,
        "maxBatchSizeRuntime": capacity.max_batch_size,
        "maxNumTokensStatic": capacity.max_num_tokens,
        "maxNumTokensTunerRecommended": 0,
        "maxNumTokensRuntime": capacity.max_num_tokens,
        "gpuMemUsage": ready.gpu_bytes,
        "cpuMemUsage": step.resident_bytes,
        "pinnedMemUsage": ready.pinned_bytes,
        "kvCacheStats": {
            "maxNumBlocks": capacity.num_blocks,
            "freeNumBlocks": capacity.num_blocks - stats.used_blocks,
            "usedNumBlocks": stats.used_blocks,
            "tokensPerBlock": capacity.block_size,
            "allocTotalBlocks": stats.total_new_blocks,
            "allocNewBlocks": stats.total_new_blocks,
            "reusedBlocks": stats.total_reused_blocks,
            "missedBlocks": stats.total_new_blocks,
            "cacheHitRate": _hit_rate(stats.total_reused_blocks, stats.total_new_blocks),
        },
        "staticBatchingStats": None,
        "inflightBatchingStats": {
            "numScheduledRequests": stats.scheduled,
            "numContextRequests": stats.prefilling,
            "numGenRequests": decoding,
            "numPausedRequests": stats.preempted,
            "numCtxTokens": stats.prefill_tokens,
            "microBatchId": 0,
            "avgNumDecodedTokensPerIter": (decoding + step.accepted_tokens) / max(decoding, 1),
        },
        "specDecodingStats": drafts if step.num_verified else None,
    } | ({"requestStats": request_stats} if request_stats else {})


def _request_stats(sequence: SequenceStats) -> dict[str, Any]:
    return {
        "id": int(sequence.request_id, 16),
        "stage": sequence.stage,
        "contextPrefillPosition": sequence.prefilled_tokens,
        "numGeneratedTokens": sequence.output_tokens,
        "avgNumDecodedTokensPerIter": sequence.output_tokens
        / max(sequence.output_tokens - sequence.accepted_tokens, 1),
        "scheduled": sequence.scheduled,
        "paused": sequence.paused,
        "disServingStats": None,
        "allocTotalBlocksPerRequest": sequence.new_blocks,
        "allocNewBlocksPerRequest": sequence.new_blocks,
        "reusedBlocksPerRequest": sequence.reused_blocks,
        "missedBlocksPerRequest": sequence.new_blocks,
        "kvCacheHitRatePerRequest": _hit_rate(sequence.reused_blocks, sequence.new_blocks),
    }


def perf_metrics(record: RequestRecord) -> dict[str, Any]:
    perf = record.perf
    metrics = {
        "first_iter": record.first_step,
        "last_iter": record.last_step,
        "timing_metrics": {
            "server_arrival_time": perf.arrival_time_ns / 1e9,
            "arrival_time": perf.arrival_time_ns / 1e9,
            "first_scheduled_time": perf.first_scheduled_time_ns / 1e9,
            "first_token_time": perf.first_token_time_ns / 1e9,
            "server_first_token_time": perf.first_token_time_ns / 1e9,
            "last_token_time": perf.last_token_time_ns / 1e9,
        },
        "kv_cache_metrics": {
            "num_total_allocated_blocks": perf.kv_cache_alloc_total_blocks,
            "num_new_allocated_blocks": perf.kv_cache_alloc_new_blocks,
            "num_reused_blocks": perf.kv_cache_reused_blocks,
            "num_missed_blocks": perf.kv_cache_alloc_new_blocks,
        },
    }
    if perf.total_draft_tokens:
        names = ("acceptance_rate", "total_accepted_draft_tokens", "total_draft_tokens")
        metrics["speculative_decoding"] = {name: getattr(perf, name) for name in names}
    return {"request_id": int(record.id, 16), "perf_metrics": metrics}


def _hit_rate(reused_blocks: int, missed_blocks: int) -> float:
    return reused_blocks / max(reused_blocks + missed_blocks, 1)
