"""The dense MLP. Under tensor parallelism, it is sharded along its intermediate size."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from steadylm.kernels.interface import Activation
from steadylm.kernels.weights import Weight
from steadylm.models.context import BuildContext
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.linear import Linear
from steadylm.models.layers.output_projection import OutputProjection
from steadylm.models.tensor_parallel import SHARD_UNIT, Shard, TPGroup
from steadylm.system.errors import SetupError, short_repr

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu_erf",
    "relu": "relu",
    "relu2": "relu2",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
}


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
        self._kernels, self._activation, self._gated = ctx.kernels, activation, names.gated
        read_down = partial(ctx.weights.read_matrix, f"{name}.{names.down}", ctx.hidden_size, intermediate_size)
        sizes = intermediate_shard_sizes(ctx.tp_group, intermediate_size, read_down)
        shard = Shard.of_sizes(sizes, ctx.tp_group.rank).or_stand_in()
        up_shard = _in_both_halves(shard) if names.fused_gate else shard
        self._up_proj = Linear(ctx, ctx.hidden_size, {f"{name}.{each}": up_shard for each in names.up}, bias)
        self.down_proj = OutputProjection(ctx, ctx.tp_group, f"{name}.{names.down}", sizes, bias)

    def __call__(self, x: Tensor, batch: BatchInfo) -> Tensor:
        return self.down_proj(self.activations(x, batch), batch)

    def activations(self, x: Tensor, batch: BatchInfo) -> Tensor:
        """Returns this rank's input to `down_proj`."""
        return self._kernels.activate(self._up_proj(x, batch), self._activation, self._gated)

    def local_output(self, x: Tensor, batch: BatchInfo) -> Tensor:
        """Returns this rank's part of the result, which `down_proj.combine` takes."""
        return self.down_proj.local_output(self.activations(x, batch), batch)


def read_activation(ctx: BuildContext, key: str = "hidden_act") -> Activation:
    if (name := str(ctx.config[key])) not in _ACTIVATIONS:
        raise SetupError(f"The model's activation is {short_repr(name)}; steadylm supports {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def _in_both_halves(shard: Shard) -> Shard:
    if shard.is_whole:
        return Shard.of(2 * shard.total)
    (own,) = shard.ranges
    return Shard(2 * shard.total, (own, range(shard.total + own.start, shard.total + own.stop)))


def intermediate_shard_sizes(
    tp_group: TPGroup, intermediate_size: int, read_down: Callable[[], Weight]
) -> tuple[int, ...]:
    """Returns each rank's number of intermediate features.

    A row-parallel down projection is cut at the same places, so they must fall between its quantization groups.
    """
    if tp_group.size == 1 or tp_group.tp_invariant:
        return tp_group.shard_sizes(intermediate_size, SHARD_UNIT)
    weight = read_down()
    group_size = 1 if isinstance(weight, Tensor) or weight.group_size >= intermediate_size else weight.group_size
    return tp_group.shard_sizes(intermediate_size, math.lcm(SHARD_UNIT, group_size))
