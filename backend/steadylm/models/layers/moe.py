"""Mixture of experts (MoE): a router picks a few expert MLPs for each token, and they run as grouped matmuls.

Every rank routes every token. It runs only its own experts (expert parallel), and only its shard of each (tensor
parallel). One all-reduce then sums the results.
"""

from functools import partial

import torch
from torch import Tensor

from steadylm.kernels.interface import MoERouting
from steadylm.kernels.weights import Weight, fuse_weights, select_outputs, split_input_order
from steadylm.models.context import BuildContext
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.linear import read_fused, read_projection, shard_weight, to_device
from steadylm.models.layers.matmul import GroupedMatmul, Matmul
from steadylm.models.layers.mlp import MLP, MLPNames, read_activation, shard_intermediate
from steadylm.models.tensor_parallel import Shard
from steadylm.system.errors import SetupError


class FusedMoE:
    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        num_experts: int,
        intermediate_size: int,
        routing: MoERouting,
        names: MLPNames = MLPNames(),
        shared_expert: MLP | None = None,
    ) -> None:
        kernels, weights, hidden_size = ctx.kernels, ctx.weights, ctx.hidden_size
        experts_per_group, remainder = divmod(num_experts, routing.num_groups)
        if remainder or routing.top_k > experts_per_group * routing.top_k_groups:
            raise SetupError(f"The model's {num_experts} experts cannot be routed as its config.json says.")
        self._kernels, self._tp_group, self._routing = kernels, ctx.tp_group, routing
        self._activation, self._shared_expert = read_activation(ctx), shared_expert
        router = read_projection(ctx, f"{name}.gate", num_experts, hidden_size)
        self._router = Matmul(kernels, router, partial(kernels.pack, exact=True))
        self._correction_bias = None
        if routing.sigmoid:
            self._correction_bias = to_device(ctx, [weights.read(f"{name}.gate.e_score_correction_bias", num_experts)])

        local, expert_tp_group = ctx.tp_group.shard_experts(num_experts)
        shard = shard_intermediate(ctx, expert_tp_group, f"{name}.experts.0.{names.down}", intermediate_size)
        experts = [f"{name}.experts.{index}" for index in local.ranges[0]] if shard.size else []
        self._first_expert, self._num_local_experts = local.start, len(experts)
        if len(experts) < num_experts:
            weights.skip(f"{name}.experts.*")
        if experts:
            self._up, self._down = _load_experts(ctx, experts, names, shard)

    def __call__(self, x: Tensor, batch: BatchInfo) -> Tensor:
        kernels = self._kernels
        out = self._routed_experts(x) if self._num_local_experts else kernels.call_torch(torch.zeros_like, x)
        if self._shared_expert:
            kernels.add(out, self._shared_expert.partial_sum(x, batch))
        return self._tp_group.all_reduce(kernels, out)

    def _routed_experts(self, x: Tensor) -> Tensor:
        kernels = self._kernels
        topk_ids, topk_weights = kernels.moe_route(self._router.logits(x), self._correction_bias, self._routing)
        if first := self._first_expert:  # other ranks' experts fall out of range, and give zeros
            topk_ids = kernels.call_torch(lambda ids: ids - first, topk_ids)
        grouping = kernels.group_rows(topk_ids, self._num_local_experts)
        activated = kernels.activate(self._up(x, grouping), self._activation, True)
        return kernels.moe_combine(self._down(activated, grouping), topk_weights)


def _load_experts(
    ctx: BuildContext, experts: list[str], names: MLPNames, shard: Shard
) -> tuple[GroupedMatmul, GroupedMatmul]:
    """Returns the up and the down projections. Only one expert's matrix is in memory at a time.

    If a down projection has activation order, its up projections' outputs are put in that order. Then nothing needs to
    be gathered between the two, and a shard is a run of whole groups. So the down projections are read first.
    """
    hidden_size, down_orders = ctx.hidden_size, {}

    def read_down(expert: str) -> Weight:
        stored = read_projection(ctx, f"{expert}.{names.down}", hidden_size, shard.total)
        weight, down_orders[expert] = split_input_order(stored)
        return shard_weight(weight, Shard.of(hidden_size), shard)

    def read_up(expert: str) -> Weight:
        if (order := down_orders.pop(expert)) is None:
            return read_fused(ctx, hidden_size, {f"{expert}.{up}": shard for up in names.up})
        ups = (read_projection(ctx, f"{expert}.{up}", shard.total, hidden_size) for up in names.up)
        return fuse_weights([select_outputs(up, shard.select(order)) for up in ups])

    down = GroupedMatmul(ctx.kernels, map(read_down, experts), len(experts))
    return GroupedMatmul(ctx.kernels, map(read_up, experts), len(experts)), down
