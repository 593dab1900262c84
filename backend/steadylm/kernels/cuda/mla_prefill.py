"""MLA prefill over decompressed keys and values. The absorbed form, in `mla.py`, serves decode.

At DeepSeek-V3's sizes, the absorbed form takes 3.4 times the arithmetic for each pair of a query and a position.
Decompressing a position costs as much as 120 such pairs, so it pays only for a sequence with many query tokens. The
plan takes the sequences with more than MAX_CUT_TOKENS, in the batch's order, while their contexts fit. All others stay
absorbed. The plan is made on the device, because a captured step knows no lengths.

Layout: the contexts that are taken lie end to end on one line of positions, each padded to whole chunks. The workspace
holds a stretch of that line, so a step runs in rounds. Each round decompresses its stretch from the paged cache, and
then attends to it. The shapes alone give the number of rounds, which is enough for the longest possible context. The
workspace's keys and values are [heads, positions, width], and the rotated keys, which all heads share, are
[positions, width].

Reduction order: one online softmax in each round. Between rounds, a row's state is its output so far, rounded to the
activations' type, and its log-sum-exp. So the bits depend on the batch, and deterministic mode never comes here.
"""

import math
from itertools import product
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.attention_plan import (
    FIELDS,
    MAX_SPLIT_KV_TOKENS,
    Planner,
    allot,
    filling,
    max_sequences_longer_than,
    read_again,
    read_sequences,
    write_record,
)
from steadylm.kernels.cuda.attention_softmax import finish, is_nonfinite, update_softmax
from steadylm.kernels.cuda.elementwise import type_name
from steadylm.kernels.cuda.language import ceil_div, dot, from_fp8, padded
from steadylm.kernels.cuda.mla import attend_mla, find_slots, read_rows
from steadylm.kernels.interface import AttentionMetadata, KVCache, MLAVectors

MAX_WORKSPACE_POSITIONS = 2**16
MAX_WORKSPACE_BYTES = 2**30
_CHUNK = tl.constexpr(128)
"""The positions that contexts and rounds are padded to. Every tile's step divides it."""
_SEQUENCES = tl.constexpr(256)
"""How many are planned at a time."""


class _Plan(NamedTuple):
    """Its lists are laid out as in `attention_plan`."""

    taken: Tensor
    """[sequences] int32: 1 for each sequence that is decompressed."""
    chunks: Tensor
    """For each chunk of the line: its block table row, its first position in its sequence, and that sequence's end."""
    items: Tensor
    """For each run of query tokens: its first token, their number, the first's position, and its context's place."""


@triton.jit(
    do_not_specialize=["sequences", "span", "most_chunks"],
    do_not_specialize_on_alignment=["positions", "query_starts", "rows"],
)
def _plan_decompression(
    positions: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    taken: tl.tensor,
    chunks: tl.tensor,
    items: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    most_chunks: tl.tensor,
    MAX_SPLIT_KV_TOKENS: tl.constexpr,
) -> None:
    chunk_count, item_count = 0, 0
    for base in range(0, sequences, _SEQUENCES):
        sequence = base + tl.arange(0, _SEQUENCES)
        live = sequence < sequences
        token, count, position = read_sequences(positions, query_starts, None, sequence, live)
        row, end = tl.load(rows + sequence, live, 0).to(tl.int32), position + count
        wanted = tl.where(count > MAX_SPLIT_KV_TOKENS, tl.cdiv(end, _CHUNK), 0)
        is_taken = (wanted > 0) & (chunk_count + tl.cumsum(wanted) <= most_chunks)
        tl.store(taken + sequence, is_taken.to(tl.int32), live)

        own_chunks = tl.where(is_taken, wanted, 0)
        first_chunk, chunk_count = allot(chunk_count, own_chunks)
        for chunk in range(tl.max(own_chunks)):
            write_record(chunks, first_chunk + chunk, (row, chunk * _CHUNK, end), chunk < own_chunks)

        own_items = tl.where(is_taken, tl.cdiv(count, span), 0)
        first_item, item_count = allot(item_count, own_items)
        for item in range(tl.max(own_items)):
            offset = item * span
            fields = token + offset, tl.minimum(count - offset, span), position + offset, first_chunk * _CHUNK
            write_record(items, first_item + item, fields, item < own_items)
    tl.store(chunks, chunk_count)
    tl.store(items, item_count)


