"""`PoolingModel`: an encoder or a decoder, and the head that turns its pooled hidden states into a vector or scores."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.interface import Activation, ForwardPass
from steadylm.kernels.weights import dequantize
from steadylm.models.context import BuildContext
from steadylm.models.interface import Backbone, LayerKVCache
from steadylm.models.layers.linear import read_fused, to_device
from steadylm.models.layers.matmul import Matmul
from steadylm.protocol.request import SequenceRequest


class HeadLayer:
    """A linear layer and its activation. It is small and sensitive, so the settings never quantize it."""

    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        in_features: int,
        out_features: int,
        activation: Activation | None = None,
        bias: bool = True,
    ) -> None:
        kernels, weight = ctx.kernels, read_fused(ctx, in_features, {name: out_features}, bias)
        self._kernels, self._activation = kernels, activation
        self._matmul = Matmul(kernels, weight, lambda weight: kernels.pack(weight, exact=True))
        self._bias = to_device(ctx, [ctx.weights.read(f"{name}.bias", out_features)]) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        """Takes and returns float32."""
        out = self._matmul.logits(x.to(self._kernels.dtype))
        if self._bias is not None:
            self._kernels.add_bias(out, self._bias)
        return self._kernels.activate(out, self._activation, gated=False) if self._activation else out


class ScoreLayer:
    """A reranker's last layer, which has one output. A float32 sum here would have more error than all layers before.

    So it sums in float64, by adding a row's halves until one value is left. That order does not depend on the batch.
    """

    def __init__(self, ctx: BuildContext, name: str, bias: bool) -> None:
        self._weight = to_device(ctx, [dequantize(read_fused(ctx, ctx.hidden_size, {name: 1}, bias))])
        self._bias = to_device(ctx, [ctx.weights.read(f"{name}.bias", 1)]) if bias else 0.0
        self._padding = (1 << (ctx.hidden_size - 1).bit_length()) - ctx.hidden_size

    def __call__(self, x: Tensor) -> Tensor:
        terms = functional.pad(x.double() * self._weight, (0, self._padding))
        while terms.shape[1] > 1:
            terms = torch.add(*terms.chunk(2, dim=1))
        return (terms + self._bias).float()


def classifier_layer(ctx: BuildContext, name: str, bias: bool = True) -> Callable[[Tensor], Tensor]:
    """The layer that gives a logit for each label."""
    assert ctx.pooling
    if (labels := ctx.pooling.output_size) == 1:
        return ScoreLayer(ctx, name, bias)
    return HeadLayer(ctx, name, ctx.hidden_size, labels, bias=bias)


class PoolingModel:
    def __init__(
        self, ctx: BuildContext, backbone: Backbone, classifier: Sequence[Callable[[Tensor], Tensor]] = ()
    ) -> None:
        """The head is `classifier`, or else sentence-transformers' Dense modules."""
        assert ctx.pooling
        self.pooling, self._backbone = ctx.pooling, backbone
        self.vocab_size, self.context_length = backbone.vocab_size, backbone.context_length
        self.hidden_size, self.mlp_shape = backbone.hidden_size, backbone.mlp_shape
        self.kv_cache_specs = backbone.kv_cache_specs
        self._head = list(classifier) or [
            HeadLayer(ctx, f"{each.path}/linear", each.in_features, each.out_features, each.activation, each.bias)
            for each in ctx.pooling.dense_layers
        ]

    def bind_kv_cache(self, layer_caches: Sequence[LayerKVCache]) -> ForwardPass:
        return self._backbone.bind_kv_cache(layer_caches)

    def pooled_positions(self, request: SequenceRequest) -> range:
        assert request.pooling
        return self.pooling.pooled_positions(request.prompt_ids, request.pooling.num_skipped_tokens)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Runs the head on float32 hidden states, which are pooled to one row for each sequence."""
        for layer in self._head:
            hidden_states = layer(hidden_states)
        return hidden_states


def pool_decoder(ctx: BuildContext, decoder: Backbone) -> PoolingModel:
    """A decoder's `...ForSequenceClassification` has one matrix, `score`, in place of the LM head."""
    assert ctx.pooling
    if ctx.pooling.has_classifier:
        return PoolingModel(ctx, decoder, [classifier_layer(ctx, "score", bias=False)])
    ctx.weights.skip("score.weight")
    return PoolingModel(ctx, decoder)
