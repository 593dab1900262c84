"""Bidirectional attention in float32, over sequences that lie end to end without padding. There is no KV cache.

Layout: `qkv` is [tokens, queries + keys + values]. A work item is one head and up to 256 queries of one sequence. It
copies that head's keys and values into panels, and then takes its queries a few register tiles at a time.

Reduction order: a score sums over the head's features, ascending. The softmax takes a whole row in one piece. An output
sums over positions, ascending. None of this depends on the other sequences, or on where in the batch this one lies.
"""

import numpy as np

from steadylm.kernels.cpu.attention import aligned_buffer, locate_query_tile, num_query_tiles
from steadylm.kernels.cpu.microkernels import PANEL, TILE_ROWS, matmul_panel
from steadylm.kernels.cpu.simd import (
    LANES,
    Floats,
    Ints,
    Pointer,
    at,
    compiled,
    exp2,
    if_greater,
    load,
    max_value,
    splat,
    store,
    sum_lanes,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item
from steadylm.system.portable_math import LN2

_ITEM_TOKENS = 256
_PASS_TOKENS = 2 * TILE_ROWS
"""So few rows of scores stay in the L1 cache from the first matmul, through the softmax, to the second."""
_LOG2_E = 1 / LN2
_MIN_EXPONENT = -80.0
"""A weight of 2 ** -80 adds nothing to a sum of at least 1. Much smaller ones would make products denormal and slow."""


@compiled
def _pack_keys(qkv: Floats, first: int, length: int, column: int, size: int, scale: np.float32) -> Floats:
    """Returns the scaled keys, transposed: [panels, features, 32 positions]. Positions past the end are 0."""
    panels = np.empty((-(-length // PANEL), size, PANEL), np.float32)
    panels[-1].fill(0)
    for position in range(length):
        source, target = at(qkv, (first + position, column)), at(panels, (position // PANEL, 0, position % PANEL))
        for feature in range(size):
            target[feature * PANEL] = source[feature] * scale
    return panels


@compiled
def _pack_values(qkv: Floats, first: int, length: int, column: int, size: int) -> Floats:
    """Returns [panels, positions, 32 features]. Features past the end are 0."""
    panels = np.empty((-(-size // PANEL), length, PANEL), np.float32)
    for panel in range(len(panels)):
        for position in range(length):
            source, target = at(qkv, (first + position, column)), at(panels, (panel, position, 0))
            for i in range(0, PANEL, LANES):
                store(target, i, PANEL, load(source, panel * PANEL + i, size, 0.0))
    return panels


@compiled
def _softmax_numerators(scores: Pointer, length: int, peak: np.float32) -> np.float32:
    """Replaces the scores with `exp(score - peak)` in place, and returns their sum. `length` is whole vectors."""
    total, floor = splat(0.0), splat(_MIN_EXPONENT)
    for i in range(0, length, LANES):
        exponent = (load(scores, i, i + LANES, 0.0) - splat(peak)) * splat(_LOG2_E)
        weights = exp2(if_greater(floor, exponent, floor, exponent))
        store(scores, i, i + LANES, weights)
        total = total + weights
    result: np.float32 = sum_lanes(total)
    return result


@work_item
def _attend(
    item: int,
    queries: Floats,
    query_starts: Ints,
    qkv: Floats,
    key_starts: Ints,
    size: int,
    scale: np.float32,
    out: Floats,
) -> None:
    width = out.shape[1]
    tile, head = divmod(item, width // size)
    sequence, first_query, num_queries = locate_query_tile(query_starts, tile, _ITEM_TOKENS)
    if num_queries <= 0:
        return
    first, length, column = key_starts[sequence], key_starts[sequence + 1] - key_starts[sequence], head * size
    keys = _pack_keys(qkv, first, length, width + column, size, scale)
    values = _pack_values(qkv, first, length, 2 * width + column, size)
    scores, sums = aligned_buffer(_PASS_TOKENS, length), aligned_buffer(_PASS_TOKENS, size)
    peaks, totals = np.empty(_PASS_TOKENS, np.float32), np.empty(_PASS_TOKENS, np.float32)
    padded_length = -(-length // LANES) * LANES
    for start in range(first_query, first_query + num_queries, _PASS_TOKENS):
        rows, source = min(_PASS_TOKENS, first_query + num_queries - start), at(queries, (start, column))
        for index in range(len(keys)):
            panel, target = at(keys, (index, 0, 0)), at(scores, (0, index * PANEL))
            matmul_panel(rows, source, qkv.shape[1], panel, PANEL, size, target, scores.shape[1], False, panel)
        for row in range(rows):  # a partial vector is slow to load and store, so rows are padded to whole ones
            store(at(scores, (row, length)), 0, LANES, splat(-np.inf))
        for row in range(rows):
            peaks[row] = max_value(at(scores, (row, 0)), padded_length)
        for row in range(rows):
            totals[row] = _softmax_numerators(at(scores, (row, 0)), padded_length, peaks[row])
        for index in range(len(values)):
            weights, panel, target = at(scores, (0, 0)), at(values, (index, 0, 0)), at(sums, (0, index * PANEL))
            matmul_panel(rows, weights, scores.shape[1], panel, PANEL, length, target, sums.shape[1], False, panel)
        for row in range(rows):
            for i in range(0, size, LANES):
                store(
                    at(out, (start + row, column)), i, size, load(at(sums, (row, 0)), i, size, 0.0) / splat(totals[row])
                )


@compiled
def _launch(
    pool: ThreadPool,
    queries: Floats,
    query_starts: Ints,
    qkv: Floats,
    key_starts: Ints,
    size: int,
    scale: np.float32,
    out: Floats,
) -> None:
    """`queries` is a range of the rows of `qkv`. It and `out` are indexed by `query_starts`."""
    items = num_query_tiles(query_starts, _ITEM_TOKENS) * (out.shape[1] // size)
    _attend(pool, items, (queries, query_starts, qkv, key_starts, size, scale, out))


def attend(pool: ThreadPool, qkv: Floats, query_starts: Ints, size: int, scale: np.float32, out: Floats) -> None:
    _launch(pool, qkv, query_starts, qkv, query_starts, size, scale, out)


def attend_patches(pool: ThreadPool, qkv: Floats, rows: range, size: int, scale: np.float32, out: Floats) -> None:
    query_starts, key_starts = np.array([0, len(rows)]), np.array([0, len(qkv)])
    _launch(pool, qkv[rows.start : rows.stop], query_starts, qkv, key_starts, size, scale, out)
