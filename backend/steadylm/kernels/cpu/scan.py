"""The scan of the gated delta rule and of Mamba 2, which `kernels.recurrent.ScanShape` defines.

It has three jobs. `_prepare` makes each token's record. `_scan` takes each head of each sequence through the pending
records and the new ones. `_store_pending` puts the records that may still be rejected into the ring.

Layout: a head's matrix is cut into tiles of 16 value columns, each [key size, 16]. The columns are independent, so a
tile stays in the L1 cache while a block of tokens passes over it.

Reduction order: `key @ S` sums the rows in four interleaved chains, and `query @ S` in two, each in rising order. Rows
that are left over join the first chain. An L2 norm sums lane by lane, and then across the lanes.
"""

from typing import NamedTuple

import numpy as np

from steadylm.kernels.cpu.causal_conv import Sequences
from steadylm.kernels.cpu.simd import (
    LANES,
    Floats,
    Pointer,
    Vector,
    at,
    compiled,
    exp,
    fma,
    if_greater,
    load,
    sigmoid,
    softplus,
    splat,
    store,
    sum_lanes,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item
from steadylm.kernels.recurrent import ScanShape

_BLOCK_TOKENS = 16  # at a key size of 128, their keys and queries take 16 KB and a tile 8 KB


class Layout(NamedTuple):
    """A `ScanShape`, its `RecordLayout` and its offsets in the state, as plain numbers for compiled code."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    max_rewind: int
    values: int
    decays: int
    rates: int
    queries: int
    record_size: int
    ring_start: int
    marker: int

    @classmethod
    def of(cls, shape: ScanShape) -> "Layout":
        return cls(*shape, *shape.record, shape.ring_start, shape.marker)


class Gating(NamedTuple):
    """What a token's decays and rates are made from."""

    dt: Floats
    """[tokens, value heads]. The delta rule calls it `a`."""
    b: Floats
    """[tokens, value heads], or empty in Mamba 2, whose rate is the time step."""
    a_log: Floats
    dt_bias: Floats
    dt_min: float
    dt_max: float


@compiled
def _copy(source: Pointer, size: int, target: Pointer) -> None:
    for i in range(0, size, LANES):
        store(target, i, size, load(source, i, size, 0.0))


@compiled
def _l2_normalize(head: Pointer, size: int, eps: float, factor: float) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        values = load(head, i, size, 0.0)
        squares = fma(values, values, squares)
    scale = splat(factor / np.sqrt(sum_lanes(squares) + eps))
    for i in range(0, size, LANES):
        store(head, i, size, load(head, i, size, 0.0) * scale)


@work_item
def _prepare(
    item: int, inputs: tuple[Floats, Floats, Floats], gating: Gating, eps: float, layout: Layout, records: Floats
) -> None:
    queries, keys, values = inputs
    heads, size, is_delta_rule = layout.value_heads, layout.key_size, len(gating.b) > 0
    for token in rows_of(item, len(records)):
        _copy(at(keys, (token, 0)), layout.key_heads * size, at(records, (token, 0)))
        _copy(at(values, (token, 0)), heads * layout.value_size, at(records, (token, layout.values)))
        _copy(at(queries, (token, 0)), layout.key_heads * size, at(records, (token, layout.queries)))
        for head in range(layout.key_heads if is_delta_rule else 0):
            _l2_normalize(at(records, (token, head * size)), size, eps, 1.0)
            _l2_normalize(at(records, (token, layout.queries + head * size)), size, eps, 1 / np.sqrt(size))
        for i in range(0, heads, LANES):
            dt = load(at(gating.dt, (token, 0)), i, heads, 0.0) + load(at(gating.dt_bias, (0,)), i, heads, 0.0)
            step, low, high = softplus(dt), splat(gating.dt_min), splat(gating.dt_max)
            step = if_greater(low, step, low, if_greater(step, high, high, step))
            decay = exp(splat(0.0) - exp(load(at(gating.a_log, (0,)), i, heads, 0.0)) * step)
            rate = sigmoid(load(at(gating.b, (token, 0)), i, heads, 0.0)) if is_delta_rule else step
            store(at(records, (token, layout.decays)), i, heads, decay)
            store(at(records, (token, layout.rates)), i, heads, rate)


@compiled
def prepare(
    pool: ThreadPool, inputs: tuple[Floats, Floats, Floats], gating: Gating, eps: float, layout: Layout, records: Floats
) -> None:
    """`inputs` are the queries, keys and values. `eps` is that of the delta rule's L2 norm."""
    _prepare(pool, num_items(len(records)), (inputs, gating, eps, layout, records))


@compiled
def _row(tile: Pointer, row: int) -> Vector:
    return load(tile, row * LANES, row * LANES + LANES, 0.0)


@compiled
def _recall(tile: Pointer, key: Pointer, rows: int) -> Vector:
    """Returns `key @ tile`."""
    first = second = third = fourth = splat(0.0)
    for row in range(0, rows - 3, 4):
        first = fma(splat(key[row]), _row(tile, row), first)
        second = fma(splat(key[row + 1]), _row(tile, row + 1), second)
        third = fma(splat(key[row + 2]), _row(tile, row + 2), third)
        fourth = fma(splat(key[row + 3]), _row(tile, row + 3), fourth)
    for row in range(rows - rows % 4, rows):
        first = fma(splat(key[row]), _row(tile, row), first)
    return (first + second) + (third + fourth)


@compiled
def _update_row(source: Pointer, target: Pointer, row: int, decay: Vector, key: Pointer, update: Vector) -> Vector:
    # The decay is inside the FMA, because a tiny decay's product would be denormal, and slow, if it were rounded.
    values = fma(decay, _row(source, row), splat(key[row]) * update)
    store(target, row * LANES, row * LANES + LANES, values)
    return values


@compiled
def _advance(
    source: Pointer, target: Pointer, rows: int, decay: Vector, key: Pointer, update: Vector, query: Pointer
) -> Vector:
    """Sets the tile `target` to `decay * source + outer(key, update)`, and returns `query @ target`."""
    even = odd = splat(0.0)
    for row in range(0, rows - 1, 2):
        even = fma(splat(query[row]), _update_row(source, target, row, decay, key, update), even)
        odd = fma(splat(query[row + 1]), _update_row(source, target, row + 1, decay, key, update), odd)
    if rows % 2:
        even = fma(splat(query[rows - 1]), _update_row(source, target, rows - 1, decay, key, update), even)
    return even + odd


@compiled
def _committed(row: Pointer, start: int, end: int, layout: Layout) -> tuple[int, int]:
    """Returns how many tokens the stored matrices hold, before and after a step over the positions `start:end`."""
    before = start
    if start and layout.max_rewind:
        before = max(start - (start - int(row[layout.marker])) % (layout.max_rewind + 1), 0)
    return before, max(before, end - layout.max_rewind)


@work_item
def _scan(
    item: int, records: Floats, skip: Floats, sequences: Sequences, layout: Layout, state: Floats, out: Floats
) -> None:
    positions, query_starts, batch_slots = sequences
    sequence, head = divmod(item, layout.value_heads)
    first_token, batch_slot = query_starts[sequence], batch_slots[sequence]
    if first_token == query_starts[sequence + 1]:
        return
    start, row = positions[first_token], at(state, (batch_slot, 0))
    end = start + query_starts[sequence + 1] - first_token
    committed, next_committed = _committed(row, start, end, layout)
    key_size, value_size, matrix_size = layout.key_size, layout.value_size, layout.ring_start // layout.value_heads
    first_key, first_value = head // (layout.value_heads // layout.key_heads) * key_size, head * value_size
    ahead = np.empty(matrix_size if end > next_committed else 0, np.float32)  # the matrix once it is past the commit
    if committed == 0:
        for i in range(head * matrix_size, (head + 1) * matrix_size):
            row[i] = 0

    for block in range(committed, end, _BLOCK_TOKENS):
        for column in range(0, value_size, LANES):
            tile = at(state, (batch_slot, head * matrix_size + column * key_size))
            for position in range(block, min(block + _BLOCK_TOKENS, end)):
                token = first_token + position - start
                if position < start:
                    entry = layout.ring_start + position % layout.max_rewind * layout.queries
                    record, key = at(state, (batch_slot, entry)), at(state, (batch_slot, entry + first_key))
                    query = key  # the result is not used
                else:
                    record, key = at(records, (token, 0)), at(records, (token, first_key))
                    query = at(records, (token, layout.queries + first_key))
                source = tile if position <= next_committed else at(ahead, (column * key_size,))
                target = tile if position < next_committed else at(ahead, (column * key_size,))
                values = layout.values + first_value
                value, decay = load(record, values + column, values + value_size, 0.0), record[layout.decays + head]
                update = value if len(skip) else fma(splat(-decay), _recall(source, key, key_size), value)
                update = update * splat(record[layout.rates + head])
                result = _advance(source, target, key_size, splat(decay), key, update, query)
                if len(skip):
                    result = fma(splat(skip[head]), value, result)
                if position >= start:
                    store(at(out, (token, first_value)), column, value_size, result)


@work_item
def _store_pending(sequence: int, records: Floats, sequences: Sequences, layout: Layout, state: Floats) -> None:
    positions, query_starts, batch_slots = sequences
    first_token, batch_slot = query_starts[sequence], batch_slots[sequence]
    if first_token == query_starts[sequence + 1]:
        return
    start = positions[first_token]
    end = start + query_starts[sequence + 1] - first_token
    _, committed = _committed(at(state, (batch_slot, 0)), start, end, layout)
    for position in range(max(start, committed), end):
        entry = at(state, (batch_slot, layout.ring_start + position % layout.max_rewind * layout.queries))
        _copy(at(records, (first_token + position - start, 0)), layout.rates + layout.value_heads, entry)
    state[batch_slot, layout.marker] = committed % (layout.max_rewind + 1)


@compiled
def run_scan(
    pool: ThreadPool, records: Floats, skip: Floats, sequences: Sequences, layout: Layout, state: Floats, out: Floats
) -> None:
    """`skip` is Mamba 2's D. If it is empty, the update is the delta rule's."""
    _scan(pool, len(sequences[2]) * layout.value_heads, (records, skip, sequences, layout, state, out))
    if layout.max_rewind:
        _store_pending(pool, len(sequences[2]), (records, sequences, layout, state))
