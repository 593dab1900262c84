"""Small configs of gpt-oss and GLM-4-MoE for `write_checkpoint`, and gpt-oss in MXFP4 as it is published."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.quantized import QuantizedCheckpoint

GPT_OSS = {
    "model_type": "gpt_oss",
    "sliding_window": 11,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "intermediate_size": 38,
    "swiglu_alpha": 1.3,
    "swiglu_limit": 1.5,  # low enough that both clamps often apply
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 32.0,
        "original_max_position_embeddings": 64,
        "truncate": False,
    },
}
GLM4_MOE = {
    "model_type": "glm4_moe",
    "head_dim": 20,
    "attention_bias": True,
    "use_qk_norm": True,
    "moe_intermediate_size": 38,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
}
MOE_FAMILIES = {"gpt-oss": GPT_OSS, "glm4-moe": GLM4_MOE}
MOE_VARIANTS = {
    "gpt-oss-square": GPT_OSS | {"intermediate_size": 66, "attention_bias": False, "rope_parameters": None},
    "glm4-moe-air": GLM4_MOE | {"use_qk_norm": False, "n_routed_experts": 8, "n_group": 2, "n_shared_experts": 2},
}
MXFP4_SIZES = {"hidden_size": 96, "intermediate_size": 160}
"""Five groups of 32, which neither two nor three ranks can share equally."""


def write_mxfp4(source, folder):
    """Replaces the experts' matrices of a gpt-oss checkpoint with random MXFP4, which transformers dequantizes."""
    generator, stored, dequantized = torch.Generator().manual_seed(0), {}, {}
    for name, tensor in load_file(Path(source) / "model.safetensors").items():
        if tensor.dim() < 3:
            stored[name], dequantized[name] = tensor, tensor.float()
            continue
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dequantized[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    written = QuantizedCheckpoint(Path(folder) / "quantized", Path(folder) / "dequantized")
    for target, tensors in zip(written, (stored, dequantized), strict=True):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
    path = written.folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}))
    return written
