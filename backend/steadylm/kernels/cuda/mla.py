"""MLA in its absorbed form: every head reads the same latent vector of each position, as its key and as its value.

Layout: the cache is [blocks, block_size, 1, RANK + ROTATED]. Queries are [tokens * heads, RANK] and
[tokens * heads, ROTATED]. A program takes GROUP heads of the items that `attention_plan` lists, and a tile's rows are
an item's tokens times those heads. The two parts of a vector are tiles of their own, since 512 + 64 pads to 1,024.

Reduction order: a score sums over the plain features and then the rotated ones, rising. Steps and splits are as in
`attention`, and when `deterministic` one compiled kernel again serves prefill and decode. Its tile has only 32 rows, as
it holds two sets of sums that are each 512 wide. It does not depend on the number of heads, so a head has the same bits
in any rank's shard.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.attention_plan import FIELDS, Planner, filling, grid_sizes, read_again, split_of, split_start
from steadylm.kernels.cuda.attention_softmax import (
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
from steadylm.kernels.cuda.elementwise import program_rows, row_tile, type_name
from steadylm.kernels.cuda.language import ceil_div, dot, from_fp8, padded, to_fp8
from steadylm.kernels.interface import FP8, AttentionMetadata, KVCache, MLAVectors
from steadylm.kernels.platform import GpuInfo


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions"])
def _split_and_rotate(
    x: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    plain: tl.tensor,
    rotated: tl.tensor,
    rows: tl.tensor,
    RUNS: tl.constexpr,
    PLAIN: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row, feature, pair = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :], tl.arange(0, PAIRS)[None, :]
    source, live = x + row * (PLAIN + 2 * HALF), (row < rows) & (feature < PLAIN)
    tl.store(plain + row * PLAIN + feature, tl.load(source + feature, live), live)

    firsts, live = source + PLAIN + pair * (2 if INTERLEAVED else 1), (row < rows) & (pair < HALF)
    first = tl.load(firsts, live, 0.0).to(tl.float32)
    second = tl.load(firsts + (1 if INTERLEAVED else HALF), live, 0.0).to(tl.float32)
    angles = rope + tl.load(positions + row // RUNS, row < rows, 0) * (2 * HALF) + pair
    cos, sin = tl.load(angles, live, 0.0), tl.load(angles + HALF, live, 0.0)
    tl.store(rotated + row * (2 * HALF) + pair, first * cos - second * sin, live)
    tl.store(rotated + row * (2 * HALF) + HALF + pair, second * cos + first * sin, live)


def split_and_rotate(x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool, gpu: GpuInfo) -> MLAVectors:
    half = rope.shape[1] // 2
    size = x.shape[1] - 2 * half
    out = MLAVectors(x.new_empty(len(x), size), x.new_empty(len(x), 2 * half))
    rows, warps = row_tile("mla_rope", f"{size}+{2 * half} {type_name(x.dtype)}", size, gpu)
    if len(x):
        _split_and_rotate[(ceil_div(len(x), rows),)](
            *(x, rope, positions, *out, len(x), len(x) // len(positions)),
            *(size, half, interleaved, rows, padded(size), padded(half)),
            num_warps=warps,
            enable_fp_fusion=False,
        )
    return out


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def _store_latent(
    plain: tl.tensor,
    rotated: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    tokens: tl.tensor,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Padding tokens race for their shared slot, which no live token reads."""
    token, feature = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    target = cache + tl.load(slots + token, token < tokens, 0) * (RANK + ROTATED) + feature
    live = (token < tokens) & (feature < RANK)
    tl.store(target, to_fp8(tl.load(plain + token * RANK + feature, live, 0.0), cache.dtype.element_ty), live)
    live = (token < tokens) & (feature < ROTATED)
    values = tl.load(rotated + token * ROTATED + feature, live, 0.0)
    tl.store(target + RANK, to_fp8(values, cache.dtype.element_ty), live)


def store_latent(latent: MLAVectors, metadata: AttentionMetadata, cache: KVCache, gpu: GpuInfo) -> None:
    tokens, sizes = len(metadata.slot_mapping), [part.shape[1] for part in latent]
    columns = padded(max(sizes))
    shape = f"{sizes[0]}+{sizes[1]} {type_name(latent.nope.dtype)} kv {type_name(cache.values.dtype)}"
    rows, warps = row_tile("mla_store", shape, columns, gpu)
    _store_latent[(ceil_div(tokens, rows),)](
        *latent,
        metadata.slot_mapping,
        cache.values,
        tokens,
        *sizes,
        rows,
        columns,
        num_warps=warps,
        enable_fp_fusion=False,
    )


