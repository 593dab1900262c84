"""Small configs of Gemma 2 and 4, for `write_checkpoint`."""

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_COMMON = {"sliding_window": 11, "tie_word_embeddings": False}  # tied and random, it would only repeat its last token

GEMMA2 = _COMMON | {
    "model_type": "gemma2",
    "query_pre_attn_scalar": 30,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 5.0,
}
_GEMMA4 = _COMMON | {
    "model_type": "gemma4_text",
    "global_head_dim": 36,
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        _LOCAL: {"rope_type": "default", "rope_theta": 100.0},
    },
}
GEMMA4 = _GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": [_LOCAL, _GLOBAL, _LOCAL, _GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": 500,
}
"""A small config with the layout of Gemma 4 E2B, which has per-layer embeddings."""
_LARGE = {"layer_types": [_LOCAL, _GLOBAL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = (_GEMMA4 | _LARGE) | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 38,
}
"""Like 26B-A4B."""
GEMMA4_UNIFIED = _GEMMA4 | _LARGE | {"model_type": "gemma4_unified_text"}

GEMMAS = {"gemma2": GEMMA2, "gemma4": GEMMA4, "gemma4-moe": GEMMA4_MOE}
GEMMA_VARIANTS = {
    "gemma2-no-caps": GEMMA2 | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma4-unified-tied": GEMMA4_UNIFIED | {"tie_word_embeddings": True},
    "gemma4-everything": GEMMA4_MOE | GEMMA4 | {"attention_bias": True, "rms_norm_eps": 0.1, "rope_parameters": None},
}
