"""The memory of the KV blocks, on the device and on the host, and the copies between the two.

Layout: for each shape of lane (see `layout`), the pool has [lanes, keys and values, blocks, bytes]. A host slot is one
block's bytes from every lane, together, so that it crosses the bus in one piece. Blocks pass through a staging buffer
on the device for that.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.interface import Kernels
from steadylm.models.model import CacheLayer, Place
from steadylm.runner.device import Device, Mark
from steadylm.runner.layout import lanes, seats, token_elements
from steadylm.runner.out_of_memory import Stage, allocating
from steadylm.scheduling.capacity import Capacity
from steadylm.scheduling.plan import Copy

_STAGING_BYTES = 128 * 2**20
_SLAB_BYTES = 2**30  # torch rounds pinned memory up to a power of two, so a large cache is made of such pieces
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def block_bytes(
    layers: Sequence[CacheLayer], block_size: int, dtype: torch.dtype, windows: Sequence[int] = (0,)
) -> int:
    return token_elements(layers, windows) * block_size * dtype.itemsize


class KVPool:
    def __init__(
        self, kernels: Kernels, device: Device, capacity: Capacity, layers: Sequence[CacheLayer], dtype: torch.dtype
    ) -> None:
        self._device, size, windows = device, capacity.block_size, capacity.windows
        storage = {
            shape: kernels.allocate((count, shape.planes, capacity.num_blocks + 1, size * shape.features), dtype)
            for shape, count in lanes(layers, windows).items()
        }
        self.places = [
            Place(kernels.kv_cache(storage[seat.shape][seat.lane], size, layer.heads), seat.table)
            for layer, seat in zip(layers, seats(layers, windows), strict=True)
        ]
        self.block_bytes = slot_bytes = block_bytes(layers, size, dtype, windows)

        # torch gathers an element at a time
        word = _WORDS[math.gcd(8, *(size * shape.features * dtype.itemsize for shape in storage))]
        self._storage = [each.flatten(0, 1).view(word) for each in storage.values()]
        self._slots_per_slab = per_slab = max(_SLAB_BYTES // slot_bytes, 1)
        counts = (
            min(per_slab, capacity.num_host_blocks - start) for start in range(0, capacity.num_host_blocks, per_slab)
        )
        with allocating(Stage.HOST_CACHE):
            self._slabs = [device.host_memory(count * slot_bytes).view(word).view(count, -1) for count in counts]
        if self._slabs:
            self._leaving, self._arriving = kernels.allocate(
                (2, max(_STAGING_BYTES // slot_bytes, 1), slot_bytes // word.itemsize), word
            )
        self._leaving_is_free = device.mark()
        self._in_flight: deque[tuple[int, Mark]] = deque()

    def start(self, copy: Copy) -> None:
        for blocks, slots in self._pieces(copy):
            (self._save if copy.to_host else self._restore)(blocks, slots)
        with self._device.aside():
            self._in_flight.append((copy.id, self._device.mark()))

    def ended_copies(self, wait: bool) -> Iterator[int]:
        """`wait` is for the oldest, if there is one."""
        if wait and self._in_flight:
            self._in_flight[0][1].synchronize()
        while self._in_flight and self._in_flight[0][1].query():
            yield self._in_flight.popleft()[0]

    def _save(self, blocks: tuple[int, ...], slots: list[Tensor]) -> None:
        """The blocks are read in line with the steps, so the very next may overwrite them. The bus is crossed aside."""
        device, staging = self._device, self._leaving[: len(blocks)]
        device.after(self._leaving_is_free)
        chosen = device.upload(np.array(blocks))
        for storage, part in self._parts(staging):
            part.copy_(storage[:, chosen])
        with device.aside():
            for slot, staged in zip(slots, staging, strict=True):
                slot.copy_(staged, non_blocking=True)
            self._leaving_is_free = device.mark()

    def _restore(self, blocks: tuple[int, ...], slots: list[Tensor]) -> None:
        staging = self._arriving[: len(blocks)]
        with self._device.aside():
            for slot, staged in zip(slots, staging, strict=True):
                staged.copy_(slot, non_blocking=True)
            chosen = self._device.upload(np.array(blocks))
            for storage, part in self._parts(staging):
                storage[:, chosen] = part

    def _parts(self, staging: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each shape's storage, and its part of the staged blocks in the same layout."""
        parts = staging.split([len(storage) * storage.shape[2] for storage in self._storage], dim=1)
        for storage, part in zip(self._storage, parts, strict=True):
            yield storage, part.unflatten(1, (len(storage), -1)).transpose(0, 1)

    def _pieces(self, copy: Copy) -> Iterator[tuple[tuple[int, ...], list[Tensor]]]:
        size = len(self._leaving)
        for start in range(0, len(copy.blocks), size):
            places = (divmod(slot, self._slots_per_slab) for slot in copy.slots[start : start + size])
            yield copy.blocks[start : start + size], [self._slabs[slab][index] for slab, index in places]
