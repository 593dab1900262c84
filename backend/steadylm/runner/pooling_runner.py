"""`PoolingRunner`: runs one scheduler plan on an embedding model or a reranker, and pools instead of sampling.

Every pooling type reduces a range of positions: `PoolingConfig.pooled_positions`. Each batch slot has a running total,
to which a step adds its part of that range. The step that ends the prompt runs the head on the total.
"""

import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.kernels.interface import AttentionMetadata, ForwardBatch, Kernels
from steadylm.models.pooling import PoolingModel
from steadylm.protocol.outputs import NO_TOKEN
from steadylm.protocol.pooling import PoolingParams
from steadylm.runner.device import Device, Download, upload_together
from steadylm.runner.input_batch import DeviceLayout, HostLayout, InputBatch, NumPyInputBatch
from steadylm.runner.kv_cache import PagedKVCache
from steadylm.runner.kv_prefault import KVPrefaulter
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import IntArray, ModelRunnerOutput, SchedulerOutput
from steadylm.system import portable_math

_MIN_NORM = 1e-12  # as in torch's `normalize`


class _EncoderBatches:
    """An encoder computes each sequence whole, in the step that admits it. So nothing is kept between steps."""

    def __init__(self, kernels: Kernels, device: Device) -> None:
        self._device, self._no_blocks = device, torch.empty(0, dtype=torch.int64, device=kernels.device)

    def build(self, plan: SchedulerOutput, layout: HostLayout) -> ForwardBatch:
        assert [len(each.tokens) for each in plan.admissions] == plan.counts.tolist()
        token_ids = np.concatenate([each.tokens for each in plan.admissions], dtype=np.int64)
        second_segments = np.array([_second_segment_start(each.request.pooling) for each in plan.admissions])
        token_types = (layout.offsets >= second_segments.repeat(plan.counts)).astype(np.int64)
        arrays = token_ids, token_types, layout.offsets, layout.query_starts, layout.logits_indices
        ids, types, positions, query_starts, logits_indices = upload_together(self._device, *arrays)
        none = self._no_blocks
        metadata = AttentionMetadata(positions, none, query_starts, none, none, int(plan.counts.max()))
        return ForwardBatch(ids, (metadata,), logits_indices, token_types=types)


def _second_segment_start(params: PoolingParams | None) -> int:
    return np.iinfo(np.int64).max if not params or params.second_segment_start is None else params.second_segment_start


class _DecoderBatches:
    """A decoder has the KV cache that generation has, with its chunked prefill, prefix cache and CPU offload."""

    def __init__(self, kernels: Kernels, device: Device, capacity: Capacity) -> None:
        self._device = device
        self._input_batch = (NumPyInputBatch if kernels.device.type == "cpu" else InputBatch)(kernels, device, capacity)

    def build(self, plan: SchedulerOutput, layout: HostLayout) -> ForwardBatch:
        self._input_batch.update(plan)
        slots, starts, token_slots, offsets, logits_indices = upload_together(self._device, *layout)
        on_device = DeviceLayout(slots, starts, token_slots, offsets, logits_indices, int(plan.ends.max()))
        return self._input_batch.advance(on_device)


class PendingResults(NamedTuple):
    rows: Download | None = None
    """The head's output for each sequence that the step ends."""
    params: tuple[PoolingParams, ...] = ()
    elapsed_s: float = 0.0


