"""The decoder stack that all native architectures share.

A layer is a few sublayers. Each adds the previous sublayer's output to the residual stream, normalizes the stream, and
returns its own output. So an add and the norm after it are one kernel, even across layers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from steadylm.kernels.interface import ForwardBatch, ForwardPass
from steadylm.models.context import BuildContext
from steadylm.models.interface import LayerKVCache, MLPShape
from steadylm.models.layers import AddNorm, BatchInfo, FeedForward, TokenMixer
from steadylm.models.layers.embedding import Embedding
from steadylm.system.errors import SetupError


@dataclass(frozen=True)
class MixerSublayer:
    """Attention or a recurrent layer, with its norm. Each has one entry in `Decoder.kv_cache_specs`."""

    norm: AddNorm
    mixer: TokenMixer

    def __call__(self, x: Tensor, residual: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        return self.mixer(self.norm(x, residual), batch, layer_cache)


@dataclass(frozen=True)
class MLPSublayer:
    norm: AddNorm
    mlp: FeedForward

    def __call__(self, x: Tensor, residual: Tensor, batch: BatchInfo) -> Tensor:
        return self.mlp(self.norm(x, residual), batch)


TokenwiseSublayer = Callable[[Tensor, Tensor, BatchInfo], Tensor]
"""A sublayer without a cache, such as `MLPSublayer`. It takes the previous output and the residual stream."""

Sublayer = MixerSublayer | TokenwiseSublayer

SideInputs = Callable[[ForwardBatch, Tensor, BatchInfo], tuple[Tensor, ...]]
"""Computes `BatchInfo.side_inputs`, given the batch and its embeddings."""


@dataclass(frozen=True)
class DecoderLayer:
    """The usual layer: a mixer and then an MLP. Any other list of sublayers is a layer too."""

    attention_norm: AddNorm
    attention: TokenMixer
    mlp_norm: AddNorm
    mlp: FeedForward

    def __iter__(self) -> Iterator[Sublayer]:
        yield MixerSublayer(self.attention_norm, self.attention)
        yield MLPSublayer(self.mlp_norm, self.mlp)


class Decoder:
    def __init__(
        self,
        ctx: BuildContext,
        embedding: Embedding,
        layers: Iterable[Iterable[Sublayer]],
        norm: AddNorm,
        side_inputs: SideInputs | None = None,
        mlp_shape: MLPShape | None = None,
    ) -> None:
        """`mlp_shape` is for a model whose config does not describe its MLPs with the usual keys."""
        self._kernels, self._lora_manager = ctx.kernels, ctx.lora_manager
        self.embedding, self._final_norm, self._side_inputs = embedding, norm, side_inputs
        self._layers = [list(layer) for layer in layers]
        mixers = [each for layer in self._layers for each in layer if isinstance(each, MixerSublayer)]
        if not mixers:
            raise SetupError("The model has no attention or recurrent layer, so no token could see its prompt.")
        self._last_mixer = mixers[-1]
        self.vocab_size, self.context_length = ctx.size("vocab_size"), ctx.context_length
        self.hidden_size = ctx.hidden_size
        self.mlp_shape = mlp_shape or MLPShape.from_config(ctx.config, ctx.hidden_size)
        self.kv_cache_specs = tuple(each.mixer.kv_cache_spec for each in mixers)

    def bind_kv_cache(self, layer_caches: Sequence[LayerKVCache]) -> ForwardPass:
        assert len(layer_caches) == len(self.kv_cache_specs)
        forward = partial(self.forward, layer_caches)
        replayed = self._kernels.with_graph_replay(forward)
        return lambda inputs: replayed(inputs) if inputs.images is None else forward(inputs)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.embedding.logits(hidden_states)

    def forward(self, layer_caches: Sequence[LayerKVCache], inputs: ForwardBatch) -> Tensor:
        """Returns the final hidden states of the tokens in `inputs.logits_indices`."""
        kernels, batch, caches = self._kernels, self._batch_info(inputs, inputs.lora_slots), iter(layer_caches)
        x = self.embedding(inputs)
        if images := inputs.images:  # such a pass is never replayed, so it may call torch
            x.index_copy_(0, images.token_indices, images.embeddings)
        if self._side_inputs:
            batch = replace(batch, side_inputs=self._side_inputs(inputs, x, batch))
        residual = kernels.new_residual(x)
        with kernels.share_attention_plans():
            for index, layer in enumerate(self._layers):
                if images and 0 < index <= len(images.deepstack):  # these join the previous layer's output
                    residual.index_add_(0, images.token_indices, images.deepstack[index - 1].float())
                for sublayer in layer:
                    if isinstance(sublayer, MixerSublayer):
                        x = sublayer(x, residual, batch, next(caches))
                    else:
                        x = sublayer(x, residual, batch)
                    if sublayer is self._last_mixer:
                        x, residual, batch = self._keep_logits_tokens(inputs, x, residual, batch)
        return self._final_norm(x, residual)

    def _keep_logits_tokens(
        self, inputs: ForwardBatch, x: Tensor, residual: Tensor, batch: BatchInfo
    ) -> tuple[Tensor, Tensor, BatchInfo]:
        """Once every cache is written, only the tokens that need logits go on."""
        per_token = x, residual, *batch.side_inputs
        x, residual, *side_inputs = (self._kernels.take(each, inputs.logits_indices) for each in per_token)
        return x, residual, replace(self._batch_info(inputs, inputs.logits_lora_slots), side_inputs=tuple(side_inputs))

    def _batch_info(self, inputs: ForwardBatch, lora_slots: Tensor | None) -> BatchInfo:
        if not self._lora_manager or lora_slots is None:
            return BatchInfo(inputs.attention_metadata)
        return BatchInfo(inputs.attention_metadata, self._lora_manager.group_by_slot(lora_slots))
