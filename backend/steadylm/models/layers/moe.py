"""Mixture of experts (MoE): a router picks a few expert MLPs for each token, and a shared expert may run for all.

`MoEBlock` puts together a `Router`, `RoutedExperts` and the shared expert. Each rank adds its parts of the two
kinds of expert, so one collective finishes both.
"""

from typing import Protocol

from torch import Tensor

from steadylm.kernels.interface import Activation, MoERouting
from steadylm.models.context import BuildContext
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.expert_weights import ExpertShape, find_experts
from steadylm.models.layers.experts import RoutedExperts
from steadylm.models.layers.linear import Linear
from steadylm.models.layers.mlp import MLP, MLPNames, read_activation
from steadylm.models.layers.router import Router, TopK


class SharedExpert(Protocol):
    def local_output(self, x: Tensor, batch: BatchInfo) -> Tensor:
        """Returns this rank's part of the result, as `MLP.local_output` does."""


class GatedSharedExpert:
    """Qwen's shared expert, whose output is multiplied by the sigmoid of the one logit that the module `gate` gives.

    That is the same as routing to a single expert, so the router's kernels do it.
    """

    def __init__(self, ctx: BuildContext, name: str, gate: str, intermediate_size: int, activation: Activation) -> None:
        self._kernels, self._mlp = ctx.kernels, MLP(ctx, name, intermediate_size, activation)
        self._gate = Router(ctx, gate, 1, MoERouting(top_k=1, renormalize=False, sigmoid=True))

    def local_output(self, x: Tensor, batch: BatchInfo) -> Tensor:
        return self._kernels.moe_combine(self._mlp.local_output(x, batch), self._gate(x).weights)


class MoEBlock:
    def __init__(
        self, ctx: BuildContext, router: Router, experts: RoutedExperts, shared_expert: SharedExpert | None = None
    ) -> None:
        self._kernels, self._tp_group, self._hidden_size = ctx.kernels, ctx.tp_group, ctx.hidden_size
        self._router, self._experts, self._shared_expert = router, experts, shared_expert

    def __call__(self, x: Tensor, batch: BatchInfo, router_input: Tensor | None = None) -> Tensor:
        """`router_input` is for a router that has its own norm, as Gemma 4's does."""
        out = self._routed_output(x, self._router(x if router_input is None else router_input), batch)
        if self._shared_expert:
            self._kernels.add(out, self._shared_expert.local_output(x, batch))
        return self._tp_group.combine_outputs(self._kernels, out, self._hidden_size)

    def _routed_output(self, x: Tensor, top_k: TopK, batch: BatchInfo) -> Tensor:
        return self._experts.local_output(x, top_k)


class FusedMoE(MoEBlock):
    """The usual block: the router is `{name}.gate`, and the experts are `{name}.experts`, separate or stacked."""

    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        num_experts: int,
        intermediate_size: int,
        routing: MoERouting,
        names: MLPNames = MLPNames(),
        shared_expert: SharedExpert | None = None,
    ) -> None:
        correction_bias = f"{name}.gate.e_score_correction_bias" if routing.sigmoid else None
        router = Router(ctx, f"{name}.gate", num_experts, routing, correction_bias=correction_bias)
        shape = ExpertShape(num_experts, ctx.hidden_size, intermediate_size)
        experts = RoutedExperts(ctx, find_experts(ctx, f"{name}.experts", shape, names), read_activation(ctx))
        super().__init__(ctx, router, experts, shared_expert)


class LatentMoE(MoEBlock):
    """Nemotron-H's block, whose routed experts work on `latent_size` features, between two projections.

    The second projection has no bias, so a rank can apply it to its partial sum. TP-invariant ranks gather the latent
    features instead, and each computes its own columns of the result.
    """

    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        latent_size: int,
        router: Router,
        experts: RoutedExperts,
        shared_expert: SharedExpert | None = None,
    ) -> None:
        super().__init__(ctx, router, experts, shared_expert)
        self._latent_size, outputs = latent_size, ctx.tp_group.local_outputs(ctx.hidden_size)
        self._to_latent = Linear(ctx, ctx.hidden_size, {f"{name}.fc1_latent_proj": latent_size})
        self._from_latent = Linear(ctx, latent_size, {f"{name}.fc2_latent_proj": outputs})

    def _routed_output(self, x: Tensor, top_k: TopK, batch: BatchInfo) -> Tensor:
        latent = self._experts.local_output(self._to_latent(x, batch), top_k)
        if self._tp_group.tp_invariant:
            latent = self._tp_group.combine_outputs(self._kernels, latent, self._latent_size)
        return self._from_latent(latent, batch)
