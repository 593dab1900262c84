"""What each `model_type` means: how a native architecture's config is normalized, and checks on all other types.

Any other type runs on the transformers backend. The checks here refuse what its config.json already rules out, without
torch or the weights. `models/transformers_backend` finds the remaining problems when it builds and tests the model.
"""

import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadylm.checkpoint.config_defaults import ENCODER_DEFAULTS, NATIVE_MODEL_DEFAULTS
from steadylm.system.errors import SetupError, short_repr

_ROBERTA_TYPES = ("camembert", "roberta", "xlm-roberta")
_DISTILBERT_ALIASES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
}

_GEMMA4_TYPES = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
UNSTABLE_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", *_GEMMA4_TYPES, "glm4", "gpt_oss")
"""Fine-tunes of these types are often saved in float16 anyway. Gemma's activations overflow it."""

_KEY_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "num_experts": "num_local_experts",
}
_OUTER_KEYS = ("model_type", "eos_token_id", "tie_word_embeddings")
"""For these keys, a multimodal config's top level overrides its `text_config`."""

_RECURRENT_KEYS = re.compile(r"mamba_.*|ssm_.*|state_size|lru_width|linear_attn_config|full_attn_idxs")
_SUPPORTED_LAYER_TYPES = ("full_attention", "sliding_attention", "attention")
_CAUSAL_LM_SUFFIXES = ("CausalLM", "LMHeadModel", "ForConditionalGeneration", "Decoder")
_UNSUPPORTED_KEYS = {
    "is_encoder_decoder": "it is an encoder-decoder",
    "num_decoder_layers": "it is an encoder-decoder",
    "encoder_layers": "it is an encoder-decoder, or half of one",
    "add_cross_attention": "it attends to an encoder",
    "alibi": "its attention has ALiBi",
    "attn_logit_softcapping": "its attention has a soft cap",
    "attention_chunk_size": "its attention is chunked",
    "index_topk": "its attention is sparse",
}


def normalize_config(config: dict[str, Any]) -> dict[str, Any]:
    """Lifts `text_config` to the top level, adds the usual name of each aliased key, and fills in the defaults."""
    model_type, text_config = str(config.get("model_type")), config.get("text_config")
    if isinstance(text_config, dict):
        config = config | text_config | {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
    aliases = _DISTILBERT_ALIASES if model_type == "distilbert" else _KEY_ALIASES
    renamed = {usual: config[alias] for alias, usual in aliases.items() if alias in config}
    defaults = ENCODER_DEFAULTS if is_encoder(config) else NATIVE_MODEL_DEFAULTS
    return defaults.get(model_type, {}) | renamed | config


def model_class(config: Mapping[str, Any]) -> str:
    """The transformers class that saved the checkpoint, such as "BertModel". Empty if the config does not say."""
    classes = config.get("architectures")
    return str(classes[0]) if classes and isinstance(classes, list) else ""


def is_encoder(config: Mapping[str, Any]) -> bool:
    """A BERT that was trained as a causal language model is not one. It runs on the transformers backend."""
    is_causal = config.get("is_decoder") or model_class(config).endswith(_CAUSAL_LM_SUFFIXES)
    return str(config.get("model_type")) in ENCODER_DEFAULTS and not is_causal


def is_native(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in NATIVE_MODEL_DEFAULTS or is_encoder(config)


def first_position(config: Mapping[str, Any]) -> int:
    """The row of the position embeddings that a sequence's first token gets. RoBERTa counts from after its pad id."""
    if config["model_type"] not in _ROBERTA_TYPES:
        return 0
    if type(pad_id := config.get("pad_token_id")) is not int or pad_id < 0:
        raise SetupError(f"The model's pad_token_id must be a number from 0 up, not {short_repr(pad_id)}.")
    return pad_id + 1


def check_fallback_config(config: dict[str, Any], has_quant_file: bool) -> None:
    if not isinstance(model_type := config.get("model_type"), str):
        raise SetupError("The model's config.json has no model_type.")
    if has_quant_file or config.get("quantization_config"):
        raise unsupported_model_error(model_type, "it is quantized, which only steadylm's own architectures may be")
    if cause := _fallback_problem(config):
        raise unsupported_model_error(model_type, cause)


def unsupported_model_error(model_type: object, cause: str) -> SetupError:
    return SetupError(f"The model's type is {short_repr(model_type)}, which steadylm cannot serve: {cause}.")


def layer_types_problem(layer_types: object) -> str | None:
    if not isinstance(layer_types, list | tuple):
        return None
    unsupported = [each for each in layer_types if each not in _SUPPORTED_LAYER_TYPES]
    return f"it has layers of the type {short_repr(unsupported[0])}" if unsupported else None


def _fallback_problem(config: dict[str, Any]) -> str | None:
    if config.get("auto_map") and not _is_in_transformers(config["model_type"]):
        return "it needs the code that comes with the checkpoint, which is never run"
    for key, cause in _UNSUPPORTED_KEYS.items():
        if config.get(key):
            return f"{cause} ({key})"
    if problem := layer_types_problem(config.get("layer_types")):
        return problem
    for key in filter(_RECURRENT_KEYS.fullmatch, config):
        if config[key] and not config.get("layer_types"):  # a hybrid family's model may list only attention layers
            return f"it has state-space or other recurrent layers ({key})"
    if (name := model_class(config)) and not name.endswith(_CAUSAL_LM_SUFFIXES):
        return f"{short_repr(name)} is not a causal language model, nor an encoder of {', '.join(ENCODER_DEFAULTS)}"
    return None


def _is_in_transformers(model_type: str) -> bool:
    """Looks for the model's folder, because importing transformers' models would load torch."""
    package = importlib.util.find_spec("transformers")
    name = model_type.replace("-", "_").removesuffix("_text")
    return bool(package and name.isidentifier() and (Path(str(package.origin)).parent / "models" / name).is_dir())
