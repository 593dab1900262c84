"""Multi-head and grouped-query attention (GQA), and how any attention layer is divided among ranks."""

from abc import ABC, abstractmethod

from torch import Tensor

from steadylm.kernels.interface import Heads
from steadylm.models.context import BuildContext
from steadylm.models.interface import LayerKVCache
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.linear import Linear
from steadylm.models.layers.norms import RMSNorm
from steadylm.scheduler.kv_cache.spec import KVCacheSpec, attention_spec


class ParallelAttention(ABC):
    """Runs this rank's heads (tensor parallel) or this rank's sequences (DP attention), and all-reduces the result."""

    kv_cache_spec: KVCacheSpec

    def __init__(self, ctx: BuildContext) -> None:
        self._kernels, self._tp_group, self._lora_manager = ctx.kernels, ctx.tp_group, ctx.lora_manager

    def __call__(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        if self._tp_group.size == 1:
            return self._attend(x, batch, layer_cache)
        if not self._tp_group.attention_dp:
            return self._tp_group.all_reduce(self._kernels, self._attend(x, batch, layer_cache))
        local_x, local_batch = self._local_tokens(x, batch)
        indices = local_batch.attention_metadata[0].token_indices
        assert indices is not None
        out = self._kernels.call_torch(_scatter_rows, self._attend(local_x, local_batch, layer_cache), x, indices)
        return self._tp_group.all_reduce(self._kernels, out)

    @abstractmethod
    def _attend(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        """Returns this rank's output, before the all-reduce."""

    def _local_tokens(self, x: Tensor, batch: BatchInfo) -> tuple[Tensor, BatchInfo]:
        """Selects the tokens whose KV cache is on this rank. Without DP attention, that is all of them."""
        metadata = tuple(each.local or each for each in batch.attention_metadata)
        if (indices := metadata[0].token_indices) is None:
            return x, batch
        lora_slots, call_torch = batch.lora_slots, self._kernels.call_torch
        if self._lora_manager and lora_slots:
            lora_slots = self._lora_manager.group_by_slot(call_torch(_gather_rows, lora_slots.choices, indices))
        return call_torch(_gather_rows, x, indices), BatchInfo(metadata, lora_slots)


def _gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    return rows[indices.clamp(max=len(rows) - 1)]  # a padding token's index is one past the end


def _scatter_rows(rows: Tensor, like: Tensor, indices: Tensor) -> Tensor:
    """Other ranks' tokens get zeros, so the all-reduce gives the same bits whichever rank had a token."""
    return like.new_zeros(len(like) + 1, like.shape[1]).index_copy_(0, indices, rows)[:-1]


class Attention(ParallelAttention):
    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        rope: Tensor,
        window: int = 0,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        scale: float | None = None,
        qk_norm_offset: float | None = None,
    ) -> None:
        """A `qk_norm_offset`, even 0, turns on QK norm: an RMSNorm of each query and key head, before RoPE."""
        super().__init__(ctx)
        head_size = ctx.heads.size
        query_heads, kv_heads = ctx.tp_group.shard_heads(ctx.heads)
        self._heads = Heads(query_heads.size, kv_heads.size, head_size)
        self._rope, self._window, self._scale = rope, window, scale or head_size**-0.5
        self.kv_cache_spec = attention_spec(self._heads, window)
        queries, kv = query_heads.scaled(head_size), kv_heads.scaled(head_size)
        projections = {f"{name}.q_proj": queries, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self._qkv_proj = Linear(ctx, ctx.hidden_size, projections, qkv_bias)
        self._o_proj = Linear(ctx, queries, {f"{name}.o_proj": ctx.hidden_size}, out_bias)
        norms = {f"{name}.q_norm": query_heads.size, f"{name}.k_norm": kv_heads.size}
        self._qk_norm = None if qk_norm_offset is None else RMSNorm(ctx, head_size, norms, qk_norm_offset)

    def _attend(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        metadata, cache = batch.attention_metadata[layer_cache.group_index], layer_cache.cache
        qkv = self._qkv_proj(x, batch)
        if self._qk_norm:
            self._qk_norm(qkv)
        self._kernels.rope_and_store(qkv, self._rope, metadata, cache, self._heads)
        return self._o_proj(self._kernels.attend(qkv, metadata, cache, self._heads, self._scale, self._window), batch)
