"""The elementwise kernels: activations, soft caps, RoPE with the KV cache write, sums, products and copies.

Layout: [tokens, features]. Nothing is reduced.
"""

import math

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

ACTIVATIONS = ("silu", "gelu", "gelu_erf", "relu", "relu2", "sigmoid", "tanh")
_SILU, _GELU, _GELU_ERF, _RELU, _RELU2, _SIGMOID, _TANH = range(len(ACTIVATIONS))

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_TAIL_LIMIT = 6.0
_LOG_TAIL_ODD = tuple(map(np.float32, (3.0940579e-07, 5.80826789e-05, -7.55576961e-05, -0.0524846313, -1.1511056)))
_LOG_TAIL_EVEN = tuple(map(np.float32, (-6.65668868e-06, -0.000232530436, 0.00702189915, -0.459208103, -1.0)))
"""A polynomial for log2 Q from 0 to `_TAIL_LIMIT`, the highest powers first. The fit's error in GELU is about 1e-8."""
_TANH_SERIES = tuple(map(np.float32, (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)))
_TANH_SERIES_LIMIT = 0.25
"""Below this, tanh comes from its Taylor series, because the formula with `exp` would cancel most of its digits."""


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
            elif activation == _RELU2:
                value = if_greater(splat(0.0), value, splat(0.0), value * value)
            elif activation == _SIGMOID:
                value = splat(1.0) / (splat(1.0) + exp(splat(0.0) - value))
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


@work_item
def _clamped_swiglu(item: int, x: Floats, alpha: float, limit: float, out: Floats) -> None:
    (rows, size), one, high, low = out.shape, splat(1.0), splat(limit), splat(-limit)
    for row in rows_of(item, rows):
        for i in range(0, size, LANES):
            gate, up = load(at(x, (row, 0)), i, size, 0.0), load(at(x, (row, size)), i, size, 0.0)
            gate, up = if_greater(gate, high, high, gate), if_greater(up, high, high, if_greater(low, up, low, up))
            store(at(out, (row, 0)), i, size, gate / (one + exp(gate * splat(-alpha))) * (up + one))


@compiled
def clamped_swiglu(pool: ThreadPool, x: Floats, alpha: float, limit: float, out: Floats) -> None:
    _clamped_swiglu(pool, num_items(len(out)), (x, alpha, limit, out))


@compiled
def soft_cap_values(values: Pointer, count: int, cap: float) -> None:
    """Replaces `values[:count]` with `cap * tanh(value / cap)`."""
    one, inverse = splat(1.0), splat(1 / cap)
    for i in range(0, count, LANES):
        x = load(values, i, count, 0.0) * inverse
        square, series = x * x, splat(0.0)
        for coefficient in _TANH_SERIES:
            series = fma(series, square, splat(coefficient))
        decay = exp(splat(-2.0) * x)
        tanh = if_greater(splat(_TANH_SERIES_LIMIT**2), square, x * series, (one - decay) / (one + decay))
        store(values, i, count, tanh * splat(cap))


@work_item
def _soft_cap(row: int, logits: Floats, cap: float) -> None:
    soft_cap_values(at(logits, (row, 0)), logits.shape[1], cap)


@compiled
def soft_cap(pool: ThreadPool, logits: Floats, cap: float) -> None:
    _soft_cap(pool, len(logits), (logits, cap))


@compiled
def rotate_heads(x: Floats, row: int, width: int, size: int, rope: Floats, positions: Ints) -> None:
    """Applies RoPE in place to the heads in `x[row, :width]`. Without `positions`, `rope` has a row for each token."""
    heads, half = at(x, (row, 0)), rope.shape[1] // 2
    cos_sin = at(rope, (positions[row] if len(positions) else row, 0))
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
        rotate_heads(qkv, row, first_value, size, rope, positions)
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
def _rope_queries(item: int, queries: Floats, rope: Floats, positions: Ints, size: int) -> None:
    for row in rows_of(item, len(queries)):
        rotate_heads(queries, row, queries.shape[1], size, rope, positions)


@compiled
def rope_queries(pool: ThreadPool, queries: Floats, rope: Floats, positions: Ints, size: int) -> None:
    _rope_queries(pool, num_items(len(queries)), (queries, rope, positions, size))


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
def _multiply(item: int, x: Floats, other: Floats) -> None:
    size = x.shape[1]
    for row in rows_of(item, len(x)):
        values, factors = at(x, (row, 0)), at(other, (row if len(other) > 1 else 0, 0))
        for i in range(0, size, LANES):
            factor = load(factors, i, size, 0.0) if other.shape[1] > 1 else splat(factors[0])
            store(values, i, size, load(values, i, size, 0.0) * factor)


@compiled
def multiply(pool: ThreadPool, x: Floats, other: Floats) -> None:
    _multiply(pool, num_items(len(x)), (x, other))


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
