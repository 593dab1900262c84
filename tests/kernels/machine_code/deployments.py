"""The models and settings whose kernels are compiled without a GPU."""

from dataclasses import dataclass, field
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
_FP8_KV = {"kv_cache_dtype": "fp8"}
_EIGHT_RANKS = {"tp_size": 8}


@dataclass(frozen=True)
class Deployment:
    model: str
    weight_format: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    dtype: str = "bfloat16"
    deterministic: bool = False

    @property
    def name(self):
        words = [self.model, self.weight_format or self.dtype, "deterministic" if self.deterministic else "default"]
        return " ".join([*words, *(f"{name}={value}" for name, value in self.settings.items())])

    @property
    def layers(self):
        """Gemma has layers with and without a window, and DeepSeek with and without experts."""
        return 2 if self.model in ("gemma-3-27b", "deepseek-v3") else 1

    def config(self):
        return ({"gpt2": _GPT2, "bert": _BERT}.get(self.model) or real_config(self.model)) | {"dtype": self.dtype}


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
]
"""Their matmuls are the same in both modes."""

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
            *_both_modes("llama-3.1-8b", None, {"speculative_decoding_type": "NGram"}),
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
            Deployment("gpt2"),
            Deployment("bert"),
            Deployment("bert", dtype="float32"),
        ],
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
