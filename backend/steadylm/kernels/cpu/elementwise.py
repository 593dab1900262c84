"""The elementwise kernels: activations, RoPE with the KV cache write, sums and copies.

Layout: [tokens, features]. Nothing is reduced.
"""

import numpy as np

from steadylm.kernels.cpu.conversions import KVArray, to_cache_dtype
from steadylm.kernels.cpu.simd import (
    LANES,
    Floats,
    Ints,
    Pointer,
    Vector,
    at,
    compiled,
    exp,
    exp2,
    fma,
    if_greater,
    load,
    splat,
    store,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item

ACTIVATIONS = ("silu", "gelu", "gelu_erf", "relu", "tanh")
_SILU, _GELU, _GELU_ERF, _RELU, _TANH = range(len(ACTIVATIONS))

_GELU_LINEAR = 2 * (2 / np.pi) ** 0.5
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_TAIL_LIMIT = 6.0
_LOG_TAIL_ODD = tuple(map(np.float32, (3.0940579e-07, 5.80826789e-05, -7.55576961e-05, -0.0524846313, -1.1511056)))
_LOG_TAIL_EVEN = tuple(map(np.float32, (-6.65668868e-06, -0.000232530436, 0.00702189915, -0.459208103, -1.0)))
"""A polynomial for log2 Q from 0 to `_TAIL_LIMIT`, the highest powers first. The fit's error in GELU is about 1e-8."""


@compiled
def _gelu_erf(x: Vector) -> Vector:
    """With Q as the normal distribution's upper tail, GELU is `max(x, 0) - |x| * Q(|x|)`."""
    zero, limit = splat(0.0), splat(_TAIL_LIMIT)
    magnitude = if_greater(x, zero - x, x, zero - x)
    magnitude = if_greater(limit, magnitude, magnitude, limit)
    square, odd, even = magnitude * magnitude, splat(_LOG_TAIL_ODD[0]), splat(_LOG_TAIL_EVEN[0])
    for index in range(1, len(_LOG_TAIL_ODD)):
        odd, even = fma(odd, square, splat(_LOG_TAIL_ODD[index])), fma(even, square, splat(_LOG_TAIL_EVEN[index]))
    return fma(zero - magnitude, exp2(fma(odd, magnitude, even)), if_greater(zero, x, zero, x))


@work_item
def _activate(item: int, x: Floats, activation: int, out: Floats) -> None:
    (rows, size), gated = out.shape, x.shape[1] > out.shape[1]
    for row in rows_of(item, rows):
        for i in range(0, size, LANES):
            value = load(at(x, (row, 0)), i, size, 0.0)
            if activation == _GELU_ERF:
                value = _gelu_erf(value)
            elif activation == _RELU:
                value = if_greater(splat(0.0), value, splat(0.0), value)
            elif activation == _TANH:
                value = splat(2.0) / (splat(1.0) + exp(splat(-2.0) * value)) - splat(1.0)
            else:  # SiLU and the tanh approximation of GELU are both `value * sigmoid(logit)`
                cubic = value * fma(value * value, splat(_GELU_CUBIC), splat(_GELU_LINEAR))
                value = value / (splat(1.0) + exp(splat(0.0) - (value if activation == _SILU else cubic)))
            store(at(out, (row, 0)), i, size, value * load(at(x, (row, size)), i, size, 0.0) if gated else value)


@compiled
def activate(pool: ThreadPool, x: Floats, activation: int, out: Floats) -> None:
    """`activation` is an index into `ACTIVATIONS`."""
    _activate(pool, num_items(len(out)), (x, activation, out))


@compiled
def rotate_heads(heads: Pointer, width: int, size: int, cos_sin: Pointer) -> None:
    """Applies RoPE in place to the heads in `heads[:width]`. `cos_sin` is their position's row of the RoPE table."""
    half = size // 2
    for start in range(0, width, size):
        middle, end = start + half, start + 2 * half
        for i in range(0, half, LANES):
            cos, sin = load(cos_sin, i, half, 0.0), load(cos_sin, half + i, 2 * half, 0.0)
            first, second = load(heads, start + i, middle, 0.0), load(heads, middle + i, end, 0.0)
            store(heads, start + i, middle, first * cos - second * sin)
            store(heads, middle + i, end, second * cos + first * sin)


@work_item
def _rope_and_store(
    item: int, qkv: Floats, rope: Floats, positions: Ints, slot_mapping: Ints, keys: KVArray, values: KVArray
) -> None:
    _, kv_heads, size, block_size = keys.shape
    rows, width = qkv.shape
    first_key, first_value = width - 2 * kv_heads * size, width - kv_heads * size
    for row in rows_of(item, rows):
        rotate_heads(at(qkv, (row, 0)), first_value, size, at(rope, (positions[row], 0)))
        block, offset = divmod(slot_mapping[row], block_size)
        for head in range(kv_heads):
            for i in range(size):
                keys[block, head, i, offset] = to_cache_dtype(qkv[row, first_key + head * size + i], keys)
                values[block, head, offset, i] = to_cache_dtype(qkv[row, first_value + head * size + i], values)


@compiled
def rope_and_store(
    pool: ThreadPool, qkv: Floats, rope: Floats, positions: Ints, slot_mapping: Ints, keys: KVArray, values: KVArray
) -> None:
    """`attention.py` describes the cache's layout."""
    _rope_and_store(pool, num_items(len(qkv)), (qkv, rope, positions, slot_mapping, keys, values))


@work_item
def _add_bias(item: int, x: Floats, bias: Floats) -> None:
    for row in rows_of(item, len(x)):
        for i in range(len(bias)):
            x[row, i] += bias[i]


@compiled
def add_bias(pool: ThreadPool, x: Floats, bias: Floats) -> None:
    _add_bias(pool, num_items(len(x)), (x, bias))


@work_item
def _add(item: int, x: Floats, other: Floats) -> None:
    for row in rows_of(item, len(x)):
        for i in range(x.shape[1]):
            x[row, i] += other[row, i]


@compiled
def add(pool: ThreadPool, x: Floats, other: Floats) -> None:
    _add(pool, num_items(len(x)), (x, other))


@work_item
def _scale(item: int, x: Floats, factor: np.float32) -> None:
    for row in rows_of(item, len(x)):
        for i in range(x.shape[1]):
            x[row, i] *= factor


@compiled
def scale(pool: ThreadPool, x: Floats, factor: np.float32) -> None:
    _scale(pool, num_items(len(x)), (x, factor))


@work_item
def _take(item: int, x: Floats, indices: Ints, out: Floats) -> None:
    for row in rows_of(item, len(out)):
        source, target = at(x, (indices[row], 0)), at(out, (row, 0))
        for i in range(out.shape[1]):
            target[i] = source[i]


@compiled
def take(pool: ThreadPool, x: Floats, indices: Ints, out: Floats) -> None:
    _take(pool, num_items(len(out)), (x, indices, out))


@work_item
def _permute_inputs(item: int, x: Floats, orders: Ints, choices: Ints, out: Floats) -> None:
    for row in rows_of(item, len(out)):
        order = at(orders, (min(max(choices[row], 0), len(orders) - 1) if len(choices) else 0, 0))
        source, target = at(x, (row // (len(out) // len(x)), 0)), at(out, (row, 0))
        for i in range(out.shape[1]):
            target[i] = source[order[i]]


@compiled
def permute_inputs(pool: ThreadPool, x: Floats, orders: Ints, choices: Ints, out: Floats) -> None:
    _permute_inputs(pool, num_items(len(out)), (x, orders, choices, out))


@work_item
def _clear(_item: int, out: Floats) -> None:
    out.fill(0)


@compiled
def clear(pool: ThreadPool, out: Floats) -> None:
    _clear(pool, 1, (out,))
