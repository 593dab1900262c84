"""Gemma 2, and the parts that Gemma 3 and 4 share with it.

Attention and the MLP each have a norm after them as well as before ("sandwich norms"). Gemma 2 has a sliding window in
every other layer, and puts soft caps on its attention scores and its logits.
"""

import math

from torch import Tensor

from steadylm.models.architectures.llama import AttentionFactory, llama_rope
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder, DecoderLayer
from steadylm.models.layers import AddNorm
from steadylm.models.layers.attention import Attention
from steadylm.models.layers.embedding import Embedding
from steadylm.models.layers.mlp import MLP, read_activation
from steadylm.models.layers.norms import AddRMSNorm, RMSNorm
from steadylm.system import portable_math

NORM_OFFSET = 1
"""Gemma 2 and 3 store each norm's weights minus 1."""

LM_HEADS = {
    "model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.language_model.": "lm_head",
    "": "lm_head",
}
"""The LM head's name for each prefix that some release of transformers has given the decoder. A bare model has none."""


def gemma2(ctx: BuildContext) -> Decoder:
    ctx.refuse_options("use_bidirectional_attention")
    ctx.weights.skip("*.rotary_emb.inv_freq")
    rope, windows = llama_rope(ctx), ctx.sliding_windows([index % 2 == 0 for index in range(ctx.num_layers)])
    bias, scale = bool(ctx.config.get("attention_bias")), portable_math.rsqrt(ctx.size("query_pre_attn_scalar"))
    cap = soft_cap(ctx, "attn_logit_softcapping")

    def attention(name: str, index: int) -> Attention:
        return Attention(ctx, name, rope, windows[index], qkv_bias=bias, out_bias=bias, scale=scale, soft_cap=cap)

    return gemma_decoder(ctx, attention)


def gemma_decoder(ctx: BuildContext, attention: AttentionFactory) -> Decoder:
    prefix = decoder_prefix(ctx)
    names = [f"{prefix}layers.{index}" for index in range(ctx.num_layers)]
    intermediate_size, activation = ctx.size("intermediate_size"), read_activation(ctx, "hidden_activation")
    embedding = gemma_embedding(ctx, prefix)
    input_norms = [*(f"{name}.input_layernorm" for name in names), f"{prefix}norm"]
    norm: AddNorm = AddRMSNorm(ctx, input_norms[0], NORM_OFFSET)
    layers = []
    for index, name in enumerate(names):
        mixer = attention(f"{name}.self_attn", index)
        mlp_norm = sandwich_norm(ctx, f"{name}.post_attention_layernorm", f"{name}.pre_feedforward_layernorm")
        layers.append(DecoderLayer(norm, mixer, mlp_norm, MLP(ctx, f"{name}.mlp", intermediate_size, activation)))
        norm = sandwich_norm(ctx, f"{name}.post_feedforward_layernorm", input_norms[index + 1])
    return Decoder(ctx, embedding, layers, norm)


def decoder_prefix(ctx: BuildContext) -> str:
    return next((prefix for prefix in LM_HEADS if f"{prefix}norm.weight" in ctx.weights), "model.")


def gemma_embedding(ctx: BuildContext, prefix: str, token_aliases: dict[int, int] | None = None) -> Embedding:
    return Embedding(
        ctx,
        f"{prefix}embed_tokens",
        LM_HEADS[prefix],
        scale=math.sqrt(ctx.hidden_size),
        logit_soft_cap=soft_cap(ctx, "final_logit_softcapping"),
        token_aliases=token_aliases,
    )


def soft_cap(ctx: BuildContext, key: str) -> float:
    """Returns 0 if the config has no such cap."""
    return 0.0 if ctx.config.get(key) is None else ctx.number(key)


def sandwich_norm(
    ctx: BuildContext, post_name: str, pre_name: str, offset: float = NORM_OFFSET, sum_scale: float = 1.0
) -> AddNorm:
    """Joins the norm after one sublayer, the residual add, and the norm before the next sublayer.

    `sum_scale` multiplies the residual stream, once the sublayer's output is in it.
    """
    kernels = ctx.kernels
    post_norm = RMSNorm(ctx, ctx.hidden_size, {post_name: 1}, offset)
    pre_norm = AddRMSNorm(ctx, pre_name, offset)

    def add_norm(x: Tensor, residual: Tensor) -> Tensor:
        post_norm(x)
        if sum_scale != 1:
            kernels.scale(x, sum_scale)
            kernels.scale(residual, sum_scale)
        return pre_norm(x, residual)

    return add_norm
