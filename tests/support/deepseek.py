"""A tiny DeepSeek-V3 with a multi-token prediction layer, laid out as the published checkpoint's is."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.architectures import DEEPSEEK, write_checkpoint

_SIZES = {
    "hidden_size": 80,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "q_lora_rank": 32,
    "kv_lora_rank": 48,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "n_group": 4,
}
"""With these sizes, every matrix's input features, and each head's slice of them, are whole NVFP4 groups."""
MTP_LAYER = "model.layers.2"


def write_deepseek(folder, heads=8, predictable=False, **overrides):
    """Writes a checkpoint with a dense layer, an MoE layer and an MTP layer.

    If `predictable`, the dense layer adds nothing, and the MTP layer is a copy of the MoE layer that reads only token
    embeddings. The MTP layer then differs from the model only in not seeing the first token, so its drafts are right as
    long as its KV cache is.
    """
    options = {"num_attention_heads": heads, "num_key_value_heads": heads, "num_hidden_layers": 3}
    folder = write_checkpoint(folder, **DEEPSEEK | _SIZES | options | overrides)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    width, generator = config["hidden_size"], torch.Generator().manual_seed(0)
    own = {
        f"{each}.weight": 1 + torch.randn(width, generator=generator) / 10
        for each in ("enorm", "hnorm", "shared_head.norm")
    }
    own["eh_proj.weight"] = torch.randn(width, 2 * width, generator=generator) / 10
    if predictable:
        embedding = tensors["model.embed_tokens.weight"]
        embedding /= embedding.square().mean(1, keepdim=True).sqrt()
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.0.{name}.weight"].zero_()
        own |= {name.removeprefix("model.layers.1."): each for name, each in tensors.items() if ".layers.1." in name}
        own |= {"enorm.weight": torch.ones(width), "eh_proj.weight": torch.eye(width, 2 * width)}
        own["shared_head.norm.weight"] = tensors["model.norm.weight"]
    own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    own["shared_head.head.weight"] = tensors["lm_head.weight"]
    dtype = tensors["lm_head.weight"].dtype
    tensors |= {f"{MTP_LAYER}.{name}": each.to(dtype, copy=True) for name, each in own.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {key: value for key, value in config.items() if key != "num_mtp_layers"}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}))
    return folder