@triton.jit
def read_rows(starts: tl.tensor, live: tl.tensor, size: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, WIDTH]: the `size` features at each live address, and zeros."""
    feature = tl.arange(0, WIDTH)[None, :]
    return tl.load(starts[:, None] + feature, live[:, None] & (feature < size), 0)


@triton.jit
def find_slots(table: tl.tensor, position: tl.tensor, live: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    position = position.to(tl.uint32)  # cheaper to divide
    return tl.load(table + (position // BLOCK_SIZE).to(tl.int32), live, 0) * BLOCK_SIZE + position % BLOCK_SIZE


@triton.jit
def _scan(
    plain: tl.tensor,
    rotated: tl.tensor,
    own: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The softmax over positions `start`, which begins a split, to `end`. The queries' own positions are `own`."""
    sums, peak, total = empty_softmax(plain.shape[0], plain.shape[1])
    for base in range(start, end, STEP):
        position = base + tl.arange(0, STEP)
        vectors = cache + find_slots(table, position, position < end, BLOCK_SIZE) * (RANK + ROTATED)
        values = from_fp8(read_rows(vectors, position < end, RANK, plain.shape[1]), plain.dtype)
        keys = from_fp8(read_rows(vectors + RANK, position < end, ROTATED, rotated.shape[1]), plain.dtype)

        scores = dot(plain, tl.trans(values), tl.zeros((plain.shape[0], STEP), tl.float32))
        scores = dot(rotated, tl.trans(keys), scores) * scale
        scores = tl.where(position[None, :] <= own[:, None], scores, -float("inf"))
        sums, peak, total = update_softmax(sums, peak, total, scores, values)
    return sums, peak, total


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["tables"])
def _attend_mla(
    work: tl.tensor,
    all_plain: tl.tensor,
    all_rotated: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    workspace: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    FOLDS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = SPAN * GROUP
    nth, head = tl.arange(0, ROWS) // GROUP, tl.program_id(0) * GROUP + tl.arange(0, ROWS) % GROUP

    items = tl.load(work)
    for item in tl.range(tl.program_id(1), items, tl.num_programs(1), disable_licm=True):  # hoisting costs registers
        record = work + (items - item) * FIELDS  # a sequence's last items are its longest, and go first
        token, tokens, first = tl.load(record).to(tl.int64) + nth, tl.load(record + 1), tl.load(record + 2)
        table = tables + tl.load(record + 3).to(tl.int64) * table_stride
        end = first + tokens
        own, row, live = first + nth, token * HEADS + head, (nth < tokens) & (head < HEADS)
        plain = read_rows(all_plain + row * RANK, live, RANK, WIDTH)
        rotated = read_rows(all_rotated + row * ROTATED, live, ROTATED, ROTATED_WIDTH)

        if SPAN > 1:
            if tokens > 1:  # as in `attention`, the context ends before a value that would spoil earlier tokens
                late, is_late = first + 1 + tl.arange(0, SPAN), tl.arange(0, SPAN) < tokens - 1
                values = read_rows(
                    cache + find_slots(table, late, is_late, BLOCK_SIZE) * (RANK + ROTATED), is_late, RANK, WIDTH
                )
                end = tl.min(tl.where(is_nonfinite(from_fp8(values, tl.float32)), late, end))
            end = warp_uniform(end)

        low, high = tl.load(record + 4), tl.minimum(end, tl.load(record + 5))
        if FOLDS:
            sums, peak, total = empty_softmax(ROWS, WIDTH)
            for split in range(split_of(low, 0), split_of(high - 1, 0) + 1):
                begin, stop = split_start(split, 0), tl.minimum(high, split_start(split + 1, 0))
                more_sums, more_peak, more_total = _scan(
                    plain, rotated, own, cache, table, begin, stop, scale, BLOCK_SIZE, RANK, ROTATED, STEP
                )
                sums, peak, total = fold(sums, peak, total, more_sums, more_peak, more_total)
        else:
            sums, peak, total = _scan(
                plain, rotated, own, cache, table, low, high, scale, BLOCK_SIZE, RANK, ROTATED, STEP
            )

        token, has_token = read_again(record, nth)
        partial, row, live = tl.load(record + 6), token * HEADS + head, has_token & (head < HEADS)
        if partial < 0:
            feature, result = tl.arange(0, WIDTH)[None, :], finish(sums, total, own >= end)
            tl.store(out + row[:, None] * RANK + feature, result, live[:, None] & (feature < RANK))
        else:
            target = (partial + nth * tl.load(record + 7)).to(tl.int64) * HEADS + head
            store_partial(sums, peak, total, own >= end, workspace, target, live)


class _Tile(NamedTuple):
    rows: int
    step: int
    """Positions of the context at a time. It divides every split."""
    warps: int
    stages: int


def _rule(rows: int, row_bytes: int, itemsize: int, gpu: GpuInfo) -> _Tile:
    """With `rows` rows, or fewer if the queries and two steps of vectors would not fit in shared memory."""
    if itemsize == 4:  # without tensor cores, a `tl.dot` holds its operands in registers
        return _Tile(16, 16, 8, 2)
    fitting = max(padded(gpu.shared_bytes // row_bytes + 1) // 2, 64)
    return _Tile(min(rows, fitting // 2), min(32, fitting // 4), 8, 3)


def _candidates(rule: _Tile, row_bytes: int, gpu: GpuInfo) -> Iterator[_Tile]:
    """The rule's neighbors that fit in shared memory."""
    for step, warps, stages in product((16, 32, 64), (4, 8) if rule.rows == 16 else (8,), (2, 3, 5)):
        if (rule.rows + (stages // 2 + 1) * step) * row_bytes < gpu.shared_bytes:
            yield _Tile(rule.rows, step, warps, stages)


def attend_mla(
    queries: MLAVectors,
    metadata: AttentionMetadata,
    cache: KVCache,
    scale: float,
    planner: Planner,
    skipped: Tensor | None = None,
) -> Tensor:
    """`skipped` marks sequences to leave out, as in `Planner.plan`. Their tokens' results may be anything."""
    tokens, out = len(metadata.positions), queries.nope.new_empty(queries.nope.shape)
    if not tokens:
        return out
    gpu, deterministic = planner.gpu, planner.options.deterministic
    heads, sizes = len(out) // tokens, [part.shape[1] for part in queries]
    widths = [max(padded(size), 16) for size in sizes]
    row_bytes = sum(widths) * out.itemsize
    shape = f"{sizes[0]}+{sizes[1]} {type_name(out.dtype)} kv {type_name(cache.values.dtype)}"
    if not deterministic:  # only then may the tile follow the number of heads
        shape = f"{heads}x{shape}"

    def choose(kernel: str, rows: int, tokens: int | None) -> _Tile:
        rule = _rule(rows, row_bytes, out.itemsize, gpu)
        return gpu.tiles.choose(kernel, shape, tokens, rule, lambda: _candidates(rule, row_bytes, gpu))

    if deterministic:
        span_tile = single_tile = choose("mla_deterministic", 32, None)
    else:
        # At 64 rows, the sums leave no registers for several tokens' positions or for dequantizing the cache.
        rows = 64 if heads > 32 and cache.values.dtype != FP8 else 32
        span_tile = choose("mla_prefill", rows, tokens)
        single_tile = choose("mla_decode", min(max(padded(heads), 16), rows), len(metadata.batch_slots))
    group = min(padded(heads), span_tile.rows)
    head_tiles, span = ceil_div(heads, group), span_tile.rows // group
    work = planner.plan(metadata, span, 0, partial_bytes(heads, widths[0]), skipped)
    span_programs, single_programs = grid_sizes(work, metadata, span, filling(gpu, head_tiles))
    workspace = new_workspace(out, work.partials, heads, widths[0])

    def launch(items: Tensor, programs: int, tile: _Tile) -> None:
        _attend_mla[head_tiles, programs](
            *(items, *queries, cache.values, metadata.block_tables, out, workspace),
            *(metadata.block_tables.stride(0), scale * math.log2(math.e)),
            *(heads, *sizes, cache.values.shape[1], *widths, group, tile.rows // group, tile.step, deterministic),
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=not deterministic,
            maxnreg=255,
        )

    if span_programs:
        launch(work.spans, span_programs, span_tile)
    launch(work.singles, single_programs, single_tile)
    merge(work.cuts, workspace, out, sizes[0], planner)
    return out
