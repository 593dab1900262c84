"""Causal attention over the paged cache, for prefill and decode alike.

Layout: keys and values are [blocks, block_size, kv_heads, head_size]. A program takes one KV head of the items that
`attention_plan` lists. A tile's rows are an item's tokens times the query heads that share that KV head. If those heads
outnumber the rows, several programs divide them.

Reduction order: a score sums over the head's features, rising. The softmax runs online, over steps of positions that
start at multiples of their width. When `deterministic`, it starts afresh at each split, and splits are folded together
one by one, rising: in registers, or by `merge` if the sequence was cut. A step or split that a token does not see
multiplies its sums by exactly 1 and adds 0. One compiled kernel then serves prefill and decode, as a tile of another
height would sum a row's weights in another order, on other instructions; and no multiply is fused with an add, which
the compiler might do in one fold and not in the other. That tile has 64 rows, few enough that a decode step still has
less to compute than to load. It does not depend on the numbers of heads, so a head has the same bits in any rank's
shard. Otherwise a span gets 128 rows and a single 16, and an uncut context is one softmax.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.attention_plan import (
    FIELDS,
    Planner,
    filling,
    first_seen,
    grid_sizes,
    read_again,
    split_of,
    split_start,
)
from steadylm.kernels.cuda.attention_softmax import (
    add_sinks,
    empty_softmax,
    finish,
    fold,
    is_nonfinite,
    merge,
    new_workspace,
    partial_bytes,
    store_partial,
    update_softmax,
    warp_uniform,
)
from steadylm.kernels.cuda.elementwise import type_name
from steadylm.kernels.cuda.language import dot, from_fp8, padded, tanh
from steadylm.kernels.interface import FP8, AttentionMetadata, AttentionOptions, Heads, KVCache
from steadylm.kernels.platform import GpuInfo


@triton.jit
def _locate(
    table: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """[positions, WIDTH]: offsets into a head's keys or values, and which of them may be read."""
    position = position.to(tl.uint32)  # cheaper to divide
    slot = tl.load(table + (position // BLOCK_SIZE).to(tl.int32), live, 0) * BLOCK_SIZE + position % BLOCK_SIZE
    feature = tl.arange(0, WIDTH)[None, :]
    return slot[:, None] * (KV_HEADS * SIZE) + feature, live[:, None] & (feature < SIZE)


@triton.jit
def _scan(
    queries: tl.tensor,
    own: tl.tensor,
    last: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The softmax over positions `start` to `end`. No other slot is read.

    `own` has the queries' own positions, and `last` the last position that each of them sees.
    """
    sums, peak, total = empty_softmax(queries.shape[0], queries.shape[1])
    for base in range(start // STEP * STEP, end, STEP):
        position = base + tl.arange(0, STEP)
        live = (position >= start) & (position < end)
        at, readable = _locate(table, position, live, BLOCK_SIZE, KV_HEADS, SIZE, queries.shape[1])
        key = from_fp8(tl.load(keys + at, readable, 0), queries.dtype)
        value = from_fp8(tl.load(values + at, readable, 0), queries.dtype)

        scores = dot(queries, tl.trans(key), tl.zeros((queries.shape[0], STEP), tl.float32)) * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * tanh(scores * (1 / SOFT_CAP))
        sees = tl.arange(0, STEP)[None, :] <= (last - base)[:, None]
        if WINDOW:
            sees &= tl.arange(0, STEP)[None, :] > (own - base - WINDOW)[:, None]
        scores = tl.where(sees, scores, -float("inf"))
        sums, peak, total = update_softmax(sums, peak, total, scores, value)
    return sums, peak, total


@triton.jit
def _has_bad_value(
    values: tl.tensor,
    table: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Whether the value of each live position has a NaN or an infinity."""
    at, readable = _locate(table, position, live, BLOCK_SIZE, KV_HEADS, SIZE, WIDTH)
    return is_nonfinite(from_fp8(tl.load(values + at, readable, 0), tl.float32))


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["tables", "last_visible"])
def _attend(
    work: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    last_visible: tl.tensor | None,
    sinks: tl.tensor | None,
    out: tl.tensor,
    workspace: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    ROW_HEADS: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
    FOLDS: tl.constexpr,
) -> None:
    """A row of `qkv` has `ROW_HEADS` heads. `scale` and `SOFT_CAP` are for base-2 scores.

    A program takes `GROUP` query heads, which share a KV head.
    """
    kv_head = tl.program_id(0) // (QUERY_HEADS // KV_HEADS // GROUP)
    keys += kv_head * SIZE
    values += kv_head * SIZE
    nth, head = tl.arange(0, ROWS) // GROUP, tl.program_id(0) * GROUP + tl.arange(0, ROWS) % GROUP
    feature = tl.arange(0, WIDTH)[None, :]

    items = tl.load(work)
    for item in tl.range(tl.program_id(1), items, tl.num_programs(1), disable_licm=True):  # hoisting costs registers
        record = work + (items - item) * FIELDS  # a sequence's last items are its longest, and go first
        token, tokens, first = tl.load(record).to(tl.int64) + nth, tl.load(record + 1), tl.load(record + 2)
        table = tables + tl.load(record + 3).to(tl.int64) * table_stride
        own, live = first + nth, (nth < tokens)[:, None] & (feature < SIZE)
        queries = tl.load(qkv + ((token * ROW_HEADS + head) * SIZE)[:, None] + feature, live, 0.0)
        start, shared_end, end, last = first_seen(first, WINDOW), first + 1, first + tokens, own
        if last_visible is not None:
            last = tl.load(last_visible + token, nth < tokens, 0).to(tl.int32)
            shared_end = tl.load(last_visible + tl.load(record)).to(tl.int32) + 1
            end = tl.load(last_visible + tl.load(record) + tokens - 1).to(tl.int32) + 1

        # A weight of 0 would not keep a NaN from the tokens that do not see it. Such values lie at the two ends of
        # the context, which is trimmed to leave them out. The tokens that lose positions by this are the ones poisoned.
        if SPAN > 1:
            if tokens > 1:
                offset = tl.arange(0, SPAN)
                if last_visible is None:
                    late = shared_end + offset
                    is_bad = _has_bad_value(values, table, late, late < end, BLOCK_SIZE, KV_HEADS, SIZE, WIDTH)
                    end = tl.min(tl.where(is_bad, late, end))
                else:  # the last token may see a whole image more than the first
                    for base in range(shared_end, end, SPAN):
                        late = base + offset
                        is_bad = _has_bad_value(values, table, late, late < end, BLOCK_SIZE, KV_HEADS, SIZE, WIDTH)
                        end = tl.min(tl.where(is_bad, late, end))
                if WINDOW:
                    early = start + offset
                    is_early = early < first + tokens - WINDOW
                    is_bad = _has_bad_value(values, table, early, is_early, BLOCK_SIZE, KV_HEADS, SIZE, WIDTH)
                    start = tl.max(tl.where(is_bad, early + 1, start))
            start, end = warp_uniform(start), warp_uniform(end)

        low, high = tl.maximum(start, tl.load(record + 4)), tl.minimum(end, tl.load(record + 5))
        if FOLDS:
            sums, peak, total = empty_softmax(ROWS, WIDTH)
            for split in range(split_of(low, WINDOW), split_of(high - 1, WINDOW) + 1):
                begin = tl.maximum(low, split_start(split, WINDOW))
                stop = tl.minimum(high, split_start(split + 1, WINDOW))
                more_sums, more_peak, more_total = _scan(
                    queries,
                    own,
                    last,
                    keys,
                    values,
                    table,
                    begin,
                    stop,
                    scale,
                    BLOCK_SIZE,
                    KV_HEADS,
                    SIZE,
                    WINDOW,
                    SOFT_CAP,
                    STEP,
                )
                sums, peak, total = fold(sums, peak, total, more_sums, more_peak, more_total)
        else:
            sums, peak, total = _scan(
                queries,
                own,
                last,
                keys,
                values,
                table,
                low,
                high,
                scale,
                BLOCK_SIZE,
                KV_HEADS,
                SIZE,
                WINDOW,
                SOFT_CAP,
                STEP,
            )

        token, has_token = read_again(record, nth)
        partial, poisoned = tl.load(record + 6), (last >= end) | (first_seen(own, WINDOW) < start)
        if partial < 0:
            total = add_sinks(total, peak, sinks, head, has_token)
            addresses = out + ((token * QUERY_HEADS + head) * SIZE)[:, None] + feature
            tl.store(addresses, finish(sums, total, poisoned), has_token[:, None] & (feature < SIZE))
        else:
            target = (partial + nth * tl.load(record + 7)).to(tl.int64) * QUERY_HEADS + head
            store_partial(sums, peak, total, poisoned, workspace, target, has_token)


class _Tile(NamedTuple):
    rows: int
    step: int
    """Positions of the context at a time. It divides every split."""
    warps: int
    stages: int


def _rule(rows: int, min_rows: int, width: int, itemsize: int, fp8: bool, gpu: GpuInfo) -> _Tile:
    """With `rows` rows where heads are 128 features of 16 bits, and fewer where they take more room."""
    excess = max(width * itemsize // 256, 1)
    if itemsize == 4:  # without tensor cores, a `tl.dot` holds its operands in registers
        rows = max(min(rows, 64 // max(excess, 2)), padded(min_rows), 16)
        return _Tile(rows, 16, 8 if rows * width > 16 * 128 else 4, 3)
    rows = max(rows // excess, padded(min_rows), 16)
    step = 32 if fp8 and not gpu.converts_fp8 else 64  # converting bit by bit takes registers
    warps = 8 if rows * width > 64 * 128 else 4
    # The block table's loads take half of the stages, so five keep two steps of keys and values in flight.
    stages = 5 if gpu.shared_bytes > 160 * 1024 else 3
    return _Tile(rows, max(step // excess, 16), warps, stages)


def _candidates(rule: _Tile, min_rows: int, row_bytes: int, fewer_rows: bool, gpu: GpuInfo) -> Iterator[_Tile]:
    """The rule's neighbors that fit in shared memory."""
    shapes = [(rule.rows, 4), (rule.rows, 8)]
    if fewer_rows and rule.rows // 2 >= max(min_rows, 16):
        shapes = [(rule.rows, rule.warps), (rule.rows // 2, 4)]
    for (rows, warps), step, stages in product(shapes, (rule.step // 2, rule.step, rule.step * 2), (3, 5)):
        buffers = stages // 2 + 1
        if step >= 16 and (rows + 2 * buffers * step) * row_bytes < gpu.shared_bytes:
            yield _Tile(rows, step, warps, stages)


def attend(
    qkv: Tensor,
    metadata: AttentionMetadata,
    cache: KVCache,
    heads: Heads,
    scale: float,
    window: int,
    options: AttentionOptions,
    planner: Planner,
) -> Tensor:
    out = qkv.new_empty(len(qkv), heads.query * heads.size)
    if not len(qkv):
        return out
    gpu, deterministic = planner.gpu, planner.options.deterministic
    heads_per_kv, width = heads.query // heads.kv, max(padded(heads.size), 16)
    shape = f"{heads.size} {type_name(qkv.dtype)} kv {type_name(cache.keys.dtype)}"
    min_rows = 1
    if not deterministic:  # only then may the tile follow the numbers of heads
        shape, min_rows = f"{heads.query}/{heads.kv}x{shape}", heads_per_kv

    def choose(kernel: str, rows: int, tokens: int | None) -> _Tile:
        rule = _rule(rows, min_rows, width, qkv.itemsize, cache.keys.dtype == FP8, gpu)
        fewer_rows = kernel == "attention_prefill"
        return gpu.tiles.choose(
            kernel, shape, tokens, rule, lambda: _candidates(rule, min_rows, width * qkv.itemsize, fewer_rows, gpu)
        )

    if deterministic:  # 64 rows are the fewest that Hopper's matrix instruction takes
        span_tile = single_tile = choose("attention_deterministic", 64, None)
    else:
        span_tile = choose("attention_prefill", 128, len(qkv))
        single_tile = choose("attention_decode", 16, len(metadata.batch_slots))
    group = max(count for count in range(1, min(heads_per_kv, span_tile.rows) + 1) if heads_per_kv % count == 0)
    head_tiles = heads.query // group
    # A span is no longer than the window, so that all of its tokens see the first.
    span = min(span_tile.rows // group, window or span_tile.rows)
    work = planner.plan(metadata, span, window, partial_bytes(heads.query, width))
    span_programs, single_programs = grid_sizes(work, metadata, span, filling(gpu, head_tiles))
    workspace = new_workspace(qkv, work.partials, heads.query, width)

    # A layer with bidirectional spans has one variant, whether or not the step has a span.
    last_visible = options.last_visible(metadata) if options.bidirectional_spans else None

    def launch(items: Tensor, programs: int, tile: _Tile, most_tokens: int) -> None:
        _attend[head_tiles, programs](
            *(items, qkv, *cache, metadata.block_tables, last_visible, options.sinks, out, workspace),
            *(metadata.block_tables.stride(0), scale * math.log2(math.e), qkv.shape[1] // heads.size, *heads),
            *(cache.keys.shape[1], window, options.soft_cap * math.log2(math.e)),
            *(width, group, tile.rows, tile.step, padded(most_tokens), deterministic),
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=not deterministic,
            maxnreg=255 if tile.rows > 16 else None,  # left to guess, ptxas may settle for 32 and spill the rest
        )

    if span_programs:
        launch(work.spans, span_programs, span_tile, span)
    launch(work.singles, single_programs, single_tile, span if deterministic else 1)
    merge(work.cuts, workspace, out, heads.size, planner, options.sinks)
    return out
