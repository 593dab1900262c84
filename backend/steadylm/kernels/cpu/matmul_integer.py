"""Matmuls of int8 or int4 weights with activations that are quantized to 8 bits.

Layout: see `IntegerPanels` for the weights. The activations get a scale for each group of each row, so an outlier
coarsens only its own group, and no row depends on another. A group has 64 inputs for int8 weights, and 32 for int4.
The activations are stored as [groups, rows, words].

Reduction order: a group's sum is exact, the groups are added in float32 in ascending order, and the output feature's
scale is applied last.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import carray
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from steadylm.kernels.cpu.conversions import load_as_floats
from steadylm.kernels.cpu.gemm_tiling import SortedRows, locate_task, max_tasks, row_block_size, scatter_rows
from steadylm.kernels.cpu.integer_microkernels import (
    HEADER_WORDS,
    INT4,
    INT8,
    multiply_int4,
    multiply_int8,
    quantize_for_int4,
    quantize_for_int8,
)
from steadylm.kernels.cpu.microkernels import PANEL, prefetch
from steadylm.kernels.cpu.simd import (
    FLOATS,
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

Words = NDArray[np.int32]

_ENCODINGS = {8: INT8, 4: INT4}
_INT8_GROUP, _INT8_WORDS, _INT4_GROUP, _INT4_WORDS = INT8.group_size, INT8.code_words, INT4.group_size, INT4.code_words
_MAX_BLOCK_ROWS = 96  # keeps a task's sums and a group's activations in the L1 cache
_SUMS_SIZE, _PARAMETERS_SIZE = _MAX_BLOCK_ROWS * PANEL, 2 * PANEL
_PREFETCH_BYTES, _PREFETCH_GROUPS = 4096, 16


class IntegerPanels(NamedTuple):
    """int8 or int4 weights. The inputs are padded to whole groups of activations, and the outputs to whole panels."""

    codes: NDArray[np.uint8]
    """[panels, words of a feature, 32 features * 4 bytes]. An int8 code is stored plus 128."""
    scales: Floats
    """[panels, 32]."""
    group_scales: NDArray[np.float32 | np.int16]
    """[panels, groups, 32], in float32 or float16. int8 has one group, whose scales are 1."""
    zero_points: NDArray[np.uint8]
    """[panels, groups, 16]: the top four bits of each zero point. Byte `i` is for features `i` and then `16 + i`."""
    group_size: int
    code_bits: int


def activations_shape(rows: int, in_features: int, code_bits: int) -> tuple[int, int, int]:
    """Returns the shape of the words that the quantized activations take."""
    encoding = _ENCODINGS[code_bits]
    return -(-in_features // encoding.group_size), rows, HEADER_WORDS + encoding.steps


def code_words(in_features: int, code_bits: int) -> int:
    """Returns the words that one feature's codes take, with their padding."""
    encoding = _ENCODINGS[code_bits]
    return -(-in_features // encoding.group_size) * encoding.code_words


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
def _quantize(item: int, x: Floats, code_bits: int, out: Words) -> None:
    size = _INT8_GROUP if code_bits == 8 else _INT4_GROUP
    for row in rows_of(item, len(x)):
        for group in range(len(out)):
            source, count, target = at(x, (row, group * size)), x.shape[1] - group * size, at(out, (group, row, 0))
            if code_bits == 8:
                quantize_for_int8(source, count, target)
            else:
                quantize_for_int4(source, count, target)


@compiled
def _prefetch_codes(codes: NDArray[np.uint8], panel: int, word: int, words: int) -> None:
    for offset in range(0, words * PANEL * 4, 64):
        prefetch(at(codes, (panel, word, _PREFETCH_BYTES + offset)))


@compiled
def _multiply_int8(x: Words, first: int, rows: int, weights: IntegerPanels, panel: int, sums: Pointer) -> None:
    for group in range(len(x)):
        _prefetch_codes(weights.codes, panel, group * _INT8_WORDS, _INT8_WORDS)
        multiply_int8(rows, at(x, (group, first, 0)), at(weights.codes, (panel, group * _INT8_WORDS, 0)), sums, sums)


@compiled
def _multiply_int4(x: Words, first: int, rows: int, weights: IntegerPanels, panel: int, sums: Pointer) -> None:
    parameters, weight_group = stack_floats(_PARAMETERS_SIZE), 0
    for group in range(len(x)):
        if group * _INT4_GROUP == weight_group * weights.group_size:
            prefetch(at(weights.group_scales, (panel, weight_group + _PREFETCH_GROUPS, 0)))
            prefetch(at(weights.zero_points, (panel, weight_group + _PREFETCH_GROUPS, 0)))
            scales = load_as_floats(at(weights.group_scales, (panel, weight_group, 0)))
            zero_points = load_zero_points(at(weights.zero_points, (panel, weight_group, 0)))
            for half in range(2):
                store(parameters, half * LANES, PANEL, scales[half])
                store(parameters, PANEL + half * LANES, 2 * PANEL, zero_points[half])
            weight_group += 1
        _prefetch_codes(weights.codes, panel, group * _INT4_WORDS, _INT4_WORDS)
        codes = at(weights.codes, (panel, group * _INT4_WORDS, 0))
        multiply_int4(rows, at(x, (group, first, 0)), codes, parameters, sums)


@work_item
def _task(item: int, sorted_rows: SortedRows, block_rows: int, x: Words, weights: IntegerPanels, out: Floats) -> None:
    first, rows, panel, column = locate_task(item, sorted_rows, block_rows, out.shape)
    if not rows:
        return
    sums, size = stack_floats(_SUMS_SIZE), rows * PANEL
    for i in range(0, size, LANES):
        store(sums, i, size, splat(0.0))
    if weights.code_bits == 8:
        _multiply_int8(x, first, rows, weights, panel, sums)
    else:
        _multiply_int4(x, first, rows, weights, panel, sums)
    for i in range(0, size, LANES):
        store(sums, i, size, load(sums, i, size, 0.0) * load(at(weights.scales, (panel, 0)), i % PANEL, PANEL, 0.0))
    scatter_rows(carray(sums, (rows, PANEL)), sorted_rows[0], first, column, out)


@compiled
def integer_matmul(
    pool: ThreadPool, sorted_rows: SortedRows, x: Floats, quantized: Words, weights: IntegerPanels, out: Floats
) -> None:
    """`quantized` is the workspace for the activations. `activations_shape` gives its shape."""
    _quantize(pool, num_items(len(x)), (x, weights.code_bits, quantized))
    block_rows = row_block_size(len(x), _MAX_BLOCK_ROWS)
    _task(pool, max_tasks(sorted_rows, block_rows, out.shape), (sorted_rows, block_rows, quantized, weights, out))
