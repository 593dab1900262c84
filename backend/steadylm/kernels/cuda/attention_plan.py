"""Cuts a batch into work for the attention kernel. This runs on the device: a captured step knows no lengths.

Layout: a list is int32 [1 + capacity, FIELDS], and its length is its first element. There are three:
- spans: runs of tokens from the sequences that have several, each with its whole context;
- singles: the token of each other sequence with its whole context or, if the sequence is cut, with each split of it;
- cuts: the sequences that are cut, and where the results of their splits lie in the workspace.

Splits are fixed by absolute position. They are 256 positions wide up to 4,096, and then there are eight to each
doubling, so that 131,072 positions make only 56. Under a window they are all equally wide.

A sequence is cut if it has more than a 64th of the singles' positions, and would keep the card waiting. So fewer than
64 are, which bounds the workspace whatever the batch. Cutting decides who computes a split, and changes no bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.language import ceil_div
from steadylm.kernels.interface import Batch

FIELDS = tl.constexpr(8)
SHARES = 64
_MAX_GRID = 2**16 - 1
_SPLIT = tl.constexpr(256)
_SEQUENCES = tl.constexpr(256)
"""Planned at a time."""


class Plan(NamedTuple):
    spans: Tensor
    singles: Tensor
    cuts: Tensor
    partials: int
    """The most splits that the cut sequences can have between them."""


@triton.jit
def split_of(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    if WINDOW:
        split = position // (_SPLIT * (WINDOW // (64 * _SPLIT) + 1))
    else:
        units = position // _SPLIT  # as a float, its exponent and three more bits count eighths of a doubling
        split = tl.where(units < 8, units, (units.to(tl.float32).to(tl.int32, bitcast=True) >> 20) - 8 * 129)
    return split


@triton.jit
def split_start(split: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    if WINDOW:
        position = split * (_SPLIT * (WINDOW // (64 * _SPLIT) + 1))
    else:
        position = _SPLIT * tl.where(split < 8, split, (8 + split % 8) << tl.maximum(split // 8 - 1, 0))
    return position


def most_splits(max_length: int, window: int) -> int:
    """That one token can see."""
    width: int = _SPLIT.value
    if window:
        return ceil_div(min(max_length, window), width * (window // (64 * width) + 1)) + 1
    units = (max_length - 1) // width
    doublings = max(units.bit_length() - 4, 0)
    return 8 * doublings + (units >> doublings) + 1


@triton.jit
def first_seen(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position - (WINDOW - 1), 0) if WINDOW else position * 0


@triton.jit
def _read_sequences(
    positions: tl.tensor, query_starts: tl.tensor, sequence: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Each one's first token, its number of tokens, and the first's position."""
    token = tl.load(query_starts + sequence, live, 0).to(tl.int32)
    count = tl.load(query_starts + sequence + 1, live, 0).to(tl.int32) - token
    return token, count, tl.load(positions + token, count > 0, 0).to(tl.int32)


@triton.jit
def _write_record(work: tl.tensor, index: tl.tensor, fields: tl.tuple, live: tl.tensor) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(work + (1 + index) * FIELDS + field, fields[field], live)


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=["positions", "query_starts", "rows"])
def _plan(
    positions: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    spans: tl.tensor,
    singles: tl.tensor,
    cuts: tl.tensor,
    sequences: tl.tensor,
    SPAN: tl.constexpr,
    WINDOW: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """A span or a single is: token, tokens, position, row, the context's start and end, and a partial or -1."""
    seen = tl.zeros((_SEQUENCES,), tl.int64)
    for base in range(0, sequences, _SEQUENCES):
        sequence = base + tl.arange(0, _SEQUENCES)
        _, count, position = _read_sequences(positions, query_starts, sequence, sequence < sequences)
        seen += tl.where(count == 1, position + 1 - first_seen(position, WINDOW), 0)
    share = tl.sum(seen) // SHARES

    span_count, single_count, cut_count, partial_count = 0, 0, 0, 0
    for base in range(0, sequences, _SEQUENCES):
        sequence = base + tl.arange(0, _SEQUENCES)
        token, count, position = _read_sequences(positions, query_starts, sequence, sequence < sequences)
        row = tl.load(rows + sequence, sequence < sequences, 0).to(tl.int32)

        items = tl.where(count > 1, (count + SPAN - 1) // SPAN, 0)
        index = span_count + tl.cumsum(items) - items
        for item in range(tl.max(items)):
            first, tokens = position + item * SPAN, tl.minimum(count - item * SPAN, SPAN)
            span = token + item * SPAN, tokens, first, row, first_seen(first, WINDOW), first + tokens, -1
            _write_record(spans, index + item, span, item < items)
        span_count += tl.sum(items)

        start, end = first_seen(position, WINDOW), position + 1
        split = split_of(start, WINDOW)
        splits = split_of(position, WINDOW) + 1 - split
        is_cut = (count == 1) & (splits > 1) & (end - start > share)
        partials = tl.where(is_cut, splits, 0)
        partial = partial_count + tl.cumsum(partials) - partials
        _write_record(cuts, cut_count + tl.cumsum(is_cut.to(tl.int32)) - 1, (token, partial, splits), is_cut)
        cut_count += tl.sum(is_cut.to(tl.int32))
        partial_count += tl.sum(partials)

        items = tl.where(is_cut, splits, (count == 1).to(tl.int32))
        index = single_count + tl.cumsum(items) - items
        for item in range(tl.max(items)):
            low = tl.maximum(start, split_start(split + item, WINDOW))
            high = tl.where(is_cut, tl.minimum(end, split_start(split + item + 1, WINDOW)), end)
            single = token, count, position, row, low, high, tl.where(is_cut, partial + item, -1)
            _write_record(singles, index + item, single, item < items)
        single_count += tl.sum(items)

    tl.store(spans, span_count)
    tl.store(singles, single_count)
    tl.store(cuts, cut_count)


def plan(batch: Batch, span: int, window: int) -> Plan:
    """`span` is the most tokens in one."""
    tokens, sequences = len(batch.positions), len(batch.rows)
    if batch.padded:  # any sequence may be empty, and leave its token to another
        longer = min(sequences, tokens // 2)
        spans = longer + (tokens - longer) // span if longer else 0
    else:
        spans = (tokens - sequences) // span + min(sequences, tokens - sequences)
    cuts = min(sequences, SHARES - 1)
    partials = cuts * most_splits(batch.max_length, window)
    capacities = 1 + spans, 1 + sequences + partials, 1 + cuts
    lists = batch.rows.new_empty(sum(capacities), FIELDS.value, dtype=torch.int32).split_with_sizes(capacities)
    _plan[(1,)](
        batch.positions, batch.query_starts, batch.rows, *lists, sequences, span, window, SHARES, enable_fp_fusion=False
    )
    return Plan(lists[0], lists[1], lists[2], partials)


def grid_sizes(work: Plan, batch: Batch, span: int, resident: int) -> tuple[int, int]:
    """How many programs take the spans, and how many the singles. About `resident` programs fill the card.

    A program loops over its list, so any number gives the same result. A padded step's lists are mostly empty, and a
    program that finds nothing to do still has to be scheduled, so such a step gets fewer than its lists could hold.
    """
    spans, singles = len(work.spans) - 1, len(batch.rows) + min(work.partials, SHARES)
    if batch.padded:
        spans, singles = min(spans, len(batch.positions) // span + resident), min(singles, 4 * resident)
    return min(spans, _MAX_GRID), min(singles, _MAX_GRID)
