"""The bidirectional encoder stack that BERT and its relatives share. Each LayerNorm comes after its residual add."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steadylm.checkpoint.model_types import first_position
from steadylm.kernels.interface import Activation, ForwardBatch, ForwardPass
from steadylm.models.context import BuildContext
from steadylm.models.interface import LayerKVCache, MLPShape
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.linear import Linear
from steadylm.models.layers.mlp import MLP, MLPNames
from steadylm.models.layers.norms import AddLayerNorm
from steadylm.scheduler.kv_cache.spec import EncoderOnlySpec, KVCacheSpec
from steadylm.system import portable_math


class EncoderLayerNames(NamedTuple):
    """The checkpoint's names for the modules of a layer."""

    qkv: tuple[str, str, str]
    attention_out: str
    attention_norm: str
    mlp: MLPNames
    mlp_norm: str


class EncoderEmbedding:
    """The LayerNorm of the sum of a token's word, token type and position embeddings."""

    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        eps: float,
        num_token_types: int = 0,
        reads_token_types: bool = False,
        position_ids: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        """Without `reads_token_types`, every token has type 0.

        `position_ids` maps token ids and positions to rows of the position embeddings, if the two differ.
        """
        self._kernels, self._reads_token_types, self._position_ids = ctx.kernels, reads_token_types, position_ids
        sizes = {
            "word": ctx.size("vocab_size"),
            "position": ctx.size("max_position_embeddings"),
            "token_type": num_token_types,
        }
        self._tables = {
            kind: ctx.kernels.pack_embedding(
                ctx.weights.read(f"{name}.{kind}_embeddings.weight", size, ctx.hidden_size)
            )
            for kind, size in sizes.items()
            if size
        }
        self._norm = AddLayerNorm(ctx, f"{name}.LayerNorm", eps)
        ctx.weights.skip(f"{name}.position_ids", f"{name}.token_type_ids")  # buffers that older releases saved

    def __call__(self, inputs: ForwardBatch) -> Tensor:
        kernels, tables, positions = self._kernels, self._tables, inputs.attention_metadata[0].positions
        x = kernels.embed(tables["word"], inputs.token_ids)
        if "token_type" in tables:
            types = inputs.token_types if self._reads_token_types else kernels.call_torch(torch.zeros_like, positions)
            assert types is not None
            kernels.add(x, kernels.embed(tables["token_type"], types))
        if self._position_ids:
            positions = kernels.call_torch(self._position_ids, inputs.token_ids, positions)
        return self._norm(kernels.embed(tables["position"], positions), x)


class EncoderLayer:
    def __init__(self, ctx: BuildContext, name: str, names: EncoderLayerNames, activation: Activation, eps: float):
        self._kernels, self._heads, size = ctx.kernels, ctx.heads, ctx.hidden_size
        width, self._scale = self._heads.query * self._heads.size, portable_math.rsqrt(self._heads.size)
        self._qkv_proj = Linear(ctx, size, {f"{name}.{each}": width for each in names.qkv}, bias=True)
        self._out_proj = Linear(ctx, width, {f"{name}.{names.attention_out}": size}, bias=True)
        self._attention_norm = AddLayerNorm(ctx, f"{name}.{names.attention_norm}", eps)
        self._mlp = MLP(ctx, name, ctx.size("intermediate_size"), activation, bias=True, names=names.mlp)
        self._mlp_norm = AddLayerNorm(ctx, f"{name}.{names.mlp_norm}", eps)

    def __call__(self, x: Tensor, batch: BatchInfo, kept: Tensor | None = None) -> Tensor:
        """Overwrites `x`. With `kept`, only the tokens at those indices go on after attention."""
        kernels, heads = self._kernels, self._heads
        qkv = self._qkv_proj(x, batch)
        attended = kernels.attend_bidirectional(qkv, batch.attention_metadata[0], heads, self._scale)
        del qkv  # so that the MLP can reuse its memory
        if kept is not None:
            attended, x = kernels.take(attended, kept), kernels.take(x, kept)
        x = self._attention_norm(self._out_proj(attended, batch), x)
        return self._mlp_norm(self._mlp(x, batch), x)


class Encoder:
    def __init__(self, ctx: BuildContext, embedding: EncoderEmbedding, layers: Sequence[EncoderLayer]) -> None:
        self._kernels, self._embedding, self._layers = ctx.kernels, embedding, layers
        self.vocab_size = ctx.size("vocab_size")
        self.context_length = ctx.size("max_position_embeddings") - first_position(ctx.config)
        self.hidden_size, self.mlp_shape = ctx.hidden_size, MLPShape.from_config(ctx.config, ctx.hidden_size)
        self.kv_cache_specs: tuple[KVCacheSpec, ...] = (EncoderOnlySpec(*ctx.heads),) * len(layers)

    def bind_kv_cache(self, layer_caches: Sequence[LayerKVCache]) -> ForwardPass:
        assert not layer_caches
        return self._kernels.with_graph_replay(self.forward)

    def forward(self, inputs: ForwardBatch) -> Tensor:
        """Returns the final hidden states of the tokens in `inputs.logits_indices`, which are in rising order."""
        x, batch = self._embedding(inputs), BatchInfo(inputs.attention_metadata)
        for layer in self._layers[:-1]:
            x = layer(x, batch)
        return self._layers[-1](x, batch, inputs.logits_indices if len(inputs.logits_indices) < len(x) else None)
