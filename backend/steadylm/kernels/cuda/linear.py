"""The batch-invariant matrix products: with one matrix, and with the matrix that each row chooses from a group.

Layout: `packing` has the weights'. A program makes one tile of the transposed result, [features, tokens]. Hopper's
and Blackwell's matrix instructions need 64 rows but only a few columns, so this way round one token and thousands use
the same instruction, and the tile can suit the batch. In a grouped product, a tile's tokens all chose the same matrix.

Reduction order: one float32 accumulator for each element runs over `in_features`, rising. The depth is never split
between programs, so a small batch keeps the memory busy with narrow tiles and a deep pipeline instead. The output
feature's scale, if it has one, comes last.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.card import Card
from steadylm.kernels.cuda.language import async_dot, ceil_div, dot, padded
from steadylm.kernels.cuda.packing import load_weights
from steadylm.kernels.interface import Grouping, Matrix


class _Tile(NamedTuple):
    features: int
    tokens: int
    depth: int
    warps: int
    stages: int


_TILES = (
    _Tile(128, 256, 64, warps=8, stages=4),
    _Tile(128, 128, 64, warps=8, stages=5),
    _Tile(128, 64, 128, warps=4, stages=4),
    _Tile(64, 64, 128, warps=4, stages=6),
    _Tile(64, 16, 256, warps=4, stages=5),
)
_LEAN_TILES = (
    _Tile(128, 128, 64, warps=8, stages=4),
    _Tile(64, 64, 64, warps=4, stages=5),
    _Tile(64, 16, 128, warps=4, stages=5),
)
"""For groups and quantised weights. They leave registers for scattered rows and for widening."""
_FLOAT32_TILES = (_Tile(64, 32, 32, warps=4, stages=3),)
_BAND = tl.constexpr(8)
"""Tiles of tokens that go through the weights together, so that both stay in the L2 cache."""


@triton.jit
def _sums(
    x: tl.tensor,
    has_token: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor | None,
    group_scales: tl.tensor | None,
    feature: tl.tensor,
    has_feature: tl.tensor,
    in_features: tl.tensor,
    end: tl.tensor,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Over the depths before `end`. `x` is [1, tokens], the addresses of their rows, and `feature` is [features, 1]."""
    depth = tl.arange(0, DEPTH)[:, None]
    sums = tl.zeros((feature.shape[0], x.shape[1]), tl.float32)
    for start in range(0, end, DEPTH):
        right = tl.load(x + depth + start, has_token & (depth < in_features - start) if RAGGED else has_token, 0.0)
        left = load_weights(
            weights, group_scales, feature, has_feature, in_features, start, right.dtype, GROUP, RUN, DEPTH, RAGGED
        )
        sums = dot(left, right, sums) if weights.dtype.element_ty == tl.uint8 else async_dot(left, right, sums)
    if scales is not None:
        sums *= tl.load(scales + feature, has_feature, 0.0)
    return sums


