"""Writes a tiny random checkpoint of any model type that transformers has."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

VOCAB_SIZE, WINDOW = 331, 19
_SIZES = {
    "vocab_size vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size n_embd d_model embedding_size word_embed_proj_dim": 72,
    "intermediate_size intermediate_size_mlp dense_intermediate_size n_inner ffn_dim dff d_ff ffn_hidden_size": 101,
    "encoder_ffn_dim decoder_ffn_dim": 101,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth": 4,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 6,
    "num_key_value_heads num_experts_per_tok moe_k moe_topk": 2,
    "head_dim kv_channels qk_nope_head_dim": 12,
    "qk_rope_head_dim rotary_dim": 6,
    "v_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input": 10,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 6,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 38,
    "n_group topk_group first_k_dense_replace bos_token_id": 1,
    "eos_token_id": 2,
    "n_shared_experts": 1,
    "pad_token_id num_kv_shared_layers": 0,
    "max_position_embeddings n_positions": 512,
    "initializer_range init_std": 0.1,
}
_MOST_PARAMETERS = 40_000_000


def _tiny_options(usual: Any) -> dict[str, Any]:
    stated = usual.to_dict()
    options: dict[str, Any] = {key: size for keys, size in _SIZES.items() for key in keys.split() if key in stated}
    if stated.get("sliding_window"):
        options["sliding_window"] = WINDOW
    if "kv_lora_rank" in stated:
        options["num_key_value_heads"] = options["num_attention_heads"]
        options.pop("head_dim", None)
    if usual.model_type == "stablelm":  # or it would turn an odd number of features
        options["partial_rotary_factor"] = 0.5
    if "is_decoder" in stated:
        options["is_decoder"] = True
    for key in usual.sub_configs:
        if inner := getattr(usual, key, None):
            options[key] = {"model_type": inner.model_type} | _tiny_options(inner)
    return options


def write_model_type(folder: Path, model_type: str, **overrides: Any) -> Any:
    """Writes a checkpoint in bfloat16. Returns the model that transformers loads from it in float32."""
    config = AutoConfig.for_model(model_type, **_tiny_options(AutoConfig.for_model(model_type)) | overrides)
    kind: Any = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    model = kind.from_config(config)
    for parameter in model.parameters():  # gains, biases and some routers start all alike
        parameter.data += 0.05 * torch.randn_like(parameter)
    for module in model.modules():  # as in training; one family's loader clears this row whatever the file holds
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight.data[module.padding_idx] = 0
    model.bfloat16().save_pretrained(folder)
    return kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
