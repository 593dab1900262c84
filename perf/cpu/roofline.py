"""What this machine's cores can do at best: read memory, and multiply and add in each type."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from steadylm.kernels.cpu.integer_microkernels import PLANES, WIDTH, encoding_for
from steadylm.kernels.cpu.matmul import HAS_BFLOAT16_UNIT
from steadylm.kernels.cpu.memory import Arena
from steadylm.kernels.cpu.microkernels import dot_bfloat16, dot_int16
from steadylm.kernels.cpu.simd import I32, I64, LANES, Floats, at, fma, load, opaque, splat, sum_lanes

_READ_FLOATS = 2**27  # 512 MB, which is beyond any cache
_ROW_GAP = 41 * 2 * LANES  # as between the integer weights' planes
_CHAINS, _ROUNDS, _TRIES = 12, 4_000_000, 12
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(I32, WIDTH)

_uncached: Callable[[Callable[..., Any]], Any] = numba.njit(nogil=True)  # the cache knows only the kernels' source


class Ceilings(NamedTuple):
    bytes_per_s: float
    multiply_adds_per_s: dict[str, float]
    """By the weights' type. Each is the rate of the microkernel's own instructions, with all operands in registers."""


class _Step(NamedTuple):
    """The instructions of one multiply-add of whole registers."""

    emit: Callable[..., ir.Value]
    products_per_lane: int
    operand: ir.Type = _WORDS
    accumulator: ir.Type = _WORDS


_INT8, _INT4 = encoding_for(8, 64), encoding_for(4, 64)
_FMA = _Step(fma, 1, _FLOATS, _FLOATS)
_STEPS = {
    "float32": _FMA,
    "bfloat16": _Step(dot_bfloat16, 2, _WORDS, _FLOATS) if HAS_BFLOAT16_UNIT else _FMA,
    "int16": _Step(dot_int16, 2),
    "int8": _Step(_INT8.dot, 32 // _INT8.operand_bits),
    "int4": _Step(_INT4.dot, 32 // _INT4.operand_bits),
}


@_uncached
def _read(values: Floats) -> Any:
    """Reads the rows side by side, in as many streams as the integer matmuls do."""
    size, total = values.shape[1], splat(0.0)
    for i in range(0, size, 2 * LANES):
        for row in range(PLANES):
            total = total + (
                load(at(values, (row, 0)), i, size, 0.0) + load(at(values, (row, 0)), i + LANES, size, 0.0)
            )
    return sum_lanes(total)


def _repeater(step: _Step) -> Callable[[int], None]:
    """Returns a function that repeats the step on enough accumulators to hide its latency."""

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, _args: Any) -> ir.Value:
        x, weights = cgutils.alloca_once_value(b, step.operand(None)), opaque(b, step.operand(None))
        totals = [cgutils.alloca_once_value(b, step.accumulator(None)) for _ in range(_CHAINS)]
        with cgutils.for_range(b, I64(_ROUNDS)):
            for total in totals:
                b.store(opaque(b, b.load(x)), x)
                b.store(opaque(b, step.emit(b, b.load(x), weights, b.load(total))), total)
        return context.get_dummy_value()

    repeat = intrinsic(lambda _typing: (types.void(), emit))
    repeater: Callable[[int], None] = _uncached(lambda _thread: repeat())
    return repeater


def _best_s(function: Callable[[Any], object], arguments: list[Any]) -> float:
    """Runs `function` on each argument at once, in threads of their own."""
    times_s = []
    with ThreadPoolExecutor(len(arguments)) as threads:
        for _ in range(_TRIES):
            began_at_s = time.perf_counter()
            list(threads.map(function, arguments))
            times_s.append(time.perf_counter() - began_at_s)
    return min(times_s)


def measure_ceilings(threads: int) -> Ceilings:
    values = (
        Arena()
        .allocate((threads, PLANES, _READ_FLOATS // threads // PLANES + _ROW_GAP), torch.float32)
        .fill_(1)
        .numpy()
    )
    lanes = threads * _ROUNDS * _CHAINS * WIDTH
    rates = {
        name: lanes * step.products_per_lane / _best_s(_repeater(step), list(range(threads)))
        for name, step in _STEPS.items()
    }
    return Ceilings(values.nbytes / _best_s(_read, list(values)), rates)
