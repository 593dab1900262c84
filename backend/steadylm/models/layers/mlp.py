"""The dense MLP. Under tensor parallelism, it is sharded along its intermediate size."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steadylm.kernels.interface import Activation
from steadylm.kernels.weights import Weight
from steadylm.models.context import BuildContext
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.linear import Linear
from steadylm.models.tensor_parallel import Shard, TPGroup
from steadylm.system.errors import SetupError, short_repr

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu_erf",
    "relu": "relu",
    "relu2": "relu2",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
}
_SHARD_UNIT = 16  # shards of whole SIMD vectors keep the kernels on their fast paths


class MLPNames(NamedTuple):
    """The checkpoint's names for an MLP's projections. With two names in `up`, the first is the gate."""

    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    fused_gate: bool = False
    """Whether the one name in `up` is a matrix with the gate's outputs, followed by the up projection's."""

    @property
    def gated(self) -> bool:
        return self.fused_gate or len(self.up) > 1


class MLP:
    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        intermediate_size: int,
        activation: Activation,
        bias: bool = False,
        names: MLPNames = MLPNames(),
    ) -> None:
        self._kernels, self._tp_group = ctx.kernels, ctx.tp_group
        self._activation, self._gated = activation, names.gated
        read_down = partial(ctx.weights.read_matrix, f"{name}.{names.down}", ctx.hidden_size, intermediate_size)
        shard = shard_intermediate(ctx.tp_group, intermediate_size, read_down)
        self._is_empty = shard.size == 0
        if self._is_empty:  # loads a few unused features, so that the tensors are checked as on every other rank
            shard = Shard(intermediate_size, (range(min(_SHARD_UNIT, intermediate_size)),))
        up_shard = _in_both_halves(shard) if names.fused_gate else shard
        self._up_proj = Linear(ctx, ctx.hidden_size, {f"{name}.{each}": up_shard for each in names.up}, bias)
        self._down_proj = Linear(ctx, shard, {f"{name}.{names.down}": ctx.hidden_size}, bias)

    def __call__(self, x: Tensor, batch: BatchInfo) -> Tensor:
        return self._tp_group.all_reduce(self._kernels, self.partial_sum(x, batch))

    def partial_sum(self, x: Tensor, batch: BatchInfo) -> Tensor:
        """Returns this rank's output, before the all-reduce."""
        if self._is_empty:
            return self._kernels.call_torch(torch.zeros_like, x)
        return self._down_proj(self._kernels.activate(self._up_proj(x, batch), self._activation, self._gated), batch)


def read_activation(ctx: BuildContext, key: str = "hidden_act") -> Activation:
    if (name := str(ctx.config[key])) not in _ACTIVATIONS:
        raise SetupError(f"The model's activation is {short_repr(name)}; steadylm supports {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def _in_both_halves(shard: Shard) -> Shard:
    if shard.is_whole:
        return Shard.of(2 * shard.total)
    (own,) = shard.ranges
    return Shard(2 * shard.total, (own, range(shard.total + own.start, shard.total + own.stop)))


def shard_intermediate(tp_group: TPGroup, intermediate_size: int, read_down: Callable[[], Weight]) -> Shard:
    """Returns this rank's intermediate features. The cuts fall between the down projection's quantization groups."""
    if tp_group.size == 1:
        return Shard.of(intermediate_size)
    weight = read_down()
    group_size = 1 if isinstance(weight, Tensor) or weight.group_size >= intermediate_size else weight.group_size
    return tp_group.shard(intermediate_size, math.lcm(_SHARD_UNIT, group_size))
