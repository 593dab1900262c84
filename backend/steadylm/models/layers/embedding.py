"""From token ids to states, and from states to logits. A rank has the rows of some of the tokens."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.core.errors import SetupError
from steadylm.kernels.interface import Inputs
from steadylm.kernels.weights import Weight
from steadylm.models.layers.linear import read_fused, share_of
from steadylm.models.ranks import Share
from steadylm.models.source import Source


class Embedding:
    def __init__(self, source: Source, name: str, head: str, scale: float = 1.0, positions: str | None = None) -> None:
        """`positions` names a table of learnt position embeddings."""
        kernels, weights, ranks, width = source.kernels, source.weights, source.ranks, source.width
        self._kernels, self._ranks, self._scale = kernels, ranks, scale
        if (vocab_size := source.size("vocab_size")) < ranks.size:
            raise SetupError(f"The model's {vocab_size} tokens are too few for tp_size {ranks.size}.")
        self._own = own = ranks.share(vocab_size)
        self._sizes = [replace(ranks, index=index).share(vocab_size).size for index in range(ranks.size)]
        table = share_of(weights.read(f"{name}.weight", vocab_size, width), own, Share.of(width))
        is_tied = source.config.get("tie_word_embeddings") and (  # as in transformers, a head that differs outranks it
            f"{head}.weight" not in weights or _is_copy(read_fused(source, width, {head: own}), table)
        )
        self._tokens = kernels.pack(table)
        del table  # and its mapping, before the head's is made
        self._head = self._tokens if is_tied else kernels.pack(read_fused(source, width, {head: own}))
        self._positions = None
        if positions:
            self._positions = kernels.pack(weights.read(f"{positions}.weight", source.context_length, width))

    def __call__(self, inputs: Inputs) -> Tensor:
        x = self._rows(inputs.token_ids)
        if self._scale != 1:
            self._kernels.scale(x, self._scale)
        if self._positions is not None:
            self._kernels.add(x, self._kernels.embed(self._positions, inputs.batches[0].positions))
        return x

    def logits(self, states: Tensor) -> Tensor:
        own = self._kernels.logits(states, self._head)
        return own if self._ranks.size == 1 else self._kernels.through_torch(self._side_by_side, own)

    def _rows(self, token_ids: Tensor) -> Tensor:
        kernels, first, count = self._kernels, self._own.start, self._own.size
        if self._ranks.size == 1:
            return kernels.embed(self._tokens, token_ids)

        def only_ours(x: Tensor, ids: Tensor) -> Tensor:
            return x.masked_fill(((ids < first) | (ids >= first + count))[:, None], 0)

        x = kernels.embed(self._tokens, kernels.through_torch(lambda ids: (ids - first).clamp(0, count - 1), token_ids))
        return self._ranks.summed(kernels, kernels.through_torch(only_ours, x, token_ids))

    def _side_by_side(self, own: Tensor) -> Tensor:
        parts = self._ranks.gathered(functional.pad(own, (0, self._sizes[0] - self._own.size)))
        return torch.cat([part[:, :size] for part, size in zip(parts, self._sizes, strict=True)], 1)


def _is_copy(head: Weight, table: Weight) -> bool:
    """A dry run has no values, and expects the usual."""
    if not isinstance(head, Tensor) or not isinstance(table, Tensor) or head.dtype != table.dtype:
        return False
    return head.is_meta or torch.equal(head, table)
