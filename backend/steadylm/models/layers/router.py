"""The router of a mixture of experts. Every rank routes every token."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from steadylm.kernels.interface import MoERouting
from steadylm.models.context import BuildContext
from steadylm.models.layers.linear import read_projection, to_device
from steadylm.models.layers.matmul import Matmul
from steadylm.system.errors import SetupError


class TopK(NamedTuple):
    """Each token's experts. Both tensors are [tokens, top_k]."""

    ids: Tensor
    weights: Tensor


class Router:
    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        num_experts: int,
        routing: MoERouting,
        *,
        bias: bool = False,
        correction_bias: str | None = None,
        expert_scales: str | None = None,
    ) -> None:
        """`name` is the linear module that gives the logits, and `bias` is that module's own.

        The other two name tensors with a value for each expert. `correction_bias` affects the choice but not the
        weights. `expert_scales` multiplies the weights.
        """
        experts_per_group, remainder = divmod(num_experts, routing.num_groups)
        if remainder or routing.top_k > experts_per_group * routing.top_k_groups:
            raise SetupError(f"The model's {num_experts} experts cannot be routed as its config.json says.")
        self._kernels, self._routing = ctx.kernels, routing
        weight = read_projection(ctx, name, num_experts, ctx.hidden_size, bias)
        self._matmul = Matmul(ctx.kernels, weight, partial(ctx.kernels.pack, exact=True))
        self._bias, self._correction_bias, self._expert_scales = (
            to_device(ctx, [ctx.weights.read(tensor, num_experts)]) if tensor else None
            for tensor in (f"{name}.bias" if bias else None, correction_bias, expert_scales)
        )

    def __call__(self, x: Tensor) -> TopK:
        kernels, logits = self._kernels, self._matmul.logits(x)
        if self._bias is not None:
            kernels.add_bias(logits, self._bias)
        ids, weights = kernels.moe_route(logits, self._correction_bias, self._routing)
        if (scales := self._expert_scales) is not None:
            weights = kernels.call_torch(lambda ids, weights: weights * scales[ids], ids, weights)
        return TopK(ids, weights)
