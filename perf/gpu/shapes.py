"""Model configs at the shapes of published models. They hold figures only, and this module needs no torch."""

import json
from pathlib import Path
from typing import Any

from steadylm.checkpoint.model_types import normalize_config

Config = dict[str, Any]
"""The contents of a config.json."""

REAL_MODELS = ("llama-3.1-8b", "gemma-3-27b", "qwen3-30b-a3b", "deepseek-v3")
FAMILIES = (
    *("gpt_oss", "glm4_moe", "deepseek_v3", "qwen3_moe", "mixtral"),
    *("qwen3_next", "qwen3_5_text", "granitemoehybrid", "nemotron_h", "lfm2"),
    *("gemma4_text", "gemma3_text", "gemma2", "qwen2", "mistral", "qwen3", "gpt2", "llama"),
)
"""A `model_type` for each decoder that steadylm has. The other native types are made of the same layers."""

_HYBRID_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_GEMMA4 = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 32_000,
    "final_logit_softcapping": 30.0,
}
_GPT2 = {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 12, "max_position_embeddings": 1024}
_TOY_SIZES = {
    "vocab_size": 70,
    "hidden_size": 32,
    "intermediate_size": 48,
    "max_position_embeddings": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "sliding_window": 4,
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "shared_expert_intermediate_size": 16,
    "shared_intermediate_size": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "block_ff_dim": 48,
    "block_multiple_of": 16,
    "mamba_n_heads": 2,
    "mamba_d_head": 32,
    "mamba_num_heads": 2,
    "mamba_head_dim": 16,
    "mamba_d_state": 16,
    "ssm_state_size": 16,
    "n_groups": 1,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 70,
}


def real_config(name: str) -> Config:
    """Returns the config in `configs/` of that name."""
    config: Config = json.loads((Path(__file__).with_name("configs") / f"{name}.json").read_bytes())
    return config


def with_layers(config: Config, layers: int) -> Config:
    """Returns the config with at most that many layers. Two layers are enough to keep one of each kind."""
    config = normalize_config(config)
    config.pop("text_config", None)
    if layers >= config["num_hidden_layers"]:
        return config
    config["num_hidden_layers"] = layers
    if "n_layer" in config:
        config["n_layer"] = layers
    if "first_k_dense_replace" in config:
        config["first_k_dense_replace"] = min(config["first_k_dense_replace"], layers - 1)
    if "sliding_window_pattern" in config:
        config["sliding_window_pattern"] = min(config["sliding_window_pattern"], max(layers, 2))
    if kinds := config.get("layer_types"):
        kept = kinds[: layers - 1]
        config["layer_types"] = [*kept, next((kind for kind in kinds if kind not in kept), kinds[layers - 1])]
    return config


def toy_config(config: Config) -> Config:
    """Returns a model of the same family that is small enough for Triton's interpreter."""
    config = with_layers(config, 1)
    sizes = {key: size for key, size in _TOY_SIZES.items() if config.get(key)}
    if config["model_type"] == "gpt_oss":  # MXFP4 has groups of 32
        sizes["intermediate_size"] = 64
    if "kv_lora_rank" in config:  # MLA has a key and a value for every head
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return config | sizes


def family_config(family: str) -> Config:
    """Returns one of `FAMILIES` at a real model's width, cut down so that many such models fit on a card together.

    The vocabulary is smaller, Qwen3-Next has a quarter of its experts, and Mixtral, GLM-4-MoE and DeepSeek-V3 have the
    experts of one tensor-parallel rank.
    Each window is shorter than the longest prompt of the checks.
    """
    llama = real_config("llama-3.1-8b")
    common = {"max_position_embeddings": 32_768, "dtype": "bfloat16"}
    configs: dict[str, Config] = {
        "gpt_oss": real_config("gpt-oss-20b"),
        "glm4_moe": real_config("glm-4.5-air") | {"moe_intermediate_size": 176},
        "qwen3_5_text": real_config("qwen3.5-0.8b") | _HYBRID_LAYERS,
        "qwen3_next": real_config("qwen3-next-80b-a3b") | _HYBRID_LAYERS | {"num_experts": 128},
        "granitemoehybrid": real_config("granite-4-h-tiny") | _HYBRID_LAYERS,
        "nemotron_h": _without(real_config("nemotron-3-nano-30b-a3b"), "hybrid_override_pattern") | _HYBRID_LAYERS,
        "lfm2": real_config("lfm2-1.2b") | _HYBRID_LAYERS | {"layer_types": ["conv", "full_attention"]},
        "gemma2": common | _widths(3584, 14336, heads=16, kv_heads=8) | {"sliding_window": 512},
        "gemma4_text": common | _widths(2560, 10240, heads=8, kv_heads=2) | _GEMMA4,
        "llama": llama,
        "mistral": llama | {"sliding_window": 512, "dtype": "float16"},
        "mixtral": llama | {"intermediate_size": 3584, "num_local_experts": 8, "num_experts_per_tok": 2},
        "qwen2": llama | _widths(3584, 18944, heads=28, kv_heads=4),
        "qwen3": llama | _widths(1024, 3072, heads=16, kv_heads=8) | {"head_dim": 128, "tie_word_embeddings": True},
        "qwen3_moe": real_config("qwen3-30b-a3b"),
        "gemma3_text": real_config("gemma-3-27b"),
        "deepseek_v3": real_config("deepseek-v3") | _widths(7168, 2304, 16, 16) | {"moe_intermediate_size": 256},
        "gpt2": _GPT2,
    }
    vocab_size = 50_257 if family == "gpt2" else 32_000  # GPT-2's is odd, which no other family's is
    return configs[family] | {"model_type": family, "vocab_size": vocab_size}


def without_experts(deepseek: Config, layers: int) -> Config:
    """Returns that many dense layers of DeepSeek-V3. A rounding error can then never change a token's experts."""
    return deepseek | {"num_hidden_layers": layers, "first_k_dense_replace": layers}


def _without(config: Config, key: str) -> Config:
    return {name: value for name, value in config.items() if name != key}


def _widths(hidden: int, intermediate: int, heads: int, kv_heads: int) -> Config:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
