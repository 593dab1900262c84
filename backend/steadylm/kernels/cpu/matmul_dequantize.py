"""Matmuls over FP8 and NVFP4 weights, which are dequantized on the fly.

Layout: codes are [panels, k steps, 16 words]. Word `i` has a byte for column `i` and then a byte for column `16 + i`. A
byte is one FP8 code, or two NVFP4 codes with the first in its low half. Row scales are [panels, 32]. Group scales are
[panels, groups, 32], and their dtype selects the format.

A single row of activations is multiplied by the weights in registers. Several rows share a chunk of the panel, which is
dequantized into the L1 cache.

Reduction order: as for floats in `matmul.py`. Each weight becomes exactly the float32 that `dequantize` gives, so the
results have the same bits as a matmul over the dequantized matrix.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from steadylm.kernels.cpu.conversions import load_fp8
from steadylm.kernels.cpu.gemm_tiling import (
    SortedRows,
    cache_line_offset,
    locate_task,
    max_tasks,
    row_block_size,
    scatter_rows,
)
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
    compiled,
    fma,
    has_feature,
    splat,
    store,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item

_Weights = tuple[NDArray[np.int16], Floats, NDArray[np.float32 | np.uint8], int]
"""The codes, the scales of the output features, the scales of the groups, and the group size."""

_CHUNK = 128  # values of k; that much of a panel takes 16 KB in float32
_MAX_BLOCK_ROWS = 128
_PREFETCH_STEPS, _PREFETCH_GROUPS = 128, 16
_AVX2 = has_feature("avx2") and not has_feature("avx512f")
_I16 = ir.IntType(16)
_WORDS, _HALVES = ir.VectorType(_I16, LANES), ir.VectorType(ir.HalfType(), LANES)


class _CodeType(NamedTuple):
    bits: int
    exponent_bits: int


_CODE_TYPES = {types.float32: _CodeType(8, 4), types.uint8: _CodeType(4, 2)}  # by the group scales' dtype: FP8, NVFP4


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


@intrinsic
def _load_scales(_typing: Any, address: Any) -> Any:
    """Loads the 32 scales at `address`, as two vectors."""
    result = types.UniTuple(VECTOR, 2)

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        if address.dtype == types.uint8:
            return context.make_tuple(b, result, load_fp8(b, args[0]))
        first = b.bitcast(args[0], FLOATS.as_pointer())
        return context.make_tuple(b, result, [b.load(b.gep(first, [I64(half)]), align=4) for half in range(2)])

    return result(address), emit


@compiled
def _dequantize(weights: _Weights, panel: int, start: int, end: int, row: Pointer | None, out: Pointer) -> None:
    """Writes the panel's k range `start:end` to `out` in float32. Given a `row`, writes its 32 dot products instead."""
    codes, scales, group_scales, group_size = weights
    k_per_step, factor = _format_constants(group_scales)
    left_scale, right_scale = _load_scales(at(scales, (panel, 0)))
    left_scale, right_scale = left_scale * splat(factor), right_scale * splat(factor)
    left_sum = right_sum = splat(0.0)
    for group in range(start // group_size, -(-end // group_size)):
        prefetch(at(group_scales, (panel, group + _PREFETCH_GROUPS, 0)))
        left_group, right_group = _load_scales(at(group_scales, (panel, group, 0)))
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


@work_item
def _task(item: int, sorted_rows: SortedRows, block_rows: int, x: Floats, weights: _Weights, out: Floats) -> None:
    (first, rows, panel, column), in_features = locate_task(item, sorted_rows, block_rows, out.shape), x.shape[1]
    if not rows:
        return
    sums = np.empty((rows + _CHUNK + 1, PANEL), np.float32)
    shift = cache_line_offset(sums)
    totals, chunk = at(sums, (0, shift)), at(sums, (rows, shift))
    if rows == 1:
        _dequantize(weights, panel, 0, in_features, at(x, (first, 0)), totals)
    else:
        for start in range(0, in_features, _CHUNK):
            chunk_size, source = min(_CHUNK, in_features - start), at(x, (first, start))
            _dequantize(weights, panel, start, start + chunk_size, None, chunk)
            matmul_panel(rows, source, in_features, chunk, PANEL, chunk_size, totals, PANEL, start > 0, chunk)
    scatter_rows(sums, shift, sorted_rows[0], first, rows, column, out)


@compiled
def dequantizing_matmul(pool: ThreadPool, sorted_rows: SortedRows, x: Floats, weights: _Weights, out: Floats) -> None:
    block_rows = row_block_size(len(x), _MAX_BLOCK_ROWS)
    _task(pool, max_tasks(sorted_rows, block_rows, out.shape), (sorted_rows, block_rows, x, weights, out))
