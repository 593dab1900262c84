"""Matmuls over unquantized checkpoints, in float32, bfloat16 or int8. `matmul_dequantize.py` has FP8 and NVFP4.

Layout: weights are [panels, k steps, elements per step], so that a panel of 32 output features is read front to back.
The last panel is padded with zeros. For int8, the inputs are also padded to whole groups of 64. The activations are
then quantized with a scale for each group of each row, so an outlier coarsens only its own group, and no row depends on
another. They are stored as [groups, rows, the microkernel's two leading words and the integers].

Reduction order: for floats, the microkernel's, over all of `in_features` at once. For int8, a group's sum is exact, the
groups are added in float32 in ascending order, and the output feature's scale is applied last.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadylm.kernels.cpu.gemm_tiling import (
    SortedRows,
    cache_line_offset,
    locate_task,
    max_tasks,
    row_block_size,
    scatter_rows,
)
from steadylm.kernels.cpu.microkernels import PANEL, TILE_ROWS, matmul_panel
from steadylm.kernels.cpu.simd import (
    LANES,
    Floats,
    at,
    compiled,
    has_feature,
    if_greater,
    load,
    max_lanes,
    splat,
    store,
    sum_lanes,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item

_ROW_BLOCK_BYTES = 256 * 1024
"""This much of the activations stays in the L2 cache while every panel is multiplied by it."""
_PREFETCH_BYTES = 6 * 1024
"""How far ahead a single pass over a panel prefetches. Several passes have time to fetch the whole next panel."""

Words = NDArray[np.int32]

INT8_GROUP = 64
INT8_K_PER_STEP, INT8_OFFSET, _INTEGER = (4, 128, np.int8) if has_feature("avx512vnni") else (2, 0, np.int16)
"""VNNI multiplies bytes, and needs one operand unsigned. Without VNNI, 16-bit activations cost no more than 8-bit."""
_GROUP_STEPS, _INTEGER_MAX = INT8_GROUP // INT8_K_PER_STEP, int(np.iinfo(_INTEGER).max)
GROUP_WORDS = 2 + _GROUP_STEPS
_MIN_SCALE = 1e-30  # keeps the inverse finite
_MAX_BLOCK_ROWS = 128  # keeps a task's sums in the L1 cache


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
        scatter_rows(sums, 0, sorted_rows[0], first, rows, column, out)


@compiled
def float_matmul(pool: ThreadPool, sorted_rows: SortedRows, x: NDArray[Any], panels: NDArray[Any], out: Floats) -> None:
    block_rows = row_block_size(len(x), max(_ROW_BLOCK_BYTES // (x.shape[1] * x.itemsize), 4 * TILE_ROWS))
    _float_task(pool, max_tasks(sorted_rows, block_rows, out.shape), (sorted_rows, block_rows, x, panels, out))


@work_item
def _round_to_bfloat16(item: int, x: NDArray[np.uint32], out: NDArray[np.uint16]) -> None:
    for row in rows_of(item, len(x)):
        values, rounded = at(x, (row, 0)), at(out, (row, 0))
        for i in range(x.shape[1]):
            bits = values[i]
            nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # ties go to even
            rounded[i] = 0x7FC0 if bits & 0x7FFFFFFF > 0x7F800000 else nearest


@compiled
def round_to_bfloat16(pool: ThreadPool, x: Floats, out: NDArray[np.int32]) -> None:
    _round_to_bfloat16(pool, num_items(len(x)), (x.view(np.uint32), out.view(np.uint16)))


@work_item
def _quantize(item: int, x: Floats, words: Words, floats: Floats, integers: NDArray[Any]) -> None:
    """`words`, `floats` and `integers` are views of one array. A group with a non-finite value gets a NaN scale."""
    for row in rows_of(item, len(x)):
        for group in range(len(words)):
            values, count = at(x, (row, group * INT8_GROUP)), min(INT8_GROUP, x.shape[1] - group * INT8_GROUP)
            maxima, nan_check = splat(0.0), splat(0.0)
            for i in range(0, count, LANES):
                value = load(values, i, count, 0.0)
                magnitude = if_greater(value, splat(0.0), value, splat(0.0) - value)
                maxima, nan_check = if_greater(magnitude, maxima, magnitude, maxima), nan_check + value * splat(0.0)
            scale = np.float32(max(max_lanes(maxima) / _INTEGER_MAX, _MIN_SCALE)) + sum_lanes(nan_check)
            quantized, inverse, total = (
                at(integers, (group, row, 2 * INT8_K_PER_STEP)),
                np.float32(1) / scale,
                np.int32(0),
            )
            count = 0 if np.isnan(scale) else count
            for i in range(count):
                integer = np.int32(np.rint(values[i] * inverse))
                quantized[i], total = integer, np.int32(total + integer)
            for i in range(count, INT8_GROUP):
                quantized[i] = 0
            floats[group, row, 0], words[group, row, 1] = scale, -INT8_OFFSET * total


@work_item
def _int8_task(
    item: int, sorted_rows: SortedRows, block_rows: int, x: Words, panels: NDArray[Any], scales: Floats, out: Floats
) -> None:
    (first, rows, panel, column), step = locate_task(item, sorted_rows, block_rows, out.shape), panels.shape[2]
    if not rows:
        return
    sums = np.zeros((rows + 1, PANEL), np.float32)
    shift = cache_line_offset(sums)
    for group in range(len(x)):
        source = at(x, (group, first, 2))
        weights, ahead = (
            at(panels, (panel, group * _GROUP_STEPS, 0)),
            at(panels, (panel, group * _GROUP_STEPS, _prefetch_distance(rows, panels))),
        )
        matmul_panel(rows, source, GROUP_WORDS, weights, step, _GROUP_STEPS, at(sums, (0, shift)), PANEL, True, ahead)
    for row in range(rows):
        for i in range(0, PANEL, LANES):
            total, scale = load(at(sums, (row, shift)), i, PANEL, 0.0), load(at(scales, (panel, 0)), i, PANEL, 0.0)
            store(at(sums, (row, shift)), i, PANEL, total * scale)
    scatter_rows(sums, shift, sorted_rows[0], first, rows, column, out)


@compiled
def int8_matmul(
    pool: ThreadPool,
    sorted_rows: SortedRows,
    x: Floats,
    quantized: Words,
    panels: NDArray[Any],
    scales: Floats,
    out: Floats,
) -> None:
    """`quantized` is the workspace for the quantized activations."""
    _quantize(pool, num_items(len(x)), (x, quantized, quantized.view(np.float32), quantized.view(_INTEGER)))
    block_rows = row_block_size(len(x), _MAX_BLOCK_ROWS)
    tasks = max_tasks(sorted_rows, block_rows, out.shape)
    _int8_task(pool, tasks, (sorted_rows, block_rows, quantized, panels, scales, out))
