"""One step along a panel, for each way of storing it. The element types of the activations and the panel tell which.

| Activations         | Panel   | A step of the panel holds            | Each sum gets                        |
|---------------------|---------|--------------------------------------|--------------------------------------|
| float32             | float32 | 32 values                            | a fused multiply-add                 |
| float32             | int16   | 32 float16                           | the same                             |
| float32             | uint8   | 32 8-bit floats                      | the same                             |
| float32             | int32   | 32 pairs of bfloat16, for two depths | two of them, the lower depth's first |
| int32: two bfloat16 | int32   | the same                             | both products, by AVX-512's one step |
| int32: two int16    | int8    | 32 pairs of integers, for two depths | both products, exactly, in an int32  |
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from steadylm.kernels.cpu import fp8
from steadylm.kernels.cpu.compiler import has_feature
from steadylm.kernels.cpu.vectors import FLOATS, I32, I64, INTS, LANES, fma, splat

binding.initialize_native_asmparser()

_Halves = list[ir.Value]
_BYTE_PAIRS, _SHORT_PAIRS, _INT_PAIRS = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (8, 16, 32))
_WEIGHTS = {  # by the panel's type: a weight's own, and the depths in a step
    types.float32: (ir.FloatType(), 1),
    types.int16: (ir.HalfType(), 1),
    types.int32: (ir.IntType(16), 2),
    types.int8: (ir.IntType(8), 2),
}


class Step(NamedTuple):
    panel_bytes: int
    weights: Callable[[ir.IRBuilder, ir.Value], list[_Halves]]
    """From the step's address: for each of its parts, the panel's two vectors."""
    value: Callable[[ir.IRBuilder, ir.Value, ir.Value, int], ir.Value]
    """From a row's address, the step's index and the part: the activation, in every lane."""
    add: Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value] = fma
    sums: ir.Type = FLOATS


def _halves(b: ir.IRBuilder, address: ir.Value, stored: ir.Type) -> _Halves:
    return [b.load(b.gep(b.bitcast(address, stored.as_pointer()), [I64(half)]), align=1) for half in range(2)]


def _float16(b: ir.IRBuilder, address: ir.Value) -> list[_Halves]:
    return [[b.fpext(half, FLOATS) for half in _halves(b, address, ir.VectorType(ir.HalfType(), LANES))]]


def _bfloat16(b: ir.IRBuilder, address: ir.Value) -> list[_Halves]:
    pairs = _halves(b, address, INTS)
    return [
        [b.bitcast(b.shl(half, INTS([16] * LANES)), FLOATS) for half in pairs],
        [b.bitcast(b.and_(half, INTS([-0x10000] * LANES)), FLOATS) for half in pairs],
    ]


def _int8(b: ir.IRBuilder, address: ir.Value) -> list[_Halves]:
    return [[b.sext(half, _SHORT_PAIRS) for half in _halves(b, address, _BYTE_PAIRS)]]


def _float(b: ir.IRBuilder, row: ir.Value, index: ir.Value, part: int) -> ir.Value:
    return splat(b, b.load(b.gep(row, [b.add(index, I64(part))])))


def _float_of_pair(b: ir.IRBuilder, row: ir.Value, index: ir.Value, part: int) -> ir.Value:
    return _float(b, row, b.add(index, index), part)


def _pair(b: ir.IRBuilder, row: ir.Value, index: ir.Value, _part: int) -> ir.Value:
    first = b.insert_element(INTS(None), b.load(b.gep(row, [index])), I32(0))
    return b.bitcast(b.shuffle_vector(first, first, INTS([0] * LANES)), _SHORT_PAIRS)


def _dot_bfloat16(b: ir.IRBuilder, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
    signature = ir.FunctionType(FLOATS, [FLOATS, INTS, INTS])  # llvmlite has no bfloat, and LLVM upgrades this form
    function = cgutils.get_or_insert_function(b.module, signature, "llvm.x86.avx512bf16.dpbf16ps.512")
    return b.call(function, [addend, b.bitcast(x, INTS), y])


def _dot_integers(b: ir.IRBuilder, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
    """LLVM turns the plain form into VNNI's instruction or `pmaddwd`. But for Intel it splits the first into two."""
    if has_feature("avx512vnni") and not has_feature("sse4a"):  # which AMD alone has
        signature = ir.FunctionType(INTS, [INTS, _SHORT_PAIRS, _SHORT_PAIRS])
        return b.asm(signature, "vpdpwssd $3, $2, $0", "=v,0,v,v", [addend, x, y], side_effect=False)
    products = b.mul(b.sext(x, _INT_PAIRS), b.sext(y, _INT_PAIRS))
    even, odd = (b.shuffle_vector(products, products, INTS(list(range(first, 2 * LANES, 2)))) for first in (0, 1))
    return b.add(addend, b.add(even, odd))


def step_for(activations: Any, panel: Any) -> Step:
    return {
        (types.float32, types.float32): Step(128, lambda b, address: [_halves(b, address, FLOATS)], _float),
        (types.float32, types.int16): Step(64, _float16, _float),
        (types.float32, types.uint8): Step(32, lambda b, address: [fp8.widen(b, address)], _float),
        (types.float32, types.int32): Step(128, _bfloat16, _float_of_pair),
        (types.int32, types.int32): Step(128, lambda b, address: [_halves(b, address, INTS)], _pair, _dot_bfloat16),
        (types.int32, types.int8): Step(64, _int8, _pair, _dot_integers, INTS),
    }[activations, panel]


@intrinsic
def element(_typing: Any, panel: Any, depth: Any, column: Any) -> Any:
    """`element(panel, depth, column)` is one weight of a packed panel, as float32."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        address, depth, column = args
        stored, depths = _WEIGHTS[panel.dtype]
        place = b.add(b.mul(b.udiv(depth, I64(depths)), I64(2 * LANES)), column)
        index = b.add(b.mul(place, I64(depths)), b.urem(depth, I64(depths)))
        value = b.load(b.gep(b.bitcast(address, stored.as_pointer()), [index]))
        if panel.dtype == types.int32:
            return b.bitcast(b.shl(b.zext(value, I32), I32(16)), FLOATS.element)
        return b.sitofp(value, FLOATS.element) if panel.dtype == types.int8 else b.fpext(value, FLOATS.element)

    return types.float32(panel, types.int64, types.int64), emit
