"""The KV cache's tensors on the device, its CPU blocks, and the copies between the two.

All blocks have one size, so that one pool can serve both sliding-window and full attention layers. A block is divided
into lanes. A lane holds one layer's keys and values, and each layer of a KV cache group has its own lane. For example,
Gemma 3 27B gets blocks of 10 lanes, one group for its 10 full attention layers, and six groups for its 52
sliding-window layers.

For each `TokenShape`, the device has one tensor of [lanes, planes, blocks, elements]. A CPU block holds all lanes of
one block contiguously, so that it crosses the bus in one copy. Blocks are gathered in a staging buffer for that.

A recurrent layer has no lane. Its state is in `RecurrentState`, whose snapshots fill whole blocks of the same pool.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.interface import Heads, Kernels, KVCache, kv_plane_elements
from steadylm.models.interface import LayerKVCache
from steadylm.runner.device import Device, Event
from steadylm.runner.out_of_memory import Stage, allocating
from steadylm.runner.recurrent_state import RecurrentState, state_bytes
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.kv_cache.spec import (
    FULL_ATTENTION,
    KVCacheGroup,
    KVCacheSpec,
    RecurrentStateSpec,
    SharedKVSpec,
    TokenShape,
    attention_groups,
)
from steadylm.scheduler.output import BlockCopy, BlockFork, SchedulerOutput

_MAX_GROUPS = 8
"""More groups would waste less memory, but each costs the host time in every step."""
_BLOCKS_PER_SNAPSHOT = 64
"""The size of a block in a model without attention, where no keys and values decide it."""


class LayerPlacement(NamedTuple):
    group: int
    """The index of the layer's KV cache group, and so of its block table."""
    shape: TokenShape
    lane: int
    """The index among the block's lanes of that shape."""


def place_layers(specs: Sequence[KVCacheSpec], groups: Sequence[KVCacheGroup]) -> list[LayerPlacement]:
    """Returns a place for each layer that stores keys and values.

    The layers of each kind are dealt round-robin to that kind's groups. A kind with no group uses full attention.
    """
    placements, placed = [], Counter[tuple[KVCacheGroup, TokenShape]]()
    for spec in specs:
        if spec.group is None:
            continue
        group = spec.group if spec.group in groups else FULL_ATTENTION
        lane, turn = divmod(placed[group, spec.token_shape], groups.count(group))
        placed[group, spec.token_shape] += 1
        placements.append(LayerPlacement(groups.index(group) + turn, spec.token_shape, lane))
    return placements


def count_lanes(specs: Sequence[KVCacheSpec], groups: Sequence[KVCacheGroup]) -> dict[TokenShape, int]:
    """How many lanes of each shape a block has."""
    return {each.shape: each.lane + 1 for each in sorted(place_layers(specs, groups), key=lambda each: each.lane)}


def token_elements(specs: Sequence[KVCacheSpec], groups: Sequence[KVCacheGroup] = (FULL_ATTENTION,)) -> int:
    """How many elements one token takes in one block."""
    return sum(count * shape.num_planes * shape.num_features for shape, count in count_lanes(specs, groups).items())


