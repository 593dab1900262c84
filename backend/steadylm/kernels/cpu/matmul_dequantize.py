"""float32 matmuls over quantized weights, which are dequantized on the fly.

Layout: see `FloatCodePanels` for FP8, NVFP4 and MXFP4, and `IntegerPanels` for int8 and int4.

A single row of activations is multiplied by the weights in registers. Several rows share a chunk of the panel, which is
dequantized into the L1 cache.

Reduction order: as for floats in `matmul.py`. Each weight becomes exactly the float32 that `dequantize` gives, so the
results have the same bits as a matmul over the dequantized matrix.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import carray
from numba.core import cgutils, types
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from steadylm.kernels.cpu.conversions import load_as_floats
from steadylm.kernels.cpu.gemm_tiling import (
    SortedRows,
    locate_task,
    max_tasks,
    row_block_size,
    scatter_rows,
)
from steadylm.kernels.cpu.integer_microkernels import PLANES
from steadylm.kernels.cpu.matmul_integer import IntegerPanels, encoding_constants, load_zero_points
from steadylm.kernels.cpu.microkernels import PANEL, matmul_panel, prefetch
from steadylm.kernels.cpu.simd import (
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    VECTOR,
    Floats,
    Pointer,
    at,
    broadcast,
    compiled,
    fma,
    has_feature,
    splat,
    stack_floats,
    store,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item

_CHUNK = 128  # values of k; that much of a panel takes 16 KB in float32
_MAX_BLOCK_ROWS = 120  # a whole number of register tiles on any processor
_SUMS_SIZE, _CHUNK_SIZE = _MAX_BLOCK_ROWS * PANEL, _CHUNK * PANEL
_PREFETCH_STEPS, _PREFETCH_GROUPS = 128, 16
_PREFETCH_ROWS = 4096 // (4 * PANEL) // PLANES  # 4 KB ahead over all planes, in rows of 32 words
_AVX2 = has_feature("avx2") and not has_feature("avx512f")
_I16 = ir.IntType(16)
_WORDS, _HALVES = ir.VectorType(_I16, LANES), ir.VectorType(ir.HalfType(), LANES)


class FloatCodePanels(NamedTuple):
    """FP8, NVFP4 or MXFP4 weights."""

    codes: NDArray[np.int16]
    """[panels, k steps, 16 words]. Word `i` has a byte for column `i` and then a byte for column `16 + i`.

    A byte is one FP8 code, or two FP4 codes with the first in its low half.
    """
    scales: Floats
    """[panels, 32]."""
    group_scales: NDArray[np.float32 | np.uint8 | np.int8]
    """[panels, groups, 32]. Their dtype selects the format."""
    group_size: int


_Weights = FloatCodePanels | IntegerPanels


class _CodeType(NamedTuple):
    bits: int
    exponent_bits: int


_CODE_TYPES = {types.float32: _CodeType(8, 4), types.uint8: _CodeType(4, 2), types.int8: _CodeType(4, 2)}
"""By the dtype of the group scales: FP8, NVFP4 and MXFP4."""


@intrinsic
def _format_constants(_typing: Any, group_scales: Any) -> Any:
    """Returns the values of k in a step, and the factor that undoes float16's larger exponent bias in `_load_codes`."""
    (bits, exponent_bits), result = _CODE_TYPES[group_scales.dtype], types.Tuple((types.int64, types.float32))
    values = I64(8 // bits), FLOATS.element(2.0 ** (16 - 2 ** (exponent_bits - 1)))
    return result(group_scales), lambda context, b, _signature, _args: context.make_tuple(b, result, values)


def _through_memory(b: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """AVX2 converts half a register at a time, and loading a half is cheaper than extracting it."""
    slot = cgutils.alloca_once_value(b, vector)
    b.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r,~{memory}", [slot], side_effect=True)
    return b.load(slot)


@intrinsic
def _load_codes(_typing: Any, step: Any, index: Any, group_scales: Any) -> Any:
    """Converts code number `index` of each of a step's words. Shifting it into a float16 keeps subnormals exact."""
    bits, exponent_bits = _CODE_TYPES[group_scales.dtype]
    gap = 5 - exponent_bits
    kept = -0x8000 | (2 ** (bits - 1) - 1) << (16 - bits - gap)

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        words = b.load(b.bitcast(args[0], _WORDS.as_pointer()), align=2)
        left_shift = b.insert_element(_WORDS(None), b.sub(_I16(16 - bits), b.mul(args[1], _I16(bits))), I32(0))
        at_top = b.shl(words, b.shuffle_vector(left_shift, left_shift, INTS([0] * LANES)))
        moved = b.and_(b.ashr(at_top, _WORDS([gap] * LANES)), _WORDS([kept] * LANES))
        return b.fpext(b.bitcast(_through_memory(b, moved) if _AVX2 else moved, _HALVES), FLOATS)

    return VECTOR(step, types.int16, group_scales), emit


@compiled
def _dequantize_floats(
    weights: FloatCodePanels, panel: int, start: int, end: int, row: Pointer | None, out: Pointer
) -> None:
    codes, scales, group_scales, group_size = weights
    k_per_step, factor = _format_constants(group_scales)
    left_scale, right_scale = load_as_floats(at(scales, (panel, 0)))
    left_scale, right_scale = left_scale * splat(factor), right_scale * splat(factor)
    left_sum = right_sum = splat(0.0)
    for group in range(start // group_size, -(-end // group_size)):
        prefetch(at(group_scales, (panel, group + _PREFETCH_GROUPS, 0)))
        left_group, right_group = load_as_floats(at(group_scales, (panel, group, 0)))
        left_group, right_group = left_group * left_scale, right_group * right_scale
        for step in range(
            max(group * group_size, start) // k_per_step, min((group + 1) * group_size, end) // k_per_step
        ):
            words = at(codes, (panel, step, 0))
            prefetch(at(codes, (panel, step + _PREFETCH_STEPS, 0)))
            for part in range(k_per_step):
                k = step * k_per_step + part
                left = _load_codes(words, part, group_scales) * left_group
                right = _load_codes(words, k_per_step + part, group_scales) * right_group
                if row is None:
                    offset = (k - start) * PANEL
                    store(out, offset, offset + LANES, left)
                    store(out, offset + LANES, offset + PANEL, right)
                else:
                    value = splat(row[k])
                    left_sum, right_sum = fma(value, left, left_sum), fma(value, right, right_sum)
    if row is not None:
        store(out, 0, LANES, left_sum)
        store(out, LANES, PANEL, right_sum)


@intrinsic
def _load_integers(_typing: Any, words: Any, shift: Any, mask: Any) -> Any:
    """Returns the code at bit `shift` of each of 32 words, as two vectors."""
    result = types.UniTuple(VECTOR, 2)

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        first, shifts, masks = b.bitcast(args[0], INTS.as_pointer()), broadcast(b, args[1]), broadcast(b, args[2])
        halves = (b.and_(b.lshr(b.load(b.gep(first, [I64(half)]), align=4), shifts), masks) for half in range(2))
        return context.make_tuple(b, result, [b.sitofp(half, FLOATS) for half in halves])

    return result(words, types.int32, types.int32), emit


@compiled
def _dequantize_integers(
    weights: IntegerPanels, panel: int, start: int, end: int, row: Pointer | None, out: Pointer
) -> None:
    (codes, scales, group_scales, zero_points, group_size), (bits, _) = weights, encoding_constants(weights)
    zero_point_unit = splat(1 << (bits - 4))  # only a zero point's top four bits are stored
    left_scale, right_scale = load_as_floats(at(scales, (panel, 0)))
    left_sum = right_sum = splat(0.0)
    for group in range(start // group_size, -(-end // group_size)):
        prefetch(at(group_scales, (panel, group + _PREFETCH_GROUPS, 0)))
        left_group, right_group = load_as_floats(at(group_scales, (panel, group, 0)))
        left_group, right_group = left_group * left_scale, right_group * right_scale
        left_zero, right_zero = load_zero_points(at(zero_points, (panel, group, 0)))
        left_zero, right_zero = left_zero * zero_point_unit, right_zero * zero_point_unit
        for k in range(max(group * group_size, start), min((group + 1) * group_size, end)):
            word, shift = (k * bits) >> 5, (k * bits) & 31
            index, plane = divmod(word, PLANES)
            prefetch(at(codes, (panel, index + _PREFETCH_ROWS, plane, k % 2 * 64)))
            left, right = _load_integers(at(codes, (panel, index, plane, 0)), shift, (1 << bits) - 1)
            left, right = (left - left_zero) * left_group, (right - right_zero) * right_group
            if row is None:
                offset = (k - start) * PANEL
                store(out, offset, offset + LANES, left)
                store(out, offset + LANES, offset + PANEL, right)
            else:
                left_sum, right_sum = fma(splat(row[k]), left, left_sum), fma(splat(row[k]), right, right_sum)
    if row is not None:
        store(out, 0, LANES, left_sum)
        store(out, LANES, PANEL, right_sum)


def _dequantize(weights: _Weights, panel: int, start: int, end: int, row: Pointer | None, out: Pointer) -> None:
    """Writes the panel's k range `start:end` to `out` in float32. Given a `row`, writes its 32 dot products instead."""


@overload(_dequantize)
def _choose_dequantize(weights: Any, panel: Any, start: Any, end: Any, row: Any, out: Any) -> Any:
    dequantize = _dequantize_integers if issubclass(weights.instance_class, IntegerPanels) else _dequantize_floats

    def implementation(weights: Any, panel: Any, start: Any, end: Any, row: Any, out: Any) -> None:
        dequantize(weights, panel, start, end, row, out)

    return implementation


@work_item
def _task(item: int, sorted_rows: SortedRows, block_rows: int, x: Floats, weights: _Weights, out: Floats) -> None:
    (first, rows, panel, column), in_features = locate_task(item, sorted_rows, block_rows, out.shape), x.shape[1]
    if not rows:
        return
    totals, chunk = stack_floats(_SUMS_SIZE), stack_floats(_CHUNK_SIZE)
    if rows == 1:
        _dequantize(weights, panel, 0, in_features, at(x, (first, 0)), totals)
    else:
        for start in range(0, in_features, _CHUNK):
            chunk_size, source = min(_CHUNK, in_features - start), at(x, (first, start))
            _dequantize(weights, panel, start, start + chunk_size, None, chunk)
            matmul_panel(rows, source, in_features, chunk, PANEL, chunk_size, totals, PANEL, start > 0, chunk)
    scatter_rows(carray(totals, (rows, PANEL)), sorted_rows[0], first, column, out)


@compiled
def dequantizing_matmul(pool: ThreadPool, sorted_rows: SortedRows, x: Floats, weights: _Weights, out: Floats) -> None:
    block_rows = row_block_size(len(x), _MAX_BLOCK_ROWS)
    _task(pool, max_tasks(sorted_rows, block_rows, out.shape), (sorted_rows, block_rows, x, weights, out))
