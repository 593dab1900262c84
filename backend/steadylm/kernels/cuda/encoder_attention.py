"""Bidirectional attention, over sequences that lie end to end without padding. There is no KV cache.

Layout: `qkv` is [tokens, queries + keys + values]. A program takes one head and one tile of one sequence's queries. The
grid has tiles for the longest sequence, and a program whose tile is past its sequence's end does nothing.

Reduction order: a score sums over the head's features, rising. The softmax runs online, over steps of positions that
count from the sequence's first token. The tile depends only on the head size and the dtype, so nothing depends on the
other sequences.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.attention_softmax import empty_softmax, update_softmax
from steadylm.kernels.cuda.language import ceil_div, dot, padded
from steadylm.kernels.interface import AttentionMetadata, Heads

_TILE, _SMALL_TILE = 64, 16
"""Queries in a program, and positions in a step. float32 and wide heads take the small one, or they would spill."""


@triton.jit(do_not_specialize=["first_query", "num_queries"], do_not_specialize_on_alignment=["query_starts"])
def _attend_bidirectional(
    qkv: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    first_query: tl.tensor,
    num_queries: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Computes up to `num_queries` of each sequence's rows, from its `first_query` on."""
    FEATURES: tl.constexpr = HEADS * SIZE
    sequence, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first = tl.load(query_starts + sequence)
    length = (tl.load(query_starts + sequence + 1) - first).to(tl.int32)
    num_rows = tl.minimum(length - first_query, num_queries)
    if tl.program_id(1) * TILE >= num_rows:
        return
    row, feature = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    source, live = qkv + first * (3 * FEATURES) + head * SIZE + feature, (row < num_rows) & (feature < SIZE)
    queries = tl.load(source + (first_query + row) * (3 * FEATURES), live, 0.0)
    sums, peak, total = empty_softmax(TILE, WIDTH)
    for start in range(0, length, TILE):
        position = start + tl.arange(0, TILE)
        at, seen = source + position[:, None] * (3 * FEATURES), (position[:, None] < length) & (feature < SIZE)
        keys, values = tl.load(at + FEATURES, seen, 0.0), tl.load(at + 2 * FEATURES, seen, 0.0)
        scores = dot(queries, tl.trans(keys), tl.zeros((TILE, TILE), tl.float32)) * scale
        scores = tl.where(position[None, :] < length, scores, float("-inf"))
        sums, peak, total = update_softmax(sums, peak, total, scores, values)
    tl.store(out + (first + row) * FEATURES + head * SIZE + feature, sums / total[:, None], live)


def attend_bidirectional(qkv: Tensor, metadata: AttentionMetadata, heads: Heads, scale: float) -> Tensor:
    return _launch(qkv, metadata.query_starts, range(metadata.max_seq_len), len(qkv), heads, scale)


def attend_patches(qkv: Tensor, rows: range, heads: Heads, scale: float) -> Tensor:
    return _launch(qkv, torch.arange(2, device=qkv.device) * len(qkv), rows, len(rows), heads, scale)


def _launch(qkv: Tensor, query_starts: Tensor, rows: range, num_out: int, heads: Heads, scale: float) -> Tensor:
    out, width = qkv.new_empty(num_out, heads.query * heads.size), max(padded(heads.size), 16)
    tile = _SMALL_TILE if qkv.itemsize > 2 or width > 128 else _TILE
    grid = (len(query_starts) - 1) * heads.query, ceil_div(len(rows), tile)
    _attend_bidirectional[grid](
        qkv,
        query_starts,
        out,
        scale / math.log(2),
        rows.start,
        len(rows),
        heads.query,
        heads.size,
        width,
        tile,
        num_warps=4,
        num_stages=2,
        enable_fp_fusion=False,
    )
    return out
