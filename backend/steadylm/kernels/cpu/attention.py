"""Causal attention over the paged cache, for prefill and decode alike.

Layout: keys are [blocks, kv_heads, head_size, block_size] and values [blocks, kv_heads, block_size, head_size],
so that each is a panel for `tile` as it lies. A work item is a span of one sequence's tokens and one KV head;
its rows are the span's tokens times the query heads that share that KV head, which read each block once.

Reduction order: a score sums over the head's features, rising. The softmax covers all that a query sees in
one piece. An output sums over positions, rising. None of these depends on the span, the chunk or the block size.
"""

import numpy as np

from steadylm.kernels.cpu.compiler import Floats, Ints, Pointer, at, compiled
from steadylm.kernels.cpu.fp8 import Stored
from steadylm.kernels.cpu.team import Team, work_item
from steadylm.kernels.cpu.tile import PANEL, multiply_panel
from steadylm.kernels.cpu.vectors import LANES, exp, largest, load, splat, store, sum_lanes

_SPAN = 8


@compiled
def _score(queries: Floats, keys: Stored, table: Pointer, head: int, length: int, scores: Floats) -> None:
    """A panel that overhangs its block yields junk, which the next one overwrites or nobody reads."""
    _, _, size, block_size = keys.shape
    for start in range(0, length, block_size):
        for offset in range(0, min(block_size, length - start), PANEL):
            panel, out = at(keys, (table[start // block_size], head, 0, offset)), at(scores, (0, start + offset))
            multiply_panel(
                len(queries), at(queries, (0, 0)), size, panel, block_size, size, out, scores.shape[1], False
            )


@compiled
def _exponentiate(scores: Pointer, length: int) -> np.float32:
    """Turn scores into softmax weights in place, short of the division by their sum, which is returned."""
    peak, total = splat(largest(scores, length)), splat(0.0)
    for i in range(0, length, LANES):
        weights = exp(load(scores, i, length, -np.inf) - peak)
        store(scores, i, length, weights)
        total = total + weights
    result: np.float32 = sum_lanes(total)
    return result


@compiled
def _add_values(
    weights: Floats, row: int, rows: int, values: Stored, table: Pointer, head: int, start: int, end: int, sums: Floats
) -> None:
    """Add the weighted values of positions `start` to `end` to some rows of `sums`. Position 0 overwrites them."""
    _, _, block_size, size = values.shape
    while start < end:
        index, offset = divmod(start, block_size)
        count = min(block_size - offset, end - start)
        for column in range(0, size, PANEL):
            panel, out = at(values, (table[index], head, offset, column)), at(sums, (row, column))
            source = at(weights, (row, start))
            multiply_panel(rows, source, weights.shape[1], panel, size, count, out, sums.shape[1], start > 0)
        start += count


@compiled
def _spans(query_starts: Ints, table_rows: Ints) -> Ints:
    """[spans, 3]: the row of the block tables, the first token and the number of tokens."""
    spans, count = np.empty((query_starts[-1], 3), np.int64), 0
    for sequence in range(len(query_starts) - 1):
        end = query_starts[sequence + 1]
        for token in range(query_starts[sequence], end, _SPAN):
            spans[count, 0], spans[count, 1], spans[count, 2] = table_rows[sequence], token, min(_SPAN, end - token)
            count += 1
    return spans[:count]


@work_item
def _attend_span(
    item: int,
    spans: Ints,
    qkv: Floats,
    positions: Ints,
    tables: Ints,
    keys: Stored,
    values: Stored,
    scale: float,
    window: int,
    out: Floats,
) -> None:
    _, kv_heads, size, block_size = keys.shape
    group = out.shape[1] // size // kv_heads
    head, span = divmod(item, len(spans))
    first, tokens = spans[span, 1], spans[span, 2]
    rows, window = tokens * group, window if window > 0 else positions[first] + tokens
    # Positions count from the first block in sight. Token `t` sees the `window` before `seen + t`.
    skipped = max(positions[first] + 1 - window, 0) // block_size
    table, seen = at(tables, (spans[span, 0], skipped)), positions[first] + 1 - skipped * block_size
    queries, totals = np.empty((rows, size), np.float32), np.empty(rows, np.float32)
    scores, sums = np.empty((rows, seen + tokens + PANEL), np.float32), np.empty((rows, size + PANEL), np.float32)

    for row in range(rows):
        query = at(qkv, (first + row // group, (head * group + row % group) * size))
        for i in range(0, size, LANES):
            store(at(queries, (row, 0)), i, size, load(query, i, size, 0.0) * splat(scale))
    _score(queries, keys, table, head, seen + tokens - 1, scores)
    for row in range(rows):
        end = seen + row // group
        totals[row] = _exponentiate(at(scores, (row, max(end - window, 0))), min(end, window))

    # Unseen positions are skipped, not weighted by zero, since they may hold NaN. So each token takes by itself
    # those before and after the run that the whole span sees.
    shared = max(seen + tokens - 1 - window, 0)
    if shared > 0:
        sums.fill(0)
        for token in range(tokens - 1):
            start, end = max(seen + token - window, 0), min(seen + token, shared)
            _add_values(scores, token * group, group, values, table, head, start, end, sums)
    _add_values(scores, 0, rows, values, table, head, shared, seen, sums)
    for token in range(1, tokens):
        _add_values(scores, token * group, group, values, table, head, max(seen, shared), seen + token, sums)
    for row in range(rows):
        target = at(out, (first + row // group, (head * group + row % group) * size))
        for i in range(0, size, LANES):
            store(target, i, size, load(at(sums, (row, 0)), i, size, 0.0) / splat(totals[row]))


@compiled
def attend(
    team: Team,
    qkv: Floats,
    positions: Ints,
    query_starts: Ints,
    table_rows: Ints,
    tables: Ints,
    keys: Stored,
    values: Stored,
    scale: float,
    window: int,
    out: Floats,
) -> None:
    spans = _spans(query_starts, table_rows)
    _attend_span(team, len(spans) * keys.shape[1], (spans, qkv, positions, tables, keys, values, scale, window, out))
