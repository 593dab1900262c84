"""Quantizes weights as they load, for `--quantization`. No calibration data is needed.

int4 takes two steps:

1. Each input gets a scale. A model's largest activations meet unusually small weights, which four bits would round to
   0. So such inputs' weights are enlarged, and their activations are shrunk to match. AWQ does this from measured
   activations. Here, as in SINQ, the weights' own sizes stand in for those.
2. Each group of 64 inputs gets the scale and zero point with the least squared error, among 16 candidates.

This file does both in torch, on any device. `cpu/quantize.py` does them many times faster on a CPU.
"""

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.integer_formats import INT4, INT8
from steadylm.kernels.weights import QuantizedWeight, Weight

GROUP_SIZE = 64
STEP_COUNTS = tuple(14 + index / 4 for index in range(16))
"""Each candidate divides a group's range into this many steps. With more than 15, the ends are clipped."""
BLOCK_ROWS = 64
"""The weights' sizes are measured in blocks of this many outputs, because a fused matrix's parts differ."""
INT4_ITEMSIZE = 0.5 + 3 / GROUP_SIZE
"""The bytes of one weight: its code, and its share of a float16 scale and of a zero point."""

_INT4_CHUNK_ELEMENTS, _INT8_CHUNK_ELEMENTS = 2**23, 2**19
"""These bound the float32 copies. int4 is sized for a GPU, and int8 for a CPU's cache."""


def quantize_int8(weight: Tensor) -> QuantizedWeight:
    """Each output feature gets its own scale, which maps its largest magnitude to 127."""
    rows, columns = weight.shape
    codes, scales = weight.new_empty(rows, columns, dtype=torch.int8), weight.new_empty(rows, dtype=torch.float32)
    chunks = (each.split(max(_INT8_CHUNK_ELEMENTS // columns, 1)) for each in (weight, codes, scales))
    for values, chunk_codes, chunk_scales in zip(*chunks, strict=True):
        chunk_scales.copy_(values.abs().amax(1)).div_(127)
        chunk_codes.copy_((values / chunk_scales[:, None]).nan_to_num_(0, 0, 0).round_())
    return QuantizedWeight(INT8, codes.view(torch.uint8), scales.new_ones(rows, 1), columns, scales)


def fits_int4(weight: Tensor) -> bool:
    """Two codes share a byte, so the number of inputs must be even."""
    return weight.numel() > 0 and weight.shape[1] % 2 == 0


def to_int4(weight: Weight, device: torch.device) -> Weight:
    """A weight that is quantized already, or that does not fit int4, stays as it is."""
    if not isinstance(weight, Tensor) or not fits_int4(weight):
        return weight
    weight = weight.to(device)
    squares = torch.stack([block.float().square().sum(0) for block in weight.split(BLOCK_ROWS)])
    input_scales = choose_input_scales(squares)
    chunks = weight.split(max(_INT4_CHUNK_ELEMENTS // weight.shape[1], 1))
    parts = zip(*(_quantize_groups(chunk / input_scales) for chunk in chunks), strict=True)
    codes, scales, zero_points = (torch.cat(tensors) for tensors in parts)
    return int4_weight(codes, scales, zero_points, input_scales)


def choose_input_scales(squares: Tensor) -> Tensor:
    """`squares` is [blocks, inputs]: the sum of each block's squared weights.

    An input's weights will be divided by its scale, and its activations multiplied by it. In each block, the input's
    squares are taken relative to the average input's. The scale is the root of their harmonic mean, so it is small if
    the weights are small in any block. No scale exceeds 1, or float16 activations could overflow.

    The order of torch's sums depends on the processor. Rounding to bfloat16's precision almost always hides that.
    """
    relative = (squares.double() / squares.double().mean(1, keepdim=True)).nan_to_num(1, 1, 1)
    scales = (relative + 0.01).reciprocal().mean(0).rsqrt()
    return (scales.clamp(max=2) / 2).bfloat16().float()


def int4_weight(codes: Tensor, scales: Tensor, zero_points: Tensor, input_scales: Tensor) -> QuantizedWeight:
    """`codes` are padded to whole groups."""
    codes, ones = codes[:, : len(input_scales) // 2], input_scales.new_ones(len(codes))
    return QuantizedWeight(INT4, codes, scales, GROUP_SIZE, ones, zero_points, input_scales=input_scales)


def _quantize_groups(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, scales and zero points. A group that is not finite gets a NaN scale."""
    values = functional.pad(rows, (0, -rows.shape[1] % GROUP_SIZE)).reshape(len(rows), -1, GROUP_SIZE)
    low, high = values.amin(2, keepdim=True).clamp(max=0), values.amax(2, keepdim=True).clamp(min=0)
    best_fit, best_scale, best_zero = (torch.zeros_like(low) for _ in range(3))
    for count in STEP_COUNTS:
        inverse = count / (high - low).clamp(min=1e-30)
        zero = (7.5 - (low + high) * 0.5 * inverse).round().clamp(0, 15)
        levels = (values * inverse).round().clamp(-zero, 15 - zero)
        correlation = (levels * values).sum(2, keepdim=True)
        scale = correlation / (levels * levels).sum(2, keepdim=True).clamp(min=1)  # the least-squares fit
        is_better = scale * correlation > best_fit  # the squared error is the sum of squares less this
        best_fit = torch.where(is_better, scale * correlation, best_fit)
        best_scale, best_zero = torch.where(is_better, scale, best_scale), torch.where(is_better, zero, best_zero)
    scales = (best_scale + (values * 0).sum(2, keepdim=True)).half()
    codes = ((values / scales).nan_to_num(0, 0, 0).round() + best_zero).clamp(0, 15).to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales[:, :, 0], best_zero[:, :, 0].to(torch.uint8)
