"""LFM2 and LFM2-MoE. Most layers are gated short convolutions, and the rest are attention with QK norm."""

from steadylm.kernels.interface import MoERouting
from steadylm.models.architectures.llama import MLPFactory, llama_rope
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder, DecoderLayer
from steadylm.models.layers import FeedForward, TokenMixer
from steadylm.models.layers.attention import Attention, AttentionNames
from steadylm.models.layers.embedding import Embedding
from steadylm.models.layers.expert_weights import ExpertShape, find_experts
from steadylm.models.layers.experts import RoutedExperts
from steadylm.models.layers.mlp import MLP, MLPNames
from steadylm.models.layers.moe import MoEBlock
from steadylm.models.layers.norms import AddRMSNorm
from steadylm.models.layers.recurrent import ShortConv
from steadylm.models.layers.router import Router

_ATTENTION_NAMES = AttentionNames(o_proj="out_proj", q_norm="q_layernorm", k_norm="k_layernorm")
_MLP_NAMES = MLPNames(("w1", "w3"), "w2")
_IS_CONV = {"conv": True, "full_attention": False, "attention": False}


def lfm2(ctx: BuildContext) -> Decoder:
    size = _intermediate_size(ctx)
    return _decoder(ctx, lambda name, _: MLP(ctx, name, size, "silu", names=_MLP_NAMES))


def lfm2_moe(ctx: BuildContext) -> Decoder:
    def mlp(name: str, index: int) -> FeedForward:
        if index < ctx.number("num_dense_layers"):
            return MLP(ctx, name, ctx.size("intermediate_size"), "silu", names=_MLP_NAMES)
        return _moe(ctx, name)

    return _decoder(ctx, mlp)


def _decoder(ctx: BuildContext, mlp: MLPFactory) -> Decoder:
    is_tied = ctx.config.get("tie_embedding", ctx.config["tie_word_embeddings"])
    ctx = ctx.with_config(rms_norm_eps=ctx.number("norm_eps"), tie_word_embeddings=is_tied)
    rope, indices = llama_rope(ctx), range(ctx.num_layers)
    attention_indices = indices if ctx.config.get("full_attn_idxs") is None else ctx.optional_list("full_attn_idxs")
    is_conv = ctx.layer_kinds(_IS_CONV, [index not in attention_indices for index in indices])

    def mixer(name: str, index: int) -> TokenMixer:
        if is_conv[index]:
            return ShortConv(ctx, f"{name}.conv", ctx.size("conv_L_cache"), bool(ctx.config.get("conv_bias")))
        return Attention(ctx, f"{name}.self_attn", rope, qk_norm_offset=0, names=_ATTENTION_NAMES)

    def layer(name: str, index: int) -> DecoderLayer:
        return DecoderLayer(
            AddRMSNorm(ctx, f"{name}.operator_norm"),
            mixer(name, index),
            AddRMSNorm(ctx, f"{name}.ffn_norm"),
            mlp(f"{name}.feed_forward", index),
        )

    prefix = "" if "embedding_norm.weight" in ctx.weights else "model."
    embedding = Embedding(ctx, f"{prefix}embed_tokens", "lm_head")
    layers = [layer(f"{prefix}layers.{index}", index) for index in indices]
    return Decoder(ctx, embedding, layers, AddRMSNorm(ctx, f"{prefix}embedding_norm"))


def _intermediate_size(ctx: BuildContext) -> int:
    """The config may state the size of an ungated MLP. A gated one then has two thirds of it, scaled and rounded up."""
    size = ctx.size("block_ff_dim" if "block_ff_dim" in ctx.config else "intermediate_size")
    if not ctx.config["block_auto_adjust_ff_dim"]:
        return size
    size = 2 * size // 3
    if ctx.config["block_ffn_dim_multiplier"] is None:
        return size
    size, unit = int(ctx.number("block_ffn_dim_multiplier") * size), ctx.size("block_multiple_of")
    return -(-size // unit) * unit


def _moe(ctx: BuildContext, name: str) -> MoEBlock:
    renormalize, scale = bool(ctx.config["norm_topk_prob"]), ctx.number("routed_scaling_factor")
    routing = MoERouting(ctx.size("num_experts_per_tok"), renormalize, scale, sigmoid=True)
    shape = ExpertShape(ctx.size("num_local_experts"), ctx.hidden_size, ctx.size("moe_intermediate_size"))
    correction_bias = f"{name}.expert_bias" if ctx.config["use_expert_bias"] else None
    router = Router(ctx, f"{name}.gate", shape.num_experts, routing, correction_bias=correction_bias)
    return MoEBlock(ctx, router, RoutedExperts(ctx, find_experts(ctx, f"{name}.experts", shape, _MLP_NAMES), "silu"))
