"""Small configs of Gemma 2 and 4 for `write_checkpoint`, and small checkpoints of the Gemmas that read images."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from tests.support.models import SIZES, perturb_norms_and_biases, sentencepiece_tokenizer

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
"""Like E2B."""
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

_TOWER = {"hidden_size": 36, "intermediate_size": 43, "num_hidden_layers": 2, "num_attention_heads": 3}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 3, "head_dim": 20, "patch_size": 3, "position_embedding_size": 200}
_SEES_WHOLE_IMAGES = {"use_bidirectional_attention": "vision", "sliding_window": 75}
MULTIMODAL_GEMMAS = {
    "gemma3": (
        _COMMON | {"model_type": "gemma3_text", "layer_types": [_LOCAL, _GLOBAL]},
        _TOWER | {"image_size": 31, "patch_size": 5},
    ),
    "gemma4": (GEMMA4, _GEMMA4_TOWER | {"use_clipped_linears": True, "pooling_kernel_size": 2}),
    "gemma4-moe": (GEMMA4_MOE | _SEES_WHOLE_IMAGES, _GEMMA4_TOWER | {"standardize": True, "pooling_kernel_size": 3}),
    "gemma4-unified": (
        GEMMA4_UNIFIED | _SEES_WHOLE_IMAGES,
        {"patch_size": 3, "pooling_kernel_size": 2, "mm_embed_dim": 38, "output_proj_dims": 38, "mm_posemb_size": 80},
    ),
}
"""Each model's `text_config` and `vision_config`."""
BEGIN_IMAGE, IMAGE, END_IMAGE, VIDEO, AUDIO = range(290, 295)


def write_multimodal_gemma(folder, name):
    (text, vision), tokenizer = MULTIMODAL_GEMMAS[name], sentencepiece_tokenizer()
    model_type, spread = text["model_type"].removesuffix("_text"), {"initializer_range": SIZES["initializer_range"]}
    if model_type == "gemma3":
        outer = {"boi_token_index": BEGIN_IMAGE, "image_token_index": IMAGE, "eoi_token_index": END_IMAGE}
        outer["mm_tokens_per_image"] = 9
        processor = Gemma3ImageProcessorPil(size=dict.fromkeys(("height", "width"), vision["image_size"]))
    else:
        outer = {"boi_token_id": BEGIN_IMAGE, "image_token_id": IMAGE, "eoi_token_id": END_IMAGE}
        outer |= {"video_token_id": VIDEO, "audio_token_id": AUDIO}
        sizes = {key: vision[key] for key in ("patch_size", "pooling_kernel_size")}
        processor = Gemma4ImageProcessorPil(max_soft_tokens=70, **sizes)
    text = {"vocab_size": len(tokenizer) + 3, "bos_token_id": 1, "eos_token_id": 2} | SIZES | text
    config = AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision | spread, tie_word_embeddings=False, **outer, **spread
    )
    torch.manual_seed(0)
    model = perturb_norms_and_biases(AutoModelForImageTextToText.from_config(config))
    for tensor_name, tensor in model.state_dict().items():
        if tensor_name.endswith(("_min", "_max")):  # these start infinite
            tensor.uniform_(1, 2).mul_(-1 if tensor_name.endswith("_min") else 1)
        elif tensor_name.endswith(("mm_input_projection_weight", "position_embedding_table")):  # these start all alike
            tensor.normal_(0, 0.2)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)
