"""The quantized weight formats: how checkpoints store each, and what its codes mean.

To add a format, subclass `CheckpointFormat`, list it in `QUANT_FORMATS`, and accept its config in
`checkpoint/quantization.py`. The matmul kernels must also decode its `code_type` and `scale_type`.
"""

import math
from abc import abstractmethod
from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor

from steadylm.checkpoint.quantization import NVFP4_GROUP_SIZE, BlockSize, QuantConfig
from steadylm.kernels.weights import QuantFormat, QuantizedWeight
from steadylm.system.errors import SetupError

Shape = tuple[int, ...]

IGNORED_TENSORS = (
    *(f"*.{kind}_scale" for kind in ("input", "input_global", "activation", "output", "q", "k", "v", "kv", "prob")),
    *(f"*.{kind}_zero_point" for kind in ("input", "output", "weight", "q", "k", "v")),
    "*.k_proj.k_bias",
    "*.v_proj.v_bias",
)
"""The exporter's calibration of activations and the KV cache, and the zero points of symmetric weights, which are 0."""

_SCALE_DTYPES = ("F32", "BF16", "F16")
_SCALAR_SHAPES: list[Shape] = [(), (1,), (1, 1)]


class TensorReader(Protocol):
    """The part of `WeightLoader` that a format uses."""

    def __contains__(self, name: str) -> bool: ...

    def read_as(self, name: str, dtypes: Collection[str], shapes: list[Shape]) -> Tensor: ...


class CheckpointFormat(QuantFormat):
    @abstractmethod
    def read(
        self, tensors: TensorReader, name: str, rows: int, columns: int, config: QuantConfig
    ) -> QuantizedWeight | None:
        """Reads the matrix of the module `name`. Returns None if it is not stored in this format."""


class FP8Format(CheckpointFormat):
    """E4M3 codes in `weight`, with a scale for the tensor, for each output channel, or for each block.

    The scales are in `weight_scale` or, in DeepSeek's checkpoints, `weight_scale_inv`. Both are multipliers.
    """

    name, code_type, scale_type = "fp8", "e4m3", "float32"

    def read(
        self, tensors: TensorReader, name: str, rows: int, columns: int, config: QuantConfig
    ) -> QuantizedWeight | None:
        scale_name = next((key for key in (f"{name}.weight_scale_inv", f"{name}.weight_scale") if key in tensors), None)
        if not scale_name:
            return None
        block_by_shape: dict[Shape, BlockSize] = {}
        for block in config.fp8_block_sizes:
            down, across = -(-rows // block[0]), -(-columns // block[1])
            block_by_shape[down, across] = block
            block_by_shape[down, 1, across, 1] = block  # as ModelOpt writes it
        codes = tensors.read_as(f"{name}.weight", ["F8_E4M3"], [(rows, columns)])
        scales = tensors.read_as(scale_name, _SCALE_DTYPES, [*block_by_shape, *_SCALAR_SHAPES, (rows,), (rows, 1)])
        ones = torch.ones(rows, device="cpu").to(scales.device)
        if scales.shape not in block_by_shape:
            return QuantizedWeight(self, codes, ones[:, None], columns, _row_scales(scales, rows))
        height, width = block_by_shape[scales.shape]
        group_scales = scales.float().flatten(1).repeat_interleave(min(height, rows), dim=0)[:rows]
        return QuantizedWeight(self, codes, group_scales, min(width, columns), ones)

    def decode(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        return weight.codes.view(torch.float8_e4m3fn).float(), weight.group_scales.float()

    def input_alignment(self, weight: QuantizedWeight) -> int:
        return 1

    def slice_inputs(self, weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
        """A cut inside a group makes smaller groups. For example, groups of 128 cut at 192 become groups of 64."""
        size, width = weight.group_size, stop - start
        codes, scales = weight.codes[:, start:stop], weight.group_scales[:, start // size : -(-stop // size)]
        if scales.shape[1] == 1:
            return weight._replace(codes=codes, group_scales=scales, group_size=max(width, 1))
        smaller = math.gcd(size, start)
        scales = scales.repeat_interleave(size // smaller, dim=1)[:, start % size // smaller :]
        return weight._replace(codes=codes, group_scales=scales[:, : -(-width // smaller)], group_size=smaller)

    def transpose(self, stack: QuantizedWeight) -> QuantizedWeight | None:
        """Groups run along a row, so the codes can be kept only if all rows of a matrix have the same scales."""
        if not all(scales.is_meta or (scales == scales[:, :1]).all() for scales in stack.tensors[1:]):
            return None
        _, rows, columns = stack.codes.shape
        by_column = stack.group_scales[:, 0].repeat_interleave(stack.group_size, 1)[:, :columns, None].contiguous()
        row_scales = stack.row_scales[:, :1].repeat(1, columns)
        return QuantizedWeight(self, stack.codes.mT.contiguous(), by_column, rows, row_scales)


class NVFP4Format(CheckpointFormat):
    """E2M1 codes, an E4M3 scale for each 16 inputs in `weight_scale`, and one global scale.

                          codes           global scale
    ModelOpt              weight          weight_scale_2, a multiplier
    compressed-tensors    weight_packed   weight_global_scale, a divisor
    """

    name, code_type, scale_type, codes_per_byte = "nvfp4", "e2m1", "e4m3", 2
    _MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

    def read(
        self, tensors: TensorReader, name: str, rows: int, columns: int, config: QuantConfig
    ) -> QuantizedWeight | None:
        if (codes_name := f"{name}.weight_packed") in tensors:
            divisor = tensors.read_as(f"{name}.weight_global_scale", _SCALE_DTYPES, _SCALAR_SHAPES)
            global_scale = divisor.float().reciprocal()
        elif f"{name}.weight_scale_2" in tensors:
            codes_name = f"{name}.weight"
            global_scale = tensors.read_as(f"{name}.weight_scale_2", _SCALE_DTYPES, _SCALAR_SHAPES)
        else:
            return None
        if columns % NVFP4_GROUP_SIZE:
            raise SetupError(
                f"The NVFP4 matrix {name} has {columns} inputs, and needs a multiple of {NVFP4_GROUP_SIZE}."
            )
        codes = tensors.read_as(codes_name, ["U8"], [(rows, columns // 2)])
        group_scales = tensors.read_as(f"{name}.weight_scale", ["F8_E4M3"], [(rows, columns // NVFP4_GROUP_SIZE)])
        return QuantizedWeight(self, codes, group_scales, NVFP4_GROUP_SIZE, _row_scales(global_scale, rows))

    def decode(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        magnitudes = torch.tensor(self._MAGNITUDES, device=weight.codes.device)
        codes = torch.stack([weight.codes & 15, weight.codes >> 4], dim=2).flatten(1).long()
        return torch.cat([magnitudes, -magnitudes])[codes], weight.group_scales.view(torch.float8_e4m3fn).float()


QUANT_FORMATS: dict[str, CheckpointFormat] = {each.name: each for each in (NVFP4Format(), FP8Format())}
"""The loader tries them in this order. FP8 is last, because an NVFP4 matrix has a `weight_scale` too."""


def _row_scales(scales: Tensor, rows: int) -> Tensor:
    """Expands a per-tensor or per-channel scale to [rows]."""
    return scales.float().flatten().expand(rows).contiguous()
