"""The `compiled` decorator, pointers, and a SIMD vector of 16 float32 lanes for numba code.

The vector has the same width on every processor, so every sum has the same order too. LLVM splits it over narrower
registers where it must.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import intrinsic, lower_builtin, models, register_model
from numpy.typing import NDArray

from steadylm.kernels.cpu.kernel_cache import KernelCache
from steadylm.system.portable_math import LN2

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Pointer = Any
"""A C-style pointer to an array element. Kernels use these because each array view costs an atomic reference count.

A pointer does not keep its array alive: numba frees a local array after its last use by name.
"""


def compiled(function: Callable[..., Any]) -> Any:
    # No fastmath: it would let LLVM reorder sums differently in a loop's body and its remainder.
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    dispatcher._cache = KernelCache(function)  # what `cache=True` does, with our class
    return dispatcher


def has_feature(name: str) -> bool:
    """Whether the target processor has a feature. `name` is LLVM's, such as "avx512f"."""
    chosen = numba.config.CPU_FEATURES
    return f"+{name}" in (binding.get_host_cpu_features().flatten() if chosen is None else chosen).split(",")


def processor_name() -> str:
    """LLVM's name for the target processor, such as "znver4"."""
    return str(numba.config.CPU_NAME or binding.get_host_cpu_name())


@intrinsic
def at(_typing: Any, array: Any, index: Any) -> Any:
    """`at(array, (i, j))` is the Pointer to `array[i, j]`."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        parts = zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True)
        indices = [context.cast(builder, value, kind, types.intp) for value, kind in parts]
        view = context.make_array(array)(context, builder, args[0])
        return cgutils.get_item_pointer(context, builder, array, view, indices)

    return types.CPointer(array.dtype)(array, index), emit


@intrinsic
def as_floats(_typing: Any, words: Any) -> Any:
    """Returns the same address as a Pointer to float32."""
    return _ADDRESS(words), lambda _context, b, _signature, args: b.bitcast(args[0], FLOATS.element.as_pointer())


LANES = 16
I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)

Vector = Any
"""In compiled code, a vector of LANES float32 values. It supports + - * /."""


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR, _ADDRESS = _VectorType(), types.CPointer(types.float32)


def _define(function: Any, signature: Any, emit: Callable[..., Any]) -> None:
    """Teaches numba to compile a call of `function` into the LLVM IR that `emit` writes."""

    def lower(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        value = emit(builder, *args)
        return context.get_dummy_value() if value is None else value

    infer_global(function, types.Function(make_concrete_template(function.__name__, function, [signature])))
    lower_builtin(function, *signature.args)(lower)


def _instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Declares a vector instruction. Compiled code calls it without the first argument, which is the IR builder."""

    def declare(emit: Callable[..., Any]) -> Any:
        _define(emit, signature, emit)
        return emit

    return declare


