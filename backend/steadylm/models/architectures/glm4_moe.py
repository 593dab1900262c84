"""GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts and MTP layer, with grouped-query attention and partial RoPE."""

from steadylm.models.architectures.deepseek import deepseek_decoder
from steadylm.models.context import BuildContext
from steadylm.models.interface import Model
from steadylm.models.layers.attention import Attention
from steadylm.models.rope import rope_parameters, rope_table, rotary_dim


def glm4_moe(ctx: BuildContext) -> Model:
    parameters = rope_parameters(ctx.config)
    rope = rope_table(parameters, rotary_dim(parameters, ctx.heads.size), ctx.max_positions, ctx.kernels.device)
    bias, qk_norm_offset = bool(ctx.config["attention_bias"]), 0 if ctx.config["use_qk_norm"] else None

    def attention(ctx: BuildContext, name: str) -> Attention:
        return Attention(ctx, name, rope, qkv_bias=bias, qk_norm_offset=qk_norm_offset)

    return deepseek_decoder(ctx, attention)
