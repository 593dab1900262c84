"""Gemma 3's tower: SigLIP, average pooling down to `mm_tokens_per_image` tokens, an RMSNorm and a projection."""

import math

from torch import Tensor

from steadylm.models.context import BuildContext
from steadylm.models.layers.norms import RMSNorm
from steadylm.models.vision.interface import Pixels, Stages, VisionEncoder
from steadylm.models.vision.layers import VisionLinear, vision_context
from steadylm.models.vision.pooling import average_pool
from steadylm.models.vision.siglip import SIGLIP_DEFAULTS, Siglip
from steadylm.system.errors import SetupError

_SIGLIP_NAMES = (
    "vision_tower.vision_model",
    "vision_tower",
    "model.vision_tower.vision_model",
    "model.vision_tower",
)
"""The names that releases of transformers have given it. The first is the published one."""


class Gemma3Tower(VisionEncoder):
    bidirectional = True

    def __init__(self, ctx: BuildContext) -> None:
        vision_ctx = vision_context(ctx, SIGLIP_DEFAULTS)
        name = next((each for each in _SIGLIP_NAMES if f"{each}.post_layernorm.bias" in ctx.weights), _SIGLIP_NAMES[0])
        ctx.weights.skip(f"{name}.head.*")  # SigLIP's own pooling
        self._kernels, self._siglip = ctx.kernels, Siglip(vision_ctx, name)
        side, width, num_tokens = self._siglip.side, self._siglip.hidden_size, ctx.size("mm_tokens_per_image", 256)
        self._pool_size = side // math.isqrt(num_tokens)
        if not self._pool_size or (side // self._pool_size) ** 2 != num_tokens:
            raise SetupError(f"An image's {side} by {side} patches cannot be pooled to {num_tokens} tokens.")
        projector = name.partition("vision_tower")[0] + "multi_modal_projector"
        eps = vision_ctx.number("layer_norm_eps")
        self._norm = RMSNorm(ctx, width, {f"{projector}.mm_soft_emb_norm": 1}, offset=1, eps=eps)
        weight = ctx.weights.read(f"{projector}.mm_input_projection_weight", width, ctx.hidden_size)
        self._projection = VisionLinear(ctx, weight.T.contiguous())

    def encode(self, tile: Pixels) -> Stages[Tensor]:
        x, side = (yield from self._siglip(tile)), self._siglip.side
        return self._project(average_pool(x.view(side, side, -1), self._pool_size).to(self._kernels.dtype))

    def warm_up(self) -> Stages[object]:
        return self._project((yield from self._siglip.warm_up()))

    def workspace_bytes(self, num_tokens: int) -> int:
        return self._siglip.workspace_bytes

    def _project(self, x: Tensor) -> Tensor:
        self._norm(x)
        return self._projection(x)
