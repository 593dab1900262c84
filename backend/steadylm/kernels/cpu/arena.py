"""Memory for weights and KV blocks."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_REGION_BYTES = 256 * 2**20
_SLACK_BYTES = 256  # a tile reads a whole panel step, even at a tensor's end


class Arena:
    """Hands out zeroed, cache-line-aligned tensors that become resident only when written.

    They are cut from large regions so that Linux can back them with huge pages: every step reads every
    weight, and would otherwise miss the TLB each 4 KB.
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
