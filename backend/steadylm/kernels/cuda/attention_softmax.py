"""The online softmax of the attention kernels: each row's weighted sums, its peak score and its total weight.

Layout: scores are base-2 logarithms. The workspace is float32 [partials, query_heads, padded size + 4]: a split's
weighted sums, then its peak and its total weight.

Reduction order: `merge` folds the splits of a token whose context was cut one by one, rising. A sink joins the
total weight after all splits.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.attention_plan import FIELDS, Planner, filling
from steadylm.kernels.cuda.elementwise import type_name
from steadylm.kernels.cuda.language import INTERPRETED, ceil_div, dot

_LOG2_E = tl.constexpr(math.log2(math.e))


class _MergeTile(NamedTuple):
    heads: int
    warps: int
    stages: int


_MERGE_TILES = _MergeTile(4, 4, 4), _MergeTile(1, 1, 4), _MergeTile(2, 2, 4), _MergeTile(4, 4, 8), _MergeTile(8, 8, 4)


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The initial sums, peak and total weight.

    The peak is finite, so that two such peaks differ by 0 and not by NaN.
    """
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.full((ROWS,), -1e38, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def fold(
    sums: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    more_sums: tl.tensor,
    more_peak: tl.tensor,
    more_total: tl.tensor,
) -> tuple[tl.tensor, ...]:
    top = tl.maximum(peak, more_peak)
    old, new = tl.exp2(peak - top), tl.exp2(more_peak - top)
    return sums * old[:, None] + more_sums * new[:, None], top, total * old + more_total * new


@triton.jit
def is_nonfinite(tile: tl.tensor) -> tl.tensor:
    """Whether each row has a NaN or an infinity."""
    return tl.max(tl.where(tl.abs(tile.to(tl.float32)) < float("inf"), 0, 1), 1) > 0


@triton.jit
def warp_uniform(bound: tl.tensor) -> tl.tensor:
    """The same int32 scalar, in a form that ptxas knows to be equal in all of a warp's threads.

    ptxas cannot tell that of a reduction's result. A loop with such a bound may not use the uniform registers, so its
    `wgmma` descriptors take ordinary registers, and spill.
    """
    if not INTERPRETED:
        broadcast: tl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        bound = tl.inline_asm_elementwise(broadcast, "=r,r", [bound], tl.int32, is_pure=False, pack=1)
    return bound


@triton.jit
def add_sinks(
    total: tl.tensor, peak: tl.tensor, sinks: tl.tensor | None, head: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """The total weight of a finished softmax, with that of each row's sink if the layer has sinks."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head, live, 0.0) * _LOG2_E - peak)
    return total


@triton.jit
def finish(sums: tl.tensor, total: tl.tensor, poisoned: tl.tensor) -> tl.tensor:
    out = sums / total[:, None]
    return tl.where((poisoned | is_nonfinite(out))[:, None], float("nan"), out)


@triton.jit
def update_softmax(
    sums: tl.tensor, peak: tl.tensor, total: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, ...]:
    top = tl.maximum(peak, tl.max(scores, 1))
    decay, weights = tl.exp2(peak - top), tl.exp2(scores - top[:, None])
    sums = dot(weights.to(values.dtype), values, sums * decay[:, None])
    return sums, top, total * decay + tl.sum(weights, 1)


@triton.jit
def store_partial(
    sums: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    poisoned: tl.tensor,
    workspace: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
) -> None:
    """Stores one split's partial result for `merge`. A poisoned row's total is NaN, which spoils its merged result."""
    WIDTH: tl.constexpr = sums.shape[1]
    target = workspace + row * (WIDTH + 4)
    tl.store(target[:, None] + tl.arange(0, WIDTH)[None, :], sums, live[:, None])
    tl.store(target + WIDTH, peak, live)
    tl.store(target + WIDTH + 1, tl.where(poisoned, float("nan"), total), live)


@triton.jit
def _merge(
    cuts: tl.tensor,
    workspace: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    for cut in range(tl.program_id(1), tl.load(cuts), tl.num_programs(1)):
        record = cuts + (1 + cut) * FIELDS
        token, first, splits = tl.load(record).to(tl.int64), tl.load(record + 1).to(tl.int64), tl.load(record + 2)
        head, feature = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
        live = head < QUERY_HEADS
        sums, peak, total = empty_softmax(ROWS, WIDTH)
        for split in tl.range(splits, num_stages=STAGES):
            source = workspace + ((first + split) * QUERY_HEADS + head) * (WIDTH + 4)
            more_sums = tl.load(source[:, None] + feature, live[:, None], 0.0)
            more_peak, more_total = tl.load(source + WIDTH, live, 0.0), tl.load(source + WIDTH + 1, live, 1.0)
            sums, peak, total = fold(sums, peak, total, more_sums, more_peak, more_total)
        target = out + ((token * QUERY_HEADS + head) * SIZE)[:, None] + feature
        tl.store(
            target, finish(sums, add_sinks(total, peak, sinks, head, live), ~live), live[:, None] & (feature < SIZE)
        )


def partial_bytes(heads: int, width: int) -> int:
    return heads * (width + 4) * torch.float32.itemsize


def new_workspace(like: Tensor, partials: int, heads: int, width: int) -> Tensor:
    return like.new_empty(partials, heads, width + 4, dtype=torch.float32)


def merge(
    cuts: Tensor, workspace: Tensor, out: Tensor, size: int, planner: Planner, sinks: Tensor | None = None
) -> None:
    """Writes the results of the tokens whose context was cut. The tile changes no bit."""
    (_, heads, width), gpu = workspace.shape, planner.gpu
    shape = f"{heads}x{size} {type_name(out.dtype)}"
    default = _MergeTile(4, 4 if size > 64 else 2, 4)  # each thread needs four features for a 16-byte load
    tile = gpu.tiles.choose("attention_merge", shape, None, default, lambda: _MERGE_TILES)
    head_tiles = ceil_div(heads, tile.heads)
    _merge[head_tiles, min(len(cuts) - 1, filling(gpu, head_tiles))](
        *(cuts, workspace, sinks, out, heads, size, width - 4, tile.heads, tile.stages),
        num_warps=tile.warps,
        enable_fp_fusion=False,
    )
