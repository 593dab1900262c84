"""The integer weight formats, which every backend's matmul reads, and the quantizer behind `--quantization int4`."""

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.weights import QuantFormat, QuantizedWeight

INT4_GROUP_SIZE = 32
"""The group size of `quantize_int4`. Any other int4 matrix has a multiple of this, or one group for a whole row."""

INT4_STEP_COUNTS = tuple(13.5 + index / 4 for index in range(16))
"""The quantizer tries to divide a group's range into each of these numbers of steps. Above 15, the ends are clipped."""

ELEMENTS_AT_ONCE = 2**19
"""Bounds the float32 copies that a CPU makes while it quantizes."""


class Int4Format(QuantFormat):
    """Codes and zero points from 0 to 15, as in AWQ, GPTQ and W4A16. A weight is `(code - zero point) * scale`.

    `zero_points` is uint8 and always present. `group_scales` is float16 or float32, and `row_scales` is all ones.
    """

    name, code_type, scale_type, codes_per_byte = "int4", "uint4", "float", 2

    def decode(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        assert weight.zero_points is not None
        codes = torch.stack([weight.codes & 15, weight.codes >> 4], dim=2).flatten(1).float()
        zero_points = weight.zero_points.repeat_interleave(weight.group_size, dim=1)[:, : codes.shape[1]]
        return codes - zero_points, weight.group_scales.float()


class Int8Format(QuantFormat):
    """Two's complement codes with a scale for each output, as in W8A8. A row is one group, whose scale is 1."""

    name, code_type, scale_type = "int8", "int8", "float32"

    def decode(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        return weight.codes.view(torch.int8).float(), weight.group_scales


INT4, INT8 = Int4Format(), Int8Format()


def quantize_int8(weight: Tensor) -> QuantizedWeight:
    """Each output feature gets its own scale, which maps its largest magnitude to 127."""
    rows, columns = weight.shape
    codes, scales = weight.new_empty(rows, columns, dtype=torch.int8), weight.new_empty(rows, dtype=torch.float32)
    chunks = (each.split(max(ELEMENTS_AT_ONCE // columns, 1)) for each in (weight, codes, scales))
    for values, chunk_codes, chunk_scales in zip(*chunks, strict=True):
        chunk_scales.copy_(values.abs().amax(1)).div_(127)
        chunk_codes.copy_((values / chunk_scales[:, None]).nan_to_num_(0, 0, 0).round_())
    return QuantizedWeight(INT8, codes.view(torch.uint8), scales.new_ones(rows, 1), columns, scales)


def quantize_int4(weight: Tensor) -> QuantizedWeight:
    """Quantizes a matrix with an even number of inputs, on its own device. It needs no calibration data.

    Each group gets the scale and zero point with the least squared error, among those of `INT4_STEP_COUNTS`. A
    candidate's scale is then refitted to its codes by least squares. A group that is not finite gets a NaN scale.
    """
    rows, columns = weight.shape
    values = functional.pad(weight.float(), (0, -columns % INT4_GROUP_SIZE)).view(rows, -1, INT4_GROUP_SIZE)
    low, high = values.amin(2, keepdim=True).clamp(max=0), values.amax(2, keepdim=True).clamp(min=0)
    best_fit, best_scale, best_zero = (torch.zeros_like(low) for _ in range(3))
    for count in INT4_STEP_COUNTS:
        inverse = count / (high - low).clamp(min=1e-30)
        zero = (7.5 - (low + high) * 0.5 * inverse).round().clamp(0, 15)
        levels = (values * inverse).round().clamp(-zero, 15 - zero)
        correlation = (levels * values).sum(2, keepdim=True)
        scale = correlation / (levels * levels).sum(2, keepdim=True).clamp(min=1)
        is_better = scale * correlation > best_fit  # the squared error is the sum of squares less this fit
        best_fit = torch.where(is_better, scale * correlation, best_fit)
        best_scale, best_zero = torch.where(is_better, scale, best_scale), torch.where(is_better, zero, best_zero)
    scales = (best_scale + (values * 0).sum(2, keepdim=True)).half()
    levels = (values / scales).nan_to_num(0, 0, 0).round()
    codes = (levels + best_zero).clamp(0, 15).to(torch.uint8).flatten(1)[:, :columns]
    packed, ones = codes[:, ::2] | codes[:, 1::2] << 4, values.new_ones(rows)
    return QuantizedWeight(INT4, packed, scales[:, :, 0], INT4_GROUP_SIZE, ones, best_zero[:, :, 0].to(torch.uint8))
