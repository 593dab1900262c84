"""The tower of SmolVLM and Idefics3: SigLIP on each tile, a pixel shuffle, and a projection."""

import numpy as np
import torch
from torch import Tensor

from steadylm.models.context import BuildContext
from steadylm.models.vision.interface import Pixels, Stages, VisionEncoder
from steadylm.models.vision.layers import VisionLinear, vision_context
from steadylm.models.vision.siglip import SIGLIP_DEFAULTS, Siglip
from steadylm.system.errors import SetupError

_DEFAULTS = SIGLIP_DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class SmolVLMTower(VisionEncoder):
    def __init__(self, ctx: BuildContext) -> None:
        self._siglip = Siglip(vision_context(ctx, _DEFAULTS), "model.vision_model")
        self._kernels, self._factor, side = ctx.kernels, ctx.size("scale_factor", 2), self._siglip.side
        if side % self._factor:
            raise SetupError(f"A tile has {side} patches a row, which scale_factor {self._factor} does not divide.")
        projection = {"model.connector.modality_projection.proj": ctx.hidden_size}
        self._projection = VisionLinear.read(ctx, self._siglip.hidden_size * self._factor**2, projection, bias=False)
        self._position_ids = _position_ids(side).to(ctx.kernels.device)

    def encode(self, tile: Pixels) -> Stages[Tensor]:
        x = yield from self._siglip(tile, self._position_ids)
        return self._projection(self._pixel_shuffle(x))

    def warm_up(self) -> Stages[object]:
        x = yield from self._siglip.warm_up()
        return self._projection(x.repeat(1, self._factor**2))

    def workspace_bytes(self, num_tokens: int) -> int:
        return self._siglip.workspace_bytes

    def _pixel_shuffle(self, x: Tensor) -> Tensor:
        """Concatenates each square of `scale_factor` by `scale_factor` patches into one token."""
        side = self._siglip.side // self._factor
        return x.view(side, self._factor, side, -1).transpose(1, 2).reshape(side * side, -1).contiguous()


def _position_ids(side: int) -> Tensor:
    """transformers puts each patch's float32 coordinates into buckets, and rounding moves some into the one before.

    That never happens if `side` is a power of two. transformers takes the boundaries from a `torch.arange` of floats,
    whose rounding depends on the processor's vector width. Here each boundary is rounded once.
    """
    indices = np.arange(side)
    coordinates, boundaries = indices.astype(np.float32) * np.float32(1 / side), (indices[1:] / side).astype(np.float32)
    buckets = torch.from_numpy(np.searchsorted(boundaries, coordinates, side="right"))
    return (buckets[:, None] * side + buckets).flatten()
