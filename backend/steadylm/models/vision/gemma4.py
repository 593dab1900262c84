"""Gemma 4's tower: a transformer over an image of any shape, average pooling, an RMSNorm and a projection.

Its blocks are like the language model's, with sandwich norms, a gated MLP, and a norm of queries, keys and values. RoPE
turns the first half of each head by the patch's column, and the second half by its row.
"""

import math

import numpy as np
import torch
from torch import Tensor

from steadylm.checkpoint.checkpoint import FLOAT_DTYPES
from steadylm.models.context import BuildContext
from steadylm.models.layers.linear import to_device
from steadylm.models.layers.mlp import read_activation
from steadylm.models.layers.norms import AddRMSNorm, RMSNorm
from steadylm.models.rope import rope_parameters, rope_table
from steadylm.models.vision.interface import Pixels, Stages, VisionEncoder
from steadylm.models.vision.layers import (
    VisionLinear,
    block_workspace_bytes,
    in_stages,
    rotate,
    run_block,
    upload,
    vision_context,
)
from steadylm.models.vision.pooling import average_pool
from steadylm.system.errors import SetupError, short_repr

GEMMA4_VISION_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10_240,
}
CHANNELS = 3


class Gemma4Tower(VisionEncoder):
    def __init__(self, text_ctx: BuildContext) -> None:
        ctx, name = vision_context(text_ctx, GEMMA4_VISION_DEFAULTS), "model.vision_tower"
        self.bidirectional = text_ctx.config.get("use_bidirectional_attention") == "vision"
        self._kernels, self._pool_size, self._width = ctx.kernels, ctx.size("pooling_kernel_size"), ctx.hidden_size
        self._inner_size, num_positions = ctx.size("intermediate_size"), ctx.size("position_embedding_size")
        patch_features, projection = CHANNELS * ctx.size("patch_size") ** 2, f"{name}.patch_embedder.input_proj"
        self._patch_embedding = VisionLinear.read(ctx, patch_features, {projection: self._width}, bias=False)
        table = ctx.weights.read(f"{name}.patch_embedder.position_embedding_table", 2, num_positions, self._width)
        self._positions = PositionEmbedding(ctx, *table)
        self._rope = _axis_rope(ctx, num_positions)
        self._blocks = [_Block(ctx, f"{name}.encoder.layers.{index}") for index in range(ctx.num_layers)]
        self._standardization = None
        if ctx.config.get("standardize"):
            names = f"{name}.std_bias", f"{name}.std_scale"
            self._standardization = [to_device(ctx, [ctx.weights.read(each, self._width)]) for each in names]
        self._projection = EmbeddingProjection(ctx, "model.embed_vision", self._width, text_ctx.hidden_size)

    def encode(self, tile: Pixels) -> Stages[Tensor]:
        kernels, embedding, (rows, columns, _) = self._kernels, self._patch_embedding, tile.shape
        residual, patches = self._positions(rows, columns), tile.reshape(rows * columns, -1)
        by_column, by_row = self._rope[None, :columns], self._rope[:rows, None]
        rope = torch.cat([each.expand(rows, columns, -1) for each in (by_column, by_row)], 2).flatten(0, 1)
        x = yield from in_stages(
            kernels, lambda part: embedding(upload(kernels, 2 * patches[part] - 1)), len(patches), embedding.num_weights
        )
        for block in self._blocks:
            x = yield from run_block(kernels, block, x, residual, rope)
        pooled = average_pool(residual.add_(x).view(rows, columns, -1), self._pool_size)
        pooled *= math.sqrt(self._width)
        if self._standardization:
            bias, scale = self._standardization
            pooled = (pooled - bias) * scale
        return self._projection(pooled.to(kernels.dtype))

    def warm_up(self) -> Stages[object]:
        return self.encode(np.zeros((self._pool_size, self._pool_size, self._patch_embedding.in_features), np.float32))

    def workspace_bytes(self, num_tokens: int) -> int:
        return block_workspace_bytes(num_tokens * self._pool_size**2, self._width, 2 * self._inner_size)


class PositionEmbedding:
    """A patch's embedding is the sum of one for its column and one for its row."""

    def __init__(self, ctx: BuildContext, by_column: Tensor, by_row: Tensor) -> None:
        self._by_column, self._by_row = (table.to(ctx.kernels.device, copy=True) for table in (by_column, by_row))

    def __call__(self, rows: int, columns: int) -> Tensor:
        """Returns [patches, features] in float32, with the patches row by row."""
        if max(rows, columns) > (limit := len(self._by_row)):
            raise ValueError(f"it has {columns} by {rows} patches, and the model has positions for {limit} a side")
        return (self._by_column[None, :columns].float() + self._by_row[:rows, None].float()).flatten(0, 1)


