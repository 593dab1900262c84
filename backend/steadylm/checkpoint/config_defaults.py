"""The native `model_type`s, each with the values that transformers assumes where its config.json is silent."""

from typing import Any

_LLAMA = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
_QWEN = _LLAMA | {"use_sliding_window": False, "sliding_window": 4096}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    "vocab_size": 256_000,
    "num_hidden_layers": 26,
    "max_position_embeddings": 8192,
    "rope_theta": 1e4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262_208,
    "num_hidden_layers": 26,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
_GEMMA4_COMMON = _GEMMA | {"vocab_size": 262_144, "num_hidden_layers": 30, "pad_token_id": 0}
_GEMMA4 = _GEMMA4_COMMON | {
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
}
_GEMMA4_UNIFIED = _GEMMA4_COMMON | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
_DEEPSEEK_V3 = {
    "attention_bias": False,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 1536,
    "rope_interleave": True,
    "routed_scaling_factor": 2.5,
}
_QWEN3_5 = _LLAMA | {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_LFM2 = {"conv_L_cache": 3, "norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": True}
_GRANITE4 = _LLAMA | {
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "logits_scaling": 1.0,
    "residual_multiplier": 1.0,
    "mamba_conv_bias": True,
    "mamba_d_conv": 4,
    "mamba_d_state": 256,
    "mamba_expand": 2,
    "mamba_n_groups": 1,
    "mamba_n_heads": 128,
    "num_experts_per_tok": 2,
    "num_local_experts": 8,
    "shared_intermediate_size": 1024,
}
_NEMOTRON_H = {
    "conv_kernel": 4,
    "head_dim": 128,
    "layer_norm_epsilon": 1e-5,
    "mamba_hidden_act": "silu",
    "mlp_hidden_act": "relu2",
    "n_group": 1,
    "n_groups": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "tie_word_embeddings": False,
    "topk_group": 1,
    "use_conv_bias": True,
}
_GPT_OSS = {
    "attention_bias": True,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "sliding_window": 128,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "tie_word_embeddings": False,
}
_GLM4_MOE = _LLAMA | {
    "attention_bias": False,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.0,
    "topk_group": 1,
    "use_qk_norm": False,
}
_SMOLVLM = _LLAMA | {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_QWEN3_VL = _LLAMA | {"rope_theta": 5e5, "max_position_embeddings": 128_000}
NATIVE_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "deepseek_v3": _LLAMA | _DEEPSEEK_V3,
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4_UNIFIED,
    "gemma4_unified_text": _GEMMA4_UNIFIED,
    "gpt2": {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 4096},
    "mixtral": _LLAMA | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "qwen2": _QWEN | {"max_window_layers": 28},
    "qwen3": _QWEN | {"max_window_layers": 28, "head_dim": 128},
    "qwen3_moe": _QWEN | {"decoder_sparse_step": 1, "norm_topk_prob": False},
    "granitemoehybrid": _GRANITE4,
    "lfm2": _LFM2 | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    "lfm2_moe": _LFM2
    | {"norm_topk_prob": True, "num_dense_layers": 2, "routed_scaling_factor": 1.0, "use_expert_bias": True},
    "nemotron_h": _NEMOTRON_H,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": _QWEN3_5 | {"decoder_sparse_step": 1, "norm_topk_prob": True},
    "glm4_moe": _GLM4_MOE,
    "gpt_oss": _GPT_OSS,
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "qwen3_vl": _QWEN3_VL | {"head_dim": 128},
    "qwen3_vl_moe": _QWEN3_VL | {"decoder_sparse_step": 1},
}
"""Published configs omit keys and rely on transformers' defaults, so these repeat those defaults."""

_BERT = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "type_vocab_size": 2}
_ROBERTA = _BERT | {"pad_token_id": 1}
ENCODER_DEFAULTS: dict[str, dict[str, Any]] = {
    "bert": _BERT,
    "camembert": _ROBERTA,
    "distilbert": {"activation": "gelu", "max_position_embeddings": 512},
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
"""The same for the bidirectional encoders, which serve as embedding models and rerankers."""
