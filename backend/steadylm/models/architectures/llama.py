"""Llama, and the decoder layout that most later architectures share with it."""

from collections.abc import Callable

from torch import Tensor

from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder, DecoderLayer
from steadylm.models.layers import FeedForward, TokenMixer
from steadylm.models.layers.attention import Attention
from steadylm.models.layers.embedding import Embedding
from steadylm.models.layers.mlp import MLP, read_activation
from steadylm.models.layers.norms import AddRMSNorm
from steadylm.models.rope import rope_parameters, rope_table

AttentionFactory = Callable[[str, int], TokenMixer]
MLPFactory = Callable[[str, int], FeedForward]
"""Both take the module's name in the checkpoint, and the layer's index."""


def llama(ctx: BuildContext, prefix: str = "model.") -> Decoder:
    rope, bias = llama_rope(ctx), bool(ctx.config.get("attention_bias"))
    return llama_decoder(ctx, lambda name, _: Attention(ctx, name, rope, qkv_bias=bias, out_bias=bias), prefix=prefix)


def llama_decoder(
    ctx: BuildContext,
    attention: AttentionFactory,
    mlp: MLPFactory | None = None,
    mlp_name: str = "mlp",
    prefix: str = "model.",
) -> Decoder:
    def layer(name: str, index: int) -> DecoderLayer:
        return DecoderLayer(
            AddRMSNorm(ctx, f"{name}.input_layernorm"),
            attention(f"{name}.self_attn", index),
            AddRMSNorm(ctx, f"{name}.post_attention_layernorm"),
            mlp(f"{name}.{mlp_name}", index) if mlp else llama_mlp(ctx, f"{name}.{mlp_name}"),
        )

    ctx.weights.skip("*.rotary_emb.inv_freq")
    if ctx.pooling and "norm.weight" in ctx.weights:
        prefix = ""  # a bare LlamaModel has none
    embedding = Embedding(ctx, f"{prefix}embed_tokens", "lm_head")
    layers = [layer(f"{prefix}layers.{index}", index) for index in range(ctx.num_layers)]
    return Decoder(ctx, embedding, layers, AddRMSNorm(ctx, f"{prefix}norm"))


def llama_rope(ctx: BuildContext) -> Tensor:
    return rope_table(rope_parameters(ctx.config), ctx.heads.size, ctx.max_positions, ctx.kernels.device)


def llama_mlp(ctx: BuildContext, name: str) -> MLP:
    return MLP(ctx, name, ctx.size("intermediate_size"), read_activation(ctx), bool(ctx.config.get("mlp_bias")))
