"""Linear layers: fused, column-parallel or row-parallel, quantized or not, with optional LoRA adapters."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from steadylm.kernels.weights import Weight, dequantize, fuse_weights, slice_weight
from steadylm.models.context import BuildContext
from steadylm.models.layers import BatchInfo
from steadylm.models.tensor_parallel import Shard

Projections = Mapping[str, int | Shard]
"""Maps each projection's name in the checkpoint to its output size, or to this rank's shard of its outputs."""


class Linear:
    """One or more projections of the same input, fused into one matmul.

    Sharded outputs make it column-parallel. Sharded inputs make it row-parallel: the caller must then all-reduce the
    result, and only the first shard adds the bias.
    """

    def __init__(self, ctx: BuildContext, in_features: int | Shard, projections: Projections, bias: bool = False):
        self._kernels = ctx.kernels
        self._weight = ctx.kernels.pack(read_fused(ctx, in_features, projections))
        inputs, outputs = Shard.of(in_features), {name: Shard.of(each) for name, each in projections.items()}
        self._lora = ctx.lora_manager and ctx.lora_manager.create_layer(inputs, outputs)
        self._bias = None
        if bias:
            biases = [shard.select(ctx.weights.read(f"{name}.bias", shard.total)) for name, shard in outputs.items()]
            self._bias = to_device(ctx, biases) if inputs.start == 0 else None

    def __call__(self, x: Tensor, batch: BatchInfo) -> Tensor:
        out = self._kernels.linear(x, self._weight)
        if self._bias is not None:
            self._kernels.add_bias(out, self._bias)
        if self._lora and batch.lora_slots:
            self._lora.add_to(out, x, batch.lora_slots)
        return out


def read_fused(ctx: BuildContext, in_features: int | Shard, projections: Projections) -> Weight:
    """Reads this rank's shard of each projection, and concatenates them into one matrix."""
    inputs, read = Shard.of(in_features), ctx.weights.read_matrix
    outputs = ((name, Shard.of(each)) for name, each in projections.items())
    return fuse_weights([shard_weight(read(name, rows.total, inputs.total), rows, inputs) for name, rows in outputs])


def shard_weight(weight: Weight, outputs: Shard, inputs: Shard) -> Weight:
    if outputs.is_whole and inputs.is_whole:
        return weight
    (columns,) = inputs.ranges
    pieces = [slice_weight(weight, slice(rows.start, rows.stop)) for rows in outputs.ranges]
    if not isinstance(weight, Tensor) and math.gcd(columns.start, inputs.size) % weight.format.input_alignment(weight):
        pieces = [dequantize(piece) for piece in pieces]  # only for heads that are narrower than any real model's
    return fuse_weights([slice_weight(piece, columns=slice(columns.start, columns.stop)) for piece in pieces])


def to_device(ctx: BuildContext, tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates biases or norm weights into one float32 tensor on the kernels' device."""
    return torch.cat(list(tensors)).to(ctx.kernels.device, torch.float32)
