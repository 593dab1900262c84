"""The two ways in which a checkpoint stores a layer's experts: as modules of their own, or stacked in 3-D tensors."""

from typing import NamedTuple, Protocol

from torch import Tensor

from steadylm.kernels.weights import Weight, select_outputs
from steadylm.models.context import BuildContext
from steadylm.models.layers.linear import read_projection
from steadylm.models.layers.mlp import MLPNames
from steadylm.models.quantization.stacked import Stack


class ExpertShape(NamedTuple):
    num_experts: int
    hidden_size: int
    """Of an expert's input and output."""
    intermediate_size: int


class ExpertWeights(Protocol):
    """Reads whole matrices, of one expert at a time."""

    shape: ExpertShape
    gated: bool

    def read_up(self, expert: int) -> list[Weight]:
        """Returns the gate projection, if there is one, and the up projection."""

    def read_down(self, expert: int) -> Weight: ...

    def read_biases(self) -> tuple[list[Tensor], Tensor] | None:
        """Returns all experts' biases for `read_up` and `read_down`, each [experts, outputs]. Most models have none."""

    def skip(self) -> None:
        """Allows any expert to stay unread, because another rank has it."""


def find_experts(ctx: BuildContext, name: str, shape: ExpertShape, names: MLPNames = MLPNames()) -> ExpertWeights:
    """Returns the experts of the module `name`, whichever way they are stored. `names` is for separate experts.

    Stacks have transformers' names. Qwen3-VL's are published transposed, which only their shapes show.
    """
    gated = names.gated
    up, down = f"{name}.gate_up_proj" if gated else f"{name}.up_proj", f"{name}.down_proj"
    if up not in ctx.weights or down not in ctx.weights:
        return SeparateExperts(ctx, name, shape, names)
    count, hidden_size, size = shape
    transposed_shapes = (count, hidden_size, (1 + gated) * size), (count, size, hidden_size)
    is_square = hidden_size == size and not gated
    transposed = not is_square and (ctx.weights.shape(up), ctx.weights.shape(down)) == transposed_shapes
    return StackedExperts(ctx, up, down, shape, gated=gated, transposed=transposed)


class SeparateExperts:
    """Expert `i` is the MLP `{name}.{i}`."""

    def __init__(self, ctx: BuildContext, name: str, shape: ExpertShape, names: MLPNames) -> None:
        assert not names.fused_gate
        self._ctx, self._name, self._names = ctx, name, names
        self.shape, self.gated = shape, names.gated

    def read_up(self, expert: int) -> list[Weight]:
        _, hidden_size, size = self.shape
        return [read_projection(self._ctx, f"{self._name}.{expert}.{up}", size, hidden_size) for up in self._names.up]

    def read_down(self, expert: int) -> Weight:
        _, hidden_size, size = self.shape
        return read_projection(self._ctx, f"{self._name}.{expert}.{self._names.down}", hidden_size, size)

    def read_biases(self) -> None:
        return None

    def skip(self) -> None:
        self._ctx.weights.skip(f"{self._name}.*")


class StackedExperts:
    """The tensors `up` and `down` each hold all experts. A gated expert's `up` has the gate's outputs as well."""

    def __init__(
        self,
        ctx: BuildContext,
        up: str,
        down: str,
        shape: ExpertShape,
        *,
        gated: bool = True,
        transposed: bool = False,
        interleaved: bool = False,
        bias: bool = False,
    ) -> None:
        """The gate's outputs are the first half, or the even ones if `interleaved`. Biases are in `{up}_bias`."""
        count, hidden_size, size = shape
        self._weights, self._has_bias = ctx.weights, bias
        self.shape, self.gated = shape, gated
        self._up = Stack(up, count, (1 + gated) * size, hidden_size, transposed)
        self._down = Stack(down, count, hidden_size, size, transposed)
        if interleaved:
            self._up_parts = [slice(0, None, 2), slice(1, None, 2)]
        else:
            self._up_parts = [slice(start, start + size) for start in range(0, self._up.out_features, size)]

    def read_up(self, expert: int) -> list[Weight]:
        weight = self._weights.read_stacked(self._up, expert)
        return [select_outputs(weight, part) for part in self._up_parts]

    def read_down(self, expert: int) -> Weight:
        return self._weights.read_stacked(self._down, expert)

    def read_biases(self) -> tuple[list[Tensor], Tensor] | None:
        if not self._has_bias:
            return None
        up, down = (
            self._weights.read(f"{stack.name}_bias", stack.num_matrices, stack.out_features)
            for stack in (self._up, self._down)
        )
        return [up[:, part] for part in self._up_parts], down

    def skip(self) -> None:
        self._weights.skip(f"{self._up.name}*", f"{self._down.name}*")
