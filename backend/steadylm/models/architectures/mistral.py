"""Mistral and Mistral-Nemo, which are Llama with a sliding window, and Mixtral, which is also an MoE."""

from steadylm.kernels.interface import MoERouting
from steadylm.models.architectures.llama import AttentionFactory, llama_decoder, llama_rope
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder
from steadylm.models.layers.attention import Attention
from steadylm.models.layers.mlp import MLPNames
from steadylm.models.layers.moe import FusedMoE


def mistral(ctx: BuildContext) -> Decoder:
    return llama_decoder(ctx, _attention(ctx))


def mixtral(ctx: BuildContext) -> Decoder:
    num_experts, intermediate_size = ctx.size("num_local_experts"), ctx.size("intermediate_size")
    routing = MoERouting(ctx.size("num_experts_per_tok"))

    def moe(name: str, _: int) -> FusedMoE:
        return FusedMoE(ctx, name, num_experts, intermediate_size, routing, MLPNames(("w1", "w3"), "w2"))

    return llama_decoder(ctx, _attention(ctx), moe, mlp_name="block_sparse_moe")


def _attention(ctx: BuildContext) -> AttentionFactory:
    rope, windows = llama_rope(ctx), ctx.sliding_windows([True] * ctx.num_layers)
    return lambda name, index: Attention(ctx, name, rope, windows[index])
