"""Copies weights to the GPU, and loads and dequantizes tiles of them for a matmul.

Layout: as in a checkpoint, [out_features, in_features], with a first axis for the matrices of a group. Quantized
weights keep their codes and scales as `QuantizedWeight` has them, except that FP8's two kinds of scale are folded into
one.

A tile's codes are dequantized in registers and multiplied by their groups' scales. In 16 bits that is exact for NVFP4,
and for FP8 without groups, whose other scale is applied to the sums. Block-scaled FP8 is rounded once, to the
activations' dtype.
"""

import torch
import triton
import triton.language as tl

from steadylm.kernels.cuda.language import from_fp8
from steadylm.kernels.interface import PackedMatrix
from steadylm.kernels.weights import QuantizedWeight, Weight


def allocate(like: Weight, count: int, dtype: torch.dtype, device: torch.device) -> PackedMatrix:
    def empty_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(count, *tensor.shape, dtype=dtype or tensor.dtype, device=device)

    out_features, in_features = like.shape
    if not isinstance(like, QuantizedWeight):
        return PackedMatrix(empty_like(like, dtype), out_features, in_features)
    keeps_both = like.format.scale_type != "float32"  # row scales can be folded only into float32 group scales
    scales = empty_like(like.row_scales) if keeps_both or like.group_size >= in_features else None
    group_scales = empty_like(like.group_scales) if keeps_both or like.group_size < in_features else None
    return PackedMatrix(
        empty_like(like.codes), out_features, in_features, scales, group_scales, like.group_size, format=like.format
    )


def member(group: PackedMatrix, index: int) -> PackedMatrix:
    scales, group_scales = (None if each is None else each[index] for each in (group.scales, group.group_scales))
    return group._replace(data=group.data[index], scales=scales, group_scales=group_scales)


def write(matrix: PackedMatrix, weight: Weight, pin: bool) -> None:
    """On the steps' stream. A copy from pageable memory may make the host wait for that stream, and `pin` avoids this.

    torch's allocator of pinned memory does not reuse a buffer until the copy from it has ended.
    """
    if not isinstance(weight, QuantizedWeight):
        sources = [weight]
    elif weight.format.scale_type != "float32":
        sources = [weight.codes, weight.row_scales, weight.group_scales]
    else:
        sources = [weight.codes, weight.group_scales * weight.row_scales[:, None]]
    targets = (each for each in (matrix.data, matrix.scales, matrix.group_scales) if each is not None)
    for target, source in zip(targets, sources, strict=True):
        source = source.reshape(target.shape)
        if pin and source.is_cpu:
            source = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=True).copy_(source)
        target.copy_(source, non_blocking=True)


@triton.jit
def load_rows(
    matrix: tl.tensor,
    row: tl.tensor,
    has_row: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(
        matrix + row * width + column + start, has_row & (column < width - start) if RAGGED else has_row, 0.0
    )


@triton.jit
def _e2m1(pairs: tl.tensor) -> tl.tensor:
    """Moved under float16's exponent, whose bias is 14 more, each is its value over 2**14, subnormals included."""
    bits = pairs.to(tl.uint16)
    even, odd = (bits & 0x07) << 9 | (bits & 0x08) << 12, (bits & 0x70) << 5 | (bits & 0x80) << 8
    return tl.interleave(even, odd).to(tl.uint16).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def load_weights(
    weights: tl.tensor,
    group_scales: tl.tensor | None,
    feature: tl.tensor,
    has_feature: tl.tensor,
    in_features: tl.tensor,
    start: tl.tensor,
    dtype: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """[features, DEPTH] from depth `start`, and zeros where there is none. RUN divides both GROUP and DEPTH."""
    if group_scales is None:
        tile = from_fp8(load_rows(weights, feature, has_feature, in_features, start, DEPTH, RAGGED), dtype)
    else:
        run = start + tl.arange(0, DEPTH // RUN)[None, :] * RUN
        has_scale = has_feature & (run < in_features) if RAGGED else has_feature
        scales = tl.load(group_scales + feature * tl.cdiv(in_features, GROUP) + run // GROUP, has_scale, 0.0)
        if scales.dtype == tl.uint8:
            values = _e2m1(load_rows(weights, feature, has_feature, in_features // 2, start // 2, DEPTH // 2, RAGGED))
        else:
            values = load_rows(weights, feature, has_feature, in_features, start, DEPTH, RAGGED)
        runs = tl.reshape(from_fp8(values, tl.float32), (feature.shape[0], DEPTH // RUN, RUN))
        tile = tl.reshape(runs * from_fp8(scales, tl.float16)[:, :, None], values.shape).to(tl.float32).to(dtype)
    return tile
