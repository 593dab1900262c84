"""The "unified" Gemma 4 has no vision transformer. It embeds each token's square of pixels with two matrices."""

import numpy as np
import torch
from torch import Tensor

from steadylm.models.context import BuildContext
from steadylm.models.vision.gemma4 import CHANNELS, EmbeddingProjection, PositionEmbedding
from steadylm.models.vision.interface import Pixels, Stages, VisionEncoder
from steadylm.models.vision.layers import VisionLayerNorm, VisionLinear, in_stages, upload, vision_context

UNIFIED_VISION_DEFAULTS = {
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "mm_embed_dim": 3840,
    "mm_posemb_size": 1120,
    "rms_norm_eps": 1e-6,
}
_LAYER_NORM_EPS = 1e-5
_LIVE_COPIES = 3
"""A LayerNorm holds its input, its residual stream and its output."""


class Gemma4UnifiedTower(VisionEncoder):
    def __init__(self, text_ctx: BuildContext) -> None:
        ctx = vision_context(text_ctx, UNIFIED_VISION_DEFAULTS)
        name, projection = "model.vision_embedder", "model.embed_vision"  # as published
        if "model.embed_vision.pos_embedding" in ctx.weights:  # as transformers' modules are named
            name, projection = "model.embed_vision", "model.embed_vision.multimodal_embedder"
        self.bidirectional = text_ctx.config.get("use_bidirectional_attention") == "vision"
        self._kernels, width = ctx.kernels, ctx.size("mm_embed_dim")
        self._patch_size, self._merge_size = ctx.size("patch_size"), ctx.size("pooling_kernel_size")
        num_pixels = CHANNELS * (self._patch_size * self._merge_size) ** 2
        self._pixel_norm = VisionLayerNorm(ctx, f"{name}.patch_ln1", num_pixels, _LAYER_NORM_EPS)
        self._dense = VisionLinear.read(ctx, num_pixels, {f"{name}.patch_dense": width})
        self._dense_norm = VisionLayerNorm(ctx, f"{name}.patch_ln2", width, _LAYER_NORM_EPS)
        table = ctx.weights.read(f"{name}.pos_embedding", ctx.size("mm_posemb_size"), 2, width)
        self._positions = PositionEmbedding(ctx, *table.unbind(1))
        self._position_norm = VisionLayerNorm(ctx, f"{name}.pos_norm", width, _LAYER_NORM_EPS)
        self._projection = EmbeddingProjection(ctx, projection, width, text_ctx.hidden_size)
        self._num_weights = self._dense.num_weights + width * text_ctx.hidden_size

    def encode(self, tile: Pixels) -> Stages[Tensor]:
        """Takes the patches of Gemma 4's processor, and merges each square of them into one larger patch."""
        kernels, merge, size = self._kernels, self._merge_size, self._patch_size
        rows, columns = tile.shape[0] // merge, tile.shape[1] // merge
        squares = tile.reshape(rows, merge, columns, merge, size, size * CHANNELS).transpose(0, 2, 1, 4, 3, 5)
        patches, positions = squares.reshape(rows * columns, -1), self._positions(rows, columns)

        def embed(part: slice) -> Tensor:
            x = upload(kernels, patches[part])
            x = self._dense(self._pixel_norm(x, kernels.new_residual(x)))
            x = self._dense_norm(x, kernels.new_residual(x))
            return self._projection(self._position_norm(x, positions[part]))

        return in_stages(kernels, embed, len(patches), self._num_weights)

    def warm_up(self) -> Stages[object]:
        return self.encode(np.zeros((self._merge_size, self._merge_size, CHANNELS * self._patch_size**2), np.float32))

    def workspace_bytes(self, num_tokens: int) -> int:
        features = self._dense.in_features + self._dense.out_features
        return _LIVE_COPIES * num_tokens * features * torch.float32.itemsize
