"""Matmuls of int8 or int4 weights with activations that are quantized to 8 bits.

Layout: see `IntegerPanels` for the weights. The activations get a scale for each group of each row, so an outlier
coarsens only its own group, and no row depends on another. A group has 64 inputs, or 32 if the weights'
groups need that. The activations are stored as [groups, rows, words].

Reduction order: a group's sum is exact, the groups are added in float32 in ascending order, and the output feature's
scale is applied last.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from steadylm.kernels.cpu.conversions import load_as_floats
from steadylm.kernels.cpu.gemm_tiling import SortedRows, locate_result, locate_task, max_tasks, row_block_size
from steadylm.kernels.cpu.integer_microkernels import (
    HEADER_WORDS,
    PLANES,
    Encoding,
    encoding_for,
    multiply_group,
    quantize_group,
)
from steadylm.kernels.cpu.microkernels import PANEL, prefetch, prefetch_for_write
from steadylm.kernels.cpu.simd import (
    FLOATS,
    I64,
    INTS,
    LANES,
    VECTOR,
    Floats,
    Pointer,
    at,
    compiled,
    load,
    splat,
    stack_floats,
    store,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item
from steadylm.kernels.integer_formats import INT4, INT8
from steadylm.kernels.weights import QuantFormat

Words = NDArray[np.int32]

_MAX_BLOCK_ROWS = 168  # whole register tiles on any processor, whose sums stay in the L1 cache
_SUMS_SIZE, _PARAMETERS_SIZE = _MAX_BLOCK_ROWS * PANEL, 2 * PANEL
_PREFETCH_GROUPS = 16


class IntegerPanels(NamedTuple):
    """int8 or int4 weights. The inputs are padded to whole groups of activations, and the outputs to whole panels."""

    codes: NDArray[np.uint8]
    """[panels, words of a feature / planes, planes, 32 features * 4 bytes]. An int8 code is stored plus 128."""
    scales: Floats
    """[panels, 32]."""
    group_scales: NDArray[np.float32 | np.int16]
    """[panels, groups, 32], in float32 or float16. int8 has one group, whose scales are 1."""
    zero_points: NDArray[np.uint8]
    """[panels, groups, 16]. Byte `i` has four bits for feature `i`, and then four for feature `16 + i`.

    int8's zero point is always 128, and its top four bits are stored.
    """
    group_size: int
    """How many inputs share a group scale. Each such group is a whole number of the activations' groups."""


# numba compiles the kernels for each of these types, and the microkernels take their encoding from it.
class Int8Panels(IntegerPanels):
    encoding = encoding_for(8, 64)


class Int4Panels(IntegerPanels):
    encoding = encoding_for(4, 64)


class SmallGroupInt4Panels(IntegerPanels):
    encoding = encoding_for(4, 32)


AnyIntegerPanels = Int8Panels | Int4Panels | SmallGroupInt4Panels


def panels_type(quant_format: QuantFormat | None, group_size: int, in_features: int) -> type[AnyIntegerPanels] | None:
    """Returns None unless the format is an integer one."""
    if quant_format is not INT4:
        return Int8Panels if quant_format is INT8 else None
    is_aligned = group_size % Int4Panels.encoding.group_size == 0 or group_size >= in_features
    return Int4Panels if is_aligned else SmallGroupInt4Panels


