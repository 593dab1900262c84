"""Multi-token prediction (MTP): one more decoder layer, which drafts tokens from the model's last hidden state."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from steadylm.kernels.interface import ForwardBatch, ForwardPass
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder
from steadylm.models.interface import LayerKVCache, Model
from steadylm.models.layers import BatchInfo, FeedForward, TokenMixer
from steadylm.models.layers.linear import Linear
from steadylm.models.layers.norms import AddRMSNorm, RMSNorm
from steadylm.models.quantization import has_matrix
from steadylm.system.errors import SetupError


class MTPAttention(TokenMixer, Protocol):
    def store_kv(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache, /) -> None:
        """Writes the tokens to the KV cache, without attending."""


class MTPLayout(NamedTuple):
    """How a checkpoint stores its MTP layer. The strings are module names."""

    layer: str
    """Holds `self_attn`, `mlp` and their norms, as a Llama layer does."""
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    norm_offset: float = 0

    @classmethod
    def deepseek(cls, num_layers: int) -> "MTPLayout":
        """The layer follows the decoder's own, and holds all the rest."""
        name = f"model.layers.{num_layers}"
        return cls(name, f"{name}.enorm", f"{name}.hnorm", f"{name}.eh_proj", f"{name}.shared_head.norm")


def with_mtp(
    ctx: BuildContext,
    decoder: Decoder,
    layout: MTPLayout,
    attention: Callable[[BuildContext, str], MTPAttention],
    mlp: Callable[[BuildContext, str], FeedForward],
) -> Model:
    """Adds the MTP layer if the settings ask for it. `attention` and `mlp` take a context and a module's name."""
    if not ctx.load_mtp:
        return decoder
    if not has_matrix(ctx.weights, layout.projection):
        raise SetupError(
            f"speculative_config.decoding_type MTP needs a prediction layer, and the checkpoint has no"
            f" {layout.projection}.weight; use one that has it, or decoding_type NGram."
        )
    ctx = replace(ctx, lora_manager=None)  # LoRA adapters do not apply to the MTP layer
    return MTPModel(ctx, decoder, layout, attention(ctx, f"{layout.layer}.self_attn"), mlp(ctx, f"{layout.layer}.mlp"))


class MTPModel:
    """A decoder with an MTP layer, which shares the decoder's embedding and LM head.

    At position i, the layer takes hidden state i and token i + 1, and predicts hidden state i + 1. That prediction can
    be fed back in, to draft several tokens. The layer's KV cache is the last of the model's, in the same blocks, so
    it is shared, offloaded and freed with them.
    """

    def __init__(
        self, ctx: BuildContext, decoder: Decoder, layout: MTPLayout, attention: MTPAttention, mlp: FeedForward
    ) -> None:
        self.vocab_size, self.context_length = decoder.vocab_size, decoder.context_length
        self.hidden_size, self.mlp_shape = decoder.hidden_size, decoder.mlp_shape
        self.kv_cache_specs = (*decoder.kv_cache_specs, attention.kv_cache_spec)
        self._kernels, self._decoder, self._attention, self._mlp = ctx.kernels, decoder, attention, mlp
        offset = layout.norm_offset
        self._eh_norm = RMSNorm(ctx, self.hidden_size, {layout.embedding_norm: 1, layout.hidden_norm: 1}, offset)
        self._eh_proj = Linear(ctx, 2 * self.hidden_size, {layout.projection: self.hidden_size})
        self._attention_norm = AddRMSNorm(ctx, f"{layout.layer}.input_layernorm", offset)
        self._mlp_norm = AddRMSNorm(ctx, f"{layout.layer}.post_attention_layernorm", offset)
        self._final_norm = AddRMSNorm(ctx, layout.final_norm, offset)

    def bind_kv_cache(self, layer_caches: Sequence[LayerKVCache]) -> ForwardPass:
        return self._decoder.bind_kv_cache(layer_caches[:-1])

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._decoder.compute_logits(hidden_states)

    def store_mtp_kv(self, inputs: ForwardBatch, hidden_states: Tensor, layer_cache: LayerKVCache) -> None:
        """Fills the MTP layer's KV cache without predicting anything, which skips its attention and its MLP."""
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
