"""The routed experts of a mixture of experts, which run as two grouped matmuls.

A rank runs only its own experts (expert parallel), and only its shard of each (tensor parallel).
"""

from functools import partial

import torch
from torch import Tensor

from steadylm.kernels.interface import Activation
from steadylm.kernels.weights import Weight, fuse_weights, select_outputs, split_input_order
from steadylm.models.context import BuildContext
from steadylm.models.layers.expert_weights import ExpertWeights
from steadylm.models.layers.linear import shard_weight, to_device
from steadylm.models.layers.matmul import GroupedMatmul
from steadylm.models.layers.mlp import shard_intermediate
from steadylm.models.layers.router import TopK
from steadylm.models.tensor_parallel import Shard


class RoutedExperts:
    def __init__(self, ctx: BuildContext, weights: ExpertWeights, activation: Activation) -> None:
        self._kernels, self._activation, self._gated = ctx.kernels, activation, weights.gated
        num_experts, _, intermediate_size = weights.shape
        local, expert_tp_group = ctx.tp_group.shard_experts(num_experts)
        shard = shard_intermediate(expert_tp_group, intermediate_size, partial(weights.read_down, 0))
        self._local = local.ranges[0] if shard.size else range(0)
        if len(self._local) < num_experts:
            weights.skip()
        if self._local:
            self._up, self._down = _load_matrices(ctx, weights, self._local, shard)
            self._up_bias, self._down_bias = _load_biases(ctx, weights, self._local, shard)

    def partial_sum(self, x: Tensor, top_k: TopK) -> Tensor:
        """Returns this rank's part of each token's weighted sum, before the all-reduce."""
        kernels, local_ids = self._kernels, top_k.ids
        if not self._local:
            return kernels.call_torch(torch.zeros_like, x)
        if first := self._local.start:  # other ranks' experts fall out of range, and give zeros
            local_ids = kernels.call_torch(lambda ids: ids - first, top_k.ids)
        grouping = kernels.group_rows(local_ids, len(self._local))
        up = self._add_bias(self._up(x, grouping), self._up_bias, top_k)
        activated = kernels.activate(up, self._activation, self._gated)
        down = self._add_bias(self._down(activated, grouping), self._down_bias, top_k)
        return kernels.moe_combine(down, top_k.weights)

    def _add_bias(self, rows: Tensor, biases: Tensor | None, top_k: TopK) -> Tensor:
        if biases is not None:
            self._kernels.add(rows, self._kernels.take(biases, top_k.ids.view(-1)))
        return rows


def _load_matrices(
    ctx: BuildContext, weights: ExpertWeights, local: range, shard: Shard
) -> tuple[GroupedMatmul, GroupedMatmul]:
    """Returns the up and the down projections. Only one expert's matrix is in memory at a time.

    If a down projection has activation order, its up projections' outputs are put in that order. Then nothing needs to
    be gathered between the two, and a shard is a run of whole groups. So the down projections are read first.
    """
    hidden, down_orders = Shard.of(weights.shape.hidden_size), {}

    def read_down(expert: int) -> Weight:
        weight, down_orders[expert] = split_input_order(weights.read_down(expert))
        return shard_weight(weight, hidden, shard)

    def read_up(expert: int) -> Weight:
        if (order := down_orders.pop(expert)) is None:
            return fuse_weights([shard_weight(up, shard, hidden) for up in weights.read_up(expert)])
        return fuse_weights([select_outputs(up, shard.select(order)) for up in weights.read_up(expert)])

    down = GroupedMatmul(ctx.kernels, map(read_down, local), len(local))
    return GroupedMatmul(ctx.kernels, map(read_up, local), len(local)), down


def _load_biases(
    ctx: BuildContext, weights: ExpertWeights, local: range, shard: Shard
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the up and the down biases, with a row for each of the model's experts.

    Only the first shard of an expert adds its down bias. So the rows of other ranks' experts are zeros there.
    """
    if not (biases := weights.read_biases()):
        return None, None
    ups, down = biases
    up_bias = to_device(ctx, [torch.cat([shard.select(up, dim=1) for up in ups], dim=1)])
    if shard.start:
        return up_bias, None
    zeros = torch.zeros(down.shape, device="cpu").to(down.device)
    return up_bias, to_device(ctx, [zeros[: local.start], down[local.start : local.stop], zeros[local.stop :]])
