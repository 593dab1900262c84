"""Divides a batch into work items for the attention kernels. This runs on the device: a captured step knows no lengths.

Layout: a list is int32 [1 + capacity, FIELDS], and its length is its first element. There are three:
- spans: runs of query tokens from the sequences that have several;
- singles: the one query token of each other sequence;
- cuts: the tokens whose context is cut, and where their partial results lie in the workspace.

An item attends to its whole context, unless its sequence is cut (split-KV). A cut sequence has an item for each split
of its context, and `merge` combines their partial results. Cutting decides which program computes a split. In
deterministic mode it changes no bit.

Splits are fixed by absolute position. They are 256 positions wide up to 4,096, and then there are eight to each
doubling, so that 131,072 positions make only 56. Under a window they are all equally wide.

A sequence is cut if each of its items is more than a 64th of its list's work, and would keep the GPU waiting. So fewer
than 64 singles are cut, which bounds their workspace whatever the batch. A sequence with several tokens needs a partial
result for each token and split. It is cut only if it has at most MAX_CUT_TOKENS and fits the spans' workspace.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.language import ceil_div
from steadylm.kernels.interface import AttentionMetadata
from steadylm.kernels.platform import GpuInfo, KernelOptions

FIELDS = tl.constexpr(8)
SHARES = 64
MAX_SPLIT_KV_TOKENS = 128
SPAN_WORKSPACE_BYTES = 128 * 2**20
_MAX_GRID = 2**16 - 1
_SPLIT = tl.constexpr(256)
_WAVES = 4
"""How many times a launch fills the GPU, if the host cannot tell how much work it has."""

_Result = TypeVar("_Result")


class Plan(NamedTuple):
    spans: Tensor
    singles: Tensor
    cuts: Tensor
    partials: int
    """The most partial results that the cut sequences can have between them."""


class _Tile(NamedTuple):
    sequences: int
    """How many are planned at a time."""
    warps: int


_TILES = _Tile(256, 4), _Tile(32, 1), _Tile(128, 4), _Tile(256, 8)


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


def max_splits(max_length: int, window: int) -> int:
    """The most splits that one token can attend to."""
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
def read_sequences(
    positions: tl.tensor, query_starts: tl.tensor, skipped: tl.tensor | None, sequence: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Each sequence's first token, its number of tokens, and the first token's position. A skipped one is empty."""
    if skipped is not None:
        live &= tl.load(skipped + sequence, live, 0) == 0
    token = tl.load(query_starts + sequence, live, 0).to(tl.int32)
    count = tl.load(query_starts + sequence + 1, live, 0).to(tl.int32) - token
    return token, count, tl.load(positions + token, count > 0, 0).to(tl.int32)


@triton.jit
def write_record(work: tl.tensor, index: tl.tensor, fields: tl.tuple, live: tl.tensor) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(work + (1 + index) * FIELDS + field, fields[field], live)


