"""Matmuls over unquantized weights, in float32 or bfloat16.

Layout: weights are [panels, k steps, elements per step], so that a panel of 32 output features is read front to back.
The last panel is padded with zeros.

Reduction order: the microkernel's, over all of `in_features` at once.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadylm.kernels.cpu.gemm_tiling import SortedRows, locate_task, max_tasks, row_block_size, scatter_rows
from steadylm.kernels.cpu.microkernels import PANEL, TILE_ROWS, matmul_panel
from steadylm.kernels.cpu.simd import Floats, at, compiled, has_feature
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item

HAS_BFLOAT16_UNIT = has_feature("avx512bf16")
BFLOAT16_ACTIVATIONS = np.uint16 if HAS_BFLOAT16_UNIT else np.uint32
"""How `round_to_bfloat16` stores its results. Without the unit, they stay as wide as the float32 that FMAs take."""
BFLOAT16_FLUSH = 2.0**-56
"""A bfloat16 matmul takes weights and activations up to this magnitude as 0.

The unit flushes subnormal numbers to 0, and FMAs keep them. With larger factors, no product or sum is subnormal.
"""
_FLUSH_BITS = int(np.float32(BFLOAT16_FLUSH).view(np.uint32))
_SHIFT = 16 if HAS_BFLOAT16_UNIT else 0

_ROW_BLOCK_BYTES = 256 * 1024
"""This much of the activations stays in the L2 cache while every panel is multiplied by it."""
_PREFETCH_BYTES = 6 * 1024
"""How far ahead a single pass over a panel prefetches. Several passes have time to fetch the whole next panel."""


@compiled
def _prefetch_distance(rows: int, panels: NDArray[Any]) -> int:
    """Returns the distance in elements."""
    return _PREFETCH_BYTES // panels.itemsize if rows <= TILE_ROWS else int(panels.shape[1] * panels.shape[2])


@work_item
def _float_task(
    item: int, sorted_rows: SortedRows, block_rows: int, x: NDArray[Any], panels: NDArray[Any], out: Floats
) -> None:
    (first, rows, panel, column), (_, steps, step) = locate_task(item, sorted_rows, block_rows, out.shape), panels.shape
    if not rows:
        return
    is_buffered = len(sorted_rows[0]) > 0 or out.shape[1] < column + PANEL
    sums, offset = (np.empty((rows, PANEL), np.float32), (0, 0)) if is_buffered else (out, (first, column))
    source, weights, ahead = (
        at(x, (first, 0)),
        at(panels, (panel, 0, 0)),
        at(panels, (panel, 0, _prefetch_distance(rows, panels))),
    )
    matmul_panel(rows, source, x.shape[1], weights, step, steps, at(sums, offset), sums.shape[1], False, ahead)
    if is_buffered:
        scatter_rows(sums, sorted_rows[0], first, column, out)


@compiled
def float_matmul(pool: ThreadPool, sorted_rows: SortedRows, x: NDArray[Any], panels: NDArray[Any], out: Floats) -> None:
    block_rows = row_block_size(len(x), max(_ROW_BLOCK_BYTES // (x.shape[1] * x.itemsize), 4 * TILE_ROWS))
    _float_task(pool, max_tasks(sorted_rows, block_rows, out.shape), (sorted_rows, block_rows, x, panels, out))


@work_item
def _round_to_bfloat16(item: int, x: NDArray[np.uint32], out: NDArray[Any]) -> None:
    for row in rows_of(item, len(x)):
        values, rounded = at(x, (row, 0)), at(out, (row, 0))
        for i in range(x.shape[1]):
            bits, magnitude = values[i], np.uint32(values[i] & 0x7FFFFFFF)
            nearest = np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000)  # ties go to even
            finite = nearest if magnitude > _FLUSH_BITS else np.uint32(0)
            rounded[i] = (np.uint32(0x7FC00000) if magnitude > 0x7F800000 else finite) >> _SHIFT


@compiled
def round_to_bfloat16(pool: ThreadPool, x: Floats, out: NDArray[Any]) -> None:
    _round_to_bfloat16(pool, num_items(len(x)), (x.view(np.uint32), out))
