"""Kernels that treat each token's row by itself: the norm, the gated activation and RoPE.

Layout: [tokens, features]. Reduction order, for the norm: lane by lane along the row, then across the lanes.
"""

import numpy as np
from numba import prange

from steadylm.kernels.cpu.compiler import Floats, Ints, Pointer, at, serial, threaded
from steadylm.kernels.cpu.vectors import LANES, exp, fma, load, splat, store, sum_lanes

_THREADED_ROWS = 32
"""With fewer rows, waking the other threads costs more than it saves."""


@serial
def _add_rms_norm_row(x: Pointer, residual: Pointer, weight: Pointer, out: Pointer, size: int, eps: float) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        total = load(x, i, size, 0.0) + load(residual, i, size, 0.0)
        store(residual, i, size, total)
        squares = fma(total, total, squares)
    scale = splat(1 / np.sqrt(sum_lanes(squares) / size + eps))
    for i in range(0, size, LANES):
        store(out, i, size, load(residual, i, size, 0.0) * scale * load(weight, i, size, 0.0))


@threaded
def add_rms_norm(x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    rows, size = x.shape
    if rows < _THREADED_ROWS:
        for r in range(rows):
            _add_rms_norm_row(at(x, (r, 0)), at(residual, (r, 0)), at(weight, (0,)), at(out, (r, 0)), size, eps)
    else:
        for r in prange(rows):
            _add_rms_norm_row(at(x, (r, 0)), at(residual, (r, 0)), at(weight, (0,)), at(out, (r, 0)), size, eps)


@serial
def _gated_silu_row(gates: Pointer, ups: Pointer, out: Pointer, size: int) -> None:
    for i in range(0, size, LANES):
        gate = load(gates, i, size, 0.0)
        store(out, i, size, gate / (splat(1.0) + exp(splat(0.0) - gate)) * load(ups, i, size, 0.0))


@threaded
def gated_silu(gate_up: Floats, out: Floats) -> None:
    rows, size = out.shape
    if rows < _THREADED_ROWS:
        for r in range(rows):
            _gated_silu_row(at(gate_up, (r, 0)), at(gate_up, (r, size)), at(out, (r, 0)), size)
    else:
        for r in prange(rows):
            _gated_silu_row(at(gate_up, (r, 0)), at(gate_up, (r, size)), at(out, (r, 0)), size)


@serial
def _rope_and_store_row(
    qkv: Floats, row: int, rope: Floats, position: int, slot: int, keys: Floats, values: Floats
) -> None:
    _, kv_heads, size, block_size = keys.shape
    rotated_heads, half = qkv.shape[1] // size - kv_heads, size // 2
    for head in range(rotated_heads):
        firsts, seconds = at(qkv, (row, head * size)), at(qkv, (row, head * size + half))
        for i in range(0, half, LANES):
            cos, sin = load(at(rope, (position, 0)), i, half, 0.0), load(at(rope, (position, half)), i, half, 0.0)
            first, second = load(firsts, i, half, 0.0), load(seconds, i, half, 0.0)
            store(firsts, i, half, first * cos - second * sin)
            store(seconds, i, half, second * cos + first * sin)

    block, offset = divmod(slot, block_size)
    for head in range(kv_heads):
        key, value = (
            at(qkv, (row, (rotated_heads - kv_heads + head) * size)),
            at(qkv, (row, (rotated_heads + head) * size)),
        )
        for i in range(size):
            keys[block, head, i, offset] = key[i]
            values[block, head, offset, i] = value[i]


@threaded
def rope_and_store(qkv: Floats, rope: Floats, positions: Ints, slots: Ints, keys: Floats, values: Floats) -> None:
    """The cache's layout is described in `attention`."""
    if len(qkv) < _THREADED_ROWS:
        for r in range(len(qkv)):
            _rope_and_store_row(qkv, r, rope, positions[r], slots[r], keys, values)
    else:
        for r in prange(len(qkv)):
            _rope_and_store_row(qkv, np.int64(r), rope, positions[r], slots[r], keys, values)
