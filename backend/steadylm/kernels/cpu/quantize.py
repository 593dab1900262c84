"""Quantizes weights to int4 as they load. It is the method of `integer_formats.quantize_int4`, many times faster.

Layout: a `QuantizedWeight`'s. The lanes of a vector try the 16 candidate scales of one group at once.
Reduction order: a candidate's sums run over the group's inputs, ascending.
"""

import numpy as np
import torch
from numba import carray
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.cpu.conversions import to_float16
from steadylm.kernels.cpu.simd import (
    LANES,
    ROUNDER,
    Floats,
    Pointer,
    Vector,
    at,
    compiled,
    fma,
    if_greater,
    load,
    max_lanes,
    splat,
    stack_floats,
    store,
    sum_lanes,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item
from steadylm.kernels.integer_formats import ELEMENTS_AT_ONCE, INT4, INT4_GROUP_SIZE, INT4_STEP_COUNTS
from steadylm.kernels.weights import QuantizedWeight

_Bytes = NDArray[np.uint8]
_STEP_COUNTS = np.array(INT4_STEP_COUNTS, np.float32)
assert len(_STEP_COUNTS) == LANES


@compiled
def _round_within(x: Vector, low: Vector, high: Vector) -> Vector:
    """NaN becomes `low`."""
    x = x + splat(ROUNDER) - splat(ROUNDER)
    x = if_greater(x, low, x, low)
    return if_greater(high, x, x, high)


@compiled
def _best_candidate(values: Pointer, step_counts: Vector) -> tuple[np.float32, np.float32]:
    """Returns a group's scale and zero point."""
    zero, top = splat(0.0), splat(15.0)
    negated_lows = highs = nan_check = zero
    for i in range(0, INT4_GROUP_SIZE, LANES):
        x = load(values, i, INT4_GROUP_SIZE, 0.0)
        highs, negated_lows = if_greater(x, highs, x, highs), if_greater(zero - x, negated_lows, zero - x, negated_lows)
        nan_check = nan_check + x * zero
    low, high = -max_lanes(negated_lows), max_lanes(highs)
    inverses = step_counts / splat(max(high - low, np.float32(1e-30)))
    zero_points = _round_within(splat(7.5) - splat(low + high) * splat(0.5) * inverses, zero, top)
    correlations = squares = zero
    for i in range(INT4_GROUP_SIZE):
        levels = _round_within(splat(values[i]) * inverses, zero - zero_points, top - zero_points)
        correlations, squares = fma(levels, splat(values[i]), correlations), fma(levels, levels, squares)
    scales = correlations / if_greater(squares, splat(1.0), squares, splat(1.0))
    fits = scales * correlations
    best_fit = splat(max_lanes(fits))
    scale = max_lanes(if_greater(best_fit, fits, zero, scales))  # a tie goes to the larger scale
    zero_point = max_lanes(if_greater(best_fit, fits, zero, if_greater(splat(scale), scales, zero, zero_points)))
    return scale + sum_lanes(nan_check), zero_point


@work_item
def _quantize_rows(item: int, weight: Floats, codes: _Bytes, scales: NDArray[np.int16], zero_points: _Bytes) -> None:
    step_counts = load(at(_STEP_COUNTS, (0,)), 0, LANES, 0.0)
    levels = carray(stack_floats(INT4_GROUP_SIZE), INT4_GROUP_SIZE)
    for row in rows_of(item, len(weight)):
        for group in range(scales.shape[1]):
            values = at(weight, (row, group * INT4_GROUP_SIZE))
            scale, zero_point = _best_candidate(values, step_counts)
            scales[row, group], scale = to_float16(scale)
            zero_points[row, group] = zero_point
            for i in range(0, INT4_GROUP_SIZE, LANES):
                ratios = load(values, i, INT4_GROUP_SIZE, 0.0) / splat(scale)
                rounded = _round_within(ratios, splat(-zero_point), splat(15 - zero_point))
                store(at(levels, (0,)), i, INT4_GROUP_SIZE, rounded + splat(zero_point))
            target = at(codes, (row, group * INT4_GROUP_SIZE // 2))
            for i in range(INT4_GROUP_SIZE // 2):
                target[i] = np.int32(levels[2 * i]) | np.int32(levels[2 * i + 1]) << 4


@compiled
def _quantize(pool: ThreadPool, weight: Floats, codes: _Bytes, scales: NDArray[np.int16], zero_points: _Bytes) -> None:
    _quantize_rows(pool, num_items(len(weight)), (weight, codes, scales, zero_points))


def quantize_int4(pool: ThreadPool, weight: Tensor) -> QuantizedWeight:
    (rows, columns), groups = weight.shape, -(-weight.shape[1] // INT4_GROUP_SIZE)
    codes = torch.empty(rows, groups * INT4_GROUP_SIZE // 2, dtype=torch.uint8)
    scales, zero_points = torch.empty(rows, groups, dtype=torch.int16), torch.empty(rows, groups, dtype=torch.uint8)
    parts = (each.split(max(ELEMENTS_AT_ONCE // columns, 1)) for each in (weight, codes, scales, zero_points))
    for values, *results in zip(*parts, strict=True):
        padded = functional.pad(values, (0, -columns % INT4_GROUP_SIZE)).float().contiguous()
        _quantize(pool, padded.numpy(), *(result.numpy() for result in results))
    return QuantizedWeight(
        INT4, codes[:, : columns // 2], scales.view(torch.float16), INT4_GROUP_SIZE, torch.ones(rows), zero_points
    )
