"""A checkpoint's tensors, made up on the device as the model asks for them."""

import math
import re
import zlib
from collections.abc import Collection
from typing import Any, Literal

import torch
from torch import Tensor

from steadylm.checkpoint.quantization import parse_quant_config
from steadylm.kernels.weights import Weight
from steadylm.models.loader import WeightLoader
from steadylm.models.quantization.stacked import Stack

WeightFormat = Literal["fp8", "fp8-block", "nvfp4", "mxfp4", "int4", "int4-act-order", "int8"]
"""`fp8` has a scale for each output channel, and `fp8-block` one for each block of 128 by 128, as in DeepSeek-V3.

`int4` is GPTQ with zero points, in groups of 128. `int4-act-order` also reorders the inputs. `int8` is W8A8.
`mxfp4` applies only to stacked experts, as in gpt-oss, and the other formats only to the other matrices.
"""
FP8_FORMATS: tuple[WeightFormat, ...] = ("fp8", "fp8-block")

_BLOCK = 128
_GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": _BLOCK, "sym": False}
QUANTIZATION_CONFIGS: dict[WeightFormat, dict[str, Any]] = {
    "fp8": {"quant_method": "fp8"},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "mxfp4": {"quant_method": "mxfp4"},
    "int4": _GPTQ,
    "int4-act-order": _GPTQ,
    "int8": {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}},
    },
}
_NVFP4_GROUP, _MXFP4_GROUP = 16, 32
_E8M0_BIAS = 127
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_RMS = 2.9
_INT4_RMS, _INT8_RMS = 6.5, 73.0
"""Of uniformly drawn codes, less int4's uniformly drawn zero points."""
_FP8_RMS = 64.0
"""E4M3 ends at 448, which is seven standard deviations."""
_NEVER_QUANTIZED = re.compile(r"(lm_head|\.gate|\.router|\.eh_proj)$|^(transformer\.)?h\.")
"""Exporters leave the head, routers and the MTP projection alone. GPT-2's matrices are never read as quantized."""
_NORM_GAIN = re.compile(r"(norm|\.ln_\w+)\.weight$")


