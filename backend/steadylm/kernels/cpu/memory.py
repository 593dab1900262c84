"""The CPU kernels' allocators: `Arena` for weights and KV blocks, and `ScratchPool` for kernel outputs."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

_REGION_BYTES = 256 * 2**20
_SLACK_BYTES = 256  # a microkernel reads all 32 columns of a panel, even at a tensor's end


class Arena:
    """Allocates zeroed, cache-line-aligned tensors, which become resident only when they are written.

    The tensors are carved from large regions, so that Linux can back them with huge pages. Every step reads every
    weight, and would otherwise miss the TLB every 4 KB.
    """

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        taken = -(-(size + _SLACK_BYTES) // 64) * 64
        if taken > len(self._unused):
            region = mmap.mmap(-1, max(taken, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            self._unused = torch.frombuffer(region, dtype=torch.uint8)
        memory, self._unused = self._unused[:size], self._unused[taken:]
        return memory.view(dtype).view(*shape)


@dataclass
class _Buffer:
    memory: NDArray[np.uint8]
    user: Callable[[], object] = lambda: None


class ScratchPool:
    """Allocates kernel outputs. Inside `persistent()`, their addresses stay valid forever, as graph replay needs.

    A persistent buffer is reused as soon as no array refers to it. So all layers and all recordings work in the same
    few buffers, which stay in the processor's cache. Sizes are powers of two, so the buffers total a small multiple of
    what the largest pass needs at once.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena, self._is_persistent = arena, False
        self._buffers: defaultdict[int, list[_Buffer]] = defaultdict(list)  # by size

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        if not self._is_persistent:
            return np.empty(shape, dtype)
        size = 1 << (math.prod(shape) * np.dtype(dtype).itemsize - 1).bit_length()
        buffer = next((each for each in self._buffers[size] if each.user() is None), None)
        if buffer is None:
            self._buffers[size].append(buffer := _Buffer(self._arena.allocate((size,), torch.uint8).numpy()))
        array: NDArray[Any] = np.ndarray(shape, dtype, buffer.memory)
        buffer.user = weakref.ref(array)
        return array

    def untracked_view(self, array: NDArray[Any]) -> NDArray[Any]:
        """Returns a view of a persistent output that does not keep its buffer from being reused."""
        buffers = (each.memory for sized in self._buffers.values() for each in sized)
        memory = next(each for each in buffers if each.ctypes.data == array.ctypes.data or not array.size)
        return np.ndarray(array.shape, array.dtype, memory)

    @contextlib.contextmanager
    def persistent(self) -> Iterator[None]:
        self._is_persistent = True
        try:
            yield
        finally:
            self._is_persistent = False
