"""The decoder stack that all native architectures share."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from steadylm.kernels.interface import ForwardBatch, ForwardPass
from steadylm.models.context import BuildContext
from steadylm.models.interface import LayerKVCache, MLPShape
from steadylm.models.layers import AddNorm, BatchInfo, FeedForward, TokenMixer
from steadylm.models.layers.embedding import Embedding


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
