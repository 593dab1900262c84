"""Norms.

Layout: [tokens, features]. A program takes as many whole rows, or runs of a row, as fill a tile. Arithmetic is float32.

Reduction order: a tree over the features, which their number and the tile fix. In deterministic mode, the norms of
heads and of groups sum pairwise instead, so that a head has the same bits in any rank's shard.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.elementwise import TILE, RowTile, program_rows, row_tile, type_name
from steadylm.kernels.cuda.language import ceil_div, padded, row_sums
from steadylm.kernels.platform import GpuInfo


def _warps(features: int) -> int:
    """Gives each thread of a long row 16 features."""
    return min(max(padded(features) // 512, 4), 16)


def _tile(kernel: str, shape: str, features: int, gpu: GpuInfo) -> RowTile:
    return row_tile(kernel, shape, features, gpu, _warps(features))


@triton.jit(do_not_specialize=["tokens"])
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With a bias it is a layer norm, and without one an RMS norm."""
    token, feature = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    at, live = token * FEATURES + feature, (token < tokens) & (feature < FEATURES)
    total = tl.load(residual + at, live, 0.0) + tl.load(x + at, live, 0.0).to(tl.float32)
    gain = tl.load(weight + feature, feature < FEATURES, 0.0)
    values = total
    if bias is not None:
        values = tl.where(live, total - tl.sum(total, 1)[:, None] / FEATURES, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1) / FEATURES + eps)[:, None] * gain
    if bias is not None:
        values += tl.load(bias + feature, feature < FEATURES, 0.0)
    tl.debug_barrier()  # several threads may read an element that one of them overwrites
    tl.store(residual + at, total, live)
    tl.store(out + at, values, live)


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, gpu: GpuInfo
) -> Tensor:
    (tokens, features), out = x.shape, torch.empty_like(x)
    shape = f"{features} {type_name(x.dtype)} {'rms' if bias is None else 'layer'}"
    rows, warps = _tile("add_norm", shape, features, gpu)
    _add_norm[(ceil_div(tokens, rows),)](
        x,
        residual,
        weight,
        bias,
        out,
        tokens,
        float(eps),
        features,
        rows,
        padded(features),
        num_warps=warps,
        enable_fp_fusion=False,
    )
    return out


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, gpu: GpuInfo) -> Tensor:
    return add_layer_norm(x, residual, weight, None, eps, gpu)


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm(
    x: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    FEATURES: tl.constexpr,
    RUNS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRWISE: tl.constexpr,
) -> None:
    """A row is one run of one token."""
    row, feature = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    token, within = row // RUNS, row % RUNS * SIZE + feature
    at, live = x + token * FEATURES + within, (token < tokens) & (feature < SIZE)
    values, gain = tl.load(at, live, 0.0).to(tl.float32), tl.load(weights + within, live, 0.0)
    scale = tl.rsqrt(row_sums(values * values, PAIRWISE) / SIZE + eps)
    tl.debug_barrier()  # as above
    tl.store(at, values * scale * gain, live)


def rms_norm(x: Tensor, weights: Tensor, eps: float, gpu: GpuInfo, deterministic: bool) -> None:
    (tokens, features), (runs, size) = x.shape, weights.shape
    rows, warps = _tile("rms_norm", f"{runs}x{size} {type_name(x.dtype)}", size, gpu)
    _rms_norm[(ceil_div(tokens * runs, rows),)](
        x,
        weights,
        tokens,
        float(eps),
        features,
        runs,
        size,
        rows,
        padded(size),
        deterministic,
        num_warps=warps,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["tokens"])
def _gated_rms_norm(
    x: tl.tensor,
    gates: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    NORM_BEFORE_GATE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRWISE: tl.constexpr,
) -> None:
    """A row is one group of one token."""
    row, feature = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    token, within = row // GROUPS, row % GROUPS * SIZE + feature
    live = (token < tokens) & (feature < SIZE)
    values = tl.load(x + token * X_STRIDE + within, live, 0.0).to(tl.float32)
    gate = tl.load(gates + token * GATE_STRIDE + within, live, 0.0).to(tl.float32)
    gate = gate / (1 + tl.exp(-gate))
    if not NORM_BEFORE_GATE:
        values *= gate
    scale = tl.rsqrt(row_sums(values * values, PAIRWISE) / SIZE + eps)
    values = values * scale * tl.load(weights + within, live, 0.0)
    if NORM_BEFORE_GATE:
        values *= gate
    tl.store(out + row * SIZE + feature, values, live)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weights: Tensor, eps: float, norm_before_gate: bool, deterministic: bool
) -> Tensor:
    tokens, (groups, size), out = len(x), weights.shape, x.new_empty(x.shape)
    rows = ceil_div(TILE, padded(size))
    _gated_rms_norm[(ceil_div(tokens * groups, rows),)](
        x,
        gate,
        weights,
        out,
        tokens,
        float(eps),
        norm_before_gate,
        x.stride(0),
        gate.stride(0),
        groups,
        size,
        rows,
        padded(size),
        deterministic,
        num_warps=_warps(size),
        enable_fp_fusion=False,
    )
    return out