def activations_shape(rows: int, in_features: int, encoding: Encoding) -> tuple[int, int, int]:
    """Returns the shape of the words that the quantized activations take."""
    return -(-in_features // encoding.group_size), rows, HEADER_WORDS + encoding.steps


@intrinsic
def encoding_constants(_typing: Any, weights: Any) -> Any:
    """Returns the bits of a code, and the size of a group of activations."""
    encoding, result = weights.instance_class.encoding, types.UniTuple(types.int64, 2)
    values = I64(encoding.code_bits), I64(encoding.group_size)
    return result(weights), lambda context, b, _signature, _args: context.make_tuple(b, result, values)


@intrinsic
def load_zero_points(_typing: Any, address: Any) -> Any:
    """Loads the 32 four-bit values at `address`, as two vectors."""
    result, stored = types.UniTuple(VECTOR, 2), ir.VectorType(ir.IntType(8), LANES)

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        both = b.zext(b.load(b.bitcast(args[0], stored.as_pointer()), align=1), INTS)
        halves = b.and_(both, INTS([15] * LANES)), b.lshr(both, INTS([4] * LANES))
        return context.make_tuple(b, result, [b.sitofp(half, FLOATS) for half in halves])

    return result(address), emit


@work_item
def _quantize(item: int, x: Floats, weights: IntegerPanels, out: Words) -> None:
    _, size = encoding_constants(weights)
    for row in rows_of(item, len(x)):
        for group in range(len(out)):
            quantize_group(weights, at(x, (row, group * size)), x.shape[1] - group * size, at(out, (group, row, 0)))


@compiled
def _load_parameters(weights: IntegerPanels, panel: int, group: int, parameters: Pointer) -> None:
    """Converts the scales and zero points of a group of int4 weights, for `multiply_group`."""
    prefetch(at(weights.group_scales, (panel, group + _PREFETCH_GROUPS, 0)))
    prefetch(at(weights.zero_points, (panel, group + _PREFETCH_GROUPS, 0)))
    scales = load_as_floats(at(weights.group_scales, (panel, group, 0)))
    zero_points = load_zero_points(at(weights.zero_points, (panel, group, 0)))
    for half in range(2):
        store(parameters, half * LANES, PANEL, scales[half])
        store(parameters, PANEL + half * LANES, 2 * PANEL, zero_points[half])


@work_item
def _task(item: int, sorted_rows: SortedRows, block_rows: int, x: Words, weights: IntegerPanels, out: Floats) -> None:
    first, rows, panel, column = locate_task(item, sorted_rows, block_rows, out.shape)
    if not rows:
        return
    (code_bits, group_size), order = encoding_constants(weights), sorted_rows[0]
    sums, parameters = stack_floats(_SUMS_SIZE), stack_floats(_PARAMETERS_SIZE)
    for i in range(0, rows * PANEL, LANES):
        store(sums, i, i + LANES, splat(0.0))

    groups, weight_group = len(x), 0
    rows_per_group = -(-rows // groups)
    for group in range(groups):
        if code_bits == 4 and group * group_size == weight_group * weights.group_size:
            _load_parameters(weights, panel, weight_group, parameters)
            weight_group += 1
        # Each group fetches a share of `out`, so that the stores at the end do not wait for it.
        for row in range(group * rows_per_group, min((group + 1) * rows_per_group, rows)):
            prefetch_for_write(locate_result(order, first + row, column, out))
        codes = at(weights.codes, (panel, group * (group_size * code_bits // 32 // PLANES), 0, 0))
        multiply_group(weights, (rows, at(x, (group, first, 0)), codes, weights.codes.strides[2], parameters, sums))

    count, scales = min(PANEL, out.shape[1] - column), at(weights.scales, (panel, 0))
    left_scales, right_scales = load(scales, 0, PANEL, 0.0), load(scales, LANES, PANEL, 0.0)
    for row in range(rows):
        target, start = locate_result(order, first + row, column, out), row * PANEL
        store(target, 0, count, load(sums, start, start + PANEL, 0.0) * left_scales)
        if count > LANES:  # `store` needs a start that is not past its end
            store(target, LANES, count, load(sums, start + LANES, start + PANEL, 0.0) * right_scales)


@compiled
def integer_matmul(
    pool: ThreadPool, sorted_rows: SortedRows, x: Floats, quantized: Words, weights: IntegerPanels, out: Floats
) -> None:
    """`quantized` is the workspace for the activations. `activations_shape` gives its shape."""
    _quantize(pool, num_items(len(x)), (x, weights, quantized))
    block_rows = row_block_size(len(x), _MAX_BLOCK_ROWS)
    _task(pool, max_tasks(sorted_rows, block_rows, out.shape), (sorted_rows, block_rows, quantized, weights, out))
