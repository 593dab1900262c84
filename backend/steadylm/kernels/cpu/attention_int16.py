"""Causal paged attention over the int16 KV cache: FlashAttention's online softmax, between exact integer matmuls.

Layout: see `Int16Blocks`. As in `attention.py`, a work item is one KV head and one query tile, and its rows are the
tile's tokens times the query heads of that KV head.

Reduction order: positions are taken in KV tiles of 256, which start at multiples of 256. Within one, both matmuls are
exact, and the softmax runs in float32 from the first position that the query sees. Each KV tile's probabilities are
rounded to int16 with a scale of their own. A sink is added to the softmax's denominator last. None of this depends on
the query tile, the prefill chunk or the block size.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from steadylm.kernels.cpu.attention import (
    aligned_buffer,
    locate_query_tile,
    num_query_tiles,
    sink_numerator,
    visible_end,
)
from steadylm.kernels.cpu.elementwise import soft_cap_values
from steadylm.kernels.cpu.int16_cache import INT16_MAX, MIN_SCALE, Int16Blocks, quantize_by_norm, store_int16
from steadylm.kernels.cpu.microkernels import PANEL, matmul_panel
from steadylm.kernels.cpu.simd import (
    FLOATS,
    INTS,
    LANES,
    VECTOR,
    Floats,
    Ints,
    Pointer,
    as_floats,
    at,
    compiled,
    fast_exp2,
    fma,
    if_greater,
    keep_lanes,
    load,
    max_lanes,
    max_value,
    splat,
    store,
    sum_lanes,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item
from steadylm.system.portable_math import LN2

_KV_TILE = 256
_TILE_ROWS, _MIN_TILE_TOKENS = 24, 8  # a query tile has about this many rows, but at least this many tokens
_MARGIN = LANES
"""Columns before a row's probabilities, since a pair of positions may start just before the KV tile."""


class _Workspace(NamedTuple):
    """A work item's buffers. The columns of `scores`, `probabilities` and `scales` are a KV tile's positions."""

    queries: NDArray[np.int16]
    scores: NDArray[np.int32]
    """The exact dot products. The softmax overwrites them with its float32 intermediates."""
    probabilities: NDArray[np.int16]
    scales: Floats
    """The keys' scales, and the values'."""
    tile_out: NDArray[np.int32]
    """One KV tile's `probabilities @ values`."""
    acc: Floats
    state: Floats
    """For each row, a vector of partial sums of the softmax's denominator, and then the columns named below."""


_QUERY_SCALE, _ROW_MAX, _CORRECTION, _PROBABILITY_SCALE = range(LANES, LANES + 4)
"""The query's scale includes the softmax's, and log2(e). The correction rescales what earlier KV tiles added up."""