@triton.jit
def read_again(record: tl.tensor, nth: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's token in an item, and whether it has one. `nth` is the token's place in the item.

    A kernel calls this after its loop over the context. The loads are volatile, so the compiler cannot keep the
    addresses that it computed before the loop, which would take registers from the loop.
    """
    return tl.load(record, volatile=True).to(tl.int64) + nth, nth < tl.load(record + 1, volatile=True)


@triton.jit
def allot(used: tl.tensor, counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Lays runs of `counts` entries end to end after the `used` ones. Returns each run's start, and the new total."""
    return used + tl.cumsum(counts) - counts, used + tl.sum(counts)


@triton.jit
def _mean_context(position: tl.tensor, count: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """About how many positions each of a sequence's items reads."""
    middle = position + count // 2
    return middle + 1 - first_seen(middle, WINDOW)


@triton.jit(
    do_not_specialize=["sequences", "span", "span_partials"],
    do_not_specialize_on_alignment=["positions", "query_starts", "rows"],
)
def _plan(
    positions: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    skipped: tl.tensor | None,
    spans: tl.tensor,
    singles: tl.tensor,
    cuts: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    span_partials: tl.tensor,
    WINDOW: tl.constexpr,
    SHARES: tl.constexpr,
    MAX_SPLIT_KV_TOKENS: tl.constexpr,
    SEQUENCES: tl.constexpr,
) -> None:
    """Fills the three lists.

    An item's fields are: its first token, its number of tokens, the first token's position, its block table row, the
    start and end of the positions that it may read, the first token's partial or -1, and the stride between tokens'
    partials. The end is that of the sequence or the split: the kernel stops earlier, where its tokens see no further.
    A cut's fields are: its token, its first partial, and its number of partials.
    """
    single_work, span_work = tl.zeros((SEQUENCES,), tl.int64), tl.zeros((SEQUENCES,), tl.int64)
    for base in range(0, sequences, SEQUENCES):
        sequence = base + tl.arange(0, SEQUENCES)
        _, count, position = read_sequences(positions, query_starts, skipped, sequence, sequence < sequences)
        work = _mean_context(position, count, WINDOW).to(tl.int64) * tl.cdiv(count, span)
        single_work += tl.where(count == 1, work, 0)
        span_work += tl.where(count > 1, work, 0)
    single_share, span_share = tl.sum(single_work) // SHARES, tl.sum(span_work) // SHARES

    span_count, single_count, cut_count, partial_count, span_partial_count = 0, 0, 0, 0, 0
    for base in range(0, sequences, SEQUENCES):
        sequence = base + tl.arange(0, SEQUENCES)
        token, count, position = read_sequences(positions, query_starts, skipped, sequence, sequence < sequences)
        row, is_span = tl.load(rows + sequence, sequence < sequences, 0).to(tl.int32), count > 1

        first_split = split_of(first_seen(position, WINDOW), WINDOW)
        splits = split_of(position + tl.maximum(count - 1, 0), WINDOW) + 1 - first_split
        is_long = (splits > 1) & (_mean_context(position, count, WINDOW) > tl.where(is_span, span_share, single_share))
        may_cut = is_long & is_span & (count <= MAX_SPLIT_KV_TOKENS) & (count * splits <= span_partials)
        fits = span_partial_count + tl.cumsum(tl.where(may_cut, count * splits, 0)) <= span_partials
        span_partial_count += tl.sum(tl.where(may_cut & fits, count * splits, 0))
        is_cut = (may_cut & fits) | (is_long & (count == 1))

        cut_tokens = tl.where(is_cut, count, 0)
        partial, partial_count = allot(partial_count, cut_tokens * splits)
        cut, cut_count = allot(cut_count, cut_tokens)
        for nth in range(tl.max(cut_tokens)):
            write_record(cuts, cut + nth, (token + nth, partial + nth * splits, splits), nth < cut_tokens)

        pieces = tl.where(is_cut, splits, 1)
        items = tl.cdiv(count, span) * pieces
        span_index, span_count = allot(span_count, tl.where(is_span, items, 0))
        single_index, single_count = allot(single_count, tl.where(is_span, 0, items))
        records = tl.where(is_span, spans + span_index * FIELDS, singles + single_index * FIELDS)
        for item in range(tl.max(items)):
            offset, piece = item // pieces * span, item % pieces
            first, tokens = position + offset, tl.minimum(count - offset, span)
            start, end = first_seen(first, WINDOW), position + count
            start = tl.where(is_cut, tl.maximum(start, split_start(first_split + piece, WINDOW)), start)
            end = tl.where(is_cut, tl.minimum(end, split_start(first_split + piece + 1, WINDOW)), end)
            target = tl.where(is_cut, partial + offset * splits + piece, -1)
            write_record(records, item, (token + offset, tokens, first, row, start, end, target, splits), item < items)

    tl.store(spans, span_count)
    tl.store(singles, single_count)
    tl.store(cuts, cut_count)


def max_sequences_longer_than(metadata: AttentionMetadata, count: int) -> int:
    """The most sequences with more than `count` query tokens that a batch of this shape can have."""
    tokens, sequences = len(metadata.positions), len(metadata.batch_slots)
    if metadata.padded:  # any sequence may be empty, and leave its token to another
        return min(sequences, tokens // (count + 1))
    return min(sequences, (tokens - sequences) // count)


def _max_spans(metadata: AttentionMetadata, span: int) -> int:
    """If no sequence is cut. A sequence's first token starts a span, and so does every `span`th after it."""
    longer = max_sequences_longer_than(metadata, 1)
    first_tokens = longer if metadata.padded else len(metadata.batch_slots)
    return longer + (len(metadata.positions) - first_tokens) // span if longer else 0


class Planner:
    """Makes plans, and lets the layers of one forward pass share them."""

    def __init__(self, gpu: GpuInfo, options: KernelOptions) -> None:
        self.gpu, self.options = gpu, options
        self._shared: dict[Hashable, tuple[AttentionMetadata, Any]] | None = None

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Plans are kept only inside this block, so a graph that captures the block also captures their making."""
        outer, self._shared = self._shared, {} if self.options.enable_attention_plan_reuse else None
        try:
            yield
        finally:
            self._shared = outer

    def once(self, metadata: AttentionMetadata, key: Hashable, make: Callable[[], _Result]) -> _Result:
        """The result of `make`, which is shared by all batches that differ only in their slots and block tables."""
        if self._shared is None:
            return make()
        key = (
            key,
            id(metadata.positions),
            id(metadata.query_starts),
            id(metadata.batch_slots),
            metadata.max_seq_len,
            metadata.padded,
        )
        if key not in self._shared:
            self._shared[key] = metadata, make()  # holding the batch keeps other tensors from getting those ids
        return cast(_Result, self._shared[key][1])

    def plan(
        self, metadata: AttentionMetadata, span: int, window: int, partial_bytes: int, skipped: Tensor | None = None
    ) -> Plan:
        """`span` is the most tokens in an item, and `partial_bytes` the workspace for one token and split.

        `skipped` is int32 [sequences]. A sequence gets no items if it is nonzero there.
        """
        room = SPAN_WORKSPACE_BYTES // partial_bytes if self.options.enable_split_kv_spans else 0
        key = span, window, room, id(skipped)
        # Keeping `skipped` beside the plan stops another tensor from getting its id.
        return self.once(metadata, key, lambda: (skipped, self._make(metadata, span, window, room, skipped)))[1]

    def _make(self, metadata: AttentionMetadata, span: int, window: int, room: int, skipped: Tensor | None) -> Plan:
        sequences, spans, splits = (
            len(metadata.batch_slots),
            _max_spans(metadata, span),
            max_splits(metadata.max_seq_len, window),
        )
        cut_singles, cut_spans = min(sequences, SHARES - 1), min(spans, SHARES - 1)
        span_splits = splits + 1 if window else splits  # a span's tokens see more than one window between them
        # A token that is cut has at least two partial results.
        cut_span_tokens = min(len(metadata.positions), cut_spans * span, room // 2) if span_splits > 1 else 0
        span_partials = min(cut_span_tokens * span_splits, room)
        capacities = (
            1 + spans + min(cut_spans * span_splits, span_partials),
            1 + sequences + cut_singles * splits,
            1 + cut_singles + cut_span_tokens,
        )
        lists = metadata.batch_slots.new_empty(sum(capacities), FIELDS.value, dtype=torch.int32).split_with_sizes(
            capacities
        )
        tile = self.gpu.tiles.choose("attention_plan", "any", None, _TILES[0], lambda: _TILES)
        _plan[(1,)](
            *(
                metadata.positions,
                metadata.query_starts,
                metadata.batch_slots,
                skipped,
                *lists,
                sequences,
                span,
                span_partials,
            ),
            *(window, SHARES, MAX_SPLIT_KV_TOKENS, tile.sequences),
            num_warps=tile.warps,
            enable_fp_fusion=False,
        )
        partials = min(cut_singles * splits + span_partials, len(metadata.positions) * span_splits)
        return Plan(lists[0], lists[1], lists[2], partials)


def filling(gpu: GpuInfo, programs_per_item: int) -> int:
    """The items in a grid that keeps the GPU busy with a long list, yet costs little if the list is empty."""
    return ceil_div(_WAVES * gpu.processors, programs_per_item)


def grid_sizes(work: Plan, metadata: AttentionMetadata, span: int, enough: int) -> tuple[int, int]:
    """How many programs take the spans, and how many the singles. `enough` is from `filling`.

    A program loops over its list, so any number gives the same result. A padded step's lists are mostly empty, and a
    program that finds nothing to do still has to be scheduled, so such a step gets fewer than its lists could hold.
    """
    if metadata.padded:
        spans, singles = len(metadata.positions) // span + enough, enough
    else:
        spans, singles = _max_spans(metadata, span) + enough, len(metadata.batch_slots) + SHARES
    return min(spans, len(work.spans) - 1, _MAX_GRID), min(singles, len(work.singles) - 1, _MAX_GRID)
