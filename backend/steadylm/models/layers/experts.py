"""The routed experts of a mixture of experts, which run as two grouped matmuls.

A rank has the up projections of its own experts (expert parallel), and only its shard of their intermediate features
(tensor parallel). The down projections are sharded as an `OutputProjection` is:

| | A rank's down projections | Before them | After the weighted sum |
|---|---|---|---|
| TP-invariant | every expert's, with some outputs and all inputs | collect the activations | all-gather |
| Otherwise | its own experts', with all outputs and its own inputs | | all-reduce |

A TP-invariant rank that has an output column has it for all of a token's experts. So it adds them in the order of the
choices, as a single rank does, and the experts' unsummed outputs never travel.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steadylm.kernels.interface import Activation, Grouping
from steadylm.kernels.weights import Weight, fuse_weights, select_outputs, split_input_order
from steadylm.models.context import BuildContext
from steadylm.models.layers.expert_weights import ExpertWeights
from steadylm.models.layers.linear import quantize_as_whole, shard_weight, to_device
from steadylm.models.layers.matmul import GroupedMatmul
from steadylm.models.layers.mlp import intermediate_shard_sizes
from steadylm.models.layers.router import TopK
from steadylm.models.tensor_parallel import Shard


class _ExpertShard(NamedTuple):
    """What a rank holds of one projection."""

    experts: range
    outputs: Shard
    inputs: Shard


class RoutedExperts:
    def __init__(self, ctx: BuildContext, weights: ExpertWeights, activation: Activation) -> None:
        self._kernels, self._tp_group = ctx.kernels, ctx.tp_group
        self._activation, self._gated = activation, weights.gated
        num_experts, hidden_size, intermediate_size = weights.shape
        experts, expert_tp_group = ctx.tp_group.shard_experts(num_experts)
        read_down = partial(weights.read_down, 0)
        self._feature_counts = intermediate_shard_sizes(expert_tp_group, intermediate_size, read_down)
        self._experts, self._features = experts.ranges[0], Shard.of_sizes(self._feature_counts, expert_tp_group.rank)
        self._is_idle = not ctx.tp_group.tp_invariant and not (self._experts and self._features.size)
        if self._is_idle or len(self._experts) < num_experts:
            weights.skip()
        if self._is_idle:
            return
        # A TP-invariant rank with no expert or feature of its own runs stand-ins, whose activations nobody collects.
        up = _ExpertShard(self._experts or range(1), self._features.or_stand_in(), Shard.of(hidden_size))
        outputs = ctx.tp_group.local_outputs(hidden_size)
        if ctx.tp_group.tp_invariant:
            down = _ExpertShard(range(num_experts), outputs, Shard.of(intermediate_size))
        else:
            down = _ExpertShard(self._experts, outputs, self._features)
        self._up_experts, self._down_experts = up.experts, down.experts
        self._up, self._down = _load_matrices(ctx, weights, up, down)
        self._up_bias, self._down_bias = _load_biases(ctx, weights, up, down)

    def local_output(self, x: Tensor, top_k: TopK) -> Tensor:
        """Returns this rank's part of each token's weighted sum, which `TPGroup.combine_outputs` takes."""
        kernels = self._kernels
        if self._is_idle:
            return kernels.call_torch(torch.zeros_like, x)
        grouping = self._group_rows(top_k, self._up_experts)
        up = self._add_bias(self._up(x, grouping), self._up_bias, top_k)
        activations = kernels.activate(up, self._activation, self._gated)
        if self._tp_group.tp_invariant:
            activations = self._collect(activations, top_k)
        if self._down_experts != self._up_experts:
            grouping = self._group_rows(top_k, self._down_experts)
        down = self._add_bias(self._down(activations, grouping), self._down_bias, top_k)
        return kernels.moe_combine(down, top_k.weights)

    def _group_rows(self, top_k: TopK, experts: range) -> Grouping:
        """The choices of other experts fall out of range, and their rows of a matmul are zeros."""
        ids = top_k.ids
        if experts.start:
            ids = self._kernels.call_torch(lambda ids: ids - experts.start, ids)
        return self._kernels.group_rows(ids, len(experts))

    def _add_bias(self, rows: Tensor, biases: Tensor | None, top_k: TopK) -> Tensor:
        if biases is not None:
            self._kernels.add(rows, self._kernels.take(biases, top_k.ids.view(-1)))
        return rows

    def _collect(self, activations: Tensor, top_k: TopK) -> Tensor:
        """Returns all intermediate features of all choices, from the ranks that computed them.

        With expert parallelism, the routing decides which rows a rank has, but a collective's shapes must be static.
        An all-gather would need room for every row from every rank. A merge moves each row twice, whatever `ep_size`.
        """
        kernels, tp_group = self._kernels, self._tp_group
        if tp_group.ep_size == 1:
            return tp_group.all_gather_columns(kernels, activations, self._feature_counts)
        return tp_group.all_reduce_disjoint(kernels, kernels.call_torch(self._among_zeros, activations, top_k.ids))

    def _among_zeros(self, activations: Tensor, ids: Tensor) -> Tensor:
        """Puts this rank's activations in their places. With a bias, other experts' rows are not zeros yet."""
        start, size = self._features.start, self._features.size
        is_foreign = ((ids < self._experts.start) | (ids >= self._experts.stop)).flatten()
        whole = activations.new_zeros(len(activations), self._features.total)
        whole[:, start : start + size] = activations[:, :size].masked_fill(is_foreign[:, None], 0)
        return whole


def _load_matrices(
    ctx: BuildContext, weights: ExpertWeights, up: _ExpertShard, down: _ExpertShard
) -> tuple[GroupedMatmul, GroupedMatmul]:
    """Returns the up and the down projections. Only one expert's matrix is in memory at a time.

    If a down projection has activation order, its up projections' outputs are put in that order. Then nothing needs to
    be permuted between the two, and a shard is a run of whole groups. So the down projections are read first.
    """
    down_orders = {}

    def read_down(expert: int) -> Weight:
        whole, down_orders[expert] = split_input_order(weights.read_down(expert))
        return quantize_as_whole(ctx, shard_weight(whole, down.outputs, down.inputs), [whole])

    def read_up(expert: int) -> Weight:
        parts = weights.read_up(expert)
        if (order := down_orders.pop(expert)) is None:
            shard = fuse_weights([shard_weight(part, up.outputs, up.inputs) for part in parts])
            return quantize_as_whole(ctx, shard, parts)
        shard = fuse_weights([select_outputs(part, up.outputs.select(order)) for part in parts])
        return quantize_as_whole(ctx, shard, (select_outputs(part, order) for part in parts))

    down_matmul = GroupedMatmul(ctx.kernels, map(read_down, down.experts), len(down.experts))
    return GroupedMatmul(ctx.kernels, map(read_up, up.experts), len(up.experts)), down_matmul


def _load_biases(
    ctx: BuildContext, weights: ExpertWeights, up: _ExpertShard, down: _ExpertShard
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the up and the down biases, with a row for each of the model's experts.

    Of the ranks whose partial sums are added, only the one with an expert's first inputs adds its down bias.
    """
    if not (biases := weights.read_biases()):
        return None, None
    up_biases, down_biases = biases
    up_bias = to_device(ctx, [torch.cat([up.outputs.select(part, dim=1) for part in up_biases], dim=1)])
    if down.inputs.start:
        return up_bias, None
    columns, first, end = down.outputs.select(down_biases, dim=1), down.experts.start, down.experts.stop
    zeros = torch.zeros(columns.shape, device="cpu").to(columns.device)
    return up_bias, to_device(ctx, [zeros[:first], columns[first:end], zeros[end:]])