class PoolingRunner:
    """Like `ModelRunner`, it only launches work until a step's result is waited for. It captures no CUDA graphs."""

    def __init__(
        self, model: PoolingModel, kernels: Kernels, device: Device, capacity: Capacity, kv_dtype: torch.dtype
    ) -> None:
        self._model, self._kernels, self._device = model, kernels, device
        self._prefaulter, self._kv_cache = KVPrefaulter(capacity), None
        self._build_batch: Callable[[SchedulerOutput, HostLayout], ForwardBatch]
        if capacity.has_kv_cache:
            self._kv_cache = PagedKVCache(kernels, device, capacity, model.kv_cache_specs, kv_dtype)
            self._prefaulter.add(self._kv_cache.storage)
            self._build_batch = _DecoderBatches(kernels, device, capacity).build
        else:
            self._build_batch = _EncoderBatches(kernels, device).build
        self._model_forward = model.bind_kv_cache(self._kv_cache.layer_caches if self._kv_cache else ())
        self._takes_maximum = model.pooling.pooling_type == "max"
        # These three are by batch slot. An admission overwrites them, so there is nothing to release.
        self._totals = kernels.allocate((capacity.max_batch_size, model.hidden_size), torch.float32)
        self._pooled_ranges = np.zeros((capacity.max_batch_size, 2), np.int64)
        self._params = [PoolingParams()] * capacity.max_batch_size

    def ended_copies(self, wait: bool) -> Iterable[int]:
        return self._kv_cache.ended_copies(wait) if self._kv_cache else ()

    def prefault(self) -> bool:
        return self._prefaulter.prefault()

    def num_prefaulted_blocks(self) -> int:
        return self._prefaulter.num_unused_resident

    def forward(self, plan: SchedulerOutput) -> PendingResults:
        if self._kv_cache:
            self._kv_cache.before_forward(plan)
        if not len(plan):
            return PendingResults()
        began_at_s = time.perf_counter()
        self._prefaulter.note_use(plan)
        if plan.admissions:
            self._admit(plan)
        layout = HostLayout.of(plan.batch_slots, plan.counts)
        # The model returns hidden states only for the part of each pooled range that lies in this step's chunk.
        # `pooled.offsets` has those tokens' indices in the batch, and `pooled.query_starts` divides them by sequence.
        firsts, ends = np.clip(self._pooled_ranges[plan.batch_slots].T, plan.starts, plan.ends)
        first_indices = layout.query_starts[:-1] + firsts - plan.starts
        pooled = HostLayout.of(plan.batch_slots, ends - firsts, first_indices)
        hidden_states = self._model_forward(self._build_batch(plan, layout._replace(logits_indices=pooled.offsets)))
        if self._kv_cache:
            self._kv_cache.after_forward(plan)
        row_starts, batch_slots = upload_together(self._device, pooled.query_starts, plan.batch_slots)
        if len(hidden_states):
            self._kernels.pool_rows(hidden_states, row_starts, batch_slots, self._totals, self._takes_maximum)
        ending = plan.batch_slots[plan.sampled]
        rows = self._device.download(self._run_head(ending)) if len(ending) else None
        params = tuple(self._params[batch_slot] for batch_slot in ending.tolist())
        return PendingResults(rows, params, time.perf_counter() - began_at_s)

    def sample(self, plan: SchedulerOutput, forward: PendingResults) -> Callable[[], ModelRunnerOutput]:
        """Nothing is sampled. This returns a function that waits for the step's results."""

        def wait() -> ModelRunnerOutput:
            pooled = list(map(_postprocess, forward.rows.wait_for_array(), forward.params)) if forward.rows else []
            return ModelRunnerOutput(
                [NO_TOKEN] * len(pooled), [0.0] * len(pooled), forward_s=forward.elapsed_s, pooled=pooled
            )

        return wait

    def _admit(self, plan: SchedulerOutput) -> None:
        """A preempted sequence starts its total again. The scheduler has it compute all of its pooled positions."""
        for admission in plan.admissions:
            params, positions = admission.request.pooling, self._model.pooled_positions(admission.request)
            assert params
            assert admission.cached_tokens <= positions.start
            self._pooled_ranges[admission.batch_slot] = positions.start, positions.stop
            self._params[admission.batch_slot] = params
        batch_slots = self._device.upload(np.array([admission.batch_slot for admission in plan.admissions]))
        self._totals.index_fill_(0, batch_slots, -torch.inf if self._takes_maximum else 0)

    def _run_head(self, batch_slots: IntArray) -> Tensor:
        firsts, ends = self._pooled_ranges[batch_slots].T
        indices, counts = upload_together(self._device, batch_slots, (ends - firsts).astype(np.float32))
        totals = self._totals[indices]
        return self._model.compute_logits(totals if self._takes_maximum else totals / counts[:, None])


def _postprocess(row: NDArray[np.float32], params: PoolingParams) -> bytes:
    """Returns nothing if a value is not finite. The squares are exact in float64, and `fsum` has no order."""
    values = row[: params.dimensions].astype(np.float64)
    if not np.isfinite(values).all():
        return b""
    if params.normalize:
        values /= max(math.sqrt(math.fsum((values * values).tolist())), _MIN_NORM)
    if params.sigmoid:
        values = np.array([1 / (1 + portable_math.exp(-value)) for value in values.tolist()])
    return values.astype(np.float32).tobytes()
