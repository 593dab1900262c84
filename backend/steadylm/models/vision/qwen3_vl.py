"""The tower of Qwen3-VL and Qwen3.5: a ViT with 2-D RoPE over a whole image of any size, and a patch merger.

Patches come token by token: the square of patches that will be merged into one token is contiguous. Qwen3-VL also
merges the outputs of a few earlier blocks, which the language model adds to its first layers ("DeepStack").
"""

import math

import numpy as np
import torch
from torch import Tensor

from steadylm.models.context import BuildContext
from steadylm.models.layers.linear import to_device
from steadylm.models.rope import mrope_axes, rope_parameters, rope_table, rotary_dim
from steadylm.models.vision.interface import MRoPE, Pixels, Stages, VisionEncoder
from steadylm.models.vision.layers import (
    PatchEmbedding,
    VisionLayerNorm,
    VisionLinear,
    block_workspace_bytes,
    in_stages,
    run_block,
    vision_context,
)
from steadylm.models.vision.vit import ViTBlock, ViTNames
from steadylm.system.errors import SetupError, short_repr

_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "in_channels": 3,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
    "rope_theta": 1e4,
}
_MODULES = ("model.visual", "visual", "model.language_model.visual")
"""The names that releases of transformers have given the tower. The first is the published one."""
_NAMES = ViTNames("norm1", ("attn.qkv",), "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")
_EPS = 1e-6


def qwen3_vl_tower(ctx: BuildContext) -> VisionEncoder:
    deepstack_blocks = vision_context(ctx, _DEFAULTS).optional_list("deepstack_visual_indexes")
    return QwenTower(ctx, deepstack_blocks, mrope_section=[24, 20, 20])


def qwen3_5_tower(ctx: BuildContext) -> VisionEncoder:
    return QwenTower(ctx, deepstack_blocks=[], mrope_section=[11, 11, 10])


