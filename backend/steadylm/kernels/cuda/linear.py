"""The batch-invariant matrix product.

Layout: weights are [out_features, in_features], as in a checkpoint. A program makes one tile of the transposed
result, [features, tokens]. Hopper's and Blackwell's matrix instructions need 64 rows but only a few columns, so this
way round one token and thousands use the same instruction, and the tile can suit the batch.

Reduction order: one float32 accumulator for each element runs over `in_features`, rising. The depth is never split
between programs, so a small batch keeps the memory busy with narrow tiles and a deep pipeline instead.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.language import Card, ceil_div, dot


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
_FLOAT32_TILES = (_Tile(64, 32, 32, warps=4, stages=3),)
_BAND = tl.constexpr(8)
"""Tiles of tokens that go through the weights together, so that both stay in the L2 cache."""


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    FEATURES: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    per_band = _BAND * tl.cdiv(out_features, FEATURES)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - band * _BAND, _BAND)
    token = ((band * _BAND + within % height) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    feature = (within // height * FEATURES + tl.arange(0, FEATURES)).to(tl.int64)[:, None]
    depth = tl.arange(0, DEPTH)

    left, right = weights + feature * in_features + depth[None, :], x + token * in_features + depth[:, None]
    sums = tl.zeros((FEATURES, TOKENS), tl.float32)
    for start in range(0, in_features, DEPTH):
        has_left, has_right = feature < out_features, token < tokens
        if RAGGED:
            has_left &= depth[None, :] < in_features - start
            has_right &= depth[:, None] < in_features - start
        sums = dot(tl.load(left + start, has_left, 0.0), tl.load(right + start, has_right, 0.0), sums)
    tl.store(out + token * out_features + feature, sums, (feature < out_features) & (token < tokens))


def _tiles(dtype: torch.dtype) -> tuple[_Tile, ...]:
    return _FLOAT32_TILES if dtype == torch.float32 else _TILES


def _programs(tile: _Tile, tokens: int, out_features: int) -> int:
    return ceil_div(out_features, tile.features) * ceil_div(tokens, tile.tokens)


def _launch(x: Tensor, weights: Tensor, dtype: torch.dtype, tile: _Tile, card: Card) -> Tensor:
    tokens, (out_features, in_features) = len(x), weights.shape
    out = x.new_empty(tokens, out_features, dtype=dtype)
    stage_bytes = (tile.features + tile.tokens) * tile.depth * x.itemsize
    _multiply[(_programs(tile, tokens, out_features),)](
        *(x, weights, out, tokens, out_features, in_features),
        *(tile.features, tile.tokens, tile.depth, in_features % tile.depth != 0),
        num_warps=tile.warps,
        num_stages=min(tile.stages, card.shared_bytes // stage_bytes),
        enable_fp_fusion=False,
    )
    return out


def prepare(weights: Tensor, card: Card) -> None:
    """Compile every variant that a product with these weights can need, by launching it on no tokens."""
    for tile in _tiles(weights.dtype):
        for dtype in {weights.dtype, torch.float32}:
            _launch(weights.new_empty(0, weights.shape[1]), weights, dtype, tile, card)


def multiply(x: Tensor, weights: Tensor, dtype: torch.dtype, card: Card) -> Tensor:
    tokens, out_features = len(x), len(weights)

    def rows_loaded(tile: _Tile) -> int:
        """By the busiest processor. At these tiles, loading a row takes longer than multiplying it."""
        return ceil_div(_programs(tile, tokens, out_features), card.processors) * (tile.features + tile.tokens)

    return _launch(x, weights, dtype, min(_tiles(x.dtype), key=rows_loaded), card)
