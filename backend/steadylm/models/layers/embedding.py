"""The token embedding and the LM head. Under tensor parallelism, both are sharded by vocabulary."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.interface import ForwardBatch
from steadylm.kernels.weights import Weight
from steadylm.models.context import BuildContext
from steadylm.models.layers.linear import read_fused, shard_weight
from steadylm.models.layers.matmul import Matmul
from steadylm.models.quantization import has_matrix
from steadylm.models.tensor_parallel import Shard
from steadylm.system.errors import SetupError


class Embedding:
    def __init__(self, ctx: BuildContext, name: str, lm_head: str, scale: float = 1.0, positions: str = "") -> None:
        """`positions` names a table of learned position embeddings, if the model has one."""
        kernels, weights, tp_group, hidden_size = ctx.kernels, ctx.weights, ctx.tp_group, ctx.hidden_size
        self._kernels, self._tp_group, self._scale = kernels, tp_group, scale
        if (vocab_size := ctx.size("vocab_size")) < tp_group.size:
            raise SetupError(f"The model's {vocab_size} tokens are too few for tp_size {tp_group.size}.")
        self._shard = shard = tp_group.shard(vocab_size)
        self._shard_sizes = [replace(tp_group, rank=rank).shard(vocab_size).size for rank in range(tp_group.size)]
        table = shard_weight(weights.read(f"{name}.weight", vocab_size, hidden_size), shard, Shard.of(hidden_size))
        # As in transformers, a stored LM head that differs from the embedding overrides `tie_word_embeddings`.
        needs_lm_head = not ctx.pooling and (
            not ctx.config.get("tie_word_embeddings")
            or (has_matrix(weights, lm_head) and not _is_copy(read_fused(ctx, hidden_size, {lm_head: shard}), table))
        )
        if ctx.pooling:
            weights.skip(f"{lm_head}.*")
        self._lm_head = Matmul(kernels, table, kernels.pack_embedding)
        self._table = self._lm_head.matrix
        del table  # unmaps it before the LM head is mapped
        if needs_lm_head:
            self._lm_head = Matmul(kernels, read_fused(ctx, hidden_size, {lm_head: shard}), kernels.pack_embedding)
        self._position_table = None
        if positions:
            table = weights.read(f"{positions}.weight", ctx.context_length, hidden_size)
            self._position_table = kernels.pack_embedding(table)

    def __call__(self, inputs: ForwardBatch) -> Tensor:
        x = self._look_up(inputs.token_ids)
        if self._scale != 1:
            self._kernels.scale(x, self._scale)
        if self._position_table is not None:
            self._kernels.add(x, self._kernels.embed(self._position_table, inputs.attention_metadata[0].positions))
        return x

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self._lm_head.logits(hidden_states)
        return logits if self._tp_group.size == 1 else self._kernels.call_torch(self._all_gather_logits, logits)

    def _look_up(self, token_ids: Tensor) -> Tensor:
        kernels, start, size = self._kernels, self._shard.start, self._shard.size
        if self._tp_group.size == 1:
            return kernels.embed(self._table, token_ids)

        def zero_other_shards(x: Tensor, ids: Tensor) -> Tensor:
            return x.masked_fill(((ids < start) | (ids >= start + size))[:, None], 0)

        x = kernels.embed(self._table, kernels.call_torch(lambda ids: (ids - start).clamp(0, size - 1), token_ids))
        return self._tp_group.all_reduce(kernels, kernels.call_torch(zero_other_shards, x, token_ids))

    def _all_gather_logits(self, logits: Tensor) -> Tensor:
        """An all-gather needs equal shapes, so each shard is padded to rank 0's size and cut back afterwards."""
        shards = self._tp_group.all_gather(functional.pad(logits, (0, self._shard_sizes[0] - self._shard.size)))
        return torch.cat([shard[:, :size] for shard, size in zip(shards, self._shard_sizes, strict=True)], 1)


def _is_copy(lm_head: Weight, table: Weight) -> bool:
    if not isinstance(lm_head, Tensor) or not isinstance(table, Tensor) or lm_head.dtype != table.dtype:
        return False
    return lm_head.is_meta or torch.equal(lm_head, table)  # a dry run has no values, and assumes a copy
