"""The MoE router, which chooses each token's experts, and the weighted sum of the experts' outputs.

Layout: a program routes a few tokens, with their experts as [groups, experts of a group]. Arithmetic is float32.

Reduction order: the softmax is a tree over the experts, fixed by their number and the tile. Other sums follow the order
of the choices.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.elementwise import TILE, RowTile, patch_tile, program_rows, type_name
from steadylm.kernels.cuda.language import ceil_div, padded
from steadylm.kernels.interface import MoERouting
from steadylm.kernels.platform import GpuInfo

_CLOSED = tl.constexpr(torch.finfo(torch.float32).min / 4)
"""The score of an expert that may not be chosen, and of NaN. Only chosen experts and padding score lower."""
_GONE = tl.constexpr(float("-inf"))


@triton.jit
def _first_best(merits: tl.tensor, indices: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    best = tl.max(merits, AXIS, keep_dims=True)
    return tl.min(tl.where(merits == best, indices, 2**30), AXIS, keep_dims=True)


@triton.jit
def _in_open_groups(merits: tl.tensor, OPEN: tl.constexpr) -> tl.tensor:
    """Group-limited routing. Takes [tokens, groups, experts], and masks the experts outside the best groups."""
    member, group = tl.arange(0, merits.shape[2])[None, None, :], tl.arange(0, merits.shape[1])[None, :, None]
    second = tl.max(tl.where(member == _first_best(merits, member, 2), _GONE, merits), 2, keep_dims=True)
    left = tl.max(merits, 2, keep_dims=True) + tl.where(second == _GONE, 0.0, second)
    for _ in tl.static_range(OPEN):
        left = tl.where(group == _first_best(left, group, 1), _GONE, left)
    return tl.where(left == _GONE, merits, tl.minimum(merits, _CLOSED))


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor,
    correction_bias: tl.tensor | None,
    chosen: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    PER_TOKEN: tl.constexpr,
    NORMALISE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    OPEN: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_CHOICES: tl.constexpr,
) -> None:
    token, column = program_rows(ROWS), tl.arange(0, PADDED_GROUPS * PADDED_SIZE)[None, :]
    expert = column // PADDED_SIZE * SIZE + column % PADDED_SIZE
    there = (column // PADDED_SIZE < GROUPS) & (column % PADDED_SIZE < SIZE)
    x = tl.where(there, tl.load(logits + token * (GROUPS * SIZE) + expert, there & (token < tokens), 0.0), _GONE)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    merits = scores
    if correction_bias is not None:
        merits = scores + tl.load(correction_bias + expert, there, 0.0)
    merits = tl.where(there, tl.where(merits > _CLOSED, merits, _CLOSED), _GONE)
    if OPEN < GROUPS:
        merits = tl.reshape(_in_open_groups(tl.reshape(merits, (ROWS, PADDED_GROUPS, PADDED_SIZE)), OPEN), x.shape)

    choice = tl.arange(0, PADDED_CHOICES)[None, :]
    experts, own = tl.zeros((ROWS, PADDED_CHOICES), tl.int64), tl.zeros((ROWS, PADDED_CHOICES), tl.float32)
    for turn in tl.static_range(PER_TOKEN):
        best = _first_best(merits, column, 1)
        experts = tl.where(choice == turn, best // PADDED_SIZE * SIZE + best % PADDED_SIZE, experts)
        own = tl.where(choice == turn, tl.sum(tl.where(column == best, scores, 0.0), 1, keep_dims=True), own)
        merits = tl.where(column == best, _GONE, merits)
    if NORMALISE:
        own /= tl.sum(own, 1, keep_dims=True) + 1e-20
    at, live = token * PER_TOKEN + choice, (token < tokens) & (choice < PER_TOKEN)
    tl.store(chosen + at, experts, live)
    tl.store(shares + at, own * scale, live)


def _router_tiles() -> list[RowTile]:
    """A token's reductions need no shared memory if one warp holds all of its experts."""
    return [RowTile(rows, warps) for rows in (1, 2, 4, 8) for warps in (1, 2, 4)]


def route(logits: Tensor, correction_bias: Tensor | None, routing: MoERouting, gpu: GpuInfo) -> tuple[Tensor, Tensor]:
    (tokens, count), (per_token, normalise, scale, sigmoid, groups, open_groups) = logits.shape, routing
    chosen, shares = logits.new_empty(tokens, per_token, dtype=torch.int64), logits.new_empty(tokens, per_token)
    rules = per_token, normalise, sigmoid, groups, open_groups, count // groups
    sides = [padded(each) for each in (groups, count // groups, per_token)]
    shape = f"{groups}x{count // groups} top-{per_token} {'sigmoid' if sigmoid else 'softmax'}"
    fallback = RowTile(min(ceil_div(TILE // 2, sides[0] * sides[1]), 16), warps=4)
    rows, warps = gpu.tiles.choose("moe_router", shape, None, fallback, _router_tiles)
    _route[(ceil_div(tokens, rows),)](
        *(logits, correction_bias, chosen, shares, tokens, float(scale), *rules, rows, *sides),
        num_warps=warps,
        enable_fp_fusion=False,
    )
    return chosen, shares


@triton.jit(do_not_specialize=["tokens"])
def _combine(
    x: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    CHOICES: tl.constexpr,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, feature = program_rows(ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, total = (token < tokens) & (feature < FEATURES), tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(CHOICES):
        row = token * CHOICES + choice
        total += tl.load(x + row * FEATURES + feature, live, 0.0).to(tl.float32) * tl.load(
            shares + row, token < tokens, 0.0
        )
    tl.store(out + token * FEATURES + feature, total, live)


def combine(x: Tensor, shares: Tensor, gpu: GpuInfo) -> Tensor:
    (tokens, choices), features = shares.shape, x.shape[1]
    out = x.new_empty(tokens, features)
    rows, columns, warps = patch_tile("moe_combine", f"{choices}x{features} {type_name(x.dtype)}", features, gpu)
    grid = ceil_div(tokens, rows), ceil_div(features, columns)
    _combine[grid](x, shares, out, tokens, choices, features, rows, columns, num_warps=warps, enable_fp_fusion=False)
    return out
