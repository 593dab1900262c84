"""Gemma 3: Gemma 2's layers, with QK norm in place of the soft caps.

Most layers use sliding-window attention, with a RoPE of their own. In every layer, an image's tokens all see one
another.
"""

from typing import Any

from torch import Tensor

from steadylm.models.architectures.gemma2 import NORM_OFFSET, gemma_decoder
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder
from steadylm.models.layers.attention import Attention
from steadylm.models.rope import rope_parameters, rope_table
from steadylm.system import portable_math
from steadylm.system.errors import SetupError


def gemma3(ctx: BuildContext) -> Decoder:
    ctx.refuse_options("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    ctx.weights.skip("*vision_tower.*", "*multi_modal_projector.*")
    pattern = ctx.size("sliding_window_pattern")
    is_local = ctx.sliding_layers([(index + 1) % pattern > 0 for index in range(ctx.num_layers)])
    windows, (global_rope, local_rope) = ctx.sliding_windows(is_local), _rope_tables(ctx)
    if not (scalar := ctx.number("query_pre_attn_scalar")):
        raise SetupError("The model's query_pre_attn_scalar must be above 0.")
    bias, scale = bool(ctx.config.get("attention_bias")), portable_math.rsqrt(scalar)
    options: dict[str, Any] = {"qkv_bias": bias, "out_bias": bias, "scale": scale, "qk_norm_offset": NORM_OFFSET}

    def attention(name: str, index: int) -> Attention:
        rope = local_rope if is_local[index] else global_rope
        return Attention(ctx, name, rope, windows[index], bidirectional_spans=True, **options)

    return gemma_decoder(ctx, attention)


def _rope_tables(ctx: BuildContext) -> list[Tensor]:
    """Returns the global layers' table, and then the local layers', to which `rope_scaling` does not apply."""
    local_config = ctx.config | {"rope_theta": ctx.config["rope_local_base_freq"], "rope_scaling": None}
    ropes = rope_parameters(ctx.config), rope_parameters(local_config, "sliding_attention")
    return [rope_table(rope, ctx.heads.size, ctx.max_positions, ctx.kernels.device) for rope in ropes]
