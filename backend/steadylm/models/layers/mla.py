"""Multi-head latent attention (MLA): keys and values are projections of one short latent vector for each token.

The KV cache holds only that vector. The absorbed form never builds keys or values. It applies a head's key projection
(W_UK) to its query instead, and its value projection (W_UV) to the attention output. Batch-invariant kernels use that
form for prefill too, so that prefill and decode give the same bits. Other kernels may decompress for a long prefill.
"""

from functools import cache

import torch
from torch import Tensor

from steadylm.kernels.interface import Heads, MLAVectors
from steadylm.kernels.weights import Weight, dequantize
from steadylm.models.context import BuildContext
from steadylm.models.interface import LayerKVCache
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.attention import ParallelAttention
from steadylm.models.layers.linear import Linear, read_projection, shard_weight
from steadylm.models.layers.matmul import GroupedMatmul
from steadylm.models.layers.norms import RMSNorm
from steadylm.models.tensor_parallel import Shard
from steadylm.scheduler.kv_cache.spec import MLASpec
from steadylm.system import portable_math

_LATENT_NORM_EPS = 1e-6  # `rms_norm_eps` does not apply to the two inner norms


class MLAAttention(ParallelAttention):
    def __init__(self, ctx: BuildContext, name: str, rope: Tensor, scale_factor: float = 1.0) -> None:
        """`scale_factor` multiplies the usual softmax scale."""
        super().__init__(ctx)
        kernels, hidden_size, bias = ctx.kernels, ctx.hidden_size, bool(ctx.config["attention_bias"])
        total_heads, kv_rank, v_dim = map(ctx.size, ("num_attention_heads", "kv_lora_rank", "v_head_dim"))
        nope_dim, rope_dim = ctx.size("qk_nope_head_dim"), rope.shape[1]
        heads, _ = ctx.tp_group.shard_heads(Heads(total_heads, 1, kv_rank))
        self.kv_cache_spec = MLASpec(heads.size, 1, kv_rank + rope_dim)
        self._rope, self._interleaved = rope, bool(ctx.config["rope_interleave"])
        self._num_heads, self._qk_dim, self._v_dim = heads.size, nope_dim + rope_dim, v_dim
        self._scale = scale_factor * portable_math.rsqrt(self._qk_dim)

        self._q_a_proj = None
        if ctx.config["q_lora_rank"] is None:
            self._q_proj = Linear(ctx, hidden_size, {f"{name}.q_proj": heads.scaled(self._qk_dim)})
        else:
            q_rank = ctx.size("q_lora_rank")
            self._q_a_proj = _DownProjection(ctx, f"{name}.q_a_proj", f"{name}.q_a_layernorm", q_rank)
            self._q_proj = Linear(ctx, q_rank, {f"{name}.q_b_proj": heads.scaled(self._qk_dim)})
        self._kv_a_proj = _DownProjection(
            ctx, f"{name}.kv_a_proj_with_mqa", f"{name}.kv_a_layernorm", kv_rank, rope_dim
        )

        # All heads are split, because all of them decide whether W_UK stays quantized. Every rank must decide alike.
        kv_b_rows, (own,) = heads.scaled(nope_dim + v_dim), heads.ranges
        kv_b_proj = read_projection(ctx, f"{name}.kv_b_proj", kv_b_rows.total, kv_rank)
        w_uk, w_uv = (each[own.start : own.stop] for each in split_kv_b_proj(kv_b_proj, total_heads, nope_dim))
        self._w_uk, self._w_uv = GroupedMatmul(kernels, w_uk, heads.size), GroupedMatmul(kernels, w_uv, heads.size)
        kv_b_proj = shard_weight(kv_b_proj, kv_b_rows, Shard.of(kv_rank))
        self._decompressor = kernels.pack_mla_decompressor(kv_b_proj, heads.size, nope_dim)
        self._o_proj = self._output_projection(ctx, f"{name}.o_proj", heads.scaled(v_dim), bias)

    def store_kv(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> None:
        """Writes the tokens' latent vectors to the KV cache, without attending."""
        self._store_local_kv(*self._local_tokens(x, batch), layer_cache)

    def _store_local_kv(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> None:
        kernels, metadata = self._kernels, batch.attention_metadata[layer_cache.group_index]
        latent = kernels.split_and_rotate(self._kv_a_proj(x, batch), self._rope, metadata.positions, self._interleaved)
        kernels.store_latent(latent, metadata, layer_cache.cache)

    def _attend(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        kernels, num_heads = self._kernels, self._num_heads
        metadata, kv_cache = batch.attention_metadata[layer_cache.group_index], layer_cache.cache
        self._store_local_kv(x, batch, layer_cache)
        q = self._q_proj(self._q_a_proj(x, batch) if self._q_a_proj else x, batch).view(-1, self._qk_dim)
        q_nope, q_rope = kernels.split_and_rotate(q, self._rope, metadata.positions, self._interleaved)
        by_head = kernels.group_rows(_head_indices(num_heads, len(x).bit_length(), x.device)[: len(x)], num_heads)
        absorbed = MLAVectors(self._w_uk(q_nope, by_head), q_rope)
        decompressor = self._decompressor if self._decompressor and self._decompressor.may_take(metadata) else None
        attend = decompressor.attend_absorbed if decompressor else kernels.attend_mla
        out = self._w_uv(attend(absorbed, metadata, kv_cache, self._scale), by_head)
        if decompressor:  # fills in the rows of the long prefills, which `attend_absorbed` skipped
            decompressor.attend(MLAVectors(q_nope, q_rope), metadata, kv_cache, self._scale, out)
        return self._o_proj(out.view(-1, num_heads * self._v_dim), batch)


class _DownProjection:
    """Projects to `rank` features that are normalized, followed by `rope_dim` that are not."""

    def __init__(self, ctx: BuildContext, name: str, norm: str, rank: int, rope_dim: int = 0) -> None:
        self._linear = Linear(ctx, ctx.hidden_size, {name: rank + rope_dim}, bool(ctx.config["attention_bias"]))
        self._norm = RMSNorm(ctx, rank, {norm: 1}, eps=_LATENT_NORM_EPS)

    def __call__(self, x: Tensor, batch: BatchInfo) -> Tensor:
        out = self._linear(x, batch)
        self._norm(out)
        return out


@cache
def _head_indices(num_heads: int, log2_tokens: int, device: torch.device) -> Tensor:
    """Sends every token to every head's matrix in a grouped matmul. Never freed, because replayed graphs read it."""
    return torch.arange(num_heads, device=device).repeat(2**log2_tokens, 1)


def split_kv_b_proj(weight: Weight, num_heads: int, nope_dim: int) -> tuple[list[Weight], list[Weight]]:
    """Returns each head's W_UK, transposed, and each head's W_UV. They stay quantized where the format allows."""

    def stack(rows: slice) -> Weight:
        def cut(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, 0, (num_heads, -1))[:, rows].contiguous()

        return cut(weight) if isinstance(weight, Tensor) else weight.map(cut)

    return _unstack(_transpose(stack(slice(nope_dim)))), _unstack(stack(slice(nope_dim, None)))


def _transpose(stack: Weight) -> Weight:
    if not isinstance(stack, Tensor):
        if transposed := stack.format.transpose(stack):
            return transposed
        stack = dequantize(stack.map(lambda tensor: tensor.flatten(0, 1))).view(*stack.codes.shape[:2], -1)
    return stack.mT.contiguous()


def _unstack(stack: Weight) -> list[Weight]:
    if isinstance(stack, Tensor):
        return list(stack.unbind())
    return [stack.with_tensors(tensors) for tensors in zip(*map(Tensor.unbind, stack.tensors), strict=True)]
