"""Conversions between float32 and the narrow float types that numba lacks.

FP8 is E4M3: a sign, 4 exponent bits with a bias of 7, and 3 fraction bits. All ones after the sign is NaN.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from steadylm.kernels.cpu.simd import FLOATS, I64, INTS, LANES, VECTOR, compiled

KVArray = NDArray[np.float32 | np.int16 | np.uint8]
"""A KV cache in float32, FP8 (typed uint8) or MLA's float16 (typed int16). numba compiles a kernel for each type."""

_FLOAT16_MAX = 65504.0
_FP8_MAX, _SMALLEST_NORMAL, _SUBNORMAL_STEP, _FP8_NAN = np.float32(448), 2.0**-6, 2.0**-9, 0x7F
_STORED_TYPES = {
    types.float32: ir.FloatType(),
    types.int16: ir.HalfType(),
    types.uint16: ir.IntType(16),
    types.int8: ir.IntType(8),
}
_SHIFTS_INTO_FLOAT32 = {types.uint16: 16, types.int8: 23}


@compiled
def _to_fp8(value: np.float32) -> int:
    sign, magnitude = np.float32(value).view(np.int32) >> 24 & 0x80, np.float32(min(abs(value), _FP8_MAX))
    if np.isnan(value):
        return int(sign | _FP8_NAN)
    if magnitude < _SMALLEST_NORMAL:
        return int(sign | int(np.rint(magnitude / _SUBNORMAL_STEP)))
    bits = magnitude.view(np.int32)
    rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20  # to nearest even; a carry rightly enters the exponent
    return int(sign | (rounded - ((127 - 7) << 3)))


def load_fp8(b: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """Emits an exact conversion of 32 FP8 values into two float32 vectors.

    Each code is shifted into a float16. That type's exponent bias is 8 larger, so the float16 is the value divided by
    256, subnormals included.
    """
    shorts, halves = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(ir.HalfType(), 2 * LANES)
    stored = b.load(b.bitcast(address, ir.VectorType(ir.IntType(8), 2 * LANES).as_pointer()), align=1)

    def broadcast(constant: int) -> ir.Value:
        return shorts([constant] * 2 * LANES)

    moved = b.and_(b.shl(b.sext(stored, shorts), broadcast(7)), broadcast(~0x4000))
    nan = b.and_(b.add(moved, broadcast(1 << 7)), broadcast(0x4000))  # only all ones carry into the exponent's top bit
    both = b.bitcast(b.or_(moved, nan), halves)
    parts = (b.shuffle_vector(both, both, INTS(list(range(start, start + LANES)))) for start in (0, LANES))
    return [b.fmul(b.fpext(part, FLOATS), FLOATS([256.0] * LANES)) for part in parts]


@intrinsic
def load_as_floats(_typing: Any, address: Any) -> Any:
    """Loads the 32 values at `address` as two vectors.

    They are float32, float16 (typed int16), bfloat16 (typed uint16), FP8 (typed uint8) or E8M0 (typed int8).
    bfloat16 is the top half of a float32, and E8M0 is its exponent.
    """
    result = types.UniTuple(VECTOR, 2)

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        if address.dtype == types.uint8:
            return context.make_tuple(b, result, load_fp8(b, args[0]))
        first = b.bitcast(args[0], ir.VectorType(_STORED_TYPES[address.dtype], LANES).as_pointer())
        halves = [b.load(b.gep(first, [I64(half)]), align=1) for half in range(2)]
        if shift := _SHIFTS_INTO_FLOAT32.get(address.dtype):
            halves = [b.bitcast(b.shl(b.zext(half, INTS), INTS([shift] * LANES)), FLOATS) for half in halves]
        return context.make_tuple(b, result, [b.fpext(half, FLOATS) for half in halves])

    return result(address), emit


@intrinsic
def to_float16(_typing: Any, value: Any) -> Any:
    """Rounds to nearest even, and saturates. NaN stays NaN. Returns the result's bits, and its value as float32."""
    result = types.Tuple((types.int16, types.float32))

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        (value,) = args
        for comparison, limit in ((">", _FLOAT16_MAX), ("<", -_FLOAT16_MAX)):
            value = b.select(b.fcmp_ordered(comparison, value, value.type(limit)), value.type(limit), value)
        rounded = b.fptrunc(value, ir.HalfType())
        return context.make_tuple(b, result, [b.bitcast(rounded, ir.IntType(16)), b.fpext(rounded, value.type)])

    return result(types.float32), emit


@compiled
def _to_float16_bits(value: np.float32) -> Any:
    return to_float16(value)[0]


def to_cache_dtype(value: np.float32, cache: KVArray) -> Any:
    """Converts a value to the cache's element type. Only compiled code can call this."""


@overload(to_cache_dtype)
def _to_cache_dtype(value: Any, cache: Any) -> Any:
    convert = {types.uint8: _to_fp8, types.int16: _to_float16_bits, types.float32: np.float32}[cache.dtype]

    def implementation(value: Any, cache: Any) -> Any:
        return convert(value)

    return implementation