for _operator, _emit in (
    (operator.add, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
):
    _define(_operator, VECTOR(VECTOR, VECTOR), _emit)


def call_llvm(b: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Calls one of LLVM's intrinsic functions."""
    signature = ir.FunctionType(result, [each.type for each in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def broadcast(b: ir.IRBuilder, value: ir.Value, lanes: int = LANES) -> ir.Value:
    first = b.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return b.shuffle_vector(first, first, ir.VectorType(I32, lanes)([0] * lanes))


def opaque(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Hides how a pointer or a register-wide vector was computed, at no cost. Such values keep the order of their code.

    LLVM would otherwise regroup integer sums and addresses, and run out of registers.
    """
    vector_register = "w" if has_feature("neon") else "v" if has_feature("avx512f") else "x"
    register = vector_register if isinstance(value.type, ir.VectorType) else "r"
    return b.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], side_effect=True)


def forget_memory(b: ir.IRBuilder) -> None:
    """Makes LLVM repeat later loads, instead of keeping earlier ones in registers that it does not have."""
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def emit_stack_array(b: ir.IRBuilder, element: ir.Type, count: int) -> ir.Value:
    with b.goto_entry_block():
        array = b.alloca(element, size=count)
    array.align = 64
    return array


@intrinsic(prefer_literal=True)
def stack_floats(_typing: Any, count: Any) -> Any:
    """Returns a Pointer to a constant number of floats, which start on a cache line and last until the caller ends."""
    return _ADDRESS(count), lambda _context, b, *_: emit_stack_array(b, FLOATS.element, count.literal_value)


@_instruction(VECTOR(types.float32))
def splat(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return broadcast(b, value)


@_instruction(VECTOR(_ADDRESS, types.intp, types.intp, types.float32))
def load(b: ir.IRBuilder, address: ir.Value, start: ir.Value, end: ir.Value, fill: ir.Value) -> ir.Value:
    """Loads a vector from `address[start:]`. Lanes at index `end` and beyond are not read, and get `fill`."""
    source, count = b.gep(address, [start]), b.sub(end, start)
    count = b.select(b.icmp_signed(">", count, I64(0)), count, I64(0))
    result, buffer = cgutils.alloca_once(b, FLOATS), cgutils.alloca_once(b, FLOATS)
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, tail):
        with whole:
            b.store(b.load(b.bitcast(source, FLOATS.as_pointer()), align=4), result)
        with tail:
            b.store(splat(b, fill), buffer)
            cgutils.raw_memcpy(b, buffer, source, count, 4)
            b.store(b.load(buffer), result)
    return b.load(result)


@_instruction(types.void(_ADDRESS, types.intp, types.intp, VECTOR))
def store(b: ir.IRBuilder, address: ir.Value, start: ir.Value, end: ir.Value, vector: ir.Value) -> None:
    """Stores a vector at `address[start:]`. Index `end` and beyond are left untouched."""
    target, count = b.gep(address, [start]), b.sub(end, start)
    buffer = cgutils.alloca_once(b, FLOATS)
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, tail):
        with whole:
            b.store(vector, b.bitcast(target, FLOATS.as_pointer()), align=4)
        with tail:
            b.store(vector, buffer)
            cgutils.raw_memcpy(b, target, buffer, count, 4)


@_instruction(VECTOR(VECTOR, VECTOR, VECTOR))
def fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
    """Returns `x * y + addend`, rounded once."""
    return call_llvm(b, f"llvm.fma.v{x.type.count}f32", x.type, x, y, addend)


@_instruction(VECTOR(VECTOR, VECTOR, VECTOR, VECTOR))
def if_greater(b: ir.IRBuilder, x: ir.Value, y: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    """Returns `then if x > y else otherwise` in each lane. A comparison with NaN is false."""
    return b.select(b.fcmp_ordered(">", x, y), then, otherwise)


@_instruction(VECTOR(VECTOR, types.intp, types.float32))
def keep_lanes(b: ir.IRBuilder, vector: ir.Value, count: ir.Value, fill: ir.Value) -> ir.Value:
    """Keeps the first `count` lanes, and sets any others to `fill`."""
    result = cgutils.alloca_once_value(b, vector)
    with b.if_then(b.icmp_signed("<", count, I64(LANES)), likely=False):
        is_kept = b.icmp_signed("<", INTS(list(range(LANES))), broadcast(b, b.trunc(count, I32)))
        b.store(b.select(is_kept, vector, splat(b, fill)), result)
    return b.load(result)


def _reduce_lanes(b: ir.IRBuilder, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    for distance in (8, 4, 2, 1):
        vector = combine(vector, b.shuffle_vector(vector, vector, INTS([lane ^ distance for lane in range(LANES)])))
    return b.extract_element(vector, I32(0))


@_instruction(types.float32(VECTOR))
def sum_lanes(b: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Reduction order: a binary tree, which first adds the lanes that are 8 apart."""
    return _reduce_lanes(b, vector, b.fadd)


@_instruction(types.float32(VECTOR))
def max_lanes(b: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return _reduce_lanes(b, vector, lambda x, y: if_greater(b, x, y, x, y))


def emit_max_magnitude(b: ir.IRBuilder, vectors: Sequence[ir.Value]) -> ir.Value:
    """Returns the largest magnitude in any lane. It compares the bits as integers, which makes NaN the largest."""
    magnitudes = (b.and_(b.bitcast(vector, INTS), INTS([0x7FFFFFFF] * LANES)) for vector in vectors)
    largest = reduce(partial(call_llvm, b, f"llvm.smax.v{LANES}i32", INTS), magnitudes)
    return b.bitcast(call_llvm(b, f"llvm.vector.reduce.smax.v{LANES}i32", I32, largest), FLOATS.element)


ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float32's low bits
_LN2_HIGH = 355 / 512  # it has so few bits that its multiples are exact
_LN2_LOW = LN2 - _LN2_HIGH
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))


@_instruction(VECTOR(VECTOR))
def _power_of_two(b: ir.IRBuilder, rounded: ir.Value) -> ir.Value:
    exponent = b.add(b.bitcast(rounded, INTS), INTS([127] * LANES))
    return b.bitcast(b.shl(exponent, INTS([23] * LANES)), FLOATS)


@compiled
def exp(x: Vector) -> Vector:
    """Accurate to 2 ULP. It returns 0 below -80, where later products would become denormal and slow."""
    ceiling = splat(88.0)
    x = if_greater(x, ceiling, ceiling, x)
    rounded = fma(x, splat(1 / LN2), splat(ROUNDER))
    n = rounded - splat(ROUNDER)
    remainder = fma(n, splat(-_LN2_LOW), fma(n, splat(-_LN2_HIGH), x))
    series = splat(0.0)
    for coefficient in _TAYLOR:
        series = fma(series, remainder, splat(coefficient))
    return if_greater(splat(-80.0), x, splat(0.0), series * _power_of_two(rounded))


@compiled
def sigmoid(x: Vector) -> Vector:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@compiled
def silu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp(splat(0.0) - x))


_ATANH_SERIES = tuple(np.float32(2 / power) for power in range(15, 0, -2))


@compiled
def softplus(x: Vector) -> Vector:
    """Returns `log(1 + exp(x))`, as `max(x, 0) + 2 * atanh(y / (2 + y))` with `y = exp(-|x|)`."""
    zero = splat(0.0)
    y = exp(if_greater(x, zero, zero - x, x))
    ratio = y / (splat(2.0) + y)
    square, series = ratio * ratio, zero
    for coefficient in _ATANH_SERIES:
        series = fma(series, square, splat(coefficient))
    return fma(series, ratio, if_greater(x, zero, x, zero))


_EXP2_SERIES = tuple(map(np.float32, (0.00960041, 0.05591698, 0.24023719, 0.69312198, 1.0)))  # fitted from -0.5 to 0.5


@compiled
def fast_exp2(x: Vector) -> Vector:
    """Returns `2 ** x` for `x` up to 0, with a relative error below 4e-6. It takes anything below -64 as -64."""
    floor = splat(-64.0)
    x = if_greater(floor, x, floor, x)
    rounded = x + splat(ROUNDER)
    remainder, series = x - (rounded - splat(ROUNDER)), splat(_EXP2_SERIES[0])
    for coefficient in _EXP2_SERIES[1:]:
        series = fma(series, remainder, splat(coefficient))
    return series * _power_of_two(rounded)


_EXP2_ODD = tuple(map(np.float32, (0.00132647079, 0.0555073384, 0.693146978)))
_EXP2_EVEN = tuple(map(np.float32, (0.00967151786, 0.24022242, 1.0)))


@compiled
def exp2(x: Vector) -> Vector:
    """Returns `2 ** x` for `x` from -126 to 127, with a relative error below 3e-7. The caller must keep to that range.

    The series' odd and even powers are summed side by side, which halves the chain of instructions that wait in turn.
    """
    rounded = x + splat(ROUNDER)
    remainder = x - (rounded - splat(ROUNDER))
    square, odd, even = remainder * remainder, splat(_EXP2_ODD[0]), splat(_EXP2_EVEN[0])
    for index in range(1, len(_EXP2_ODD)):
        odd, even = fma(odd, square, splat(_EXP2_ODD[index])), fma(even, square, splat(_EXP2_EVEN[index]))
    return fma(odd, remainder, even) * _power_of_two(rounded)


@compiled
def max_value(values: Pointer, count: int) -> np.float32:
    """Returns the largest of `values[:count]`, ignoring NaN."""
    best = splat(-np.inf)
    for i in range(0, count, LANES):
        x = load(values, i, count, -np.inf)
        best = if_greater(x, best, x, best)
    result: np.float32 = max_lanes(best)
    return result
