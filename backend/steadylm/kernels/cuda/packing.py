"""Copies weights to the GPU, and loads and dequantizes tiles of them for a matmul.

Layout: as in a checkpoint, [out_features, in_features], with a first axis for the matrices of a group. Quantized
weights keep their codes as `QuantizedWeight` has them.

| Format | Times each code, in registers | Times the sums | A tile in 16 bits |
|---|---|---|---|
| int8, and FP8 without groups | | Both scales, folded into one | Is exact |
| NVFP4 | The group's scale | The row's scale | Is exact |
| MXFP4 | The group's scale | The row's scale | Is exact, within float16's range |
| FP8 in groups | Both scales, folded into one | | Is rounded once |
| int4 | The group's scale, after its zero point is subtracted | | Is rounded once |
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.language import from_fp8
from steadylm.kernels.interface import PackedMatrix
from steadylm.kernels.weights import Weight

_OFFSET = tl.constexpr(2.0**23)
"""A float32 of this size has its last place at 1."""


def _packed_view(weight: Weight) -> PackedMatrix:
    """The weight as the matmul reads it, but on its own device and with any strides."""
    if isinstance(weight, Tensor):
        return PackedMatrix(weight, *weight.shape)
    matrix = PackedMatrix(weight.codes, *weight.shape, group_size=weight.group_size, format=weight.format)
    if weight.format.code_type == "uint4":
        return matrix._replace(
            group_scales=weight.group_scales, zero_points=weight.zero_points, input_scales=weight.input_scales
        )
    if weight.format.scale_type != "float32":  # row scales can be folded only into float32 group scales
        return matrix._replace(scales=weight.row_scales, group_scales=weight.group_scales)
    folded = weight.group_scales * weight.row_scales[:, None]
    if weight.group_size < matrix.in_features:
        return matrix._replace(group_scales=folded)
    return matrix._replace(scales=folded.flatten())


def _map_tensors(function: Callable[[Tensor], Tensor], matrix: PackedMatrix) -> PackedMatrix:
    return PackedMatrix._make(function(field) if isinstance(field, Tensor) else field for field in matrix)


def allocate(like: Weight, count: int, dtype: torch.dtype, device: torch.device) -> PackedMatrix:
    """`dtype` is for a weight that is not quantized."""

    def empty_stack(tensor: Tensor) -> Tensor:
        return torch.empty(count, *tensor.shape, dtype=dtype if tensor is like else tensor.dtype, device=device)

    return _map_tensors(empty_stack, _packed_view(like))


def member(group: PackedMatrix, index: int) -> PackedMatrix:
    return _map_tensors(lambda stack: stack[index], group)


def write(matrix: PackedMatrix, weight: Weight, pin: bool) -> None:
    """On the steps' stream. A copy from pageable memory may make the host wait for that stream, and `pin` avoids this.

    torch's allocator of pinned memory does not reuse a buffer until the copy from it has ended.
    """
    for target, source in zip(matrix, _packed_view(weight), strict=True):
        if isinstance(target, Tensor) and isinstance(source, Tensor):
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
def _e8m0(exponents: tl.tensor) -> tl.tensor:
    return (exponents.to(tl.uint8, bitcast=True).to(tl.uint32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _plus_offset(integers: tl.tensor) -> tl.tensor:
    """`_OFFSET` plus each byte, as float32. A GPU sets these bits several times as fast as it converts an integer."""
    return (integers.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def load_weights(
    weights: tl.tensor,
    group_scales: tl.tensor | None,
    zero_points: tl.tensor | None,
    feature: tl.tensor,
    has_feature: tl.tensor,
    in_features: tl.tensor,
    start: tl.tensor,
    dtype: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """[features, DEPTH] from depth `start`. Past a row's end, the codes are zeros.

    CODES is the format's `code_type`, or None for plain weights. RUN divides both GROUP and DEPTH.
    """
    if CODES == "e2m1" or CODES == "uint4":
        stored = load_rows(weights, feature, has_feature, in_features // 2, start // 2, DEPTH // 2, RAGGED)
    else:
        stored = load_rows(weights, feature, has_feature, in_features, start, DEPTH, RAGGED)

    if CODES == "int8":
        tile = (_plus_offset(stored ^ 0x80) - (_OFFSET + 128)).to(dtype)
    elif group_scales is None:
        tile = from_fp8(stored, dtype)
    else:
        run = start + tl.arange(0, DEPTH // RUN)[None, :] * RUN
        has_group = has_feature & (run < in_features) if RAGGED else has_feature
        group = feature * tl.cdiv(in_features, GROUP) + run // GROUP
        scales = tl.load(group_scales + group, has_group, 0.0)
        if CODES == "e2m1" and scales.dtype == tl.int8:
            values, scales = _e2m1(stored).to(tl.float32), _e8m0(scales)
        elif CODES == "e2m1":
            values, scales = _e2m1(stored), from_fp8(scales, tl.float16)
        elif CODES == "uint4":
            values = tl.interleave(_plus_offset(stored & 15), _plus_offset(stored >> 4))
        else:
            values = from_fp8(stored, tl.float32)
        runs = tl.reshape(values, (feature.shape[0], DEPTH // RUN, RUN))
        if CODES == "uint4":
            runs -= _plus_offset(tl.load(zero_points + group, has_group, 0))[:, :, None]
        tile = tl.reshape(runs * scales[:, :, None], values.shape).to(tl.float32).to(dtype)
    return tile
