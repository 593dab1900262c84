"""The register-tiled microkernel behind the floating-point matmuls, and behind both halves of attention.

Layout: `out[r, c] += x[r, k] * panel[k, c]`, where a panel is 32 columns wide. The dtypes of the activations and the
panel decide what one step along k does:

| Activations              | Panel   | One step of the panel holds           | Each accumulator gets            |
|--------------------------|---------|---------------------------------------|----------------------------------|
| float32                  | float32 | 32 values                             | one FMA                          |
| float32                  | int16   | 32 float16 values                     | one FMA                          |
| float32                  | uint8   | 32 FP8 values                         | one FMA                          |
| float32                  | int32   | 32 pairs of bfloat16, for k and k + 1 | two FMAs, k first                |
| uint16: bfloat16         | int32   | 32 pairs of bfloat16                  | AVX-512's `vdpbf16ps`            |
| uint32: widened bfloat16 | int32   | 32 pairs of bfloat16                  | the same bits: FMAs, k + 1 first |
| int16                    | int32   | 32 pairs of int16                     | both products, exactly, in int32 |

Reduction order: one step at a time, by ascending k. A tile's shape only decides which rows and columns share a pass
over the panel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from steadylm.kernels.cpu import simd
from steadylm.kernels.cpu.conversions import load_fp8
from steadylm.kernels.cpu.simd import FLOATS, I32, I64, INTS, LANES, Pointer, broadcast, compiled, fma, has_feature

PANEL = 2 * LANES

# How many rows of accumulators fit in registers: for half of a panel's width, and for all of it. One vector takes 1 of
# AVX-512's 32 registers, 2 of AVX2's 16, or 4 of NEON's 32.
TILE_ROWS, _WIDE_ROWS = (8, 8) if has_feature("avx512f") else (6, 2)

_TO_L1, _TO_OUTER_CACHES = 3, 1  # LLVM's locality hints
_PREFETCH_HINT = _TO_L1 if simd.processor_name() == "znver5" else _TO_OUTER_CACHES
"""Prefetching into L1 takes miss buffers from the loads. Zen 5 has enough, and decodes a batch a tenth faster."""
_BYTES = ir.IntType(8).as_pointer()


_Halves = list[ir.Value]
_WEIGHT_TYPES = {  # by the panel's dtype: the type of one weight, and the values of k in a step
    types.float32: (ir.FloatType(), 1),
    types.int16: (ir.HalfType(), 1),
    types.int32: (ir.IntType(16), 2),
}


class KStep(NamedTuple):
    """The IR emitters for one step along k, for one row of the table above."""

    panel_bytes: int
    load_weights: Callable[[ir.IRBuilder, ir.Value], list[_Halves]]
    """Takes the step's address. Returns the panel's two vectors for each part. A part is one multiply-add."""
    broadcast_x: Callable[[ir.IRBuilder, ir.Value, ir.Value, int], ir.Value]
    """Takes a row's address, the step's index and the part. Returns that activation in every lane."""
    multiply_add: Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value] = fma
    accumulator: ir.Type = FLOATS


def _load_halves(b: ir.IRBuilder, address: ir.Value, stored: ir.Type) -> _Halves:
    return [b.load(b.gep(b.bitcast(address, stored.as_pointer()), [I64(half)]), align=1) for half in range(2)]


def _load_float16(b: ir.IRBuilder, address: ir.Value) -> list[_Halves]:
    return [[b.fpext(half, FLOATS) for half in _load_halves(b, address, ir.VectorType(ir.HalfType(), LANES))]]


def _load_bfloat16(b: ir.IRBuilder, address: ir.Value) -> list[_Halves]:
    pairs = _load_halves(b, address, INTS)
    return [
        [b.bitcast(b.shl(half, INTS([16] * LANES)), FLOATS) for half in pairs],
        [b.bitcast(b.and_(half, INTS([-0x10000] * LANES)), FLOATS) for half in pairs],
    ]


def _load_words(b: ir.IRBuilder, address: ir.Value) -> list[_Halves]:
    return [_load_halves(b, address, INTS)]


def _broadcast_float(b: ir.IRBuilder, row: ir.Value, index: ir.Value, part: int) -> ir.Value:
    return broadcast(b, b.load(b.gep(b.bitcast(row, FLOATS.element.as_pointer()), [b.add(index, I64(part))])))


def _broadcast_pair(b: ir.IRBuilder, row: ir.Value, index: ir.Value, part: int) -> ir.Value:
    return _broadcast_float(b, row, b.add(index, index), part)


def _broadcast_word(b: ir.IRBuilder, row: ir.Value, index: ir.Value, _part: int) -> ir.Value:
    return broadcast(b, b.load(b.gep(b.bitcast(row, I32.as_pointer()), [index]), align=2))


def dot_bfloat16(b: ir.IRBuilder, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
    """The operands are typed as words, because llvmlite has no bfloat. LLVM upgrades this form."""
    return simd.call_llvm(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, addend, x, y)


def dot_int16(b: ir.IRBuilder, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
    """Each lane holds two int16, and gets both products. LLVM turns this pattern into `vpmaddwd` or `vpdpwssd`."""
    count = 2 * addend.type.count
    wide_x, wide_y = (
        b.sext(b.bitcast(each, ir.VectorType(ir.IntType(16), count)), ir.VectorType(I32, count)) for each in (x, y)
    )
    products = b.mul(wide_x, wide_y)
    even, odd = (b.shuffle_vector(products, products, addend.type(list(range(first, count, 2)))) for first in (0, 1))
    return b.add(addend, b.add(even, odd))


def k_step_for(activations: Any, panel: Any) -> KStep:
    return {
        (types.float32, types.float32): KStep(
            128, lambda b, address: [_load_halves(b, address, FLOATS)], _broadcast_float
        ),
        (types.float32, types.int16): KStep(64, _load_float16, _broadcast_float),
        (types.float32, types.uint8): KStep(32, lambda b, address: [load_fp8(b, address)], _broadcast_float),
        (types.float32, types.int32): KStep(128, _load_bfloat16, _broadcast_pair),
        (types.uint16, types.int32): KStep(128, _load_words, _broadcast_word, dot_bfloat16),
        (types.uint32, types.int32): KStep(
            128,
            lambda b, address: _load_bfloat16(b, address)[::-1],
            lambda b, row, index, part: _broadcast_pair(b, row, index, 1 - part),
        ),
        (types.int16, types.int32): KStep(128, _load_words, _broadcast_word, dot_int16, INTS),
    }[activations, panel]


@intrinsic
def panel_element(_typing: Any, panel: Any, k: Any, column: Any) -> Any:
    """`panel_element(panel, k, column)` is one weight of a packed panel, as float32."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        address, k, column = args
        stored, k_per_step = _WEIGHT_TYPES[panel.dtype]
        slot = b.add(b.mul(b.udiv(k, I64(k_per_step)), I64(2 * LANES)), column)
        index = b.add(b.mul(slot, I64(k_per_step)), b.urem(k, I64(k_per_step)))
        value = b.load(b.gep(b.bitcast(address, stored.as_pointer()), [index]))
        if panel.dtype == types.int32:
            return b.bitcast(b.shl(b.zext(value, I32), I32(16)), FLOATS.element)
        return b.fpext(value, FLOATS.element)

    return types.float32(panel, types.int64, types.int64), emit


