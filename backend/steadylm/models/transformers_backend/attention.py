"""Our paged attention, registered with transformers' `AttentionInterface`.

transformers passes queries, keys and values as [1, heads, tokens, head size], and expects [1, tokens, heads, head
size].
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function
from transformers import AttentionInterface, AttentionMaskInterface

from steadylm.kernels.interface import AttentionMetadata, Heads, Kernels
from steadylm.models.interface import LayerKVCache
from steadylm.models.rope import identity_rope_table
from steadylm.models.transformers_backend import UnsupportedModel
from steadylm.scheduler.kv_cache.spec import KVCacheSpec, attention_spec
from steadylm.system import portable_math

ATTENTION_NAME = "steadylm"
OWN_MASK = "it makes or changes its attention mask in a way that our kernels cannot follow"

_UNSUPPORTED = {"softcap": "a soft cap", "s_aux": "sinks", "sinks": "sinks", "position_bias": "a bias by position"}
_IGNORED = ("dropout", "is_causal", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict")


class LazyMask(NamedTuple):
    """A layer's attention mask, as a function of (sequence, head, query position, key position)."""

    is_visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """Called if a model computes with its mask, instead of passing it to the attention interface."""
        raise UnsupportedModel(OWN_MASK)


def paged_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Dispatches to the active `KernelMode`, because not every model passes extra arguments down to its attention."""
    return handle_torch_function(paged_attention, (query,), query, key, value, attention_mask, **options), None


AttentionInterface.register(ATTENTION_NAME, paged_attention)
AttentionMaskInterface.register(ATTENTION_NAME, lambda mask_function, **_: LazyMask(mask_function))


class AttentionProbe:
    """Replaces attention for one pass, to record each layer's `KVCacheSpec` and to refuse what our kernels lack."""

    def __init__(self, max_positions: int) -> None:
        self._max_positions = max_positions
        self.specs: list[KVCacheSpec] = []

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, scaling: float | None = None, **options: Any
    ) -> Tensor:
        for name, option in options.items():
            if name in _UNSUPPORTED and option is not None:
                raise UnsupportedModel(f"its attention has {_UNSUPPORTED[name]} ({name})")
            if name not in _IGNORED and isinstance(option, Tensor):
                raise UnsupportedModel(f"its attention takes {name}, which our kernels do not")
        if not isinstance(mask, LazyMask) or key.shape[2] != query.shape[2]:
            raise UnsupportedModel("its attention has a mask or keys of its own making")
        head_size = max(query.shape[3], value.shape[3])
        heads = Heads(query.shape[1], key.shape[1], head_size + head_size % 2)
        self.specs.append(attention_spec(heads, self._sliding_window(mask, query.device)))
        return value.repeat_interleave(heads.query // heads.kv, dim=1).transpose(1, 2).contiguous()

    def _sliding_window(self, mask: LazyMask, device: torch.device) -> int:
        """Samples the mask at a few query positions, because some models have a window without declaring it."""
        keys = torch.arange(self._max_positions, device=device)
        queries = torch.cat([keys[:2], keys[:: max(len(keys) // 7, 1) | 1], keys[-2:]])[:, None]
        try:
            visible = mask.is_visible(keys[0], keys[0], queries, keys).expand(len(queries), -1)
        except IndexError:  # it has looked up a position in a tensor that describes the probe's few tokens
            raise UnsupportedModel("its attention mask depends on the tokens, and not only on positions") from None
        window, distances = int(visible[-1].sum()), queries - keys
        if (visible & (distances < 0)).any():
            raise UnsupportedModel("its attention is not causal")
        if not torch.equal(visible, (distances >= 0) & (distances < window)):
            raise UnsupportedModel("its attention mask is neither fully causal nor a sliding window")
        return window if window < self._max_positions else 0


class PagedAttention:
    """Attention for one forward pass. The model calls it once for each layer, in the order that the probe recorded."""

    def __init__(
        self,
        kernels: Kernels,
        specs: Sequence[KVCacheSpec],
        layer_caches: Sequence[LayerKVCache],
        metadata: Sequence[AttentionMetadata],
    ) -> None:
        self._kernels, self._metadata, self._layers = kernels, metadata, zip(specs, layer_caches, strict=True)
        # The model has already applied RoPE. So we store its keys as if at position 0, with a one-row identity table.
        self._store_metadata = [replace(each, positions=torch.zeros_like(each.positions)) for each in metadata]
        self._identity_ropes: dict[int, Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: LazyMask, scaling: float | None = None, **_: Any
    ) -> Tensor:
        kernels, (spec, (cache, table)) = self._kernels, next(self._layers)
        heads, scale = Heads(*spec.heads), scaling or portable_math.rsqrt(query.shape[3])
        parts = [_pad_heads(each[0].transpose(0, 1), heads.size) for each in (query, key, value)]
        qkv = torch.cat(parts, dim=1).flatten(1).to(kernels.dtype).contiguous()
        if heads.size not in self._identity_ropes:
            self._identity_ropes[heads.size] = identity_rope_table(heads.size, 1).to(kernels.device, non_blocking=True)
        kernels.rope_and_store(qkv, self._identity_ropes[heads.size], self._store_metadata[table], cache, heads)
        assert spec.group
        out = kernels.attend(qkv, self._metadata[table], cache, heads, float(scale), spec.group.window)
        return out.view(1, -1, heads.query, heads.size)[..., : value.shape[3]].to(query.dtype).contiguous()


def _pad_heads(x: Tensor, head_size: int) -> Tensor:
    """The kernels need one even head size for queries, keys and values. Zero padding changes no attention score."""
    return x if x.shape[-1] == head_size else functional.pad(x, (0, head_size - x.shape[-1]))
