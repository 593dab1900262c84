"""The models and settings whose kernels are compiled without a GPU."""

from dataclasses import dataclass, field, replace
from typing import Any

from perf.gpu.shapes import real_config

_GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257}
"""No other decoder has LayerNorm."""
_BERT = {
    "model_type": "bert",
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
}
_QWEN_LAYERS = {"num_hidden_layers": 2, "full_attention_interval": 2}
_SLIDING_AND_FULL = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_ONE_OF_EACH_LAYER = {
    "deepseek-v3": {"num_hidden_layers": 2, "first_k_dense_replace": 1},
    "glm-4.5-air": {"num_hidden_layers": 2},
    "gemma-2-9b": _SLIDING_AND_FULL,
    "gemma-3-27b": _SLIDING_AND_FULL,
    "gemma-4-26b-a4b": _SLIDING_AND_FULL,
    "gemma-4-e2b": {
        "num_hidden_layers": 4,
        "layer_types": 2 * _SLIDING_AND_FULL["layer_types"],
        "num_kv_shared_layers": 2,
    },
    "gpt-oss-20b": _SLIDING_AND_FULL,
    "gpt-oss-120b": _SLIDING_AND_FULL,
    "qwen3.5-0.8b": _QWEN_LAYERS,
    "qwen3.5-397b-a17b": _QWEN_LAYERS,
    "qwen3-next-80b-a3b": _QWEN_LAYERS,
    "lfm2-1.2b": {"num_hidden_layers": 2, "full_attn_idxs": [1]},
    "granite-4-h-tiny": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "nemotron-h-56b": {"num_hidden_layers": 3, "hybrid_override_pattern": "M*-"},
    "nemotron-3-nano-30b-a3b": {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"},
}
"""Cuts a model down to one layer of each kind. Any other model has only one kind."""
_NGRAM = {"speculative_decoding_type": "NGram"}
_FP8_KV = {"kv_cache_dtype": "fp8"}
_EIGHT_RANKS = {"tp_size": 8}


@dataclass(frozen=True)
class Deployment:
    model: str
    weight_format: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    dtype: str = "bfloat16"
    deterministic: bool = False
    kernels: str = ""
    """A pattern for the names of the kernels to compile."""

    @property
    def name(self):
        words = [self.model, self.weight_format or self.dtype, "deterministic" if self.deterministic else "default"]
        return " ".join([*words, *(f"{name}={value}" for name, value in self.settings.items())])

    @property
    def layers(self):
        return _ONE_OF_EACH_LAYER.get(self.model, {}).get("num_hidden_layers", 1)

    @property
    def attention_kinds(self):
        """How many kinds of attention layer it has: with a window or without, and with keys of its own or without."""
        return self.layers if "sliding_attention" in self.config().get("layer_types", ()) else 1

    def config(self):
        if self.model == "gpt-oss-120b":
            config = real_config("gpt-oss-20b") | {"num_local_experts": 128}
        else:
            config = {"gpt2": _GPT2, "bert": _BERT}.get(self.model) or real_config(self.model)
        return config | _ONE_OF_EACH_LAYER.get(self.model, {}) | {"dtype": self.dtype}


@dataclass(frozen=True)
class Matrix:
    capability: int
    deployments: list[Deployment]
    only_matrix_kernels: bool = False
    """Whether to compile only the kernels that hold a `tl.dot`."""


def _both_modes(*arguments, **named):
    return [Deployment(*arguments, **named, deterministic=deterministic) for deterministic in (True, False)]


_INTEGER_WEIGHTS = [
    Deployment("qwen3-30b-a3b", "int4-act-order", deterministic=True),
    Deployment("llama-3.1-8b", "int8", deterministic=True),
    Deployment("qwen3-30b-a3b", "int4-act-order", kernels="matmul"),
    Deployment("llama-3.1-8b", "int8", kernels="matmul"),
]
"""Their matmuls differ between the modes only in split-K."""

_FAMILIES = [
    Deployment("gpt-oss-20b", "mxfp4", deterministic=True),
    Deployment("glm-4.5-air", deterministic=True),
    Deployment("gemma-2-9b", deterministic=True),
    Deployment("gemma-4-26b-a4b", deterministic=True),
    Deployment("qwen3.5-0.8b", None, _NGRAM, deterministic=True),
    Deployment("granite-4-h-tiny", deterministic=True),
    Deployment("lfm2-1.2b", deterministic=True),
]
"""A model for each variant of attention and each recurrent layer."""
_RELATIVES = [
    Deployment("gpt-oss-120b", "mxfp4", _FP8_KV, deterministic=True),
    Deployment("gemma-4-e2b", None, _FP8_KV, deterministic=True),
    Deployment("qwen3.5-397b-a17b", None, _EIGHT_RANKS | _FP8_KV, deterministic=True),
    Deployment("qwen3-next-80b-a3b", deterministic=True),
    Deployment("nemotron-h-56b", deterministic=True),
    Deployment("nemotron-3-nano-30b-a3b", deterministic=True),
]
"""They launch the same kernels at other shapes."""


def _own_kernels(deployment):
    """Leaves out the kernels that other deployments compile in the same form. Only MXFP4's matmul is new."""
    return replace(deployment, kernels="^(?!_matmul)" if deployment.weight_format else "^(?!_matmul|_grouped_matmul)")


# The KV cache's type matters only to attention, and the weights' format only to matmuls, so they are varied together.
MATRICES = {
    "quick": Matrix(
        90,
        [Deployment("llama-3.1-8b", "fp8", deterministic=True), Deployment("deepseek-v3", "nvfp4", _EIGHT_RANKS)],
        only_matrix_kernels=True,
    ),
    "sm_90": Matrix(
        90,
        [
            *_both_modes("llama-3.1-8b", None, _NGRAM),
            *_both_modes("llama-3.1-8b", "fp8", _FP8_KV),
            *_both_modes("llama-3.1-8b", dtype="float32"),
            *_both_modes("gemma-3-27b"),
            *_both_modes("gemma-3-27b", None, _FP8_KV),
            *_both_modes("qwen3-30b-a3b"),
            *_both_modes("qwen3-30b-a3b", "fp8-block", _FP8_KV),
            *_both_modes("deepseek-v3", "fp8-block", _EIGHT_RANKS | _FP8_KV | {"speculative_decoding_type": "MTP"}),
            *_both_modes("deepseek-v3", "nvfp4", _EIGHT_RANKS),
            Deployment("llama-3.1-8b", None, {"quantization": "int4"}),
            Deployment("qwen3-30b-a3b", None, {"quantization": "int4"}),
            *_INTEGER_WEIGHTS,
            *map(_own_kernels, _FAMILIES),
            Deployment("gpt2"),
            Deployment("bert"),
            Deployment("bert", dtype="float32"),
        ],
    ),
    # No test compiles this one, because it takes too long.
    "families": Matrix(
        90, [replace(each, deterministic=mode) for each in _FAMILIES + _RELATIVES for mode in (True, False)]
    ),
    "sm_80": Matrix(
        80,
        [
            *_both_modes("llama-3.1-8b"),
            *_both_modes("gemma-3-27b", "nvfp4", _FP8_KV),
            Deployment("qwen3-30b-a3b", "fp8-block", deterministic=True),
            Deployment("deepseek-v3", "fp8-block"),
            *_INTEGER_WEIGHTS,
            Deployment("gpt2"),
            Deployment("bert"),
        ],
    ),
    "sm_100": Matrix(
        100,
        [
            *_both_modes("llama-3.1-8b"),
            *_both_modes("gemma-3-27b", "fp8-block", _FP8_KV),
            Deployment("deepseek-v3", None, _FP8_KV, deterministic=True),
            *_INTEGER_WEIGHTS,
            Deployment("gpt2"),
            Deployment("bert"),
        ],
    ),
}
