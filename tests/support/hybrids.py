"""Small configs of the families with recurrent layers, for `write_checkpoint`."""

_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 19,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    "head_dim": 20,
}
_QWEN_MOE = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 38,
    "shared_expert_intermediate_size": 45,
}
QWEN3_5 = {"model_type": "qwen3_5_text", **_DELTA_NET}
QWEN3_5_MOE = {"model_type": "qwen3_5_moe_text", **_DELTA_NET, **_QWEN_MOE}
QWEN3_NEXT = {"model_type": "qwen3_next", **_DELTA_NET, **_QWEN_MOE, "linear_num_key_heads": 2, "mlp_only_layers": [1]}

LFM2 = {
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "block_multiple_of": 7,
    "block_ffn_dim_multiplier": 1.3,
    "tie_word_embeddings": False,
}
LFM2_MOE = {
    "model_type": "lfm2_moe",
    "layer_types": ["full_attention", "conv"],
    "conv_bias": True,
    "conv_L_cache": 4,
    "num_dense_layers": 1,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 38,
    "routed_scaling_factor": 1.5,
    "tie_word_embeddings": False,
}

GRANITE = {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 6,
    "mamba_d_state": 13,
    "mamba_chunk_size": 16,
    "intermediate_size": 38,
    "shared_intermediate_size": 45,
    "num_local_experts": 5,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}

NEMOTRON_H = {
    "model_type": "nemotron_h",
    "num_hidden_layers": 5,
    "layers_block_type": ["linear_attention", "full_attention", "moe", "linear_attention", "mlp"],
    "mamba_num_heads": 6,
    "mamba_head_dim": 19,
    "n_groups": 2,
    "ssm_state_size": 13,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "moe_intermediate_size": 38,
    "moe_shared_expert_intermediate_size": 45,
    "routed_scaling_factor": 2.5,
}

HYBRIDS = {
    "qwen3.5": QWEN3_5,
    "qwen3-next": QWEN3_NEXT,
    "lfm2": LFM2,
    "granite4": GRANITE,
    "nemotron-h": NEMOTRON_H,
}
HYBRID_VARIANTS = {
    "qwen3.5-moe": QWEN3_5_MOE,
    "qwen3.5-biases-tied": QWEN3_5 | {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2},
    "qwen3-next-unnormalised": QWEN3_NEXT | {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 2},
    "lfm2-moe": LFM2_MOE,
    "lfm2-attention-only": LFM2 | {"layer_types": None, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": True},
    "granite4-dense-biases": GRANITE
    | {"num_local_experts": 0, "mamba_n_groups": 3, "mamba_proj_bias": True, "time_step_limit": (0.2, 1.5)},
    "granite4-attention-only": GRANITE
    | {"num_local_experts": 0, "layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"},
    "nemotron-h-latent-moe": NEMOTRON_H
    | {"moe_latent_size": 27, "layers_block_type": ["mlp", "linear_attention", "moe", "full_attention", "moe"]}
    | {"use_cache": False},  # transformers' cache fails if the first layer is an MLP
    "nemotron-h-biases": NEMOTRON_H | {"mlp_bias": True, "use_bias": True, "use_conv_bias": False},
}

_WHOLE_GROUPS = {
    "hidden_size": 96,
    "intermediate_size": 64,
    "head_dim": 32,
    "initializer_range": 0.1,
}
_DELTA_NET_WHOLE_GROUPS = _WHOLE_GROUPS | {"linear_key_head_dim": 12, "linear_value_head_dim": 32}
QUANTIZABLE = {
    "qwen3.5": QWEN3_5 | _DELTA_NET_WHOLE_GROUPS,
    "qwen3-next": QWEN3_NEXT | _DELTA_NET_WHOLE_GROUPS,
    "lfm2": LFM2 | _WHOLE_GROUPS | {"block_multiple_of": 32},
    "granite4": GRANITE | _WHOLE_GROUPS,
    "nemotron-h": NEMOTRON_H
    | _WHOLE_GROUPS
    | {"mamba_head_dim": 16, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48},
}
"""The same families, with sizes that the grouped formats can hold."""
UNQUANTIZED_MODULES = ("*.in_proj_[ab]", "*.in_proj_ba", "*.shared_expert_gate", "*.router.layer", "*.embeddings")
"""What published checkpoints leave in floats."""
