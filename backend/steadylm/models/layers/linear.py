"""Linear layers: fused, column-parallel or row-parallel, quantized or not, with optional LoRA adapters."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from steadylm.kernels.weights import Weight, dequantize, fuse_weights, slice_weight
from steadylm.models.context import BuildContext
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.matmul import Matmul
from steadylm.models.quantization.activation_order import slice_reordered
from steadylm.models.tensor_parallel import Shard
from steadylm.system.errors import SetupError

Projections = Mapping[str, int | Shard]
"""Maps each projection's name in the checkpoint to its output size, or to this rank's shard of its outputs."""


class Linear:
    """One or more projections of the same input, fused into one matmul.

    Sharded outputs make it column-parallel. Sharded inputs make it row-parallel: `OutputProjection` then all-reduces
    the result, and only the first shard adds the bias.
    """

    def __init__(
        self,
        ctx: BuildContext,
        in_features: int | Shard,
        projections: Projections,
        bias: bool = False,
        *,
        exact: bool = False,
    ) -> None:
        """`exact` exempts a small, sensitive matrix from `--quantization`, as `Kernels.pack` describes."""
        self._kernels, pack = ctx.kernels, partial(ctx.kernels.pack, exact=exact)
        inputs, outputs = Shard.of(in_features), {name: Shard.of(each) for name, each in projections.items()}
        weight = read_fused(ctx, inputs, outputs, bias)
        if not exact:
            whole = (read_fused(ctx, inputs, {name: rows.unsharded}, bias) for name, rows in outputs.items())
            weight = quantize_as_whole(ctx, weight, whole)
        self._matmul = Matmul(ctx.kernels, weight, pack)
        self._lora = ctx.lora_manager and ctx.lora_manager.create_layer(inputs, outputs)
        self._bias = None
        if bias:
            biases = [shard.select(ctx.weights.read(f"{name}.bias", shard.total)) for name, shard in outputs.items()]
            self._bias = to_device(ctx, biases) if inputs.start == 0 else None

    def __call__(self, x: Tensor, batch: BatchInfo) -> Tensor:
        out = self._matmul.linear(x)
        if self._bias is not None:
            self._kernels.add_bias(out, self._bias)
        if self._lora and batch.lora_slots:
            self._lora.add_to(out, x, batch.lora_slots)
        return out


def read_fused(ctx: BuildContext, in_features: int | Shard, projections: Projections, has_bias: bool = False) -> Weight:
    """Reads this rank's shard of each projection, and concatenates them into one matrix."""
    inputs, outputs = Shard.of(in_features), {name: Shard.of(each) for name, each in projections.items()}
    return fuse_weights(
        [
            shard_weight(read_projection(ctx, name, rows.total, inputs.total, has_bias), rows, inputs)
            for name, rows in outputs.items()
        ]
    )


def read_projection(ctx: BuildContext, name: str, rows: int, columns: int, has_bias: bool = False) -> Weight:
    """Reads one whole matrix. AutoGPTQ stores a bias of zeros where the architecture has none, so that is allowed."""
    weight = ctx.weights.read_matrix(name, rows, columns)
    if not has_bias and not isinstance(weight, Tensor) and f"{name}.bias" in ctx.weights:
        bias = ctx.weights.read(f"{name}.bias", rows)
        if not bias.is_meta and bias.any():
            raise SetupError(
                f"The tensor {name}.bias is not all zeros, and the architecture in config.json has no such bias;"
                " check that the files belong together."
            )
    return weight


def shard_weight(weight: Weight, outputs: Shard, inputs: Shard) -> Weight:
    if not outputs.is_whole:
        weight = fuse_weights([slice_weight(weight, slice(rows.start, rows.stop)) for rows in outputs.ranges])
    if inputs.is_whole:
        return weight
    (columns,) = inputs.ranges
    if not isinstance(weight, Tensor):
        if weight.input_order is not None:
            return slice_reordered(weight, columns)
        if not weight.format.can_slice(weight, columns.start, columns.stop):
            weight = dequantize(weight)  # only for heads that are narrower than any real model's
    return slice_weight(weight, columns=slice(columns.start, columns.stop))


def quantize_as_whole(ctx: BuildContext, shard: Weight, whole: Iterable[Weight]) -> Weight:
    """Gives a TP-invariant rank the codes of a single rank, as `Kernels.quantize_shard` describes.

    Other ranks quantize their shards as matrices of their own, and so read nothing else.
    """
    if ctx.tp_group.size == 1 or not ctx.tp_group.tp_invariant:
        return shard
    return ctx.kernels.quantize_shard(shard, whole)


def to_device(ctx: BuildContext, tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates biases or norm weights into one float32 tensor on the kernels' device."""
    return torch.cat(list(tensors)).to(ctx.kernels.device, torch.float32)
