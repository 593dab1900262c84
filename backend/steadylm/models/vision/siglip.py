"""SigLIP, the vision transformer of SmolVLM and Gemma 3. It takes square tiles of one size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steadylm.models.context import BuildContext
from steadylm.models.layers.linear import to_device
from steadylm.models.vision.interface import Stages
from steadylm.models.vision.layers import (
    PatchEmbedding,
    VisionLayerNorm,
    block_workspace_bytes,
    run_block,
)
from steadylm.models.vision.vit import ViTBlock, ViTNames

SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_NAMES = ViTNames("layer_norm1", _QKV, "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2")


class Siglip:
    def __init__(self, ctx: BuildContext, name: str) -> None:
        """`ctx` is a `vision_context`, and `name` is the module that has `embeddings` and `encoder`."""
        self._kernels, self.hidden_size, eps = ctx.kernels, ctx.hidden_size, ctx.number("layer_norm_eps")
        self._patch_size, self._image_size = ctx.size("patch_size"), ctx.size("image_size")
        self.side = self._image_size // self._patch_size
        """The patches in one row of a tile."""
        self.workspace_bytes = block_workspace_bytes(self.side**2, self.hidden_size, ctx.size("intermediate_size"))
        patch = ctx.size("num_channels"), self._patch_size, self._patch_size
        self._patch_embedding = PatchEmbedding(ctx, f"{name}.embeddings.patch_embedding", self.hidden_size, patch)
        table = ctx.weights.read(f"{name}.embeddings.position_embedding.weight", self.side**2, self.hidden_size)
        self._positions = to_device(ctx, [table])
        self._blocks = [
            ViTBlock(ctx, f"{name}.encoder.layers.{index}", _NAMES, ctx.size("num_attention_heads"), eps)
            for index in range(ctx.num_layers)
        ]
        self._final_norm = VisionLayerNorm(ctx, f"{name}.post_layernorm", self.hidden_size, eps)

    def __call__(self, tile: NDArray[Any], position_ids: Tensor | None = None) -> Stages[Tensor]:
        """Takes [channels, height, width], and returns [patches, features], with the patches row by row.

        `position_ids` has each patch's row of the position embeddings, if that is not the patch's own index.
        """
        if tile.shape[1:] != (self._image_size, self._image_size):
            raise ValueError(f"the processor made a tile of {tile.shape[1:]}, and image_size is {self._image_size}")
        side, size = self.side, self._patch_size
        grid = tile[:, : side * size, : side * size].reshape(len(tile), side, size, side, size)
        patches = grid.transpose(1, 3, 0, 2, 4).reshape(side * side, -1)
        return self._run(patches, self._positions.clone() if position_ids is None else self._positions[position_ids])

    def warm_up(self) -> Stages[Tensor]:
        return self._run(np.zeros((1, self._patch_embedding.in_features)), self._positions[:1].clone())

    def _run(self, patches: NDArray[Any], residual: Tensor) -> Stages[Tensor]:
        """The residual stream starts as the position embeddings."""
        x = yield from self._patch_embedding(patches)
        for block in self._blocks:
            x = yield from run_block(self._kernels, block, x, residual)
        return self._final_norm(x, residual)