@triton.jit
def _tile_of(rows: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[len(row), WIDTH]: the addresses of some rows of a matrix that is WIDTH wide."""
    return rows + row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit(do_not_specialize=["table_stride", "round_start", "round_size"], do_not_specialize_on_alignment=["tables"])
def _decompress(
    chunks: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotated_keys: tl.tensor,
    table_stride: tl.tensor,
    round_start: tl.tensor,
    round_size: tl.tensor,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROTATED_WIDTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Fills the workspace with one head's keys and values. Padding gets zeros, so attention needs no masked loads."""
    dtype: tl.constexpr = keys.dtype.element_ty
    head = tl.program_id(0)
    key_feature, value_feature = tl.arange(0, KEY_WIDTH), tl.arange(0, VALUE_WIDTH)
    key_weights = weights + (head * (KEY + VALUE) + key_feature) * RANK
    value_weights = weights + (head * (KEY + VALUE) + KEY + value_feature) * RANK

    used = tl.minimum(tl.load(chunks) * _CHUNK - round_start, round_size)
    for place in tl.range(tl.program_id(1) * POSITIONS, used, tl.num_programs(1) * POSITIONS, disable_licm=True):
        record = chunks + (1 + (round_start + place) // _CHUNK) * FIELDS
        position = tl.load(record + 1) + (round_start + place) % _CHUNK + tl.arange(0, POSITIONS)
        table, live = tables + tl.load(record).to(tl.int64) * table_stride, position < tl.load(record + 2)
        vectors = cache + find_slots(table, position, live, BLOCK_SIZE) * (RANK + ROTATED)

        key, value = tl.zeros((POSITIONS, KEY_WIDTH), tl.float32), tl.zeros((POSITIONS, VALUE_WIDTH), tl.float32)
        for start in range(0, RANK, DEPTH):
            left = RANK - start if RANK % DEPTH else DEPTH
            latent = from_fp8(read_rows(vectors + start, live, left, DEPTH), dtype)
            key = dot(latent, tl.trans(read_rows(key_weights + start, key_feature < KEY, left, DEPTH)), key)
            value = dot(latent, tl.trans(read_rows(value_weights + start, value_feature < VALUE, left, DEPTH)), value)

        # A weight of 0 would not keep a NaN value from the tokens that do not see it, so it moves to the key.
        poisoned, target = is_nonfinite(value.to(dtype))[:, None], place + tl.arange(0, POSITIONS)
        tl.store(_tile_of(keys, head * round_size + target, KEY_WIDTH), tl.where(poisoned, float("nan"), key))
        tl.store(_tile_of(values, head * round_size + target, VALUE_WIDTH), tl.where(poisoned, 0.0, value))
        if head == 0:
            rotated = from_fp8(read_rows(vectors + RANK, live, ROTATED, ROTATED_WIDTH), dtype)
            tl.store(_tile_of(rotated_keys, target, ROTATED_WIDTH), rotated)


@triton.jit
def _scan(
    state: tl.tuple,
    queries: tl.tuple,
    context: tl.tuple,
    own: tl.tensor | None,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Takes the workspace's positions `start` to `end` into a softmax. With no `own` positions, every row sees all."""
    sums, peak, total = state
    plain, rotated = queries
    keys, values, rotated_keys = context
    for base in range(start, end, STEP):
        position = base + tl.arange(0, STEP)
        key = tl.load(_tile_of(keys, position, plain.shape[1]))
        rotated_key = tl.load(_tile_of(rotated_keys, position, rotated.shape[1]))
        value = tl.load(_tile_of(values, position, sums.shape[1]))
        scores = dot(plain, tl.trans(key), tl.zeros((plain.shape[0], STEP), tl.float32))
        scores = dot(rotated, tl.trans(rotated_key), scores) * scale
        if own is not None:
            scores = tl.where(position[None, :] <= own[:, None], scores, -float("inf"))
        sums, peak, total = update_softmax(sums, peak, total, scores, value)
    return sums, peak, total


@triton.jit(do_not_specialize=["round_start", "round_size"])
def _attend_decompressed(
    items: tl.tensor,
    all_plain: tl.tensor,
    all_rotated: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotated_keys: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    round_start: tl.tensor,
    round_size: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    ROTATED: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROTATED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head, nth = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, ROWS)
    context = keys + head * round_size * KEY_WIDTH, values + head * round_size * VALUE_WIDTH, rotated_keys

    count = tl.load(items)
    for item in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):  # hoisting costs registers
        record = items + (count - item) * FIELDS  # a sequence's last items are its longest, and go first
        # From here on, positions count from the workspace's start. The context's origin may lie before that.
        tokens, origin = tl.load(record + 1), tl.load(record + 3) - round_start
        first = origin + tl.load(record + 2)
        start, end = tl.maximum(origin, 0), tl.minimum(first + tokens, round_size)
        if start < end:
            row, live = (tl.load(record).to(tl.int64) + nth) * HEADS + head, nth < tokens
            plain = read_rows(all_plain + row * KEY, live, KEY, KEY_WIDTH)
            rotated = read_rows(all_rotated + row * ROTATED, live, ROTATED, ROTATED_WIDTH)
            resumed = nth < tl.where(origin < 0, tokens, 0)  # if an earlier round began the context
            sums = read_rows(out + row * VALUE, resumed, VALUE, VALUE_WIDTH).to(tl.float32)
            state = sums, tl.load(log_sums + row, resumed, -1e38), resumed.to(tl.float32)

            diagonal = tl.minimum(tl.maximum(first, start) // STEP * STEP, end)
            state = _scan(state, (plain, rotated), context, None, start, diagonal, scale, STEP)
            sums, peak, total = _scan(state, (plain, rotated), context, first + nth, diagonal, end, scale, STEP)

            token, live = read_again(record, nth)
            row, feature = token * HEADS + head, tl.arange(0, VALUE_WIDTH)[None, :]
            tl.store(
                out + row[:, None] * VALUE + feature, finish(sums, total, ~live), live[:, None] & (feature < VALUE)
            )
            tl.store(log_sums + row, peak + tl.log2(total), live)


class _MatmulTile(NamedTuple):
    positions: int
    depth: int
    warps: int
    stages: int


class _AttentionTile(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int


def _matmul_tiles(features: int, itemsize: int, shared_bytes: int) -> list[_MatmulTile]:
    """Those that fit in shared memory, the fallback first. `features` is a head's keys and values together."""
    if itemsize == 4:  # without tensor cores, a `tl.dot` holds its operands in registers
        return [_MatmulTile(32, 16, 8, 3)]
    tiles = (
        _MatmulTile(positions, depth, 8, stages) for positions, depth, stages in product((128, 64), (64, 32), (3, 4))
    )
    return [tile for tile in tiles if tile.stages * (tile.positions + features) * tile.depth * itemsize < shared_bytes]


def _attention_tiles(query_width: int, value_width: int, itemsize: int, shared_bytes: int) -> list[_AttentionTile]:
    """Those that fit in shared memory, the fallback first."""
    if itemsize == 4:
        return [_AttentionTile(32, 16, 8, 2)]

    def fits(tile: _AttentionTile) -> bool:
        return (
            tile.rows * query_width + tile.stages * tile.step * (query_width + value_width)
        ) * itemsize < shared_bytes

    choices = product((128, 64), (64, 32, 128), (3, 2))
    return list(filter(fits, (_AttentionTile(rows, step, rows // 16, stages) for rows, step, stages in choices)))


class Decompressor:
    """The `MLADecompressor` of one layer."""

    def __init__(self, weights: Tensor, heads: int, key_size: int, planner: Planner) -> None:
        """`weights` is kv_b_proj in the activations' type: for each head, its key's rows and then its value's."""
        self._weights, self._heads, self._planner = weights, heads, planner
        self._sizes = key_size, len(weights) // heads - key_size
        self._widths = tuple(max(padded(size), 16) for size in self._sizes)

    def may_take(self, metadata: AttentionMetadata) -> bool:
        return (
            metadata.max_seq_len > MAX_SPLIT_KV_TOKENS and max_sequences_longer_than(metadata, MAX_SPLIT_KV_TOKENS) > 0
        )

    def attend_absorbed(self, queries: MLAVectors, metadata: AttentionMetadata, cache: KVCache, scale: float) -> Tensor:
        _, tile = self._tiles(cache)
        return attend_mla(queries, metadata, cache, scale, self._planner, self._plan(metadata, tile.rows).taken)

    def attend(
        self, queries: MLAVectors, metadata: AttentionMetadata, cache: KVCache, scale: float, out: Tensor
    ) -> None:
        (matmul_tile, tile), gpu, heads = self._tiles(cache), self._planner.gpu, self._heads
        plan, (round_size, line_size) = self._plan(metadata, tile.rows), self._room(metadata)
        rank, rotated = self._weights.shape[1], queries.rope.shape[1]
        sizes = rotated, *self._sizes
        widths = *self._widths, max(padded(rotated), 16)
        keys, values = (out.new_empty(heads, round_size, width) for width in self._widths)
        workspace = keys, values, out.new_empty(round_size, widths[2])
        log_sums = out.new_empty(len(out), dtype=torch.float32)

        # Most rounds have no work, so the grids are small. Only 16 heads run at once, so that items share the L2 cache.
        enough, together = filling(gpu, heads), math.gcd(heads, 16)
        for round_start in range(0, line_size, round_size):
            _decompress[heads, min(round_size // matmul_tile.positions, enough)](
                *(plan.chunks, cache.values, metadata.block_tables, self._weights, *workspace),
                *(
                    metadata.block_tables.stride(0),
                    round_start,
                    round_size,
                    rank,
                    *sizes,
                    cache.values.shape[1],
                    *widths,
                ),
                *(matmul_tile.positions, min(matmul_tile.depth, max(padded(rank), 16))),
                num_warps=matmul_tile.warps,
                num_stages=matmul_tile.stages,
                maxnreg=255,
            )
            _attend_decompressed[together, min(len(plan.items) - 1, enough), heads // together](
                *(plan.items, *queries, *workspace, out, log_sums, round_start, round_size, scale * math.log2(math.e)),
                *(heads, *sizes, *widths, tile.rows, tile.step),
                num_warps=tile.warps,
                num_stages=tile.stages,
                maxnreg=255,
            )

    def _tiles(self, cache: KVCache) -> tuple[_MatmulTile, _AttentionTile]:
        gpu, itemsize, rank = self._planner.gpu, self._weights.itemsize, self._weights.shape[1]
        (key_width, value_width), rotated = self._widths, cache.values.shape[3] - rank
        shape = f"{self._heads}x{self._sizes[0]}+{rotated}x{self._sizes[1]} {type_name(self._weights.dtype)}"
        matmul_shape = f"{shape} from {rank} {type_name(cache.values.dtype)}"
        matmuls = _matmul_tiles(key_width + value_width, itemsize, gpu.shared_bytes)
        attentions = _attention_tiles(key_width + max(padded(rotated), 16), value_width, itemsize, gpu.shared_bytes)
        return (
            gpu.tiles.choose("mla_decompress", matmul_shape, None, matmuls[0], lambda: matmuls),
            gpu.tiles.choose("mla_decompressed_attention", shape, None, attentions[0], lambda: attentions),
        )

    def _room(self, metadata: AttentionMetadata) -> tuple[int, int]:
        """The positions of one round and of all rounds, which are whole numbers of chunks.

        The rounds hold the longest possible context, and as many whole prompts beside it as the step can have.
        """
        chunk: int = _CHUNK.value
        sequences, longest = (
            max_sequences_longer_than(metadata, MAX_SPLIT_KV_TOKENS),
            ceil_div(metadata.max_seq_len, chunk),
        )
        position_bytes = self._heads * sum(self._widths) * self._weights.itemsize
        workspace_chunks = max(min(MAX_WORKSPACE_POSITIONS, MAX_WORKSPACE_BYTES // position_bytes) // chunk, 1)
        round_chunks = min(sequences * longest, workspace_chunks)
        line_chunks = min(sequences * longest, longest + len(metadata.positions) // chunk + sequences)
        return round_chunks * chunk, ceil_div(line_chunks, round_chunks) * round_chunks * chunk

    def _plan(self, metadata: AttentionMetadata, span: int) -> _Plan:
        most_chunks = self._room(metadata)[1] // _CHUNK.value

        def make() -> _Plan:
            most_items = len(metadata.positions) // span + max_sequences_longer_than(metadata, MAX_SPLIT_KV_TOKENS)
            shapes = (len(metadata.batch_slots),), (1 + most_chunks, FIELDS.value), (1 + most_items, FIELDS.value)
            plan = _Plan(*(metadata.batch_slots.new_empty(shape, dtype=torch.int32) for shape in shapes))
            _plan_decompression[(1,)](
                *(metadata.positions, metadata.query_starts, metadata.batch_slots, *plan),
                *(len(metadata.batch_slots), span, most_chunks, MAX_SPLIT_KV_TOKENS),
            )
            return plan

        return self._planner.once(metadata, ("decompression", span, most_chunks), make)