def emit_prefetch(b: ir.IRBuilder, address: ir.Value, size: int, for_write: bool = False) -> None:
    for offset in range(0, size, 64):
        line = b.gep(b.bitcast(address, _BYTES), [I64(offset)])
        simd.call_llvm(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(for_write)), I32(_PREFETCH_HINT), I32(1))


@intrinsic
def prefetch(_typing: Any, address: Any) -> Any:
    """`prefetch(address)` prefetches one cache line. The address need not be valid."""

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        emit_prefetch(b, args[0], 1)
        return context.get_dummy_value()

    return types.void(address), emit


@intrinsic
def prefetch_for_write(_typing: Any, address: Any) -> Any:
    """Prefetches a panel's width of float32, and takes those lines from any other core that has them."""

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        emit_prefetch(b, args[0], 4 * PANEL, for_write=True)
        return context.get_dummy_value()

    return types.void(address), emit


def disable_unrolling(back_edge: ir.Instruction) -> None:
    """LLVM would unroll the k loop for AMD's processors, and the tile would then run out of registers."""
    module = back_edge.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, (), name=str(len(module.metadata)))
    loop.operands = (loop, hint)
    back_edge.set_metadata("llvm.loop", loop)


def _emit_tile(b: ir.IRBuilder, step: KStep, height: int, halves: tuple[int, ...], args: list[ir.Value]) -> None:
    """Emits the k loop for `height` rows and the given 16-column halves of the panel."""
    first_row, x, x_stride, panel, panel_stride, steps, out, out_stride, accumulate, ahead, fetched, pace = args
    rows = [b.add(first_row, I64(row)) for row in range(height)]
    sources = [b.gep(x, [b.mul(row, x_stride)]) for row in rows]
    starts = [b.bitcast(b.gep(out, [b.mul(row, out_stride)]), step.accumulator.as_pointer()) for row in rows]
    targets = {(row, half): b.gep(starts[row], [I64(half)]) for row in range(height) for half in halves}
    accumulators = {key: cgutils.alloca_once_value(b, step.accumulator(None)) for key in targets}
    with b.if_then(accumulate):
        for key, target in targets.items():
            b.store(b.load(target, align=4), accumulators[key])

    with cgutils.for_range(b, steps) as k:
        emit_prefetch(b, b.gep(ahead, [b.add(fetched, b.mul(k.index, pace))]), step.panel_bytes)
        for part, weights in enumerate(step.load_weights(b, b.gep(panel, [b.mul(k.index, panel_stride)]))):
            for row, source in enumerate(sources):
                value = step.broadcast_x(b, source, k.index, part)
                for half in halves:
                    b.store(
                        step.multiply_add(b, value, weights[half], b.load(accumulators[row, half])),
                        accumulators[row, half],
                    )
        body = b.block
    disable_unrolling(body.terminator)

    for key, target in targets.items():
        b.store(b.load(accumulators[key]), target, align=4)


