"""The projection that ends a mixer or an MLP, where the ranks' shards of heads or features come together again.

There are two ways to shard it, and `TPGroup.tp_invariant` chooses:

| | A rank holds | Before the matmul | After it |
|---|---|---|---|
| TP-invariant | some outputs, and all inputs (column-parallel) | all-gather | all-gather |
| Otherwise | all outputs, and its own inputs (row-parallel) | | all-reduce |

With column-parallel sharding, one rank computes each output element over the whole k axis, so the result has a single
rank's bits. Row-parallel sharding needs half as many collectives, but its sums depend on the number of ranks.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from steadylm.models.context import BuildContext
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.linear import Linear
from steadylm.models.tensor_parallel import Shard, TPGroup


class OutputProjection:
    """Takes this rank's input features, and returns the whole hidden state on every rank."""

    def __init__(
        self, ctx: BuildContext, tp_group: TPGroup, name: str, input_sizes: Sequence[int], bias: bool = False
    ) -> None:
        """`input_sizes` has each rank's number of input features. Rank 0 has the first ones."""
        self._kernels, self._tp_group, self._input_sizes = ctx.kernels, tp_group, input_sizes
        self._inputs, self._hidden_size = Shard.of_sizes(input_sizes, tp_group.rank), ctx.hidden_size
        inputs = self._inputs.total if tp_group.tp_invariant else self._inputs.or_stand_in()
        self._linear = Linear(ctx, inputs, {name: tp_group.local_outputs(ctx.hidden_size)}, bias)

    def __call__(self, x: Tensor, batch: BatchInfo) -> Tensor:
        if self._tp_group.size == 1:
            return self._linear(x, batch)
        return self.combine(self.local_output(x, batch))

    def from_whole_input(self, x: Tensor, batch: BatchInfo) -> Tensor:
        """Projects input features that the caller has already gathered from all ranks, which saves a collective."""
        if self._tp_group.tp_invariant:
            return self.combine(self._linear(x, batch))
        return self(self._kernels.call_torch(lambda whole: self._inputs.or_stand_in().select(whole, dim=1), x), batch)

    def local_output(self, x: Tensor, batch: BatchInfo) -> Tensor:
        """Returns this rank's part of the result: its columns if TP-invariant, and otherwise its partial sum."""
        kernels = self._kernels
        if self._tp_group.tp_invariant:
            return self._linear(self._tp_group.all_gather_columns(kernels, x, self._input_sizes), batch)
        out = self._linear(x, batch)
        return out if self._inputs.size else kernels.call_torch(torch.zeros_like, out)

    def combine(self, local_output: Tensor) -> Tensor:
        return self._tp_group.combine_outputs(self._kernels, local_output, self._hidden_size)
