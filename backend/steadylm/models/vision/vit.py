"""The block of a vision transformer (ViT): LayerNorms before attention and before an ungated MLP, all with biases."""

from typing import NamedTuple

from torch import Tensor

from steadylm.kernels.interface import Heads
from steadylm.models.context import BuildContext
from steadylm.models.layers.mlp import read_activation
from steadylm.models.vision.layers import VisionLayerNorm, VisionLinear, rotate
from steadylm.system import portable_math
from steadylm.system.errors import SetupError


class ViTNames(NamedTuple):
    """The checkpoint's names for the modules of a block."""

    attention_norm: str
    qkv: tuple[str, ...]
    """Three projections, or one that is fused."""
    attention_out: str
    mlp_norm: str
    mlp_up: str
    mlp_down: str


class ViTBlock:
    def __init__(self, ctx: BuildContext, name: str, names: ViTNames, num_heads: int, eps: float) -> None:
        """`ctx` is a `vision_context`."""
        size, inner_size = ctx.hidden_size, ctx.size("intermediate_size")
        if size % num_heads:
            raise SetupError(f"The vision tower's {size} features cannot be divided among {num_heads} heads.")
        self._kernels, self._activation = ctx.kernels, read_activation(ctx)
        self.heads = Heads(num_heads, num_heads, size // num_heads)
        self.scale = portable_math.rsqrt(self.heads.size)
        self.num_weights = 4 * size * size + 2 * size * inner_size
        self._attention_norm = VisionLayerNorm(ctx, f"{name}.{names.attention_norm}", size, eps)
        self._qkv = VisionLinear.read(ctx, size, {f"{name}.{each}": 3 * size // len(names.qkv) for each in names.qkv})
        self._out = VisionLinear.read(ctx, size, {f"{name}.{names.attention_out}": size})
        self._mlp_norm = VisionLayerNorm(ctx, f"{name}.{names.mlp_norm}", size, eps)
        self._up = VisionLinear.read(ctx, size, {f"{name}.{names.mlp_up}": inner_size})
        self._down = VisionLinear.read(ctx, inner_size, {f"{name}.{names.mlp_down}": size})

    def before_attention(self, x: Tensor, residual: Tensor, rope: Tensor | None) -> Tensor:
        qkv = self._qkv(self._attention_norm(x, residual))
        if rope is not None:
            rotate(qkv.view(len(qkv), -1, self.heads.size)[:, : 2 * self.heads.query], rope)
        return qkv

    def after_attention(self, attended: Tensor, residual: Tensor) -> Tensor:
        x = self._up(self._mlp_norm(self._out(attended), residual))
        return self._down(self._kernels.activate(x, self._activation, gated=False))