@triton.jit
def _place(token_tiles: tl.tensor, out_features: tl.tensor, FEATURES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile of tokens, and its features."""
    per_band = _BAND * tl.cdiv(out_features, FEATURES)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(token_tiles - band * _BAND, _BAND)
    return band * _BAND + within % height, (within // height * FEATURES + tl.arange(0, FEATURES)).to(tl.int64)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor | None,
    group_scales: tl.tensor | None,
    out_features: tl.tensor,
    in_features: tl.tensor,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    FEATURES: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    tile, feature = _place(tl.cdiv(tokens, TOKENS), out_features, FEATURES)
    token = (tile * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    rows, has_token, has_feature = x + token * in_features, token < tokens, feature < out_features
    sums = _sums(
        rows, has_token, weights, scales, group_scales, feature, has_feature, in_features, in_features,
        GROUP, RUN, DEPTH, RAGGED,
    )  # fmt: skip
    tl.store(out + token * out_features + feature, sums, has_feature & has_token)


@triton.jit(do_not_specialize=["token_tiles", "repeats", "count"])
def _multiply_groups(
    x: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    token_tiles: tl.tensor,
    repeats: tl.tensor,
    count: tl.tensor,
    BUCKETS: tl.constexpr,
    weights: tl.tensor,
    scales: tl.tensor | None,
    group_scales: tl.tensor | None,
    out_features: tl.tensor,
    in_features: tl.tensor,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    FEATURES: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Each bucket of `sort` has whole tiles. Programs beyond the last have nothing to do."""
    tile, feature = _place(token_tiles, out_features, FEATURES)
    buckets = tl.arange(0, BUCKETS)
    there = buckets < count + 2
    tiles = tl.cdiv(tl.load(starts + buckets + 1, there, 0) - tl.load(starts + buckets, there, 0), TOKENS)
    before = tl.cumsum(tiles, 0) <= tile
    bucket = tl.sum(before.to(tl.int32), 0)
    if bucket >= count + 2:
        return
    place = tl.load(starts + bucket) + (tile - tl.sum(tl.where(before, tiles, 0), 0)) * TOKENS + tl.arange(0, TOKENS)
    has_token, has_feature = place[None, :] < tl.load(starts + bucket + 1), feature < out_features
    token, chosen = tl.load(order + place[None, :], has_token, 0), (bucket > 0) & (bucket <= count)
    rows, own = x + token // repeats * in_features, (bucket - 1).to(tl.int64) * out_features + feature
    sums = _sums(
        rows, has_token, weights, scales, group_scales, own, feature < tl.where(chosen, out_features, 0), in_features,
        tl.where(chosen, in_features, 0), GROUP, RUN, DEPTH, RAGGED,
    )  # fmt: skip
    tl.store(out + token * out_features + feature, sums, has_feature & has_token)


def _tiles(matrix: Matrix, dtype: torch.dtype) -> tuple[_Tile, ...]:
    if dtype == torch.float32:
        return _FLOAT32_TILES
    return _TILES if matrix.data.ndim == 2 and not matrix.group_size else _LEAN_TILES


def _run(
    kernel: Any, token_tiles: int, x: Tensor, own: tuple[Any, ...], matrix: Matrix, tile: _Tile, card: Card
) -> None:
    """`own` is the kernel's arguments between `x` and the weights."""
    out_features, in_features = matrix.out_features, matrix.in_features
    depth, group = (
        min(tile.depth, padded(max(in_features, 16))),
        0 if matrix.group_scales is None else matrix.group_size,
    )
    stage_bytes = (tile.features + tile.tokens) * depth * x.itemsize
    kernel[(token_tiles * ceil_div(out_features, tile.features),)](
        *(x, *own, matrix.data, matrix.scales, matrix.group_scales, out_features, in_features),
        *(group, math.gcd(group, depth), tile.features, tile.tokens, depth, in_features % depth != 0),
        num_warps=tile.warps,
        num_stages=min(tile.stages, card.shared_bytes // stage_bytes),
        enable_fp_fusion=False,
    )


def _launch(x: Tensor, matrix: Matrix, dtype: torch.dtype, tile: _Tile, card: Card) -> Tensor:
    out = x.new_empty(len(x), matrix.out_features, dtype=dtype)
    _run(_multiply, ceil_div(len(x), tile.tokens), x, (out, len(x)), matrix, tile, card)
    return out


def prepare(matrix: Matrix, dtype: torch.dtype, card: Card) -> None:
    """Compile every variant that a product with these weights can need, by launching it on no tokens."""
    for tile in _tiles(matrix, dtype):
        for result in {dtype, torch.float32}:
            _launch(matrix.data.new_empty(0, matrix.in_features, dtype=dtype), matrix, result, tile, card)


def multiply(x: Tensor, matrix: Matrix, dtype: torch.dtype, card: Card) -> Tensor:
    def rows_loaded(tile: _Tile) -> int:
        """By the busiest processor. At these tiles, loading a row takes longer than multiplying it."""
        programs = ceil_div(matrix.out_features, tile.features) * ceil_div(len(x), tile.tokens)
        return ceil_div(programs, card.processors) * (tile.features + tile.tokens)

    return _launch(x, matrix, dtype, min(_tiles(matrix, x.dtype), key=rows_loaded), card)


def sort(choices: Tensor, count: int) -> Grouping:
    """The rows by bucket, and where each bucket starts and the last ends.

    Each matrix has a bucket, between one for the choices that are too low and one for those that are too high.
    """
    assert count + 2 < 2**15
    buckets, order = choices.flatten().clamp(-1, count).short().sort()  # short keys take a radix sort fewer passes
    edges = torch.arange(-1, count + 2, dtype=torch.int16, device=choices.device)
    return Grouping(choices, (order, torch.searchsorted(buckets, edges, out_int32=True)))


def _launch_groups(x: Tensor, group: Matrix, grouping: Grouping, tile: _Tile, card: Card) -> Tensor:
    (order, starts), count = grouping.order, len(group.data)
    assert len(starts) == count + 3
    out = x.new_empty(len(order), group.out_features)
    token_tiles = min(len(order), len(order) // tile.tokens + count + 2)  # the most that any choices can need
    own = out, order, starts, token_tiles, len(order) // max(len(x), 1), count, padded(count + 2)
    _run(_multiply_groups, token_tiles, x, own, group, tile, card)
    return out


def prepare_group(group: Matrix, dtype: torch.dtype, card: Card) -> None:
    x = group.data.new_empty(0, group.in_features, dtype=dtype)
    grouping = sort(x.new_empty(0, 1, dtype=torch.int64), len(group.data))
    for tile in _tiles(group, dtype):
        _launch_groups(x, group, grouping, tile, card)


def multiply_groups(x: Tensor, group: Matrix, grouping: Grouping, card: Card) -> Tensor:
    """The tile is the least that holds a matrix's even share of the rows, so that most matrices are read once."""
    assert len(x) in (grouping.choices.numel(), len(grouping.choices))
    tiles, share = _tiles(group, x.dtype), ceil_div(grouping.choices.numel(), len(group.data))
    return _launch_groups(x, group, grouping, next((t for t in reversed(tiles) if t.tokens >= share), tiles[0]), card)
