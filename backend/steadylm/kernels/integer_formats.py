"""The integer weight formats, which every backend's matmul reads."""

import torch
from torch import Tensor

from steadylm.kernels.weights import QuantFormat, QuantizedWeight

INT4_GROUP_UNIT = 32
"""The smallest int4 group. An int4 matrix has groups of a multiple of this, or one group for a whole row."""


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
