"""`RecurrentState`: the live state of a model's recurrent layers, and the copies between it and its snapshots.

Each batch slot has one float32 row, in which the layers' states lie side by side. The kernels update it in place. A row
is never cleared: a sequence at position 0 ignores its contents, and any other sequence starts from a snapshot.

A snapshot is a row's bytes, spread over `Capacity.snapshot_blocks` blocks of the KV cache. The scheduler decides when
to take one; see `scheduler/kv_cache/snapshots.py`.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.interface import Kernels
from steadylm.kernels.recurrent import aligned
from steadylm.runner.device import Device
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.kv_cache.spec import KVCacheSpec, RecurrentStateSpec


def state_bytes(specs: Sequence[KVCacheSpec]) -> int:
    """The recurrent state of one sequence on one rank."""
    return sum(map(aligned, _state_sizes(specs))) * torch.float32.itemsize


def _state_sizes(specs: Sequence[KVCacheSpec]) -> list[int]:
    return [spec.state_elements for spec in specs if isinstance(spec, RecurrentStateSpec)]


class RecurrentState:
    """Under DP attention a rank has rows only for its own batch slots, so slot `i` uses row `i // attention_dp_size`.

    The last row belongs to the padding slot.
    """

    def __init__(
        self, kernels: Kernels, device: Device, capacity: Capacity, specs: Sequence[KVCacheSpec], storage: list[Tensor]
    ) -> None:
        """`storage` is the KV cache: tensors of [planes, blocks, words]."""
        self._device, self._storage, self._slots_per_row = device, storage, capacity.attention_dp_size
        self.layers: list[Tensor] = []
        """For each recurrent layer, its columns of all rows."""
        if not (needed_bytes := state_bytes(specs)):
            return
        self._part_words = [capacity.snapshot_blocks * len(each) * each.shape[2] for each in storage]
        snapshot_bytes = sum(self._part_words) * storage[0].itemsize
        assert not 0 < snapshot_bytes < needed_bytes
        # A row is padded to whole blocks, so that a snapshot needs no staging buffer.
        row_elements = aligned(-(-max(needed_bytes, snapshot_bytes) // torch.float32.itemsize))
        rows = kernels.allocate((capacity.max_batch_size // self._slots_per_row + 1, row_elements), torch.float32)
        self._row_words = rows.view(storage[0].dtype)[:, : sum(self._part_words)]
        start = 0
        for size in _state_sizes(specs):
            self.layers.append(rows[:, start : start + size])
            start += aligned(size)

    def save(self, batch_slot: int, blocks: tuple[int, ...]) -> None:
        for storage, block_ids, part in self._parts(batch_slot, blocks):
            storage.index_copy_(1, block_ids, part)

    def load(self, batch_slot: int, blocks: tuple[int, ...]) -> None:
        for storage, block_ids, part in self._parts(batch_slot, blocks):
            torch.index_select(storage, 1, block_ids, out=part)

    def _parts(self, batch_slot: int, blocks: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each storage tensor, the blocks' ids on the device, and the part of the row that goes there."""
        block_ids = self._device.upload(np.array(blocks))
        parts = self._row_words[batch_slot // self._slots_per_row].split(self._part_words)
        for storage, part in zip(self._storage, parts, strict=True):
            yield storage, block_ids, part.view(len(storage), len(blocks), -1)