@compiled
def _new_workspace(rows: int, size: int) -> _Workspace:
    """`aligned_buffer` counts 32-bit columns, and adds 32. That slack takes whole-vector stores, and all of `state`."""
    work = _Workspace(
        aligned_buffer(rows, size // 2).view(np.int16),
        aligned_buffer(rows, _KV_TILE).view(np.int32),
        aligned_buffer(rows, _KV_TILE // 2).view(np.int16),
        aligned_buffer(2, _KV_TILE),
        aligned_buffer(rows, size).view(np.int32),
        aligned_buffer(rows, size),
        aligned_buffer(rows, 0),
    )
    work.acc.fill(0)
    work.state.fill(0)
    work.state[:, _ROW_MAX] = -np.inf
    return work


@intrinsic
def _load_int32(_typing: Any, address: Any, start: Any) -> Any:
    """Converts `address[start:]` to a vector. All 16 lanes are read."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return b.sitofp(b.load(b.bitcast(b.gep(args[0], [args[1]]), INTS.as_pointer()), align=4), FLOATS)

    return VECTOR(address, types.int64), emit


@compiled
def _score(work: _Workspace, cache: Int16Blocks, table: Pointer, head: int, base: int, start: int, end: int) -> None:
    """Multiplies the queries by the keys of positions `start:end`, and copies the scales of those positions.

    `base` is the KV tile's first position. A panel that overhangs its block yields junk, which the next overwrites.
    """
    keys, values, block_size, _ = cache
    (rows, query_stride), pairs, tokens = work.queries.shape, keys.shape[2] - 1, keys.shape[3]
    index, offset = divmod(start, block_size)
    first_values = at(values, (table[index], head, 0, 0))  # what is read after the last keys
    while start < end:
        block, count = table[index], min(block_size - offset, end - start)
        ahead = first_values if start + count == end else at(keys, (table[index + 1], head, 0, 0))
        for first in range(0, count, PANEL):
            panel, out = at(keys, (block, head, 0, offset + first)), at(work.scores, (0, start - base + first))
            source = at(work.queries, (0, 0))
            matmul_panel(rows, source, query_stride, panel, tokens, pairs, out, work.scores.shape[1], False, ahead)
        key_scales, target = as_floats(at(keys, (block, head, pairs, offset))), at(work.scales, (0, start - base))
        for i in range(0, count, LANES):
            store(target, i, i + LANES, load(key_scales, i, i + LANES, 0.0))
        target = at(work.scales, (1, start - base))
        for i in range(count):
            target[i] = as_floats(at(values, (block, head, (offset + i) >> 1, 2 * pairs)))[(offset + i) & 1]
        start, index, offset = start + count, index + 1, 0


@compiled
def _update_softmax(work: _Workspace, row: int, start: int, end: int, soft_cap: float) -> None:
    """Turns a row's scores in the columns `start:end` into int16 probabilities, and updates the row's state.

    The probabilities include the values' scales, and add up to 32,767. So `probabilities @ values` fits in int32.
    """
    state, integers, count = at(work.state, (row, 0)), at(work.scores, (row, start)), end - start
    scores, key_scales, value_scales = as_floats(integers), at(work.scales, (0, start)), at(work.scales, (1, start))
    query_scale, maxima = splat(state[_QUERY_SCALE]), splat(state[_ROW_MAX])
    for i in range(0, count, LANES):
        x = _load_int32(integers, i) * load(key_scales, i, i + LANES, 0.0) * query_scale
        x = keep_lanes(x, count - i, -np.inf)
        store(scores, i, i + LANES, x)
        maxima = if_greater(x, maxima, x, maxima)

    row_max = max_lanes(maxima)
    if soft_cap:
        soft_cap_values(scores, count, soft_cap / LN2)
        row_max = max(state[_ROW_MAX], max_value(scores, count))
    correction = fast_exp2(splat(state[_ROW_MAX] - row_max))
    denominators, totals = load(state, 0, LANES, 0.0) * correction, splat(0.0)
    for i in range(0, count, LANES):
        numerators = fast_exp2(load(scores, i, i + LANES, 0.0) - splat(row_max))
        weights = keep_lanes(numerators * load(value_scales, i, i + LANES, 0.0), count - i, 0.0)
        store(scores, i, i + LANES, weights)
        denominators, totals = denominators + numerators, totals + weights

    scale = sum_lanes(totals) / INT16_MAX + MIN_SCALE
    inverse, probabilities = splat(np.float32(1) / scale), at(work.probabilities, (row, _MARGIN + start))
    for i in range(0, count, LANES):
        store_int16(probabilities, i, load(scores, i, i + LANES, 0.0) * inverse)
    store(state, 0, LANES, denominators)
    state[_ROW_MAX], state[_CORRECTION], state[_PROBABILITY_SCALE] = row_max, max_lanes(correction), scale


@compiled
def _multiply_values(
    work: _Workspace, cache: Int16Blocks, table: Pointer, head: int, base: int, start: int, end: int
) -> None:
    """Multiplies the probabilities by the values of positions `start:end`.

    The values are stored in pairs of tokens, so one position before or after that range may be read too.
    """
    _, values, block_size, size = cache
    (rows, stride), out_stride, accumulate = work.probabilities.shape, work.tile_out.shape[1], False
    index, offset = divmod(start, block_size)
    start, offset = start - offset % 2, offset - offset % 2
    while start < end:
        count = min(block_size - offset, end - start)
        source, next_block = at(work.probabilities, (0, _MARGIN + start - base)), table[index + (start + count < end)]
        for column in range(0, size, PANEL):
            panel, out = at(values, (table[index], head, offset // 2, column)), at(work.tile_out, (0, column))
            ahead, pairs = at(values, (next_block, head, 0, column)), -(-count // 2)
            matmul_panel(rows, source, stride, panel, values.shape[3], pairs, out, out_stride, accumulate, ahead)
        start, index, offset, accumulate = start + count, index + 1, 0, True


@compiled
def _clear(probabilities: Pointer, start: int, end: int) -> None:
    for i in range(start, end):
        probabilities[i] = 0


@compiled
def _attend_kv_tile(
    work: _Workspace, cache: Int16Blocks, table: Pointer, head: int, base: int, visible: Ints, soft_cap: float
) -> None:
    """Adds the KV tile that starts at position `base` to `work.acc`.

    `visible` is [rows, 2]: the start and the end of the positions that each row sees. Every other position that is read
    gets a probability of 0. That cancels whatever its slot holds, because an integer cannot be NaN.
    """
    start, end = max(visible[0, 0], base), min(visible[-1, 1], base + _KV_TILE)
    _score(work, cache, table, head, base, start, end)
    for row in range(len(visible)):
        first, last = min(max(visible[row, 0], start), end) - base, max(min(visible[row, 1], end), start) - base
        if first < last:
            _update_softmax(work, row, first, last, soft_cap)
        _clear(at(work.probabilities, (row, _MARGIN)), start - base - 1, first)
        _clear(at(work.probabilities, (row, _MARGIN)), last, end - base + 1)
    _multiply_values(work, cache, table, head, base, start, end)
    for row in range(len(visible)):
        if visible[row, 0] < end and start < visible[row, 1]:
            acc, tile_out = at(work.acc, (row, 0)), at(work.tile_out, (row, 0))
            correction, scale = splat(work.state[row, _CORRECTION]), splat(work.state[row, _PROBABILITY_SCALE])
            for i in range(0, cache.head_size, LANES):
                earlier = load(acc, i, i + LANES, 0.0) * correction
                store(acc, i, i + LANES, fma(_load_int32(tile_out, i), scale, earlier))


@compiled
def _tile_tokens(group: int) -> int:
    return max(_TILE_ROWS // group, _MIN_TILE_TOKENS)


@work_item
def _attend_query_tile(
    item: int,
    qkv: Floats,
    positions: Ints,
    last_visible: Ints,
    query_starts: Ints,
    batch_slots: Ints,
    tables: Ints,
    cache: Int16Blocks,
    scale: float,
    window: int,
    sinks: Floats,
    soft_cap: float,
    out: Floats,
) -> None:
    size = cache.head_size
    group = out.shape[1] // size // cache.keys.shape[1]
    head, tile = divmod(item, num_query_tiles(query_starts, _tile_tokens(group)))
    sequence, first, tokens = locate_query_tile(query_starts, tile, _tile_tokens(group))
    if tokens <= 0:
        return
    rows, table = tokens * group, at(tables, (batch_slots[sequence], 0))
    work, visible = _new_workspace(rows, size), np.empty((rows, 2), np.int64)
    for row in range(rows):
        query = at(qkv, (first + row // group, (head * group + row % group) * size))
        query_scale = quantize_by_norm(query, size, at(work.queries, (row, 0)))
        work.state[row, _QUERY_SCALE] = query_scale * scale / LN2
        visible[row, 0] = max(positions[first + row // group] + 1 - window, 0) if window else 0
        visible[row, 1] = visible_end(positions, last_visible, first + row // group, query_starts[sequence + 1] - 1)

    for base in range(visible[0, 0] // _KV_TILE * _KV_TILE, visible[-1, 1], _KV_TILE):
        _attend_kv_tile(work, cache, table, head, base, visible, soft_cap)
    for row in range(rows):
        target = at(out, (first + row // group, (head * group + row % group) * size))
        denominator = sum_lanes(load(at(work.state, (row, 0)), 0, LANES, 0.0))
        if len(sinks):
            row_max = np.float32(work.state[row, _ROW_MAX] * LN2)
            denominator += sink_numerator(sinks[head * group + row % group], row_max)
        for i in range(0, size, LANES):
            store(target, i, size, load(at(work.acc, (row, 0)), i, i + LANES, 0.0) / splat(denominator))


@compiled
def attend(
    pool: ThreadPool,
    qkv: Floats,
    positions: Ints,
    last_visible: Ints,
    query_starts: Ints,
    batch_slots: Ints,
    tables: Ints,
    cache: Int16Blocks,
    scale: float,
    window: int,
    sinks: Floats,
    soft_cap: float,
    out: Floats,
) -> None:
    """The arguments are those of `attention.attend`."""
    kv_heads = cache.keys.shape[1]
    items = num_query_tiles(query_starts, _tile_tokens(out.shape[1] // cache.head_size // kv_heads)) * kv_heads
    _attend_query_tile(
        pool,
        items,
        (qkv, positions, last_visible, query_starts, batch_slots, tables, cache, scale, window, sinks, soft_cap, out),
    )
