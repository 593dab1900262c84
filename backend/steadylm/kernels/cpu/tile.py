"""The register tile behind every product: the linear layers, and both halves of attention.

Layout: `out[r, c] += x[r, k] * panel[k, c]` for the 32 columns of a panel. A panel's step is 32 float32
values, 32 float16 values (typed int16), 32 8-bit floats (typed uint8), or 16 int32 that each hold the bfloat16 of
columns `c` and `c + 16`.

Reduction order: one fused multiply-add for each `k`, rising. A tile's height only decides which rows share
a pass over the panel.
"""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic

from steadylm.kernels.cpu import fp8
from steadylm.kernels.cpu.compiler import Pointer, compiled
from steadylm.kernels.cpu.vectors import FLOATS, I32, I64, INTS, LANES, fma, splat

PANEL = 2 * LANES

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
TILE_ROWS = 8 if "+avx512f" in _FEATURES else 2
"""As many as keep their sums in registers: a row takes 2 of AVX-512's 32, 4 of AVX2's 16, or 8 of NEON's 32."""

_PREFETCH_STEPS = 48
_BYTES = ir.IntType(8).as_pointer()


def _widen(b: ir.IRBuilder, step: ir.Value, dtype: Any) -> list[ir.Value]:
    """One step of a panel as two float32 vectors."""
    if dtype == types.uint8:
        return fp8.widen(b, step)
    if dtype == types.int32:
        pairs = b.load(b.bitcast(step, INTS.as_pointer()), align=4)
        halves = b.shl(pairs, INTS([16] * LANES)), b.and_(pairs, INTS([-0x10000] * LANES))
        return [b.bitcast(half, FLOATS) for half in halves]
    stored = FLOATS if dtype == types.float32 else ir.VectorType(ir.HalfType(), LANES)
    loaded = [b.load(b.gep(b.bitcast(step, stored.as_pointer()), [I64(half)]), align=2) for half in range(2)]
    return loaded if stored is FLOATS else [b.fpext(half, FLOATS) for half in loaded]


def _prefetch(b: ir.IRBuilder, address: ir.Value, dtype: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_BYTES, I32, I32, I32])
    function = cgutils.get_or_insert_function(b.module, signature, "llvm.prefetch.p0")
    for line in range(2 if dtype == types.float32 else 1):
        b.call(function, [b.gep(b.bitcast(address, _BYTES), [I64(64 * line)]), I32(0), I32(3), I32(1)])


def _emit_tile(b: ir.IRBuilder, height: int, dtype: Any, args: list[ir.Value]) -> None:
    first_row, x, x_stride, panel, panel_stride, depth, out, out_stride, accumulate = args
    rows = [b.add(first_row, I64(row)) for row in range(height)]
    sources = [b.gep(x, [b.mul(row, x_stride)]) for row in rows]
    starts = [b.bitcast(b.gep(out, [b.mul(row, out_stride)]), FLOATS.as_pointer()) for row in rows]
    targets = [b.gep(start, [I64(half)]) for start in starts for half in range(2)]
    sums = [cgutils.alloca_once_value(b, FLOATS([0.0] * LANES)) for _ in targets]
    with b.if_then(accumulate):
        for total, target in zip(sums, targets, strict=True):
            b.store(b.load(target, align=4), total)

    with cgutils.for_range(b, depth) as k:
        step = b.gep(panel, [b.mul(k.index, panel_stride)])
        _prefetch(b, b.gep(step, [b.mul(I64(_PREFETCH_STEPS), panel_stride)]), dtype)
        halves = _widen(b, step, dtype)
        for row, source in enumerate(sources):
            value = splat(b, b.load(b.gep(source, [k.index])))
            for total, half in zip(sums[2 * row : 2 * row + 2], halves, strict=True):
                b.store(fma(b, value, half, b.load(total)), total)

    for total, target in zip(sums, targets, strict=True):
        b.store(b.load(total), target, align=4)


@intrinsic
def _tile(_typing: Any, height: Any, arguments: Any) -> Any:
    """Run the code unrolled for `height` rows."""

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        for rows in range(1, TILE_ROWS + 1):
            with b.if_then(b.icmp_signed("==", args[0], I64(rows))):
                _emit_tile(b, rows, arguments[3].dtype, cgutils.unpack_tuple(b, args[1]))
        return context.get_dummy_value()

    return types.void(height, arguments), emit


@compiled
def multiply_panel(
    rows: int,
    x: Pointer,
    x_stride: int,
    panel: Pointer,
    panel_stride: int,
    depth: int,
    out: Pointer,
    out_stride: int,
    accumulate: bool,
) -> None:
    """Strides are in elements. All 32 columns are read and written, so ragged callers leave slack."""
    for row in range(0, rows, TILE_ROWS):
        _tile(min(TILE_ROWS, rows - row), (row, x, x_stride, panel, panel_stride, depth, out, out_stride, accumulate))
