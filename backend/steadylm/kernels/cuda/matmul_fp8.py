"""FP8 weights on FP8 tensor cores: which matrices qualify, how activations are quantized, and torch's own matmul.

Layout: activations become E4M3 codes, [tokens, features], with a float32 scale for each token. The scale takes the
token's largest magnitude to 448. It never spans tokens, so an outlier or a NaN stays in its own row. A checkpoint's
static activation scales are not used.

Block-scaled weights get the same activations. DeepSeek's own kernels scale each 128 inputs of a token, which differs in
precision only for inputs under 1/28,672 of the token's largest. Such scales would have to be loaded and applied in
every step of the matmul's inner loop, which in this layout makes it 1.5 to 2.3 times as long.

`linear` has the Triton kernel that multiplies these. None of this has run on a GPU.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from steadylm.kernels.cuda.elementwise import patch_tile, type_name
from steadylm.kernels.cuda.language import INTERPRETED, ceil_div, to_fp8
from steadylm.kernels.interface import PackedMatrix
from steadylm.kernels.platform import GpuInfo

E4M3 = torch.float8_e4m3fn
_BLOCK = 128
"""The depth of the FP8 tiles. One step must have one scale, so a block's inputs must be a multiple of this."""
_ALIGNMENT = 16
"""Bytes. Rows of codes must start at multiples of this, for wide loads and for cuBLAS."""
_DECODE_TOKENS = 64
"""Up to this many, our kernel's narrow tiles and split-K should fill the GPU better than torch's tiles do."""
_E4M3_MAX = tl.constexpr(448.0)
_MIN_PEAK = tl.constexpr(1e-30)
"""Keeps the scale of a row of zeros, and its inverse, finite."""


class Fp8Activations(NamedTuple):
    codes: Tensor
    scales: Tensor
    """[tokens, 1], as `torch._scaled_mm` takes them."""


def qualifies(matrix: PackedMatrix) -> bool:
    """Whether the matrix is FP8, in a layout that FP8 tensor cores can take. Others are dequantized."""
    if not matrix.format or matrix.format.code_type != "e4m3" or matrix.exact or matrix.in_features % _ALIGNMENT:
        return False
    return matrix.group_scales is None or matrix.group_size % _BLOCK == 0


@triton.jit(do_not_specialize=["tokens"])
def _quantize_fp8(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes whole rows, in two passes. The first finds each row's peak, and the second reads the cache."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    first, has_token = token * FEATURES + column, token < tokens

    peaks = tl.full((ROWS, COLUMNS), _MIN_PEAK, tl.float32)
    for start in tl.static_range(0, FEATURES, COLUMNS):
        values = tl.load(x + first + start, has_token & (column < FEATURES - start), 0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(values))
    peak, limit = tl.max(peaks, 1)[:, None], tl.full((ROWS, 1), _E4M3_MAX, tl.float32)
    tl.store(scales + token, tl.div_rn(peak, limit), has_token)

    # A NaN keeps its own code. An infinity makes `inverse` 0, and so becomes a NaN. Either spoils its token's results.
    inverse = tl.div_rn(limit, peak)
    for start in tl.range(0, FEATURES, COLUMNS, num_stages=4):
        live = has_token & (column < FEATURES - start)
        values = tl.load(x + first + start, live, 0.0).to(tl.float32) * inverse
        if not INTERPRETED and cuda_capability_geq(9, 0):
            rounded = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
        else:  # the interpreter's own cast rounds ties away from zero and does not saturate
            rounded = to_fp8(values, tl.uint8)
        tl.store(codes + first + start, rounded, live)


def quantize(x: Tensor, gpu: GpuInfo) -> Fp8Activations:
    tokens, features = x.shape
    codes, scales = x.new_empty(tokens, features, dtype=torch.uint8), x.new_empty(tokens, 1, dtype=torch.float32)
    tile = patch_tile("fp8_quantize", f"{features} {type_name(x.dtype)}", features, gpu)
    _quantize_fp8[(ceil_div(tokens, tile.rows),)](
        x, codes, scales, tokens, features, tile.rows, tile.columns, num_warps=tile.warps, enable_fp_fusion=False
    )
    return Fp8Activations(codes.view(E4M3), scales)


def suits_scaled_mm(tokens: int, matrix: PackedMatrix, dtype: torch.dtype, gpu: GpuInfo) -> bool:
    """Whether `torch._scaled_mm` takes this dense matmul. Our kernel takes the rest.

    torch wants both of the matrix's sides to be multiples of 16. Its row-wise scaling is used on Hopper alone, where
    cuBLAS has it. Elsewhere torch has CUTLASS kernels, and before torch 2.12 Ada's ignores the current stream, so a
    graph would miss it. bfloat16 is the result type that all of those paths have long supported.
    torch's block scaling needs a recent cuBLAS, and a scale for each 128 inputs of a token.
    """
    return (
        tokens > _DECODE_TOKENS
        and gpu.capability == 90
        and dtype == torch.bfloat16
        and matrix.group_scales is None
        and matrix.out_features % _ALIGNMENT == 0
    )


def scaled_mm(x: Fp8Activations, matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """Without `use_fast_accum`, so that partial sums move to float32 as they do in our kernel."""
    assert matrix.scales is not None
    return torch._scaled_mm(x.codes, matrix.data.view(E4M3).T, x.scales, matrix.scales[None, :], out_dtype=dtype)
