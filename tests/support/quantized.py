"""Quantized copies of a float checkpoint, laid out as the quantization libraries write them."""

import json
import shutil
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.quantized_integers import INTEGER_SCHEMES

NVFP4_SIZES = {"hidden_size": 80, "intermediate_size": 112, "head_dim": 24}
"""Overrides of the tiny model's sizes. NVFP4 needs every matrix to have a multiple of 16 input features."""
NEVER = ("*embed_tokens", "*lm_head", "*.head", "*.gate", "*.eh_proj", "*vision_tower*", "*multi_modal_projector*")
_E4M3, _E4M3_MAX = torch.float8_e4m3fn, 448
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class QuantizedCheckpoint(NamedTuple):
    folder: Path
    dequantized: Path
    """A float32 checkpoint of the same weights, for transformers."""


def _fp8(weight, block):
    """Quantizes to FP8. Returns the codes, a scale for each block, and the dequantized weights."""
    maxima = [[part.max() for part in rows.split(block[1], 1)] for rows in weight.abs().split(block[0])]
    scales = torch.tensor(maxima).clamp(1e-9) / _E4M3_MAX
    scales = scales.bfloat16().float()  # so that a layout may hold them in either type
    element_scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    element_scales = element_scales[: len(weight), : weight.shape[1]]
    codes = (weight / element_scales).clamp(-_E4M3_MAX, _E4M3_MAX).to(_E4M3)
    return codes, scales, codes.float() * element_scales


def _nvfp4(weight):
    """Quantizes to NVFP4. Returns the codes, the group scales, the tensor's scale, and the dequantized weights."""
    assert weight.shape[1] % 16 == 0, "NVFP4 needs a multiple of 16 inputs; see NVFP4_SIZES, or exclude the matrix"
    groups, overall = weight.unflatten(1, (-1, 16)), weight.abs().max().clamp(1e-9) / (6 * _E4M3_MAX)
    scales = (groups.abs().amax(2) / (6 * overall)).clamp(2**-9, _E4M3_MAX).to(_E4M3)
    steps = scales.float()[:, :, None] * overall
    nearest = ((groups.abs() / steps)[..., None] - _E2M1).abs().argmin(-1)
    nibbles = (nearest + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    return nibbles[:, ::2] + 16 * nibbles[:, 1::2], scales, overall, (groups.sign() * _E2M1[nearest] * steps).flatten(1)


def _as_fp8(weight, block, by, name="weight_scale", stored=lambda scales: scales, input_scale=None):
    codes, scales, values = _fp8(weight, {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": block}[by])
    inputs = {} if input_scale is None else {"input_scale": torch.tensor(input_scale)}
    return {"weight": codes, name: stored(scales), **inputs}, values


def _as_modelopt_nvfp4(weight, block):
    codes, scales, overall, values = _nvfp4(weight)
    return {
        "weight": codes,
        "weight_scale": scales,
        "weight_scale_2": overall,
        "input_scale": torch.tensor(0.1),
    }, values


def _as_compressed_nvfp4(weight, block):
    codes, scales, overall, values = _nvfp4(weight)
    divisors = {"weight_global_scale": 1 / overall[None], "input_global_scale": torch.tensor([10.0])}
    return {"weight_packed": codes, "weight_scale": scales, **divisors}, values


def _modelopt(algorithm, block, excluded):
    section = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": excluded}
    section |= {"group_size": 16} if algorithm == "NVFP4" else {}
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": section}}


def _compressed(strategy, block, excluded):
    fp4 = strategy == "tensor_group"
    weights = {"type": "float", "num_bits": 4 if fp4 else 8, "strategy": strategy, "symmetric": True}
    weights |= {"group_size": 16 if fp4 else None, "block_structure": block if strategy == "block" else None}
    section = {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized" if fp4 else "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": excluded,
    }
    return {"config.json": {"quantization_config": section}}


def _deepseek(block, excluded):
    section = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return {"config.json": {"quantization_config": section}}


SCHEMES = {
    "deepseek-fp8": (partial(_as_fp8, by="block", name="weight_scale_inv"), _deepseek),
    "modelopt-fp8": (partial(_as_fp8, by="tensor", stored=torch.squeeze, input_scale=0.1), partial(_modelopt, "FP8")),
    "modelopt-fp8-channel": (
        partial(_as_fp8, by="channel", stored=torch.flatten),
        partial(_modelopt, "FP8_PER_CHANNEL_PER_TOKEN"),
    ),
    "modelopt-fp8-block": (
        lambda weight, _: _as_fp8(weight, (128, 128), "block", stored=lambda scales: scales[:, None, :, None]),
        partial(_modelopt, "fp8_pb_wo"),
    ),
    "modelopt-nvfp4": (_as_modelopt_nvfp4, partial(_modelopt, "NVFP4")),
    "compressed-fp8": (
        partial(_as_fp8, by="tensor", stored=lambda scales: scales[0].bfloat16(), input_scale=[0.1]),
        partial(_compressed, "tensor"),
    ),
    "compressed-fp8-channel": (
        partial(_as_fp8, by="channel", stored=torch.Tensor.bfloat16),
        partial(_compressed, "channel"),
    ),
    "compressed-fp8-block": (partial(_as_fp8, by="block"), partial(_compressed, "block")),
    "compressed-nvfp4": (_as_compressed_nvfp4, partial(_compressed, "tensor_group")),
}
"""For each scheme, a function that quantizes a matrix, and one that returns the additions to the config files."""


def write_quantized(source, folder, scheme, exclude=(), block=(32, 32), never=NEVER):
    """Writes a quantized copy of `source`, and its dequantized equivalent, into two folders under `folder`.

    `exclude` has patterns of modules that stay unquantized, such as `*self_attn*`, besides those of `never`.
    """
    (quantize, declare), excluded = (SCHEMES | INTEGER_SCHEMES)[scheme], []
    written = QuantizedCheckpoint(Path(folder) / "quantized", Path(folder) / "dequantized")
    stored, dequantized = {}, {}
    for path in sorted(Path(source).glob("model*.safetensors")):
        for name, tensor in load_file(path).items():
            module, dequantized[name] = name.removesuffix(".weight"), tensor.float()
            if tensor.dim() != 2 or any(fnmatchcase(module, pattern) for pattern in (*never, *exclude)):
                stored[name] = tensor
                excluded += [module] if tensor.dim() == 2 else []
                continue
            parts, dequantized[name] = quantize(tensor.float(), block)
            stored |= {f"{module}.{part}": value for part, value in parts.items()}
            if scheme.startswith("modelopt") and module.endswith((".k_proj", ".v_proj")):
                stored[f"{module}.{module[-6]}_scale"] = torch.tensor(1.0)
    for target, tensors in zip(written, (stored, dequantized), strict=True):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()},
            target / "model.safetensors",
            {"format": "pt"},
        )
    for name, added in declare(block, excluded).items():
        path = written.folder / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | added))
    return written