class RandomWeights(WeightLoader):
    """Each tensor depends only on its name, its shape and the kind of device.

    Unquantized tensors are bfloat16, so every wider type holds the same values. A matrix keeps its input's variance.
    """

    def __init__(self, device: torch.device, weight_format: WeightFormat | None = None, keep: bool = False) -> None:
        """With `keep`, every tensor that is read stays in `kept`, as a checkpoint would store it."""
        config = {"quantization_config": QUANTIZATION_CONFIGS[weight_format]} if weight_format else {}
        super().__init__({}, parse_quant_config(config, None))
        self._device, self._format, self._keep = device, weight_format, keep
        self._current_matrix: dict[str, Tensor] = {}
        self.kept: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        """Optional tensors are absent, so tied embeddings have no head. The MTP layer is there for whoever asks."""
        return name in self._current_matrix or name.endswith(".eh_proj.weight")

    def read_matrix(self, name: str, out_features: int, in_features: int) -> Weight:
        """Quantized tensors go through the loader's own reader. It cannot sort meta tensors, so an order is added."""
        self._current_matrix = self._quantized(name, out_features, in_features)
        weight = super().read_matrix(name, out_features, in_features)
        self._current_matrix = {}
        if self._format == "int4-act-order" and not isinstance(weight, Tensor):
            return weight._replace(input_order=_input_order(name, in_features))
        return weight

    def read_stacked(self, stack: Stack, index: int) -> Weight:
        self._current_matrix = self._mxfp4(stack.name, stack.num_matrices, stack.out_features, stack.in_features)
        weight = super().read_stacked(stack, index)
        self._current_matrix = {}
        return weight

    def read_as(self, name: str, dtypes: Collection[str], shapes: list[tuple[int, ...]]) -> Tensor:
        tensor = self._current_matrix[name] if name in self._current_matrix else self._unquantized(name, shapes[0])
        if self._keep:
            self.kept[name] = tensor
        return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor

    def dequantized(self, name: str, *shape: int) -> Tensor:
        """Returns the values that the tensor `name` stands for. This shares no code with the kernels or the loader."""
        if len(shape) == 3 and self._format == "mxfp4":
            return self._dequantized_mxfp4(name, *shape)
        module = name.removesuffix(".weight")
        is_matrix = len(shape) == 2 and "embed_tokens" not in name
        stored = self._quantized(module, *shape) if is_matrix else {}
        if not stored:
            return self._unquantized(name, shape)
        if f"{module}.qweight" in stored:
            return self._dequantized_gptq(module, stored, *shape)
        codes, scales, (rows, columns) = stored[name], stored[f"{module}.weight_scale"].float(), shape
        if self._format in ("fp8", "int8"):
            return codes.float() * scales
        if self._format == "fp8-block":
            return codes.float() * scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)[:rows, :columns]
        return self._e2m1_values(codes) * scales.repeat_interleave(_NVFP4_GROUP, 1) * stored[f"{module}.weight_scale_2"]

    def _e2m1_values(self, codes: Tensor) -> Tensor:
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=self._device)
        return values[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).int()]

    def _dequantized_mxfp4(self, name: str, count: int, columns: int, rows: int) -> Tensor:
        """transformers holds gpt-oss's stacks transposed."""
        blocks, exponents = self._mxfp4(name, count, rows, columns).values()
        return (self._e2m1_values(blocks) * 2.0 ** (exponents[..., None].float() - _E8M0_BIAS)).flatten(2).mT

    def _dequantized_gptq(self, module: str, stored: dict[str, Tensor], rows: int, columns: int) -> Tensor:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=self._device)
        codes = (stored[f"{module}.qweight"][:, None] >> shifts[:, None] & 15).flatten(0, 1)[:columns]
        zero_points = (stored[f"{module}.qzeros"][:, :, None] >> shifts & 15).flatten(1)[:, :rows]
        group = torch.arange(columns, device=self._device) // _BLOCK
        values = ((codes - zero_points[group]) * stored[f"{module}.scales"].float()[group]).T
        if self._format == "int4-act-order":
            return values[:, _input_order(module, columns).argsort().to(self._device)]
        return values

    def _unquantized(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self._device.type == "meta":
            return torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        noise = torch.randn(shape, generator=self._generator(name), device=self._device)
        if len(shape) == 1:
            return (0.1 * noise + (1 if _NORM_GAIN.search(name) else 0)).bfloat16()
        return noise.mul_(shape[-1] ** -0.5).bfloat16()

    def _quantized(self, module: str, rows: int, columns: int) -> dict[str, Tensor]:
        """Returns the tensors of one matrix, or none if it stays unquantized. Scales vary, so a wrong one shows."""
        if self._format in (None, "mxfp4") or _NEVER_QUANTIZED.search(module):
            return {}
        codes, scale, deviation = f"{module}.weight", f"{module}.weight_scale", columns**-0.5
        if self._format == "nvfp4":
            return {
                codes: self._uniform(codes, (rows, columns // 2), 0, 256, torch.uint8),
                scale: self._uniform(scale, (rows, columns // _NVFP4_GROUP), 32, 96, torch.float8_e4m3fn),
                f"{scale}_2": self._around(f"{scale}_2", (), deviation / 64 / _E2M1_RMS),
            }
        if self._format in ("int4", "int4-act-order"):
            groups, qweight, qzeros = -(-columns // _BLOCK), f"{module}.qweight", f"{module}.qzeros"
            return {
                qweight: self._words(qweight, -(-columns // 8), rows),
                qzeros: self._words(qzeros, groups, -(-rows // 8)),
                f"{module}.scales": self._around(scale, (groups, rows), deviation / _INT4_RMS).half(),
            }
        if self._format == "int8":
            return {
                codes: self._uniform(codes, (rows, columns), -128, 128, torch.int8),
                scale: self._around(scale, (rows, 1), deviation / _INT8_RMS),
            }
        scale_shape = (rows, 1) if self._format == "fp8" else (-(-rows // _BLOCK), -(-columns // _BLOCK))
        return {
            codes: self._fp8_codes(codes, (rows, columns)),
            scale: self._around(scale, scale_shape, deviation / _FP8_RMS),
        }

    def _mxfp4(self, name: str, count: int, rows: int, columns: int) -> dict[str, Tensor]:
        """Returns the tensors of a stack of matrices, or none if it stays unquantized."""
        if self._format != "mxfp4":
            return {}
        blocks, scales, shape = f"{name}_blocks", f"{name}_scales", (count, rows, columns // _MXFP4_GROUP)
        exponent = _E8M0_BIAS + round(math.log2(columns**-0.5 / _E2M1_RMS))
        return {
            blocks: self._uniform(blocks, (*shape, _MXFP4_GROUP // 2), 0, 256, torch.uint8),
            scales: self._uniform(scales, shape, exponent - 1, exponent + 1, torch.uint8),
        }

    def _fp8_codes(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self._device.type == "meta":
            return torch.empty(shape, dtype=torch.float8_e4m3fn, device=self._device)
        noise = torch.randn(shape, generator=self._generator(name), device=self._device)
        return noise.mul_(_FP8_RMS).clamp_(-448, 448).to(torch.float8_e4m3fn)

    def _words(self, name: str, rows: int, columns: int) -> Tensor:
        return self._uniform(name, (rows, 4 * columns), 0, 256, torch.uint8).view(torch.int32)

    def _around(self, name: str, shape: tuple[int, ...], mean: float) -> Tensor:
        return self._uniform(name, shape, 0.5 * mean, 1.5 * mean, torch.float32)

    def _uniform(self, name: str, shape: tuple[int, ...], low: float, high: float, dtype: torch.dtype) -> Tensor:
        if self._device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=self._device)
        return torch.empty(shape, device=self._device).uniform_(low, high, generator=self._generator(name)).to(dtype)

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))


def _input_order(module: str, columns: int) -> Tensor:
    """On the host, as the loader has it. As in GPTQ, matrices that read the same activations have the same order."""
    generator = torch.Generator().manual_seed(zlib.crc32(module.rpartition(".")[0].encode()))
    return torch.randperm(columns, generator=generator, device="cpu")
