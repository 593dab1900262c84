"""Qwen2, which has QKV biases; Qwen3, which has QK norm instead; and Qwen3-MoE."""

from typing import Any

from steadylm.kernels.interface import MoERouting
from steadylm.models.architectures.llama import AttentionFactory, llama_decoder, llama_mlp, llama_rope
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder
from steadylm.models.layers import FeedForward
from steadylm.models.layers.attention import Attention
from steadylm.models.layers.moe import FusedMoE


def qwen2(ctx: BuildContext) -> Decoder:
    return llama_decoder(ctx, _attention(ctx, _first_sliding_layer(ctx), qkv_bias=True))


def qwen3(ctx: BuildContext, prefix: str = "model.") -> Decoder:
    return llama_decoder(ctx, _qwen3_attention(ctx, _first_sliding_layer(ctx)), prefix=prefix)


def qwen3_moe(ctx: BuildContext, prefix: str = "model.") -> Decoder:
    routing = MoERouting(ctx.size("num_experts_per_tok"), renormalize=bool(ctx.config["norm_topk_prob"]))

    def mlp(name: str, index: int) -> FeedForward:
        if index in ctx.optional_list("mlp_only_layers") or (index + 1) % ctx.size("decoder_sparse_step"):
            return llama_mlp(ctx, name)
        return FusedMoE(ctx, name, ctx.size("num_local_experts"), ctx.size("moe_intermediate_size"), routing)

    return llama_decoder(ctx, _qwen3_attention(ctx, first_sliding_layer=0), mlp, prefix=prefix)


def _first_sliding_layer(ctx: BuildContext) -> int:
    return int(ctx.number("max_window_layers")) if ctx.config["use_sliding_window"] else 0


def _qwen3_attention(ctx: BuildContext, first_sliding_layer: int) -> AttentionFactory:
    bias = bool(ctx.config.get("attention_bias"))
    return _attention(ctx, first_sliding_layer, qkv_bias=bias, out_bias=bias, qk_norm_offset=0)


def _attention(ctx: BuildContext, first_sliding_layer: int, **options: Any) -> AttentionFactory:
    rope, slides = llama_rope(ctx), bool(ctx.config["use_sliding_window"])
    windows = ctx.sliding_windows([index >= first_sliding_layer for index in range(ctx.num_layers)])
    return lambda name, index: Attention(ctx, name, rope, windows[index] if slides else 0, **options)
