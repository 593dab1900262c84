"""The decoder stack that all native architectures share, and DeepSeek's multi-token prediction (MTP) layer on top."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steadylm.kernels.interface import ForwardBatch, ForwardPass
from steadylm.models.context import BuildContext
from steadylm.models.interface import LayerKVCache, MLPShape
from steadylm.models.layers import AddNorm, BatchInfo, FeedForward, TokenMixer
from steadylm.models.layers.embedding import Embedding
from steadylm.models.layers.linear import Linear
from steadylm.models.layers.mla import MLAAttention
from steadylm.models.layers.norms import AddRMSNorm, RMSNorm


class DecoderLayer(NamedTuple):
    attention_norm: AddNorm
    attention: TokenMixer
    mlp_norm: AddNorm
    mlp: FeedForward


class Decoder:
    def __init__(self, ctx: BuildContext, embedding: Embedding, layers: Sequence[DecoderLayer], norm: AddNorm) -> None:
        self._kernels, self._lora_manager = ctx.kernels, ctx.lora_manager
        self.embedding, self._layers, self._final_norm = embedding, layers, norm
        self.vocab_size, self.context_length = ctx.size("vocab_size"), ctx.context_length
        self.hidden_size, self.mlp_shape = ctx.hidden_size, MLPShape.from_config(ctx.config, ctx.hidden_size)
        self.kv_cache_specs = tuple(layer.attention.kv_cache_spec for layer in layers)

    def bind_kv_cache(self, layer_caches: Sequence[LayerKVCache]) -> ForwardPass:
        return self._kernels.with_graph_replay(partial(self.forward, layer_caches))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.embedding.logits(hidden_states)

    def forward(self, layer_caches: Sequence[LayerKVCache], inputs: ForwardBatch) -> Tensor:
        """Returns the final hidden states of the tokens in `inputs.logits_indices`."""
        kernels, batch = self._kernels, self._batch_info(inputs, inputs.lora_slots)
        x = self.embedding(inputs)
        residual = kernels.new_residual(x)
        with kernels.share_attention_plans():
            for layer, layer_cache in zip(self._layers, layer_caches, strict=True):
                x = layer.attention(layer.attention_norm(x, residual), batch, layer_cache)
                if layer is self._layers[-1]:  # all KV is now stored, so only tokens that need logits go on
                    x, residual = kernels.take(x, inputs.logits_indices), kernels.take(residual, inputs.logits_indices)
                    batch = self._batch_info(inputs, inputs.logits_lora_slots)
                x = layer.mlp(layer.mlp_norm(x, residual), batch)
        return self._final_norm(x, residual)

    def _batch_info(self, inputs: ForwardBatch, lora_slots: Tensor | None) -> BatchInfo:
        if not self._lora_manager or lora_slots is None:
            return BatchInfo(inputs.attention_metadata)
        return BatchInfo(inputs.attention_metadata, self._lora_manager.group_by_slot(lora_slots))


class MTPModel:
    """A decoder with an MTP layer, which shares the decoder's embedding and LM head.

    At position i, the layer takes hidden state i and token i + 1, and predicts hidden state i + 1. That prediction can
    be fed back in, to draft several tokens. The layer's KV cache is the last of the model's, in the same blocks, so
    it is shared, offloaded and freed with them.
    """

    def __init__(self, ctx: BuildContext, decoder: Decoder, name: str, attention: MLAAttention, mlp: FeedForward):
        self.vocab_size, self.context_length = decoder.vocab_size, decoder.context_length
        self.hidden_size, self.mlp_shape = decoder.hidden_size, decoder.mlp_shape
        self.kv_cache_specs = (*decoder.kv_cache_specs, attention.kv_cache_spec)
        self._kernels, self._decoder, self._attention, self._mlp = ctx.kernels, decoder, attention, mlp
        self._eh_norm = RMSNorm(ctx, self.hidden_size, {f"{name}.enorm": 1, f"{name}.hnorm": 1})
        self._eh_proj = Linear(ctx, 2 * self.hidden_size, {f"{name}.eh_proj": self.hidden_size})
        self._attention_norm = AddRMSNorm(ctx, f"{name}.input_layernorm")
        self._mlp_norm = AddRMSNorm(ctx, f"{name}.post_attention_layernorm")
        self._final_norm = AddRMSNorm(ctx, f"{name}.shared_head.norm")

    def bind_kv_cache(self, layer_caches: Sequence[LayerKVCache]) -> ForwardPass:
        return self._decoder.bind_kv_cache(layer_caches[:-1])

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._decoder.compute_logits(hidden_states)

    def store_mtp_kv(self, inputs: ForwardBatch, hidden_states: Tensor, layer_cache: LayerKVCache) -> None:
        """Fills the MTP layer's KV cache without predicting anything, which takes only two matmuls."""
        x, _ = self._attention_input(inputs, hidden_states)
        self._attention.store_kv(x, BatchInfo(inputs.attention_metadata), layer_cache)

    def forward_mtp(self, inputs: ForwardBatch, hidden_states: Tensor, layer_cache: LayerKVCache) -> Tensor:
        """Predicts the hidden state of each token in `inputs`, given the hidden state of the token before it."""
        (x, residual), batch = self._attention_input(inputs, hidden_states), BatchInfo(inputs.attention_metadata)
        x = self._attention(x, batch, layer_cache)
        return self._final_norm(self._mlp(self._mlp_norm(x, residual), batch), residual)

    def _attention_input(self, inputs: ForwardBatch, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        pairs = torch.cat([self._decoder.embedding(inputs), hidden_states], dim=1)
        self._eh_norm(pairs)
        x = self._eh_proj(pairs, BatchInfo(inputs.attention_metadata))
        residual = self._kernels.new_residual(x)
        return self._attention_norm(x, residual), residual
