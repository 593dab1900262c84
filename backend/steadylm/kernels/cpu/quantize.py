"""Quantizes weights to int4 as they load, by the method of `quantize_on_load.py`.

Layout: a `QuantizedWeight`'s. The lanes of a vector try the 16 candidates of one group at once.
Reduction order: a block's squares are summed by ascending output, and a candidate's sums by ascending input.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.cpu.conversions import load_as_floats, to_float16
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
from steadylm.kernels.quantize_on_load import (
    BLOCK_ROWS,
    GROUP_SIZE,
    STEP_COUNTS,
    choose_input_scales,
    in_whole_blocks,
    int4_weight,
)
from steadylm.kernels.weights import QuantizedWeight, Weight

_Results = tuple[NDArray[np.uint8], NDArray[np.int16], NDArray[np.uint8]]
"""The codes, the float16 scales and the zero points."""

_NUMBA_DTYPES = {torch.float32: torch.float32, torch.float16: torch.int16, torch.bfloat16: torch.uint16}
_STEP_COUNTS = np.array(STEP_COUNTS, np.float32)
assert len(_STEP_COUNTS) == LANES


@work_item
def _sum_block_squares(block: int, weight: NDArray[Any], squares: Floats) -> None:
    totals, columns = at(squares, (block, 0)), weight.shape[1]
    for row in range(block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, len(weight))):
        for start in range(0, columns, 2 * LANES):
            for half, x in enumerate(load_as_floats(at(weight, (row, start)))):
                i = start + half * LANES
                store(totals, i, i + LANES, fma(x, x, load(totals, i, i + LANES, 0.0)))


@compiled
def _sum_squares(pool: ThreadPool, weight: NDArray[Any], squares: Floats) -> None:
    _sum_block_squares(pool, len(squares), (weight, squares))


@compiled
def _round_within(x: Vector, low: Vector, high: Vector) -> Vector:
    """NaN becomes `low`."""
    x = x + splat(ROUNDER) - splat(ROUNDER)
    x = if_greater(x, low, x, low)
    return if_greater(high, x, x, high)


@compiled
def _best_candidate(values: Pointer) -> tuple[np.float32, np.float32]:
    """Returns a group's scale and zero point, as `quantize_on_load._best_candidates` finds them."""
    zero, top = splat(0.0), splat(15.0)
    negated_lows = highs = nan_check = zero
    for i in range(0, GROUP_SIZE, LANES):
        x = load(values, i, GROUP_SIZE, 0.0)
        highs, negated_lows = if_greater(x, highs, x, highs), if_greater(zero - x, negated_lows, zero - x, negated_lows)
        nan_check = nan_check + x * zero  # stays 0 unless a value is not finite
    low, high = -max_lanes(negated_lows), max_lanes(highs)
    inverses = load(at(_STEP_COUNTS, (0,)), 0, LANES, 0.0) / splat(max(high - low, np.float32(1e-30)))
    zero_points = _round_within(splat(7.5) - splat(low + high) * splat(0.5) * inverses, zero, top)
    correlations = squares = zero
    for i in range(GROUP_SIZE):
        levels = _round_within(splat(values[i]) * inverses, zero - zero_points, top - zero_points)
        correlations, squares = fma(levels, splat(values[i]), correlations), fma(levels, levels, squares)
    scales = correlations / if_greater(squares, splat(1.0), squares, splat(1.0))
    fits = scales * correlations
    best_fit = splat(max_lanes(fits))
    scale = max_lanes(if_greater(best_fit, fits, zero, scales))  # a tie goes to the larger scale
    zero_point = max_lanes(if_greater(best_fit, fits, zero, if_greater(splat(scale), scales, zero, zero_points)))
    return scale + sum_lanes(nan_check), zero_point


@work_item
def _quantize_rows(item: int, weight: NDArray[Any], input_scales: Floats, results: _Results) -> None:
    (codes, scales, zero_points), values = results, stack_floats(GROUP_SIZE)
    for row in rows_of(item, len(weight)):
        for group in range(scales.shape[1]):
            first = group * GROUP_SIZE
            for start in range(0, GROUP_SIZE, 2 * LANES):
                for half, x in enumerate(load_as_floats(at(weight, (row, first + start)))):
                    i = start + half * LANES
                    store(values, i, GROUP_SIZE, x / load(at(input_scales, (first,)), i, GROUP_SIZE, 0.0))
            scale, zero_point = _best_candidate(values)
            scales[row, group], scale = to_float16(scale)
            zero_points[row, group] = zero_point
            for i in range(0, GROUP_SIZE, LANES):
                ratios = load(values, i, GROUP_SIZE, 0.0) / splat(scale)
                levels = _round_within(ratios, splat(-zero_point), splat(15 - zero_point))
                store(values, i, GROUP_SIZE, levels + splat(zero_point))
            target = at(codes, (row, first // 2))
            for i in range(GROUP_SIZE // 2):
                target[i] = np.int32(values[2 * i] + np.float32(16) * values[2 * i + 1])


@compiled
def _quantize(pool: ThreadPool, weight: NDArray[Any], input_scales: Floats, results: _Results) -> None:
    _quantize_rows(pool, num_items(len(weight)), (weight, input_scales, results))


def _in_whole_groups(weight: Tensor) -> NDArray[Any]:
    """Pads each row with zeros."""
    padding = -weight.shape[1] % GROUP_SIZE
    padded = functional.pad(weight, (0, padding)) if padding else weight
    return padded.contiguous().view(_NUMBA_DTYPES[weight.dtype]).numpy()


def _block_squares(pool: ThreadPool, rows: Tensor) -> Tensor:
    values = _in_whole_groups(rows)
    squares = torch.zeros(-(-len(rows) // BLOCK_ROWS), values.shape[1])
    _sum_squares(pool, values, squares.numpy())
    return squares[:, : rows.shape[1]]


def quantize_int4(pool: ThreadPool, weight: Tensor, whole: Iterable[Weight] | None = None) -> QuantizedWeight:
    """`whole` is as in `quantize_on_load.to_int4`."""
    squares = torch.cat([_block_squares(pool, each) for each in in_whole_blocks(whole or [weight])])
    input_scales, values = choose_input_scales(squares), _in_whole_groups(weight)
    rows, width = values.shape
    padding = 0, width - weight.shape[1]

    codes = torch.empty(rows, width // 2, dtype=torch.uint8)
    scales, zero_points = (torch.empty(rows, width // GROUP_SIZE, dtype=each) for each in (torch.int16, torch.uint8))
    results = codes.numpy(), scales.numpy(), zero_points.numpy()
    _quantize(pool, values, functional.pad(input_scales, padding, value=1).numpy(), results)
    return int4_weight(codes, scales.view(torch.float16), zero_points, input_scales)
