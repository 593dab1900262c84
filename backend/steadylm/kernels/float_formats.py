"""The floating-point weight formats, FP8, NVFP4 and MXFP4, which every backend's matmul reads."""

import torch
from torch import Tensor

from steadylm.checkpoint.quantization import NVFP4_GROUP_SIZE
from steadylm.kernels.weights import QuantFormat, QuantizedWeight

MXFP4_GROUP_SIZE = 32
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class FP8Format(QuantFormat):
    """E4M3 codes, with a float32 scale for each group of any size."""

    name, code_type, scale_type, group_unit = "fp8", "e4m3", "float32", 1

    def decode(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        return weight.codes.view(torch.float8_e4m3fn).float(), weight.group_scales.float()

    def transpose(self, stack: QuantizedWeight) -> QuantizedWeight | None:
        """Groups run along a row, so the codes can be kept only if all rows of a matrix have the same scales."""
        if not all(scales.is_meta or (scales == scales[:, :1]).all() for scales in stack.tensors[1:]):
            return None
        _, rows, columns = stack.codes.shape
        by_column = stack.group_scales[:, 0].repeat_interleave(stack.group_size, 1)[:, :columns, None].contiguous()
        row_scales = stack.row_scales[:, :1].repeat(1, columns)
        return QuantizedWeight(self, stack.codes.mT.contiguous(), by_column, rows, row_scales)


class NVFP4Format(QuantFormat):
    """E2M1 codes, with an E4M3 scale for each 16 inputs. The tensor's global scale is in `row_scales`."""

    name, code_type, scale_type, codes_per_byte = "nvfp4", "e2m1", "e4m3", 2

    def decode(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        return _decode_e2m1(weight.codes), weight.group_scales.view(torch.float8_e4m3fn).float()

    def input_alignment(self, weight: QuantizedWeight) -> int:
        return NVFP4_GROUP_SIZE


class MXFP4Format(QuantFormat):
    """E2M1 codes, with an E8M0 scale for each 32 inputs. The byte `e` stands for `2 ** (e - 127)`.

    Every backend decodes a scale by making it the exponent of a float32. So 0 is read as zero instead of 6e-39, and
    255 as infinity instead of NaN.
    """

    name, code_type, scale_type, codes_per_byte = "mxfp4", "e2m1", "e8m0", 2

    def decode(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        return _decode_e2m1(weight.codes), (weight.group_scales.view(torch.uint8).int() << 23).view(torch.float32)


def _decode_e2m1(pairs: Tensor) -> Tensor:
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=pairs.device)
    return torch.cat([magnitudes, -magnitudes])[torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1).long()]


E4M3, NVFP4, MXFP4 = FP8Format(), NVFP4Format(), MXFP4Format()
