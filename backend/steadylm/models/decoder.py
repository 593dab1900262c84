"""The stack that every architecture shares: an embedding, layers around a residual stream, a norm and a head."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from steadylm.kernels.interface import ForwardPass, Inputs
from steadylm.models.layers.embedding import Embedding
from steadylm.models.layers.kinds import AddNorm, Mixer, Sublayer, Tokens
from steadylm.models.model import MLPs, Place
from steadylm.models.source import Source


class Layer(NamedTuple):
    attention_norm: AddNorm
    attention: Mixer
    mlp_norm: AddNorm
    mlp: Sublayer


class Decoder:
    def __init__(self, source: Source, embedding: Embedding, layers: Sequence[Layer], norm: AddNorm) -> None:
        self._kernels, self.embedding, self._layers, self._norm = source.kernels, embedding, layers, norm
        self.vocab_size, self.context_length = source.size("vocab_size"), source.context_length
        self.width, self._adapters = source.width, source.adapters
        self.mlps = MLPs.of(source.config, source.width)
        self.cache_layers = tuple(layer.attention.cache_layer for layer in layers)

    def bound_to(self, places: Sequence[Place]) -> ForwardPass:
        return self._kernels.replaying(partial(self.forward, places))

    def head(self, states: Tensor) -> Tensor:
        return self.embedding.logits(states)

    def forward(self, places: Sequence[Place], inputs: Inputs) -> Tensor:
        kernels, tokens = self._kernels, self._tokens(inputs, inputs.adapter_slots)
        x = self.embedding(inputs)
        residual = kernels.new_residual(x)
        with kernels.sharing_attention_plans():
            for layer, place in zip(self._layers, places, strict=True):
                x = layer.attention(layer.attention_norm(x, residual), tokens, place)
                if layer is self._layers[-1]:  # the other tokens have left their last keys and values
                    x, residual = kernels.take(x, inputs.wanted), kernels.take(residual, inputs.wanted)
                    tokens = self._tokens(inputs, inputs.wanted_adapter_slots)
                x = layer.mlp(layer.mlp_norm(x, residual), tokens)
        return self._norm(x, residual)

    def _tokens(self, inputs: Inputs, slots: Tensor | None) -> Tokens:
        return Tokens(inputs.batches, self._adapters.grouping(slots) if self._adapters and slots is not None else None)
