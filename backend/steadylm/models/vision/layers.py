"""The layers that vision towers are built from.

A tower is never captured in a graph, so it may use torch beside the kernels, but only to copy, add and multiply
elementwise. Those have one correct result, whereas the bits of torch's sums and of its functions depend on its threads
and on the processor.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.kernels.interface import Heads, Kernels
from steadylm.kernels.weights import Weight
from steadylm.models.context import BuildContext
from steadylm.models.layers.linear import read_fused, to_device
from steadylm.models.layers.matmul import Matmul
from steadylm.models.vision.interface import Stages
from steadylm.system.errors import SetupError, short_repr

_CPU_STAGE_ROWS, _GPU_STAGE_ROWS = 512, 16384
"""The patches that one stage takes through half a block. It also bounds the MLP's activations."""
_ALIGNED_FEATURES = 16
"""A GPU's matmul spills registers if its rows are not multiples of this. A patch of 14 by 14 pixels has 588 inputs."""
_LIVE_COPIES = 6
"""A block holds each patch's residual stream, its input, its output, and its query, key and value."""


def vision_context(ctx: BuildContext, defaults: Mapping[str, Any]) -> BuildContext:
    """Returns a context whose config is the checkpoint's `vision_config`, over transformers' `defaults`."""
    given = ctx.config.get("vision_config") or {}
    if not isinstance(given, dict):
        raise SetupError(f"The model's vision_config must be an object, not {short_repr(given)}.")
    return replace(ctx, checkpoint=replace(ctx.checkpoint, config={**defaults, **given}))


def upload(kernels: Kernels, values: NDArray[Any]) -> Tensor:
    """Returns a contiguous copy of the values as activations."""
    return torch.from_numpy(np.array(values, np.float32, order="C")).to(kernels.device, kernels.dtype)


class VisionLinear:
    """A linear layer that keeps the checkpoint's precision, whatever the settings ask for the language model."""

    def __init__(self, ctx: BuildContext, weight: Weight, bias: Tensor | None = None) -> None:
        self._kernels, self._matmul = ctx.kernels, Matmul(ctx.kernels, weight, partial(ctx.kernels.pack, exact=True))
        self._bias = bias
        self.out_features, self.in_features = weight.shape
        self.num_weights = self.out_features * self.in_features

    @classmethod
    def read(
        cls, ctx: BuildContext, in_features: int, projections: Mapping[str, int], bias: bool = True
    ) -> "VisionLinear":
        """Fuses the projections, each of which is given by its name and its output size."""
        weight = read_fused(ctx, in_features, projections, bias)
        if not bias:
            return cls(ctx, weight)
        biases = [ctx.weights.read(f"{name}.bias", size) for name, size in projections.items()]
        return cls(ctx, weight, to_device(ctx, biases))

    def __call__(self, x: Tensor) -> Tensor:
        out = self._matmul.linear(x)
        if self._bias is not None:
            self._kernels.add_bias(out, self._bias)
        return out


class PatchEmbedding:
    """A convolution whose stride is its kernel's size, which is a linear layer over flattened patches."""

    def __init__(self, ctx: BuildContext, name: str, size: int, patch_shape: Sequence[int]) -> None:
        self._kernels, self.in_features = ctx.kernels, math.prod(patch_shape)
        self._padding = -self.in_features % _ALIGNED_FEATURES
        weight = ctx.weights.read(f"{name}.weight", size, *patch_shape).view(size, self.in_features)
        padded = torch.cat([weight, weight.new_zeros(size, self._padding)], 1)
        self._linear = VisionLinear(ctx, padded, to_device(ctx, [ctx.weights.read(f"{name}.bias", size)]))

    def __call__(self, patches: NDArray[Any]) -> Stages[Tensor]:
        """`patches` is [patches, in_features]."""

        def embed(rows: slice) -> Tensor:
            return self._linear(upload(self._kernels, np.pad(patches[rows], ((0, 0), (0, self._padding)))))

        return in_stages(self._kernels, embed, len(patches), self._linear.num_weights)


class VisionLayerNorm:
    def __init__(self, ctx: BuildContext, name: str, size: int, eps: float) -> None:
        self._kernels, self._eps = ctx.kernels, eps
        self._weight = to_device(ctx, [ctx.weights.read(f"{name}.weight", size)])
        self._bias = to_device(ctx, [ctx.weights.read(f"{name}.bias", size)])

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to the residual stream in place, and returns the normalized stream."""
        return self._kernels.add_layer_norm(x, residual, self._weight, self._bias, self._eps)


def rotate(x: Tensor, rope: Tensor) -> None:
    """Applies RoPE in place. `x` is [patches, heads, features], and `rope` is [patches, cosines + sines]."""
    (first, second), (cos, sin) = x.chunk(2, -1), rope[:, None].chunk(2, -1)
    x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


class VisionBlock(Protocol):
    """A transformer block, as the two halves around its attention. Each half treats every patch independently.

    As in the decoder, a block's output has yet to be added to the residual stream. The next norm does that.
    """

    heads: Heads
    scale: float
    num_weights: int

    def before_attention(self, x: Tensor, residual: Tensor, rope: Tensor | None) -> Tensor:
        """Returns [patches, queries + keys + values]."""

    def after_attention(self, attended: Tensor, residual: Tensor) -> Tensor: ...


def in_stages(kernels: Kernels, compute: Callable[[slice], Tensor], num_rows: int, row_cost: int) -> Stages[Tensor]:
    """Concatenates `compute(rows)` over all rows, with a stage for each slice. A row costs `row_cost` multiply-adds."""
    step = _GPU_STAGE_ROWS if kernels.platform.is_gpu else _CPU_STAGE_ROWS
    out = None
    for start in range(0, num_rows, step):
        rows = slice(start, min(start + step, num_rows))
        part = compute(rows)
        if out is None:
            out = part.new_empty(num_rows, part.shape[1])
        out[rows] = part
        yield len(part) * row_cost
    assert out is not None
    return out


def run_block(
    kernels: Kernels, block: VisionBlock, x: Tensor, residual: Tensor, rope: Tensor | None = None
) -> Stages[Tensor]:
    """Runs a block over all patches of one image or tile, and returns its output. `rope` has a row for each patch."""
    width = block.heads.query * block.heads.size
    qkv_weights = 3 * width * x.shape[1]

    def first_half(rows: slice) -> Tensor:
        return block.before_attention(x[rows], residual[rows], None if rope is None else rope[rows])

    qkv = yield from in_stages(kernels, first_half, len(x), qkv_weights)

    def second_half(rows: slice) -> Tensor:
        attended = kernels.attend_patches(qkv, range(rows.start, rows.stop), block.heads, block.scale)
        return block.after_attention(attended, residual[rows])

    return (yield from in_stages(kernels, second_half, len(x), 2 * len(x) * width + block.num_weights - qkv_weights))


def block_workspace_bytes(num_patches: int, width: int, intermediate_size: int) -> int:
    """Estimates the memory of `run_block`."""
    stage_features = min(num_patches, _GPU_STAGE_ROWS) * 2 * intermediate_size
    return (_LIVE_COPIES * num_patches * width + stage_features) * torch.float32.itemsize
