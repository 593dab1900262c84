"""A small random checkpoint of each architecture, written by transformers."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.gemma import GEMMA_VARIANTS, GEMMAS
from tests.support.hybrids import HYBRID_VARIANTS, HYBRIDS
from tests.support.models import SIZES, perturb_norms_and_biases, sentencepiece_tokenizer
from tests.support.moe_families import MOE_FAMILIES, MOE_VARIANTS

WINDOW = 11
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 64}
GEMMA3 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 30,
    "tie_word_embeddings": False,  # tied and random, it would only ever repeat its last token
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}

DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 6,
    "head_dim": 10,
    "q_lora_rank": 27,
    "kv_lora_rank": 35,
    "qk_nope_head_dim": 13,
    "qk_rope_head_dim": 10,
    "v_head_dim": 19,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 38,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
}

ARCHITECTURES = {
    "deepseek-v3": DEEPSEEK,
    "llama": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE},
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "rope_parameters": YARN},
    "gemma3": {"model_type": "gemma3_text", **GEMMA3},
    "gpt2": {"model_type": "gpt2", "num_attention_heads": 3, "n_inner": 101, "tie_word_embeddings": False},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 38,
        "mlp_only_layers": [0],
    },
    **HYBRIDS,
    **MOE_FAMILIES,
    **GEMMAS,
}
"""One config for each model family. The suite runs these on every kernel backend."""

VARIANTS = {
    "deepseek-v3-whole-queries": DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2},
    "deepseek-v3-biases": DEEPSEEK | {"attention_bias": True, "rms_norm_eps": 0.1, "rope_parameters": None},
    "llama-float16-tied": {"model_type": "llama", "dtype": torch.float16, "tie_word_embeddings": True},
    "llama-float32-sharded": {"model_type": "llama", "dtype": torch.float32, "max_shard_size": "100KB"},
    "llama-biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "llama-linear-rope": {"model_type": "llama", "rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "llama-dynamic-rope": {"model_type": "llama", "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "mistral-nemo": {"model_type": "mistral", "sliding_window": None},
    "gemma3-multimodal": {"model_type": "gemma3_text", **GEMMA3, "tie_word_embeddings": True, "vision": VISION},
    "gemma3-multimodal-tied-outside": {"model_type": "gemma3_text", **GEMMA3, "vision": VISION},
    "gpt2-tied": {"model_type": "gpt2", "num_attention_heads": 3, "scale_attn_by_inverse_layer_idx": True},
    "qwen3-moe-normalised": ARCHITECTURES["qwen3-moe"] | {"norm_topk_prob": True, "decoder_sparse_step": 2},
    **HYBRID_VARIANTS,
    **MOE_VARIANTS,
    **GEMMA_VARIANTS,
}
"""Configs that differ from those in `ARCHITECTURES` only in how the checkpoint is read."""


def write_checkpoint(folder, model_type, dtype=torch.bfloat16, max_shard_size="1GB", vision=None, **overrides):
    tokenizer, sizes = sentencepiece_tokenizer(), dict(SIZES)
    if model_type == "gpt2":
        del sizes["head_dim"], sizes["num_key_value_heads"], sizes["intermediate_size"]
    ids = {"vocab_size": len(tokenizer) + 3, "bos_token_id": 1, "eos_token_id": 2}
    config, kind = AutoConfig.for_model(model_type, **ids | sizes | overrides), AutoModelForCausalLM
    if vision:
        config = AutoConfig.for_model("gemma3", text_config=config, vision_config=vision, mm_tokens_per_image=4)
        config.initializer_range, kind = sizes["initializer_range"], AutoModelForImageTextToText
    torch.manual_seed(0)
    perturb_norms_and_biases(kind.from_config(config)).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer.save_pretrained(folder)
    return Path(folder)