class QwenTower(VisionEncoder):
    def __init__(self, text: BuildContext, deepstack_blocks: list[int], mrope_section: list[int]) -> None:
        """`mrope_section` is transformers' default for the family."""
        ctx = vision_context(text, _DEFAULTS)
        name = next((each for each in _MODULES if f"{each}.pos_embed.weight" in ctx.weights), _MODULES[0])
        self._kernels, self._width, self._inner_size = ctx.kernels, ctx.hidden_size, ctx.size("intermediate_size")
        self._merge_size, depth = ctx.size("spatial_merge_size"), ctx.size("depth")
        if any(each not in range(depth) for each in deepstack_blocks) or len(deepstack_blocks) >= text.num_layers:
            raise SetupError(
                f"deepstack_visual_indexes is {short_repr(deepstack_blocks)}; it must name blocks below {depth}, and"
                f" fewer than the language model's {text.num_layers} layers."
            )
        patch = ctx.size("in_channels"), ctx.size("temporal_patch_size"), *[ctx.size("patch_size")] * 2
        self._patch_embedding = PatchEmbedding(ctx, f"{name}.patch_embed.proj", self._width, patch)
        table = ctx.weights.read(f"{name}.pos_embed.weight", ctx.size("num_position_embeddings"), self._width)
        self._position_table = to_device(ctx, [table])
        self._blocks = [ViTBlock(ctx, f"{name}.blocks.{i}", _NAMES, ctx.size("num_heads"), _EPS) for i in range(depth)]
        if (head_size := self._blocks[0].heads.size) % 4:
            raise SetupError(f"The vision tower's heads have {head_size} features; 2-D RoPE needs a multiple of 4.")
        self._rope = rope_parameters(ctx.config) | {"rope_type": "default"}
        self._merger = _PatchMerger(ctx, f"{name}.merger", text.hidden_size, norm_after_merge=False)
        self._deepstack = {
            block: _PatchMerger(ctx, f"{name}.deepstack_merger_list.{index}", text.hidden_size, norm_after_merge=True)
            for index, block in enumerate(deepstack_blocks)
        }
        self.num_deepstack_levels = len(self._deepstack)
        rope = {"mrope_section": mrope_section} | rope_parameters(text.config)
        size = rotary_dim(rope, text.heads.size)
        self.mrope = MRoPE(rope_table(rope, size, text.max_positions), mrope_axes(rope, size))

    def encode(self, tile: Pixels) -> Stages[Tensor]:
        kernels, grid, patches = self._kernels, tile.shape[:2], tile.reshape(-1, tile.shape[2])
        coordinates = self._coordinates(*grid)
        x = yield from self._patch_embedding(patches)
        residual = yield from in_stages(
            kernels, lambda rows: self._position_embeddings(coordinates[rows], grid), len(patches), self._width
        )
        rope, deepstack = self._rope_rows(coordinates), []
        for index, block in enumerate(self._blocks):
            x = yield from run_block(kernels, block, x, residual, rope)
            if merger := self._deepstack.get(index):
                deepstack.append((yield from merger(x, residual)))
        return torch.cat([(yield from self._merger(x, residual)), *deepstack], 1)

    def warm_up(self) -> Stages[object]:
        side = self._merge_size
        return self.encode(np.zeros((side, side, self._patch_embedding.in_features), np.float32))

    def workspace_bytes(self, num_tokens: int) -> int:
        num_patches = num_tokens * self._merge_size**2
        pixel_bytes = num_patches * self._patch_embedding.in_features * torch.float32.itemsize
        return pixel_bytes + block_workspace_bytes(num_patches, self._width, self._inner_size)

    def _coordinates(self, height: int, width: int) -> Tensor:
        """Returns [patches, 2] on the CPU: each patch's row and column."""
        side = self._merge_size
        squares = np.indices((height, width)).reshape(2, height // side, side, width // side, side)
        return torch.from_numpy(squares.transpose(1, 3, 2, 4, 0).reshape(-1, 2))

    def _position_embeddings(self, coordinates: Tensor, grid: tuple[int, ...]) -> Tensor:
        """Interpolates bilinearly in the learned square of embeddings, whose corners are those of the image."""
        table = self._position_table
        side = math.isqrt(len(table))
        exact = (coordinates.float() * (side - 1) / (torch.tensor(grid) - 1).clamp(min=1)).to(table.device)
        low = exact.floor()
        taps = [(low.long(), 1 - (exact - low)), ((low.long() + 1).clamp(max=side - 1), exact - low)]
        total = table.new_zeros(len(coordinates), self._width)
        for rows, row_weights in taps:
            for columns, column_weights in taps:
                total += table[rows[:, 0] * side + columns[:, 1]] * (row_weights[:, :1] * column_weights[:, 1:])
        return total

    def _rope_rows(self, coordinates: Tensor) -> Tensor:
        """The first half of the frequencies follows the patch's row, and the second half its column."""
        table = rope_table(self._rope, self._blocks[0].heads.size // 2, int(coordinates.max()) + 1)
        cos, sin = table[coordinates].chunk(2, -1)
        return torch.cat([cos.flatten(1), sin.flatten(1)], 1).to(self._kernels.device)


class _PatchMerger:
    """An MLP over the concatenated patches of each token."""

    def __init__(self, ctx: BuildContext, name: str, out_features: int, norm_after_merge: bool) -> None:
        self._kernels, self._size = ctx.kernels, ctx.hidden_size * ctx.size("spatial_merge_size") ** 2
        self._norm_size = self._size if norm_after_merge else ctx.hidden_size
        self._norm = VisionLayerNorm(ctx, f"{name}.norm", self._norm_size, _EPS)
        self._up = VisionLinear.read(ctx, self._size, {f"{name}.linear_fc1": self._size})
        self._down = VisionLinear.read(ctx, self._size, {f"{name}.linear_fc2": out_features})

    def __call__(self, x: Tensor, residual: Tensor) -> Stages[Tensor]:
        """Takes a block's output and the residual stream, and changes neither."""
        x, residual = x.view(-1, self._size), residual.view(-1, self._size)

        def merge(rows: slice) -> Tensor:
            normed = self._norm(x[rows].view(-1, self._norm_size), residual[rows].clone().view(-1, self._norm_size))
            return self._down(self._kernels.activate(self._up(normed.view(-1, self._size)), "gelu_erf", gated=False))

        return in_stages(self._kernels, merge, len(x), self._up.num_weights + self._down.num_weights)
