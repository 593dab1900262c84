"""Norms.

Layout: [tokens, features]. A program takes as many whole rows, or runs of a row, as fill a tile. Arithmetic is float32.

Reduction order: a tree over the features, which their number and the tile fix.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.elementwise import RowTile, program_rows, row_tile, type_name
from steadylm.kernels.cuda.language import ceil_div, padded
from steadylm.kernels.platform import GpuInfo


def _tile(kernel: str, shape: str, features: int, gpu: GpuInfo) -> RowTile:
    """The fallback gives each thread of a long row 16 features."""
    return row_tile(kernel, shape, features, gpu, warps=min(max(padded(features) // 512, 4), 16))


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
) -> None:
    """A row is one run of one token."""
    row, feature = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    token, within = row // RUNS, row % RUNS * SIZE + feature
    at, live = x + token * FEATURES + within, (token < tokens) & (feature < SIZE)
    values, gain = tl.load(at, live, 0.0).to(tl.float32), tl.load(weights + within, live, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)
    tl.debug_barrier()  # as above
    tl.store(at, values * scale[:, None] * gain, live)


def rms_norm(x: Tensor, weights: Tensor, eps: float, gpu: GpuInfo) -> None:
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
        num_warps=warps,
        enable_fp_fusion=False,
    )
