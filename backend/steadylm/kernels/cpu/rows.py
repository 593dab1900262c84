"""Kernels that treat each token's row by itself: the norm, the gated activation, RoPE and plain copies.

Layout: [tokens, features]. Reduction order, for the norm: lane by lane along the row, then across the lanes.
"""

import numpy as np

from steadylm.kernels.cpu.compiler import Floats, Ints, Pointer, at, compiled
from steadylm.kernels.cpu.stored import Stored, as_stored
from steadylm.kernels.cpu.team import Team, work_item
from steadylm.kernels.cpu.vectors import LANES, exp, fma, load, splat, store, sum_lanes

_ROWS_PER_ITEM = 4


@compiled
def num_items(rows: int) -> int:
    return -(-rows // _ROWS_PER_ITEM)


@compiled
def rows_of(item: int, rows: int) -> range:
    return range(item * _ROWS_PER_ITEM, min((item + 1) * _ROWS_PER_ITEM, rows))


@work_item
def _add_rms_norm(item: int, x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    rows, size = x.shape
    for row in rows_of(item, rows):
        stream, squares = at(residual, (row, 0)), splat(0.0)
        for i in range(0, size, LANES):
            total = load(at(x, (row, 0)), i, size, 0.0) + load(stream, i, size, 0.0)
            store(stream, i, size, total)
            squares = fma(total, total, squares)
        scale = splat(1 / np.sqrt(sum_lanes(squares) / size + eps))
        for i in range(0, size, LANES):
            normalised = load(stream, i, size, 0.0) * scale
            store(at(out, (row, 0)), i, size, normalised * load(at(weight, (0,)), i, size, 0.0))


@compiled
def add_rms_norm(team: Team, x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    _add_rms_norm(team, num_items(len(x)), (x, residual, weight, eps, out))


@work_item
def _gated_silu(item: int, gate_up: Floats, out: Floats) -> None:
    rows, size = out.shape
    for row in rows_of(item, rows):
        for i in range(0, size, LANES):
            gate, up = load(at(gate_up, (row, 0)), i, size, 0.0), load(at(gate_up, (row, size)), i, size, 0.0)
            store(at(out, (row, 0)), i, size, gate / (splat(1.0) + exp(splat(0.0) - gate)) * up)


@compiled
def gated_silu(team: Team, gate_up: Floats, out: Floats) -> None:
    _gated_silu(team, num_items(len(out)), (gate_up, out))


@compiled
def _rotate(firsts: Pointer, seconds: Pointer, cosines: Pointer, sines: Pointer, half: int) -> None:
    for i in range(0, half, LANES):
        cos, sin = load(cosines, i, half, 0.0), load(sines, i, half, 0.0)
        first, second = load(firsts, i, half, 0.0), load(seconds, i, half, 0.0)
        store(firsts, i, half, first * cos - second * sin)
        store(seconds, i, half, second * cos + first * sin)


@work_item
def _rope_and_store(
    item: int, qkv: Floats, rope: Floats, positions: Ints, slots: Ints, keys: Stored, values: Stored
) -> None:
    _, kv_heads, size, block_size = keys.shape
    rows, width = qkv.shape
    first_key, first_value, half = width - 2 * kv_heads * size, width - kv_heads * size, size // 2
    for row in rows_of(item, rows):
        cosines, sines = at(rope, (positions[row], 0)), at(rope, (positions[row], half))
        for start in range(0, first_value, size):
            _rotate(at(qkv, (row, start)), at(qkv, (row, start + half)), cosines, sines, half)
        block, offset = divmod(slots[row], block_size)
        for head in range(kv_heads):
            for i in range(size):
                keys[block, head, i, offset] = as_stored(qkv[row, first_key + head * size + i], keys)
                values[block, head, offset, i] = as_stored(qkv[row, first_value + head * size + i], values)


@compiled
def rope_and_store(
    team: Team, qkv: Floats, rope: Floats, positions: Ints, slots: Ints, keys: Stored, values: Stored
) -> None:
    """The cache's layout is described in `attention`."""
    _rope_and_store(team, num_items(len(qkv)), (qkv, rope, positions, slots, keys, values))


@work_item
def _add_bias(item: int, x: Floats, bias: Floats) -> None:
    for row in rows_of(item, len(x)):
        for i in range(len(bias)):
            x[row, i] += bias[i]


@compiled
def add_bias(team: Team, x: Floats, bias: Floats) -> None:
    _add_bias(team, num_items(len(x)), (x, bias))


@work_item
def _take(item: int, x: Floats, indices: Ints, out: Floats) -> None:
    for row in rows_of(item, len(out)):
        source, target = at(x, (indices[row], 0)), at(out, (row, 0))
        for i in range(out.shape[1]):
            target[i] = source[i]


@compiled
def take(team: Team, x: Floats, indices: Ints, out: Floats) -> None:
    _take(team, num_items(len(out)), (x, indices, out))


@work_item
def _clear(_item: int, out: Floats) -> None:
    out.fill(0)


@compiled
def clear(team: Team, out: Floats) -> None:
    _clear(team, 1, (out,))
