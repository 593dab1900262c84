"""The token embedding and the LM head. Under tensor parallelism, both are sharded by vocabulary."""

from collections.abc import Mapping

import torch
from torch import Tensor

from steadylm.kernels.interface import ForwardBatch
from steadylm.kernels.weights import Weight
from steadylm.models.context import BuildContext
from steadylm.models.layers.linear import read_fused, shard_weight
from steadylm.models.layers.matmul import Matmul
from steadylm.models.quantization import has_matrix
from steadylm.models.tensor_parallel import Shard
from steadylm.system.errors import SetupError


class EmbeddingTable:
    """This rank's rows of a table. A lookup returns whole embeddings on every rank."""

    def __init__(self, ctx: BuildContext, shard: Shard, rows: Weight) -> None:
        """Takes what `read_table` returns."""
        self._kernels, self._tp_group, self._shard = ctx.kernels, ctx.tp_group, shard
        self.matmul = Matmul(ctx.kernels, rows, ctx.kernels.pack_embedding)

    def __call__(self, token_ids: Tensor) -> Tensor:
        kernels, table, start, size = self._kernels, self.matmul.matrix, self._shard.start, self._shard.size
        if self._tp_group.size == 1:
            return kernels.embed(table, token_ids)

        def zero_other_shards(x: Tensor, ids: Tensor) -> Tensor:
            return x.masked_fill(((ids < start) | (ids >= start + size))[:, None], 0)

        x = kernels.embed(table, kernels.call_torch(lambda ids: (ids - start).clamp(0, size - 1), token_ids))
        return self._tp_group.all_reduce_disjoint(kernels, kernels.call_torch(zero_other_shards, x, token_ids))


def read_table(ctx: BuildContext, name: str, vocab_size: int, width: int) -> tuple[Shard, Weight]:
    """Returns this rank's shard of the vocabulary, and its rows of the table."""
    if vocab_size < ctx.tp_group.size:
        raise SetupError(f"The model's {vocab_size} tokens are too few for tp_size {ctx.tp_group.size}.")
    shard = ctx.tp_group.shard(vocab_size)
    return shard, shard_weight(ctx.weights.read(f"{name}.weight", vocab_size, width), shard, Shard.of(width))


class Embedding:
    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        lm_head: str,
        scale: float = 1.0,
        positions: str = "",
        logit_scale: float = 1.0,
        logit_soft_cap: float = 0.0,
        token_aliases: Mapping[int, int] | None = None,
    ) -> None:
        """`positions` names a table of learned position embeddings, if the model has one.

        `token_aliases` maps a token to another one, whose embedding it gets.
        """
        kernels, weights, tp_group, hidden_size = ctx.kernels, ctx.weights, ctx.tp_group, ctx.hidden_size
        self._kernels, self._tp_group, self._scale, self._logit_scale = kernels, tp_group, scale, logit_scale
        self._logit_soft_cap, self._token_aliases = logit_soft_cap, token_aliases or {}
        shard, table = read_table(ctx, name, ctx.size("vocab_size"), hidden_size)
        self._shard_sizes = tp_group.shard_sizes(shard.total)
        # As in transformers, a stored LM head that differs from the embedding overrides `tie_word_embeddings`.
        needs_lm_head = not ctx.pooling and (
            not ctx.config.get("tie_word_embeddings")
            or (has_matrix(weights, lm_head) and not _is_copy(read_fused(ctx, hidden_size, {lm_head: shard}), table))
        )
        if ctx.pooling:
            weights.skip(f"{lm_head}.*")
        self._table = EmbeddingTable(ctx, shard, table)
        self._lm_head = self._table.matmul
        del table  # unmaps it before the LM head is mapped
        if needs_lm_head:
            self._lm_head = Matmul(kernels, read_fused(ctx, hidden_size, {lm_head: shard}), kernels.pack_embedding)
        self._position_table = None
        if positions:
            table = weights.read(f"{positions}.weight", ctx.context_length, hidden_size)
            self._position_table = kernels.pack_embedding(table)

    def __call__(self, inputs: ForwardBatch) -> Tensor:
        x = self._table(self.token_ids(inputs))
        if self._scale != 1:
            self._kernels.scale(x, self._scale)
        if self._position_table is not None:
            self._kernels.add(x, self._kernels.embed(self._position_table, inputs.attention_metadata[0].positions))
        return x

    def token_ids(self, inputs: ForwardBatch) -> Tensor:
        """Returns the ids to look up."""
        if not self._token_aliases:
            return inputs.token_ids
        return self._kernels.call_torch(self._resolve_aliases, inputs.token_ids)

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self._lm_head.logits(hidden_states)
        if self._logit_scale != 1:
            self._kernels.scale(logits, self._logit_scale)
        if self._logit_soft_cap:
            self._kernels.soft_cap(logits, self._logit_soft_cap)
        return self._tp_group.all_gather_columns(self._kernels, logits, self._shard_sizes)

    def _resolve_aliases(self, token_ids: Tensor) -> Tensor:
        for token_id, alias in self._token_aliases.items():
            token_ids = token_ids.masked_fill(token_ids == token_id, alias)
        return token_ids


def _is_copy(lm_head: Weight, table: Weight) -> bool:
    if not isinstance(lm_head, Tensor) or not isinstance(table, Tensor) or lm_head.dtype != table.dtype:
        return False
    return lm_head.is_meta or torch.equal(lm_head, table)  # a dry run has no values, and assumes a copy
