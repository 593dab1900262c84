"""The interface's `FP8`: a sign, 4 bits of exponent biased by 7, and 3 of fraction. All ones after the sign is NaN."""

import numpy as np
from llvmlite import ir

from steadylm.kernels.cpu.compiler import compiled
from steadylm.kernels.cpu.vectors import FLOATS, INTS, LANES

_LARGEST, _SMALLEST_NORMAL, _SUBNORMAL_STEP, _NAN = np.float32(448), 2.0**-6, 2.0**-9, 0x7F


@compiled
def narrowed(value: np.float32) -> int:
    sign, size = np.float32(value).view(np.int32) >> 24 & 0x80, np.float32(min(abs(value), _LARGEST))
    if np.isnan(value):
        return int(sign | _NAN)
    if size < _SMALLEST_NORMAL:
        return int(sign | int(np.rint(size / _SUBNORMAL_STEP)))
    bits = size.view(np.int32)
    rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20  # to even; a carry runs on into the exponent, as it should
    return int(sign | (rounded - ((127 - 7) << 3)))


def widen(b: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """The two vectors of values at an address, exactly.

    Moved under float16's exponent, whose bias is 8 more, each is its value over 256, subnormals included.
    """
    shorts, halves = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(ir.HalfType(), 2 * LANES)
    stored = b.load(b.bitcast(address, ir.VectorType(ir.IntType(8), 2 * LANES).as_pointer()), align=1)

    def each(constant: int) -> ir.Value:
        return shorts([constant] * 2 * LANES)

    moved = b.and_(b.shl(b.sext(stored, shorts), each(7)), each(~0x4000))
    nan = b.and_(b.add(moved, each(1 << 7)), each(0x4000))  # only all ones carry into the exponent's top bit
    both = b.bitcast(b.or_(moved, nan), halves)
    parts = (b.shuffle_vector(both, both, INTS(list(range(start, start + LANES)))) for start in (0, LANES))
    return [b.fmul(b.fpext(part, FLOATS), FLOATS([256.0] * LANES)) for part in parts]
