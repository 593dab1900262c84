"""Multi-head and grouped-query attention (GQA), its variants, and how an attention layer is divided among ranks."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from steadylm.kernels.interface import AttentionMetadata, AttentionOptions, Heads
from steadylm.models.context import BuildContext
from steadylm.models.interface import LayerKVCache
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.linear import Linear, Projections, to_device
from steadylm.models.layers.norms import RMSNorm
from steadylm.models.layers.output_projection import OutputProjection
from steadylm.models.tensor_parallel import Shard
from steadylm.scheduler.kv_cache.spec import KVCacheSpec, SharedKVSpec, attention_spec
from steadylm.system import portable_math


class ParallelAttention(ABC):
    """Runs this rank's heads (tensor parallel) or this rank's sequences (DP attention)."""

    kv_cache_spec: KVCacheSpec

    def __init__(self, ctx: BuildContext) -> None:
        self._kernels, self._tp_group, self._lora_manager = ctx.kernels, ctx.tp_group, ctx.lora_manager

    def __call__(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        if self._tp_group.size == 1 or not self._tp_group.attention_dp:
            return self._attend(x, batch, layer_cache)
        local_x, local_batch = self._local_tokens(x, batch)
        indices = local_batch.attention_metadata[0].token_indices
        assert indices is not None
        out = self._kernels.call_torch(_scatter_rows, self._attend(local_x, local_batch, layer_cache), x, indices)
        return self._tp_group.all_reduce_disjoint(self._kernels, out)

    @abstractmethod
    def _attend(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        """Returns the layer's output for the tokens in `x`. It ends with the layer's `_output_projection`."""

    def _output_projection(self, ctx: BuildContext, name: str, inputs: Shard, bias: bool = False) -> OutputProjection:
        """`inputs` are the features of this rank's heads. Every rank has equally many."""
        tp_group = ctx.tp_group.attention_group
        assert inputs.size * tp_group.size == inputs.total
        return OutputProjection(ctx, tp_group, name, [inputs.size] * tp_group.size, bias)

    def _local_tokens(self, x: Tensor, batch: BatchInfo) -> tuple[Tensor, BatchInfo]:
        """Selects the tokens whose KV cache is on this rank. Without DP attention, that is all of them."""
        metadata = tuple(each.local or each for each in batch.attention_metadata)
        if (indices := metadata[0].token_indices) is None:
            return x, batch
        lora_slots, call_torch = batch.lora_slots, self._kernels.call_torch
        if self._lora_manager and lora_slots:
            lora_slots = self._lora_manager.group_by_slot(call_torch(_gather_rows, lora_slots.choices, indices))
        per_token: dict[str, Any] = {
            field: call_torch(_gather_rows, rows, indices)
            for field in ("rope_rows", "last_visible")
            if (rows := getattr(batch.attention_metadata[0], field)) is not None
        }
        metadata = tuple(replace(each, **per_token) for each in metadata)
        return call_torch(_gather_rows, x, indices), BatchInfo(metadata, lora_slots)


def _gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    return rows[indices.clamp(max=len(rows) - 1)]  # a padding token's index is one past the end


def _scatter_rows(rows: Tensor, like: Tensor, indices: Tensor) -> Tensor:
    """Other ranks' tokens get zeros, as `TPGroup.all_reduce_disjoint` expects."""
    return like.new_zeros(len(like) + 1, like.shape[1]).index_copy_(0, indices, rows)[:-1]


class AttentionNames(NamedTuple):
    """The modules whose names differ between architectures."""

    o_proj: str = "o_proj"
    q_norm: str = "q_norm"
    k_norm: str = "k_norm"


_LLAMA_NAMES = AttentionNames()


