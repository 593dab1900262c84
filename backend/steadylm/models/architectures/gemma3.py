"""Gemma 3, including the text model of its multimodal checkpoints.

Most layers use sliding-window attention, with a RoPE of their own. Attention and the MLP each have a norm after them as
well as before ("sandwich norms").
"""

from torch import Tensor

from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder, DecoderLayer
from steadylm.models.layers import AddNorm
from steadylm.models.layers.attention import Attention
from steadylm.models.layers.embedding import Embedding
from steadylm.models.layers.mlp import MLP, read_activation
from steadylm.models.layers.norms import AddRMSNorm, RMSNorm
from steadylm.models.rope import rope_parameters, rope_table

_NORM_OFFSET = 1
_LM_HEADS = {
    "model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.language_model.": "lm_head",
    "": "lm_head",
}
"""The LM head's name for each prefix that some release of transformers has given the decoder. A bare model has none."""


def gemma3(ctx: BuildContext) -> Decoder:
    ctx.refuse_options("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    ctx.weights.skip("*vision_tower.*", "*multi_modal_projector.*")
    prefix = next((name for name in _LM_HEADS if f"{name}norm.weight" in ctx.weights), "model.")
    names = [f"{prefix}layers.{index}" for index in range(ctx.num_layers)]
    is_local = ctx.sliding_layers([(index + 1) % ctx.size("sliding_window_pattern") > 0 for index in range(len(names))])
    windows, (global_rope, local_rope) = ctx.sliding_windows(is_local), _rope_tables(ctx)
    bias, scale = bool(ctx.config.get("attention_bias")), ctx.number("query_pre_attn_scalar") ** -0.5
    options = {"qkv_bias": bias, "out_bias": bias, "scale": scale, "qk_norm_offset": _NORM_OFFSET}
    intermediate_size, activation = ctx.size("intermediate_size"), read_activation(ctx, "hidden_activation")

    embedding = Embedding(ctx, f"{prefix}embed_tokens", _LM_HEADS[prefix], scale=ctx.hidden_size**0.5)
    input_norms = [*(f"{name}.input_layernorm" for name in names), f"{prefix}norm"]
    norm: AddNorm = AddRMSNorm(ctx, input_norms[0], _NORM_OFFSET)
    layers = []
    for index, name in enumerate(names):
        rope = local_rope if is_local[index] else global_rope
        attention = Attention(ctx, f"{name}.self_attn", rope, windows[index], **options)
        mlp_norm = _sandwich_norm(ctx, f"{name}.post_attention_layernorm", f"{name}.pre_feedforward_layernorm")
        layers.append(DecoderLayer(norm, attention, mlp_norm, MLP(ctx, f"{name}.mlp", intermediate_size, activation)))
        norm = _sandwich_norm(ctx, f"{name}.post_feedforward_layernorm", input_norms[index + 1])
    return Decoder(ctx, embedding, layers, norm)


def _sandwich_norm(ctx: BuildContext, post_name: str, pre_name: str) -> AddNorm:
    """Joins the norm after one sublayer, the residual add, and the norm before the next sublayer."""
    post_norm = RMSNorm(ctx, ctx.hidden_size, {post_name: 1}, _NORM_OFFSET)
    pre_norm = AddRMSNorm(ctx, pre_name, _NORM_OFFSET)

    def add_norm(x: Tensor, residual: Tensor) -> Tensor:
        post_norm(x)
        return pre_norm(x, residual)

    return add_norm


def _rope_tables(ctx: BuildContext) -> list[Tensor]:
    """Returns the global layers' table, and then the local layers', to which `rope_scaling` does not apply."""
    local_config = ctx.config | {"rope_theta": ctx.config["rope_local_base_freq"], "rope_scaling": None}
    ropes = rope_parameters(ctx.config), rope_parameters(local_config, "sliding_attention")
    return [rope_table(rope, ctx.heads.size, ctx.max_positions).to(ctx.kernels.device) for rope in ropes]
