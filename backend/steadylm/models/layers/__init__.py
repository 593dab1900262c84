"""The layers that architectures are built from. Each loads its own weights, by their names in the checkpoint.

A forward pass is recorded and replayed as a graph. So a layer must do all its work through the kernels, and must branch
only on shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from steadylm.kernels.interface import AttentionMetadata, Grouping
from steadylm.models.interface import LayerKVCache
from steadylm.scheduler.kv_cache.spec import KVCacheSpec


@dataclass(frozen=True)
class BatchInfo:
    """What a layer knows about the tokens in its input."""

    attention_metadata: tuple[AttentionMetadata, ...]
    lora_slots: Grouping | None = None
    """None if no token has a LoRA adapter."""
    side_inputs: tuple[Tensor, ...] = ()
    """Tensors with a row for each token, which enter at some layers. Gemma 4's per-layer embeddings are one."""


AddNorm = Callable[[Tensor, Tensor], Tensor]
"""Adds `x` to the residual stream in place, and returns the normalized stream."""

FeedForward = Callable[[Tensor, BatchInfo], Tensor]
"""An MLP or an MoE, which treats each token independently."""


class TokenMixer(Protocol):
    """A layer, such as attention, through which a token sees the tokens before it."""

    kv_cache_spec: KVCacheSpec

    def __call__(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache, /) -> Tensor: ...
