"""Causal paged attention in float32, for both prefill and decode.

Layout: keys are [blocks, kv_heads, head_size, block_size] and values are [blocks, kv_heads, block_size, head_size], so
the microkernel can use both as panels without a copy. A work item is one KV head and one query tile, which is up to 8
tokens of one sequence. Its rows are those tokens times the query heads of that KV head, so it reads each block once.

Reduction order: a score sums over the head's features, ascending. The softmax takes all that a query sees in one piece.
A sink is added to the softmax's denominator last. An output sums over positions, ascending. None of this depends on the
tile, the prefill chunk or the block size.
"""

import numpy as np

from steadylm.kernels.cpu.conversions import KVArray
from steadylm.kernels.cpu.elementwise import soft_cap_values
from steadylm.kernels.cpu.microkernels import PANEL, matmul_panel
from steadylm.kernels.cpu.simd import (
    LANES,
    Floats,
    Ints,
    Pointer,
    at,
    compiled,
    exp,
    load,
    max_lanes,
    max_value,
    splat,
    store,
    sum_lanes,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item

_TILE_TOKENS = 8


@compiled
def aligned_buffer(rows: int, columns: int) -> Floats:
    """Returns rows that start on cache lines, with slack for a panel. Their stride is an odd number of lines."""
    stride = (-(-(columns + PANEL) // LANES) | 1) * LANES
    memory = np.empty(rows * stride + LANES, np.float32)
    start = -np.int64(memory.ctypes.data) // 4 % LANES
    return memory[start : start + rows * stride].reshape(rows, stride)


@compiled
def _score(
    queries: Floats, keys: KVArray, table: Pointer, head: int, length: int, scores: Floats, read_next: Pointer
) -> None:
    """Computes `queries @ keys`. `read_next` is prefetched during the last block.

    A panel that overhangs its block yields junk scores. Either the next panel overwrites them or nothing reads them.
    """
    _, _, size, block_size = keys.shape
    last = (length - 1) // block_size
    for index in range(last + 1):
        start = index * block_size
        for offset in range(0, min(block_size, length - start), PANEL):
            panel, out = at(keys, (table[index], head, 0, offset)), at(scores, (0, start + offset))
            source, ahead = (
                at(queries, (0, 0)),
                at(keys, (table[index + 1], head, 0, offset)) if index < last else read_next,
            )
            matmul_panel(len(queries), source, size, panel, block_size, size, out, scores.shape[1], False, ahead)


@compiled
def softmax_numerators(scores: Pointer, length: int) -> np.float32:
    """Replaces the scores with `exp(score - max)` in place, and returns their sum."""
    row_max, total = splat(max_value(scores, length)), splat(0.0)
    for i in range(0, length, LANES):
        weights = exp(load(scores, i, length, -np.inf) - row_max)
        store(scores, i, length, weights)
        total = total + weights
    result: np.float32 = sum_lanes(total)
    return result


@compiled
def sink_numerator(sink: np.float32, row_max: np.float32) -> np.float32:
    """Returns what a sink adds to the denominator of a softmax whose largest score is `row_max`."""
    result: np.float32 = max_lanes(exp(splat(sink - row_max)))
    return result


@compiled
def _add_values(
    weights: Floats, row: int, rows: int, values: KVArray, table: Pointer, head: int, start: int, end: int, acc: Floats
) -> None:
    """Adds the weighted values of positions `start:end` to some rows of `acc`. Position 0 overwrites those rows."""
    _, _, block_size, size = values.shape
    while start < end:
        index, offset = divmod(start, block_size)
        count = min(block_size - offset, end - start)
        for column in range(0, size, PANEL):
            panel, out = at(values, (table[index], head, offset, column)), at(acc, (row, column))
            source, ahead = (
                at(weights, (row, start)),
                at(values, (table[index + (start + count < end)], head, 0, column)),
            )
            matmul_panel(rows, source, weights.shape[1], panel, size, count, out, acc.shape[1], start > 0, ahead)
        start += count


@compiled
def _first_tile(query_starts: Ints, sequence: int, tile_tokens: int) -> int:
    """Numbers the query tiles so that their count depends only on shapes, as replay needs. Some tiles are empty."""
    return int(sequence + (query_starts[sequence] - sequence) // tile_tokens)


@compiled
def num_query_tiles(query_starts: Ints, tile_tokens: int) -> int:
    return int(_first_tile(query_starts, len(query_starts) - 1, tile_tokens))


@compiled
def locate_query_tile(query_starts: Ints, tile: int, tile_tokens: int) -> tuple[int, int, int]:
    """Returns a query tile's sequence, first token and number of tokens."""
    low, high = 0, len(query_starts) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if _first_tile(query_starts, middle, tile_tokens) <= tile else (low, middle)
    first = query_starts[low] + (tile - _first_tile(query_starts, low, tile_tokens)) * tile_tokens
    return low, first, min(tile_tokens, query_starts[low + 1] - first)


@compiled
def visible_end(positions: Ints, last_visible: Ints, token: int, last_token: int) -> int:
    """Returns the end of the positions that a token sees. `last_token` is the last of its sequence in this step.

    Padding may have any `last_visible`, so that is kept between the token's own position and the sequence's end.
    """
    return int(min(max(last_visible[token], positions[token]), positions[last_token]) + 1)


@work_item
def _attend_tile(
    item: int,
    qkv: Floats,
    positions: Ints,
    last_visible: Ints,
    query_starts: Ints,
    batch_slots: Ints,
    tables: Ints,
    keys: KVArray,
    values: KVArray,
    scale: float,
    window: int,
    sinks: Floats,
    soft_cap: float,
    out: Floats,
) -> None:
    _, kv_heads, size, block_size = keys.shape
    group = out.shape[1] // size // kv_heads
    head, tile = divmod(item, num_query_tiles(query_starts, _TILE_TOKENS))
    sequence, first, tokens = locate_query_tile(query_starts, tile, _TILE_TOKENS)
    if tokens <= 0:
        return
    rows, window = tokens * group, window if window > 0 else positions[first] + tokens
    # Positions count from the first visible block. Token `t` sees those in `starts[t]:ends[t]`.
    skipped_blocks = max(positions[first] + 1 - window, 0) // block_size
    table, origin = at(tables, (batch_slots[sequence], skipped_blocks)), skipped_blocks * block_size
    starts, ends = np.empty(tokens, np.int64), np.empty(tokens, np.int64)
    for token in range(tokens):
        starts[token] = max(positions[first + token] + 1 - window, 0) - origin
        ends[token] = visible_end(positions, last_visible, first + token, query_starts[sequence + 1] - 1) - origin
    queries, row_sums = np.empty((rows, size), np.float32), np.empty(rows, np.float32)
    scores, acc = aligned_buffer(rows, ends[-1] + 1), aligned_buffer(rows, size)

    for row in range(rows):
        query = at(qkv, (first + row // group, (head * group + row % group) * size))
        for i in range(0, size, LANES):
            store(at(queries, (row, 0)), i, size, load(query, i, size, 0.0) * splat(scale))
    _score(queries, keys, table, head, ends[-1], scores, at(values, (table[0], head, 0, 0)))
    for row in range(rows):
        start, end = starts[row // group], ends[row // group]
        seen, sink = at(scores, (row, start)), np.float32(0)
        if soft_cap:
            soft_cap_values(seen, end - start, soft_cap)
        if len(sinks):
            sink = sink_numerator(sinks[head * group + row % group], max_value(seen, end - start))
        row_sums[row] = softmax_numerators(seen, end - start) + sink

    # Masked positions may hold NaN, so they are skipped instead of weighted by zero. All of the tile's tokens see
    # `shared_start:shared_end`, and add it together. Each token adds what it sees before and after that by itself.
    shared_start, shared_end = starts[-1], ends[0]
    if shared_start > 0:
        acc.fill(0)
        for token in range(tokens - 1):
            end = min(ends[token], shared_start)
            _add_values(scores, token * group, group, values, table, head, starts[token], end, acc)
    _add_values(scores, 0, rows, values, table, head, shared_start, shared_end, acc)
    for token in range(1, tokens):
        _add_values(scores, token * group, group, values, table, head, max(shared_end, shared_start), ends[token], acc)
    for row in range(rows):
        target = at(out, (first + row // group, (head * group + row % group) * size))
        for i in range(0, size, LANES):
            store(target, i, size, load(at(acc, (row, 0)), i, size, 0.0) / splat(row_sums[row]))


@compiled
def attend(
    pool: ThreadPool,
    qkv: Floats,
    positions: Ints,
    last_visible: Ints,
    query_starts: Ints,
    batch_slots: Ints,
    tables: Ints,
    keys: KVArray,
    values: KVArray,
    scale: float,
    window: int,
    sinks: Floats,
    soft_cap: float,
    out: Floats,
) -> None:
    """`sinks` is empty if the layer has none. For causal attention, `last_visible` is `positions`."""
    items = num_query_tiles(query_starts, _TILE_TOKENS) * keys.shape[1]
    _attend_tile(
        pool,
        items,
        (
            qkv,
            positions,
            last_visible,
            query_starts,
            batch_slots,
            tables,
            keys,
            values,
            scale,
            window,
            sinks,
            soft_cap,
            out,
        ),
    )