@intrinsic
def _tile(_typing: Any, height: Any, arguments: Any) -> Any:
    """Runs the tile that was emitted for `height` rows."""
    step = k_step_for(arguments[1].dtype, arguments[3].dtype)

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        for rows in range(1, TILE_ROWS + 1):
            with b.if_then(b.icmp_signed("==", args[0], I64(rows))):
                for halves in [(0, 1)] if rows <= _WIDE_ROWS else [(0,), (1,)]:
                    _emit_tile(b, step, rows, halves, cgutils.unpack_tuple(b, args[1]))
        return context.get_dummy_value()

    return types.void(height, arguments), emit


@compiled
def matmul_panel(
    rows: int,
    x: Pointer,
    x_stride: int,
    panel: Pointer,
    panel_stride: int,
    steps: int,
    out: Pointer,
    out_stride: int,
    accumulate: bool,
    ahead: Pointer,
) -> None:
    """Writes `x @ panel` to `out`, or adds it if `accumulate`. Strides are in elements.

    All 32 columns are read and written, so a caller with fewer must leave slack. Meanwhile, one panel's worth of memory
    at `ahead` is prefetched, at an even pace. That address need not be valid.
    """
    passes = -(-rows // TILE_ROWS)
    height, pace = -(-rows // passes), -(-panel_stride // passes)
    for index, row in enumerate(range(0, rows, height)):
        operands = (row, x, x_stride, panel, panel_stride, steps, out, out_stride, accumulate)
        _tile(min(height, rows - row), (*operands, ahead, index * steps * pace, pace))