def choose_kv_cache_groups(
    specs: Sequence[KVCacheSpec], draft_specs: Sequence[KVCacheSpec] = ()
) -> tuple[KVCacheGroup, ...]:
    """Chooses the groups that minimize the product of a short sequence's and a long sequence's memory per token.

    A draft model has its own lanes in every block, and needs a full attention group even if the target has none.

    A model of recurrent layers alone gets one group with the smallest window. Its sequences then have a block table
    like any other, and hold a few blocks however long they are.
    """
    counts = Counter(spec.group for spec in specs if spec.group)
    if draft_specs:
        counts[FULL_ATTENTION] = max(counts[FULL_ATTENTION], 1)
    if not counts:
        return attention_groups(1) if state_bytes(specs) else ()
    draft_elements = token_elements(draft_specs)

    def split(layers_per_group: int) -> tuple[KVCacheGroup, ...]:
        return tuple(group for group in sorted(counts) for _ in range(-(-counts[group] // layers_per_group)))

    def cost(groups: tuple[KVCacheGroup, ...]) -> tuple[int, int]:
        size = token_elements(specs, groups) + draft_elements
        return size * len(groups) * size * groups.count(FULL_ATTENTION), len(groups)

    choices = {split(layers_per_group) for layers_per_group in range(1, len(specs) + 1)}
    return min(sorted(groups for groups in choices if len(groups) <= max(_MAX_GROUPS, len(counts))), key=cost)


_STAGING_BYTES = 128 * 2**20
_FORK_BYTES = 16 * 2**20
_SLAB_BYTES = 2**30  # torch rounds pinned memory up to a power of two, so a large cache is made of such pieces
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def block_bytes(
    specs: Sequence[KVCacheSpec],
    block_size: int,
    dtype: torch.dtype,
    groups: Sequence[KVCacheGroup] = (FULL_ATTENTION,),
) -> int:
    planes = ((count * shape.num_planes, shape) for shape, count in count_lanes(specs, groups).items())
    kv_bytes = sum(count * kv_plane_elements(shape, block_size, dtype) for count, shape in planes) * dtype.itemsize
    return kv_bytes or -(-state_bytes(specs) // (8 * _BLOCKS_PER_SNAPSHOT)) * 8


def snapshot_blocks(
    specs: Sequence[KVCacheSpec], block_size: int, dtype: torch.dtype, groups: Sequence[KVCacheGroup]
) -> int:
    """The value for `Capacity.snapshot_blocks`."""
    return -(-size // block_bytes(specs, block_size, dtype, groups)) if (size := state_bytes(specs)) else 0


class PagedKVCache:
    def __init__(
        self, kernels: Kernels, device: Device, capacity: Capacity, specs: Sequence[KVCacheSpec], dtype: torch.dtype
    ) -> None:
        self._device, size, groups = device, capacity.block_size, capacity.groups
        storage = {
            shape: kernels.allocate(
                (count, shape.num_planes, capacity.num_blocks + 1, kv_plane_elements(shape, size, dtype)), dtype
            )
            for shape, count in count_lanes(specs, groups).items()
        }
        self.block_bytes = cpu_block_bytes = block_bytes(specs, size, dtype, groups)
        tensors = [each.flatten(0, 1) for each in storage.values()]
        tensors = tensors or [kernels.allocate((1, capacity.num_blocks + 1, self.block_bytes), torch.uint8)]

        # torch gathers one element at a time, so view the bytes as the widest integers that divide a lane.
        word = _WORDS[math.gcd(8, *(each.shape[-1] * each.itemsize for each in tensors))]
        self.storage = [each.view(word) for each in tensors]
        """For each shape, [the planes of all lanes, blocks, words]."""
        self.recurrent_state = RecurrentState(kernels, device, capacity, specs, self.storage)

        self.layer_caches: list[LayerKVCache] = []
        places, states = iter(place_layers(specs, groups)), iter(self.recurrent_state.layers)
        for spec in specs:
            if isinstance(spec, SharedKVSpec):
                layer_cache = self.layer_caches[spec.source]
            elif isinstance(spec, RecurrentStateSpec):
                layer_cache = LayerKVCache(KVCache(state := next(states), state))
            else:
                group, shape, lane = next(places)
                layer_cache = LayerKVCache(kernels.kv_cache(storage[shape][lane], size, Heads(*spec.heads)), group)
            self.layer_caches.append(layer_cache)

        self._blocks_per_slab = per_slab = max(_SLAB_BYTES // cpu_block_bytes, 1)
        counts = (
            min(per_slab, capacity.num_cpu_blocks - start) for start in range(0, capacity.num_cpu_blocks, per_slab)
        )
        with allocating(Stage.HOST_CACHE):
            self._slabs = [
                device.allocate_host_memory(count * cpu_block_bytes).view(word).view(count, -1) for count in counts
            ]
        if self._slabs:
            self._save_staging, self._restore_staging = kernels.allocate(
                (2, max(_STAGING_BYTES // cpu_block_bytes, 1), cpu_block_bytes // word.itemsize), word
            )
        self._save_staging_free = device.record_event()
        self._in_flight: deque[tuple[int, Event]] = deque()

    def before_forward(self, plan: SchedulerOutput) -> None:
        """Starts the plan's copies, in an order in which each reads its blocks before a later one overwrites them."""
        for copy in plan.copies:
            if copy.to_cpu:
                self.start_copy(copy)
        for load in plan.state_loads:
            self.recurrent_state.load(load.batch_slot, load.blocks)
        self.fork_blocks([fork for admission in plan.admissions for fork in admission.forks])
        for copy in plan.copies:
            if not copy.to_cpu:
                self.start_copy(copy)

    def after_forward(self, plan: SchedulerOutput) -> None:
        for save in plan.state_saves:
            self.recurrent_state.save(save.batch_slot, save.blocks)

    def start_copy(self, copy: BlockCopy) -> None:
        for blocks, cpu_blocks in self._chunks(copy):
            (self._save if copy.to_cpu else self._restore)(blocks, cpu_blocks)
        with self._device.copy_stream():
            self._in_flight.append((copy.id, self._device.record_event()))

    def fork_blocks(self, forks: Sequence[BlockFork]) -> None:
        """A fork's source may be a later one's target. So chunks run in order, and each reads before it writes."""
        if not forks:
            return
        pairs = self._device.upload(np.array(forks))
        for chunk in pairs.split(max(_FORK_BYTES // self.block_bytes, 1)):
            for storage in self.storage:
                storage.index_copy_(1, chunk[:, 1], storage.index_select(1, chunk[:, 0]))

    def ended_copies(self, wait: bool) -> Iterator[int]:
        """Yields the ids of the copies that have completed. With `wait`, it first waits for the oldest copy."""
        if wait and self._in_flight:
            self._in_flight[0][1].synchronize()
        while self._in_flight and self._in_flight[0][1].query():
            yield self._in_flight.popleft()[0]

    def _save(self, blocks: tuple[int, ...], cpu_blocks: list[Tensor]) -> None:
        """Gathers the blocks on the main stream, so that the next step may overwrite them, and copies on the side."""
        device, staging = self._device, self._save_staging[: len(blocks)]
        device.wait_event(self._save_staging_free)
        block_ids = device.upload(np.array(blocks))
        for storage, part in self._parts(staging):
            part.copy_(storage[:, block_ids])
        with device.copy_stream():
            for cpu_block, staged in zip(cpu_blocks, staging, strict=True):
                cpu_block.copy_(staged, non_blocking=True)
            self._save_staging_free = device.record_event()

    def _restore(self, blocks: tuple[int, ...], cpu_blocks: list[Tensor]) -> None:
        staging = self._restore_staging[: len(blocks)]
        with self._device.copy_stream():
            for cpu_block, staged in zip(cpu_blocks, staging, strict=True):
                staged.copy_(cpu_block, non_blocking=True)
            block_ids = self._device.upload(np.array(blocks))
            for storage, part in self._parts(staging):
                storage[:, block_ids] = part

    def _parts(self, staging: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each shape's storage tensor, with the matching view of the staging buffer."""
        parts = staging.split([len(storage) * storage.shape[2] for storage in self.storage], dim=1)
        for storage, part in zip(self.storage, parts, strict=True):
            yield storage, part.unflatten(1, (len(storage), -1)).transpose(0, 1)

    def _chunks(self, copy: BlockCopy) -> Iterator[tuple[tuple[int, ...], list[Tensor]]]:
        size = len(self._save_staging)
        for start in range(0, len(copy.blocks), size):
            places = (divmod(cpu_block, self._blocks_per_slab) for cpu_block in copy.cpu_blocks[start : start + size])
            yield copy.blocks[start : start + size], [self._slabs[slab][index] for slab, index in places]