class Attention(ParallelAttention):
    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        rope: Tensor | None,
        window: int = 0,
        *,
        heads: Heads | None = None,
        names: AttentionNames = _LLAMA_NAMES,
        qkv_bias: bool = False,
        out_bias: bool = False,
        scale: float | None = None,
        qk_norm_offset: float | None = None,
        sinks: bool = False,
        soft_cap: float = 0.0,
        bidirectional_spans: bool = False,
    ) -> None:
        """`rope` is as in `Kernels.rope_and_store`, and the last three arguments are as in `AttentionOptions`.

        `heads` are the layer's heads before sharding, if they are not the config's. A `qk_norm_offset`, even 0, turns
        on QK norm: an RMSNorm of each query and key head, before RoPE.
        """
        super().__init__(ctx)
        heads = heads or ctx.heads
        query_heads, kv_heads = ctx.tp_group.shard_heads(heads)
        self._heads = Heads(query_heads.size, kv_heads.size, heads.size)
        self._rope, self._window, self._scale = rope, window, scale or portable_math.rsqrt(heads.size)
        self.kv_cache_spec = attention_spec(self._heads, window)
        self._qkv_proj = Linear(ctx, ctx.hidden_size, self._projections(name, query_heads, kv_heads), qkv_bias)
        self._o_proj = self._output_projection(ctx, f"{name}.{names.o_proj}", query_heads.scaled(heads.size), out_bias)
        self._qk_norm = None
        if qk_norm_offset is not None:
            self._qk_norm = self._head_norm(ctx, f"{name}.{names.q_norm}", f"{name}.{names.k_norm}", qk_norm_offset)
        sink_logits = None
        if sinks:
            sink_logits = to_device(ctx, [query_heads.select(ctx.weights.read(f"{name}.sinks", heads.query))])
        self._options = AttentionOptions(sink_logits, soft_cap, bidirectional_spans)

    def store_kv(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> None:
        """Writes the tokens' keys and values to the KV cache, without attending."""
        self._project(*self._local_tokens(x, batch), layer_cache)

    def _projections(self, name: str, query_heads: Shard, kv_heads: Shard) -> Projections:
        queries, kv = query_heads.scaled(self._heads.size), kv_heads.scaled(self._heads.size)
        return {f"{name}.q_proj": queries, f"{name}.k_proj": kv, f"{name}.v_proj": kv}

    def _head_norm(self, ctx: BuildContext, q_norm: str, k_norm: str, offset: float) -> RMSNorm:
        return RMSNorm(ctx, self._heads.size, {q_norm: self._heads.query, k_norm: self._heads.kv}, offset)

    def _attend(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        return self._o_proj(self._head_outputs(x, batch, layer_cache), batch)

    def _head_outputs(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        qkv, metadata = self._project(x, batch, layer_cache), batch.attention_metadata[layer_cache.group_index]
        return self._kernels.attend(
            qkv, metadata, layer_cache.cache, self._heads, self._scale, self._window, self._options
        )

    def _project(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        """Returns rows that start with the finished queries, and caches the keys and values."""
        qkv = self._qkv_proj(x, batch)
        if self._qk_norm:
            self._qk_norm(qkv)
        self._rope_and_store(qkv, batch.attention_metadata[layer_cache.group_index], layer_cache)
        return qkv

    def _rope_and_store(self, qkv: Tensor, metadata: AttentionMetadata, layer_cache: LayerKVCache) -> None:
        self._kernels.rope_and_store(qkv, self._rope, metadata, layer_cache.cache, self._heads)


class GatedAttention(Attention):
    """Multiplies the heads' outputs by the sigmoid of a gate, as Qwen3-Next and Qwen3.5 do.

    For each head, `q_proj` has the query's rows and then the gate's.
    """

    def __init__(self, ctx: BuildContext, name: str, rope: Tensor | None, window: int = 0, **options: Any) -> None:
        super().__init__(ctx, name, rope, window, **options)
        query_heads, _ = ctx.tp_group.shard_heads(options.get("heads") or ctx.heads)
        gates = {f"{name}.q_proj": self._q_proj_rows(query_heads, half=1)}
        self._gate_proj = Linear(ctx, ctx.hidden_size, gates, options.get("qkv_bias", False))

    def _q_proj_rows(self, query_heads: Shard, half: int) -> Shard:
        def every_other(heads: Shard) -> Shard:
            indices = (2 * head + half for run in heads.ranges for head in run)
            return Shard(2 * heads.total, tuple(range(index, index + 1) for index in indices))

        return Shard.derive(every_other, query_heads).scaled(self._heads.size)

    def _projections(self, name: str, query_heads: Shard, kv_heads: Shard) -> Projections:
        queries = self._q_proj_rows(query_heads, half=0)
        return {**super()._projections(name, query_heads, kv_heads), f"{name}.q_proj": queries}

    def _head_outputs(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        out = super()._head_outputs(x, batch, layer_cache)
        self._kernels.multiply(out, self._kernels.activate(self._gate_proj(x, batch), "sigmoid", False))
        return out


class ValueNormAttention(Attention):
    """Gemma 4's attention, whose QK norm also covers the values, with no weights for them.

    With `k_eq_v` there is no `v_proj`: a value is its key, before the key's norm and RoPE.
    """

    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        rope: Tensor | None,
        window: int = 0,
        *,
        k_eq_v: bool = False,
        **options: Any,
    ) -> None:
        self._k_eq_v = k_eq_v
        super().__init__(ctx, name, rope, window, **options)
        assert self._qk_norm

    def _projections(self, name: str, query_heads: Shard, kv_heads: Shard) -> Projections:
        if not self._k_eq_v:
            return super()._projections(name, query_heads, kv_heads)
        twice = Shard.derive(lambda heads: Shard(heads.total, 2 * heads.ranges), kv_heads)
        return {
            f"{name}.q_proj": query_heads.scaled(self._heads.size),
            f"{name}.k_proj": twice.scaled(self._heads.size),
        }

    def _head_norm(self, ctx: BuildContext, q_norm: str, k_norm: str, offset: float) -> RMSNorm:
        queries, kv, size = self._heads
        return RMSNorm(ctx, size, {q_norm: queries, k_norm: kv}, offset, unweighted=kv)


class SharedKVAttention(Attention):
    """Has only queries, and attends to the keys and values that the earlier layer `source_layer` has cached."""

    def __init__(
        self, ctx: BuildContext, name: str, rope: Tensor | None, window: int = 0, *, source_layer: int, **options: Any
    ) -> None:
        super().__init__(ctx, name, rope, window, **options)
        self.kv_cache_spec = SharedKVSpec(*self._heads, source_layer, window)

    def _projections(self, name: str, query_heads: Shard, kv_heads: Shard) -> Projections:
        return {f"{name}.q_proj": query_heads.scaled(self._heads.size)}

    def _head_norm(self, ctx: BuildContext, q_norm: str, k_norm: str, offset: float) -> RMSNorm:
        return RMSNorm(ctx, self._heads.size, {q_norm: self._heads.query}, offset)

    def _rope_and_store(self, qkv: Tensor, metadata: AttentionMetadata, layer_cache: LayerKVCache) -> None:
        if self._rope is not None:
            self._kernels.rope_queries(qkv, self._rope, metadata, self._heads)
