"""Decode steps that are captured once for each of some batch sizes, and replayed."""

import bisect
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steadylm.core.settings import Settings
from steadylm.runner.device import Device

_USUAL_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 4096, 32))
_USUAL_LARGEST = 512


def graph_sizes(settings: Settings, max_batch_size: int) -> list[int]:
    largest = settings.cuda_graph_max_batch_size or max(settings.cuda_graph_batch_sizes or [_USUAL_LARGEST])
    usual = _USUAL_SIZES if settings.cuda_graph_enable_padding else (*range(1, 32), *_USUAL_SIZES)
    sizes = settings.cuda_graph_batch_sizes or (*usual, largest)
    return sorted({min(size, largest, max_batch_size) for size in sizes})


class DecodeGraphs:
    """`decode(rows, query_starts)` must take all else from the rows' state, since it is called only while capturing."""

    def __init__(
        self,
        device: Device,
        decode: Callable[[Tensor, Tensor], Tensor],
        sizes: Sequence[int],
        pad: bool,
        spare_row: int,
    ) -> None:
        self._device, self._sizes, self._pad, self._spare_row = device, sorted(sizes), pad, spare_row
        self._host_rows = np.full(max(sizes, default=0), spare_row)
        self._rows = device.upload(self._host_rows)
        self._query_starts = device.upload(np.arange(len(self._rows) + 1))  # a graph does not keep its inputs alive
        self._replays = {  # the largest first, so that the others fit in its memory
            size: device.capture(partial(decode, self._rows[:size], self._query_starts[: size + 1]))
            for size in reversed(self._sizes)
        }

    def size_for(self, count: int) -> int | None:
        index = bisect.bisect_left(self._sizes, count)
        return self._sizes[index] if index < len(self._sizes) and (self._pad or self._sizes[index] == count) else None

    def replay(self, rows: NDArray[np.int64], size: int) -> Tensor:
        padded = np.full_like(self._host_rows, self._spare_row)
        padded[: len(rows)] = rows
        if not np.array_equal(padded, self._host_rows):
            self._host_rows = padded
            self._rows.copy_(self._device.upload(padded))
        return self._replays[size]()[: len(rows)]
