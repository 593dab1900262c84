"""Makes the CPU kernels run as on another x86 processor, by spelling out its instructions in plain LLVM IR."""

from collections.abc import Callable, Collection

from llvmlite import ir

from steadylm.kernels.cpu import simd

_I32 = ir.IntType(32)


def _fields(
    b: ir.IRBuilder, vector: ir.Value, bits: int, per_lane: int, extend: Callable[..., ir.Value]
) -> list[ir.Value]:
    """Splits each lane of `per_lane` fields into that many vectors of int32, the lowest field first."""
    count = vector.type.count * vector.type.element.width // bits
    wide = extend(b.bitcast(vector, ir.VectorType(ir.IntType(bits), count)), ir.VectorType(_I32, count))
    indices = ir.VectorType(_I32, count // per_lane)
    return [b.shuffle_vector(wide, wide, indices(list(range(first, count, per_lane)))) for first in range(per_lane)]


def _sum_of_products(b: ir.IRBuilder, total: ir.Value, xs: list[ir.Value], ys: list[ir.Value]) -> ir.Value:
    for x, y in zip(xs, ys, strict=True):
        total = b.add(total, b.mul(x, y))
    return total


def _vpdpbusd(b: ir.IRBuilder, _result: ir.Type, addend: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    return _sum_of_products(b, addend, _fields(b, unsigned, 8, 4, b.zext), _fields(b, signed, 8, 4, b.sext))


def _vpmaddwd(b: ir.IRBuilder, result: ir.Type, x: ir.Value, y: ir.Value) -> ir.Value:
    return _sum_of_products(b, result(None), _fields(b, x, 16, 2, b.sext), _fields(b, y, 16, 2, b.sext))


def _vpmaddubsw(b: ir.IRBuilder, result: ir.Type, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    wide = ir.VectorType(_I32, result.count)
    total = _sum_of_products(b, wide(None), _fields(b, unsigned, 8, 2, b.zext), _fields(b, signed, 8, 2, b.sext))
    for comparison, limit in ((">", wide([32767] * wide.count)), ("<", wide([-32768] * wide.count))):
        total = b.select(b.icmp_signed(comparison, total, limit), limit, total)
    return b.trunc(total, result)


def _vdpbf16ps(b: ir.IRBuilder, result: ir.Type, addend: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """The high halves come first. The instruction also flushes subnormal numbers, which the kernels never give it."""
    xs, ys = (_fields(b, each, 16, 2, b.zext) for each in (x, y))
    for half in (1, 0):
        factors = (b.bitcast(b.shl(each[half], simd.INTS([16] * simd.LANES)), result) for each in (xs, ys))
        addend = simd.fma(b, *factors, addend)
    return addend


_INSTRUCTIONS: dict[str, Callable[..., ir.Value]] = {
    "vpdpbusd": _vpdpbusd,
    "dpbf16ps": _vdpbf16ps,
    "pmaddubs": _vpmaddubsw,
    "pmadd.ub": _vpmaddubsw,
    "pmaddw.d": _vpmaddwd,
    "pmadd.wd": _vpmaddwd,
}
"""By a part of the name of LLVM's intrinsic."""


def emulate(features: Collection[str]) -> None:
    """Makes the kernels choose what a processor with these features would. Call it before they are imported."""
    call_llvm = simd.call_llvm

    def spelled_out(b: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        if not name.startswith("llvm.x86."):
            return call_llvm(b, name, result, *args)
        return next(each for key, each in _INSTRUCTIONS.items() if key in name)(b, result, *args)

    simd.has_feature, simd.call_llvm, simd.opaque = lambda name: name in features, spelled_out, lambda b, value: value
