"""The Triton matmuls: with one matrix, and with the matrix that each row chooses from a group.

Layout: `packing` has the weights'. A program makes one tile of the transposed result, [features, tokens]. Hopper's
and Blackwell's matrix instructions need 64 rows but only a few columns, so this way round one token and thousands use
the same instruction, and the tile can suit the batch. In a grouped matmul, a tile's tokens all chose the same matrix.
With parallel splits, the programs write a float32 workspace, [rows, splits, out_features].

Reduction order: `matmul_plan` cuts `in_features` into splits, by the matrix and the GPU alone. Within a split, one
float32 accumulator for each element runs over the inputs, rising. It is multiplied by the output feature's scale, if
there is one. The splits are then added to zero, rising. A small batch does that in a second kernel and a large one in
registers, with the same bits. So the result is batch-invariant. In deterministic mode, it is also the same in any shard
of the output features, and in a group of any size.

FP8 tensor cores are the exception, and deterministic mode does not use them. They sum in fewer bits, so each step's
product starts from zero, takes its block's scale, and is added to a float32 accumulator. That leaves no registers for a
third accumulator, so a large batch ignores the splits. The token's scale comes last.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.elementwise import patch_tile, type_name
from steadylm.kernels.cuda.language import async_dot, ceil_div, dot, padded
from steadylm.kernels.cuda.matmul_fp8 import E4M3, Fp8Activations
from steadylm.kernels.cuda.matmul_plan import MatmulPlan, MatmulTile
from steadylm.kernels.cuda.packing import load_rows, load_weights
from steadylm.kernels.interface import Grouping, PackedMatrix
from steadylm.kernels.platform import GpuInfo

Activations = Tensor | Fp8Activations

_GROUP_M = tl.constexpr(8)
"""Tiles of tokens that go through the weights together, so that both stay in the L2 cache."""


@triton.jit
def _sums(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    row: tl.tensor,
    has_row: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor | None,
    group_scales: tl.tensor | None,
    zero_points: tl.tensor | None,
    feature: tl.tensor,
    has_feature: tl.tensor,
    in_features: tl.tensor,
    end: tl.tensor,
    split_steps: tl.tensor,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    FOLD: tl.constexpr,
    STAGES: tl.constexpr,
    MAY_BE_EMPTY: tl.constexpr,
) -> tl.tensor:
    """One tile, over the inputs before `end`. `row` is [1, tokens], of `x`, and `feature` is [features, 1].

    A split is `split_steps` steps of DEPTH inputs. With FOLD the program adds up all of the splits. Without, it takes
    the one that the grid's second axis names. Triton prefetches only a `dot`'s operands, unless the loop itself is
    given STAGES. The scales of FP8 blocks need that.
    """
    split_size = split_steps * DEPTH
    first = 0 if FOLD else tl.program_id(1) * split_size
    split_end = tl.minimum(first + split_size, end)
    depth = tl.arange(0, DEPTH)[:, None]
    inputs = x + row * in_features + depth
    zeros = tl.zeros((feature.shape[0], row.shape[1]), tl.float32)
    sums, total = zeros, zeros
    if FOLD and scales is not None:
        scale = tl.load(scales + feature, has_feature, 0.0)

    if not FOLD and not MAY_BE_EMPTY:
        tl.assume(first < split_end)  # a path around the loop would make ptxas wait after every wgmma

    # One loop runs through all of the splits, so that the loads stay pipelined across their edges.
    for start in tl.range(first, end if FOLD else split_end, DEPTH, num_stages=STAGES):
        right = tl.load(inputs + start, has_row & (depth < in_features - start) if RAGGED else has_row, 0.0)
        if x_scales is not None:
            step = dot(load_rows(weights, feature, has_feature, in_features, start, DEPTH, RAGGED), right, zeros)
            if group_scales is not None:
                step *= tl.load(group_scales + feature * tl.cdiv(in_features, GROUP) + start // GROUP, has_feature, 0.0)
            sums += step
        else:
            left = load_weights(
                weights, group_scales, zero_points, feature, has_feature, in_features, start, right.dtype,
                CODES, GROUP, RUN, DEPTH, RAGGED,
            )  # fmt: skip
            sums = async_dot(left, right, sums) if CODES is None else dot(left, right, sums)
        if FOLD:  # noqa: SIM102 (this test is made when compiling, and the next when running)
            if start + DEPTH >= split_end:
                total += sums if scales is None else sums * scale
                sums, split_end = zeros, tl.minimum(split_end + split_size, end)

    if FOLD:
        sums = total
    elif scales is not None:
        sums *= tl.load(scales + feature, has_feature, 0.0)
    if x_scales is not None:  # a row that chose no matrix gets zeros, even if its scale is not finite
        sums *= tl.where(end > 0, tl.load(x_scales + row, has_row, 0.0), 0.0)
    return sums


@triton.jit
def _place(token_tiles: tl.tensor, out_features: tl.tensor, FEATURES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's tile of tokens and its tile of features."""
    per_group = _GROUP_M * tl.cdiv(out_features, FEATURES)
    group, within = tl.program_id(0) // per_group, tl.program_id(0) % per_group
    height = tl.minimum(token_tiles - group * _GROUP_M, _GROUP_M)
    token_tile = group * _GROUP_M + within % height
    return token_tile, (within // height * FEATURES + tl.arange(0, FEATURES)).to(tl.int64)[:, None]


@triton.jit
def _result_rows(out: tl.tensor, row: tl.tensor, out_features: tl.tensor) -> tl.tensor:
    """Addresses in the workspace. Without parallel splits, the result is a workspace of one split."""
    return out + (row * tl.num_programs(1) + tl.program_id(1)) * out_features


@triton.jit(do_not_specialize=["tokens", "split_steps"])
def _matmul(
    tokens: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    out: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor | None,
    group_scales: tl.tensor | None,
    zero_points: tl.tensor | None,
    out_features: tl.tensor,
    in_features: tl.tensor,
    split_steps: tl.tensor,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    FEATURES: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    FOLD: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, feature = _place(tl.cdiv(tokens, TOKENS), out_features, FEATURES)
    token = (tile * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    has_token, has_feature = token < tokens, feature < out_features
    sums = _sums(
        x, x_scales, token, has_token, weights, scales, group_scales, zero_points, feature, has_feature,
        in_features, in_features, split_steps, CODES, GROUP, RUN, DEPTH, RAGGED, FOLD, STAGES, MAY_BE_EMPTY=False,
    )  # fmt: skip
    tl.store(_result_rows(out, token, out_features) + feature, sums, has_feature & has_token)


@triton.jit(do_not_specialize=["token_tiles", "repeats", "count", "split_steps"])
def _grouped_matmul(
    order: tl.tensor,
    starts: tl.tensor,
    token_tiles: tl.tensor,
    repeats: tl.tensor,
    count: tl.tensor,
    BUCKETS: tl.constexpr,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    out: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor | None,
    group_scales: tl.tensor | None,
    zero_points: tl.tensor | None,
    out_features: tl.tensor,
    in_features: tl.tensor,
    split_steps: tl.tensor,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    FEATURES: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    FOLD: tl.constexpr,
    STAGES: tl.constexpr,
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
    has_row, has_feature = place[None, :] < tl.load(starts + bucket + 1), feature < out_features
    row, chosen = tl.load(order + place[None, :], has_row, 0), (bucket > 0) & (bucket <= count)
    own, has_own = (bucket - 1).to(tl.int64) * out_features + feature, feature < tl.where(chosen, out_features, 0)
    sums = _sums(
        x, x_scales, row // repeats, has_row, weights, scales, group_scales, zero_points, own, has_own,
        in_features, tl.where(chosen, in_features, 0), split_steps, CODES, GROUP, RUN, DEPTH, RAGGED, FOLD, STAGES,
        MAY_BE_EMPTY=True,
    )  # fmt: skip
    tl.store(_result_rows(out, row, out_features) + feature, sums, has_feature & has_row)


@triton.jit(do_not_specialize=["rows"])
def _add_splits(
    workspace: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    out_features: tl.tensor,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    feature = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (feature < out_features)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(workspace + (row * SPLITS + split) * out_features + feature, live, 0.0)
    tl.store(out + row * out_features + feature, total, live)


def _launch(
    kernel: Any,
    leading: tuple[Any, ...],
    token_tiles: int,
    x: Activations,
    matrix: PackedMatrix,
    out: Tensor,
    plan: MatmulPlan,
    tile: MatmulTile,
    gpu: GpuInfo,
) -> None:
    """Fill `out`. `leading` is the kernel's arguments before `x`."""
    rows, out_features, in_features = out.shape[0], matrix.out_features, matrix.in_features
    if isinstance(x, Fp8Activations):
        inputs, x_scales, weights = x.codes, x.scales, matrix.data.view(E4M3)
    else:
        inputs, x_scales, weights = x, None, matrix.data
    fp8 = x_scales is not None
    fold = plan.splits > 1 and not tile.parallel_splits and not fp8
    split_size = plan.split_size if fold or tile.parallel_splits else in_features
    target = out.new_empty(rows, plan.splits, out_features, dtype=torch.float32) if tile.parallel_splits else out
    codes = matrix.format.code_type if matrix.format else None
    group = 0 if matrix.group_scales is None else matrix.group_size

    kernel[token_tiles * ceil_div(out_features, tile.features), plan.splits if tile.parallel_splits else 1](
        *(*leading, inputs, x_scales, target, weights, matrix.scales, matrix.group_scales, matrix.zero_points),
        *(out_features, in_features, ceil_div(split_size, tile.depth)),
        *(codes, group, math.gcd(group, tile.depth), tile.features, tile.tokens, tile.depth),
        RAGGED=in_features % tile.depth != 0,
        FOLD=fold,
        STAGES=tile.stages if fp8 else None,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=fp8,
    )
    if tile.parallel_splits:
        patch = patch_tile("split_k_sum", f"{plan.splits}x{out_features} {type_name(out.dtype)}", out_features, gpu)
        _add_splits[ceil_div(rows, patch.rows), ceil_div(out_features, patch.columns)](
            *(target, out, rows, out_features, plan.splits, patch.rows, patch.columns),
            num_warps=patch.warps,
            enable_fp_fusion=False,
        )


def _tokens(x: Activations) -> int:
    return (x.codes if isinstance(x, Fp8Activations) else x).shape[0]


def matmul(
    x: Activations, matrix: PackedMatrix, dtype: torch.dtype, plan: MatmulPlan, tile: MatmulTile, gpu: GpuInfo
) -> Tensor:
    """Computes `x @ matrix.T`, with a result of `dtype`."""
    tokens = _tokens(x)
    out = matrix.data.new_empty(tokens, matrix.out_features, dtype=dtype)
    _launch(_matmul, (tokens,), ceil_div(tokens, tile.tokens), x, matrix, out, plan, tile, gpu)
    return out


def sort(choices: Tensor, count: int) -> Grouping:
    """The rows by bucket, and where each bucket starts and the last ends.

    Each matrix has a bucket, between one for the choices that are too low and one for those that are too high.
    """
    assert count + 2 < 2**15
    buckets, order = choices.flatten().clamp(-1, count).short().sort()  # short keys take a radix sort fewer passes
    edges = torch.arange(-1, count + 2, dtype=torch.int16, device=choices.device)
    return Grouping(choices, (order, torch.searchsorted(buckets, edges, out_int32=True)))


def grouped_matmul(
    x: Activations,
    group: PackedMatrix,
    grouping: Grouping,
    dtype: torch.dtype,
    plan: MatmulPlan,
    tile: MatmulTile,
    gpu: GpuInfo,
) -> Tensor:
    """The MoE and LoRA matmul. `x` has a row for each token, or for each choice. The result has `dtype`."""
    (order, starts), count, tokens = grouping.order, plan.num_matrices, _tokens(x)
    rows = order.shape[0]
    assert len(starts) == count + 3
    assert tokens in (rows, len(grouping.choices))
    out = group.data.new_empty(rows, group.out_features, dtype=dtype)
    token_tiles = min(rows, rows // tile.tokens + count + 2)  # the most that any choices can need
    leading = order, starts, token_tiles, rows // max(tokens, 1), count, padded(count + 2)
    _launch(_grouped_matmul, leading, token_tiles, x, group, out, plan, tile, gpu)
    return out