class EmbeddingProjection:
    """An RMSNorm without weights, and then the projection to the language model's embeddings."""

    def __init__(self, ctx: BuildContext, name: str, in_features: int, out_features: int) -> None:
        self._kernels, self._eps = ctx.kernels, ctx.number("rms_norm_eps")
        self._ones = torch.ones(1, in_features).to(ctx.kernels.device)
        self._linear = VisionLinear.read(ctx, in_features, {f"{name}.embedding_projection": out_features}, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        self._kernels.rms_norm(x, self._ones, self._eps)
        return self._linear(x)


class _ClippedLinears:
    """Projections of one input, side by side. With `use_clipped_linears`, each clamps its inputs and its outputs."""

    def __init__(self, ctx: BuildContext, in_features: int, names: list[str], out_features: int) -> None:
        self._linears = [VisionLinear.read(ctx, in_features, {f"{name}.linear": out_features}, False) for name in names]
        self._ranges = []
        if ctx.config.get("use_clipped_linears"):
            self._ranges = [(_read_range(ctx, f"{name}.input"), _read_range(ctx, f"{name}.output")) for name in names]

    def __call__(self, x: Tensor) -> Tensor:
        if self._ranges:
            pairs = zip(self._linears, self._ranges, strict=True)
            outputs = [linear(x.clamp(*inputs)).clamp_(*outputs) for linear, (inputs, outputs) in pairs]
        else:
            outputs = [linear(x) for linear in self._linears]
        return torch.cat(outputs, 1)


def _read_range(ctx: BuildContext, name: str) -> tuple[Tensor, Tensor]:
    low, high = (ctx.weights.read_as(f"{name}_{end}", FLOAT_DTYPES, [(), (1,)]) for end in ("min", "max"))
    device, dtype = ctx.kernels.device, ctx.kernels.dtype
    return low.to(device, dtype), high.to(device, dtype)


class _Block:
    scale = 1.0

    def __init__(self, ctx: BuildContext, name: str) -> None:
        size, inner_size, heads = ctx.hidden_size, ctx.size("intermediate_size"), ctx.heads
        if heads.kv != heads.query:
            raise SetupError("The vision tower's attention heads share keys and values, which steadylm lacks.")
        self._kernels, self._activation, self.heads = ctx.kernels, read_activation(ctx, "hidden_activation"), heads
        width, attention, mlp = heads.query * heads.size, f"{name}.self_attn", f"{name}.mlp"
        self.num_weights = 4 * size * width + 3 * size * inner_size
        self._attention_norm = AddRMSNorm(ctx, f"{name}.input_layernorm")
        self._qkv = _ClippedLinears(ctx, size, [f"{attention}.{each}_proj" for each in "qkv"], width)
        norms = {f"{attention}.q_norm": heads.query, f"{attention}.k_norm": heads.kv}
        self._qkv_norm = RMSNorm(ctx, heads.size, norms, unweighted=heads.kv)
        self._out = _ClippedLinears(ctx, width, [f"{attention}.o_proj"], size)
        self._attention_post_norm = RMSNorm(ctx, size, {f"{name}.post_attention_layernorm": 1})
        self._mlp_norm = AddRMSNorm(ctx, f"{name}.pre_feedforward_layernorm")
        self._gate_up = _ClippedLinears(ctx, size, [f"{mlp}.gate_proj", f"{mlp}.up_proj"], inner_size)
        self._down = _ClippedLinears(ctx, inner_size, [f"{mlp}.down_proj"], size)
        self._mlp_post_norm = RMSNorm(ctx, size, {f"{name}.post_feedforward_layernorm": 1})

    def before_attention(self, x: Tensor, residual: Tensor, rope: Tensor | None) -> Tensor:
        assert rope is not None
        qkv = self._qkv(self._attention_norm(x, residual))
        self._qkv_norm(qkv)
        queries_and_keys = qkv.view(len(qkv), -1, self.heads.size)[:, : 2 * self.heads.query]
        for half, angles in zip(queries_and_keys.chunk(2, -1), rope.chunk(2, -1), strict=True):
            rotate(half, angles)
        return qkv

    def after_attention(self, attended: Tensor, residual: Tensor) -> Tensor:
        x = self._out(attended)
        self._attention_post_norm(x)
        x = self._down(self._kernels.activate(self._gate_up(self._mlp_norm(x, residual)), self._activation, gated=True))
        self._mlp_post_norm(x)
        return x


def _axis_rope(ctx: BuildContext, num_positions: int) -> Tensor:
    """Returns the table for one half of a head. Published configs call this RoPE "default"."""
    rope, head_size = rope_parameters(ctx.config), ctx.heads.size
    if rope["rope_type"] not in ("default", "axial"):
        raise SetupError(f"The vision tower's RoPE is {short_repr(rope['rope_type'])}; steadylm supports only axial.")
    if head_size % 4:
        raise SetupError(f"The vision tower's head_dim must be a multiple of 4, not {head_size}.")
    return rope_table(rope | {"rope_type": "default"}, head_size // 2, num_positions).to(ctx.kernels.device)
