"""MLA in its absorbed form: every head reads the same latent vector of each position, as its key and as its value.

Layout: the cache is [blocks, 1, block_size, rank + RoPE size]. For the weighted sum of values, a block is a panel as it
lies. For the scores, the cached vectors are the matmul's rows and the queries are the panel. So a work item is one
token and 32 heads.

Reduction order: a score sums over the vector's features, ascending. The softmax takes all that a query sees in one
piece. An output sums over positions, ascending. Prefill and decode compute a token the same way.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from steadylm.kernels.cpu.attention import aligned_buffer, softmax_numerators
from steadylm.kernels.cpu.conversions import KVArray, to_cache_dtype
from steadylm.kernels.cpu.microkernels import PANEL, k_step_for, matmul_panel
from steadylm.kernels.cpu.simd import LANES, Floats, Ints, Pointer, at, compiled, load, splat, store
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item

_Vectors = tuple[Floats, Floats]
"""The arrays of an `MLAVectors`."""

_SCORE_POSITIONS = 32
"""How many positions are scored at a time."""


@work_item
def _split_and_rotate(item: int, x: Floats, rope: Floats, positions: Ints, interleaved: bool, out: _Vectors) -> None:
    nope, rotated = out
    size, half, heads = nope.shape[1], rotated.shape[1] // 2, len(x) // len(positions)
    stride, gap = (2, 1) if interleaved else (1, half)
    for row in rows_of(item, len(x)):
        for i in range(size):
            nope[row, i] = x[row, i]
        for i in range(half):
            cos, sin = rope[positions[row // heads], i], rope[positions[row // heads], half + i]
            first, second = x[row, size + i * stride], x[row, size + i * stride + gap]
            rotated[row, i], rotated[row, half + i] = first * cos - second * sin, second * cos + first * sin


@compiled
def split_and_rotate(
    pool: ThreadPool, x: Floats, rope: Floats, positions: Ints, interleaved: bool, out: _Vectors
) -> None:
    _split_and_rotate(pool, num_items(len(x)), (x, rope, positions, interleaved, out))


@work_item
def _store_latent(item: int, latent: _Vectors, slot_mapping: Ints, cache: KVArray) -> None:
    nope, rotated = latent
    for row in rows_of(item, len(slot_mapping)):
        block, offset = divmod(slot_mapping[row], cache.shape[2])
        for i in range(nope.shape[1]):
            cache[block, 0, offset, i] = to_cache_dtype(nope[row, i], cache)
        for i in range(rotated.shape[1]):
            cache[block, 0, offset, nope.shape[1] + i] = to_cache_dtype(rotated[row, i], cache)


@compiled
def store_latent(pool: ThreadPool, latent: _Vectors, slot_mapping: Ints, cache: KVArray) -> None:
    _store_latent(pool, num_items(len(slot_mapping)), (latent, slot_mapping, cache))


@intrinsic
def _load_float32(_typing: Any, source: Any, target: Any, start: Any) -> Any:
    """`_load_float32(source, target, start)` converts 32 elements of the cache to float32."""

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        address, out = (b.gep(pointer, [args[2]]) for pointer in args[:2])
        (halves,) = k_step_for(types.float32, source.dtype).load_weights(b, address)
        for index, half in enumerate(halves):
            b.store(half, b.gep(b.bitcast(out, half.type.as_pointer()), [args[2].type(index)]), align=4)
        return context.get_dummy_value()

    return types.void(source, target, types.int64), emit


@compiled
def _score(queries: Floats, cache: KVArray, table: Pointer, length: int, scores: Floats) -> None:
    """`queries` is [features, heads], and `scores` is [heads, positions]."""
    _, _, block_size, size = cache.shape
    keys, products = (
        np.empty(_SCORE_POSITIONS * size + PANEL, np.float32),
        np.empty((_SCORE_POSITIONS, PANEL), np.float32),
    )
    start = 0
    while start < length:
        index, offset = divmod(start, block_size)
        count = min(block_size - offset, length - start, _SCORE_POSITIONS)
        for i in range(0, count * size, PANEL):
            _load_float32(at(cache, (table[index], 0, offset, 0)), at(keys, (0,)), i)
        panel = at(queries, (0, 0))
        matmul_panel(count, at(keys, (0,)), size, panel, PANEL, size, at(products, (0, 0)), PANEL, False, panel)
        for head in range(len(scores)):
            for position in range(count):
                scores[head, start + position] = products[position, head]
        start += count


@compiled
def _add_values(weights: Floats, cache: KVArray, table: Pointer, length: int, rank: int, acc: Floats) -> None:
    _, _, block_size, size = cache.shape
    (heads, stride), last = weights.shape, (length - 1) // block_size
    for index in range(last + 1):
        source, count = at(weights, (0, index * block_size)), min(block_size, length - index * block_size)
        for column in range(0, rank, PANEL):
            panel, out = at(cache, (table[index], 0, 0, column)), at(acc, (0, column))
            ahead = at(cache, (table[min(index + 1, last)], 0, 0, column))
            matmul_panel(heads, source, stride, panel, size, count, out, acc.shape[1], index > 0, ahead)


@work_item
def _attend_heads(
    item: int,
    queries: _Vectors,
    positions: Ints,
    query_starts: Ints,
    batch_slots: Ints,
    tables: Ints,
    cache: KVArray,
    scale: float,
    out: Floats,
) -> None:
    nope, rotated = queries
    rank, num_heads = nope.shape[1], len(nope) // len(positions)
    token, head_tile = divmod(item, -(-num_heads // PANEL))
    first, heads, length = (
        token * num_heads + head_tile * PANEL,
        min(num_heads - head_tile * PANEL, PANEL),
        positions[token] + 1,
    )
    table = at(tables, (batch_slots[np.searchsorted(query_starts, token, side="right") - 1], 0))

    panel, row_sums = np.zeros((cache.shape[3], PANEL), np.float32), np.empty(heads, np.float32)
    for head in range(heads):
        for i in range(rank):
            panel[i, head] = nope[first + head, i] * scale
        for i in range(rotated.shape[1]):
            panel[rank + i, head] = rotated[first + head, i] * scale
    scores, acc = aligned_buffer(heads, length), aligned_buffer(heads, rank)
    _score(panel, cache, table, length, scores)
    for head in range(heads):
        row_sums[head] = softmax_numerators(at(scores, (head, 0)), length)
    _add_values(scores, cache, table, length, rank, acc)
    for head in range(heads):
        for i in range(0, rank, LANES):
            store(at(out, (first + head, 0)), i, rank, load(at(acc, (head, 0)), i, rank, 0.0) / splat(row_sums[head]))


@compiled
def attend_mla(
    pool: ThreadPool,
    queries: _Vectors,
    positions: Ints,
    query_starts: Ints,
    batch_slots: Ints,
    tables: Ints,
    cache: KVArray,
    scale: float,
    out: Floats,
) -> None:
    items = len(positions) * -(-(len(out) // max(len(positions), 1)) // PANEL)
    _attend_heads(pool, items, (queries, positions, query_starts, batch_slots, tables, cache, scale, out))
