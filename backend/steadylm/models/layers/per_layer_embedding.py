"""Gemma 4's per-layer embeddings (PLE): each token has a small vector for each layer, which gates an extra sublayer.

`PerLayerEmbedding` computes all layers' vectors before the first layer, as the decoder's one side input. Under tensor
parallelism, the table is sharded by vocabulary, and the small matrices are replicated.
"""

import math

from torch import Tensor

from steadylm.kernels.interface import Activation, ForwardBatch
from steadylm.models.context import BuildContext
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.embedding import Embedding, EmbeddingTable, read_table
from steadylm.models.layers.linear import Linear
from steadylm.models.layers.norms import RMSNorm
from steadylm.system import portable_math
from steadylm.system.errors import SetupError

_RSQRT_2 = portable_math.rsqrt(2)


class PerLayerEmbedding:
    """Sums a row of its own table and a projection of the token's embedding, which may be an image's."""

    def __init__(self, ctx: BuildContext, prefix: str, embedding: Embedding) -> None:
        size, num_rows = ctx.size("hidden_size_per_layer_input"), ctx.size("vocab_size_per_layer_input")
        if num_rows < (vocab_size := ctx.size("vocab_size")):
            raise SetupError(f"The model has {vocab_size:,} tokens, and per-layer embeddings for only {num_rows:,}.")
        width = ctx.num_layers * size
        self._kernels, self._embedding = ctx.kernels, embedding
        self._table = EmbeddingTable(ctx, *read_table(ctx, f"{prefix}embed_tokens_per_layer", num_rows, width))
        self._projection = Linear(ctx, ctx.hidden_size, {f"{prefix}per_layer_model_projection": width})
        self._norm = RMSNorm(ctx, size, {f"{prefix}per_layer_projection_norm": ctx.num_layers})
        self._table_scale, self._projection_scale = math.sqrt(size), portable_math.rsqrt(ctx.hidden_size)

    def __call__(self, inputs: ForwardBatch, x: Tensor, batch: BatchInfo) -> tuple[Tensor]:
        """Returns [tokens, layers * size]."""
        kernels = self._kernels
        out = self._projection(x, batch)
        kernels.scale(out, self._projection_scale)
        self._norm(out)
        rows = self._table(self._embedding.token_ids(inputs))
        kernels.scale(rows, self._table_scale)
        kernels.add(out, rows)
        kernels.scale(out, _RSQRT_2)
        return (out,)


class PerLayerInputSublayer:
    """A gated MLP whose up projection is the layer's embedding. It reads the residual stream without a norm."""

    def __init__(self, ctx: BuildContext, layer: str, index: int, activation: Activation) -> None:
        size = ctx.size("hidden_size_per_layer_input")
        self._kernels, self._activation, self._columns = (
            ctx.kernels,
            activation,
            slice(index * size, (index + 1) * size),
        )
        self._mlp_post_norm = RMSNorm(ctx, ctx.hidden_size, {f"{layer}.post_feedforward_layernorm": 1})
        self._gate = Linear(ctx, ctx.hidden_size, {f"{layer}.per_layer_input_gate": size})
        self._down = Linear(ctx, size, {f"{layer}.per_layer_projection": ctx.hidden_size})

    def __call__(self, x: Tensor, residual: Tensor, batch: BatchInfo) -> Tensor:
        kernels, (embeddings,) = self._kernels, batch.side_inputs
        self._mlp_post_norm(x)
        kernels.add(residual, x)
        gate = kernels.activate(self._gate(residual.to(kernels.dtype), batch), self._activation, False)
        kernels.multiply(gate, embeddings[:, self._columns])
        return self._down(gate, batch)
