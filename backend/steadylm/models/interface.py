"""The interface between a model and the model runner."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from steadylm.kernels.interface import ForwardPass, KVCache
from steadylm.scheduler.kv_cache.spec import KVCacheSpec


class MLPShape(NamedTuple):
    """The MLPs that one token passes through in a layer: one if it is dense, several in an MoE. For estimates only."""

    intermediate_size: int
    num_active: int = 1

    @classmethod
    def from_config(cls, config: Mapping[str, Any], hidden_size: int) -> "MLPShape":
        def size(key: str, default: int) -> int:
            return value if isinstance(value := config.get(key), int) and value > 0 else default

        intermediate_size = size("moe_intermediate_size", size("intermediate_size", 4 * hidden_size))
        return cls(intermediate_size, size("num_experts_per_tok", 1) + size("n_shared_experts", 0))


class LayerKVCache(NamedTuple):
    cache: KVCache
    group_index: int = 0
    """The layer's KV cache group, as an index into `ForwardBatch.attention_metadata`."""

    @property
    def state(self) -> Tensor:
        """A recurrent layer's state, [rows, state_elements]. It stands in for both keys and values."""
        return self.cache.keys


class Backbone(Protocol):
    """A model's layers, from token ids to final hidden states."""

    vocab_size: int
    context_length: int
    hidden_size: int
    kv_cache_specs: tuple[KVCacheSpec, ...]
    mlp_shape: MLPShape

    def bind_kv_cache(self, layer_caches: Sequence[LayerKVCache]) -> ForwardPass:
        """Takes a cache for each of `kv_cache_specs` that has a group, and returns the forward pass that uses them."""


class Model(Backbone, Protocol):
    def compute_logits(self, hidden_states: Tensor) -> Tensor: ...
