"""Granite 4: Mamba 2 and attention layers in any mix, each with a shared MLP and optionally with experts.

Constant multipliers scale the embeddings, the attention scores, each sublayer's output and the logits.
"""

from torch import Tensor

from steadylm.kernels.interface import MoERouting
from steadylm.models.architectures.llama import llama_rope
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder, DecoderLayer
from steadylm.models.layers import AddNorm, FeedForward, TokenMixer
from steadylm.models.layers.attention import Attention
from steadylm.models.layers.embedding import Embedding
from steadylm.models.layers.expert_weights import ExpertShape, StackedExperts, find_experts
from steadylm.models.layers.experts import RoutedExperts
from steadylm.models.layers.mlp import MLP, MLPNames, read_activation
from steadylm.models.layers.moe import MoEBlock
from steadylm.models.layers.norms import AddRMSNorm
from steadylm.models.layers.recurrent import Mamba2Config, Mamba2Mixer, require_silu
from steadylm.models.layers.router import Router
from steadylm.system.errors import SetupError

_IS_MAMBA = {"mamba": True, "linear_attention": True, "attention": False, "full_attention": False}
_MLP_NAMES = MLPNames(("input_linear",), "output_linear", fused_gate=True)


def granite_moe_hybrid(ctx: BuildContext) -> Decoder:
    is_mamba, bias = ctx.layer_kinds(_IS_MAMBA, [True] * ctx.num_layers), bool(ctx.config.get("attention_bias"))
    rope = llama_rope(ctx) if ctx.config.get("position_embedding_type") == "rope" else None
    scale = _positive(ctx, "attention_multiplier")

    def mixer(name: str, index: int) -> TokenMixer:
        if is_mamba[index]:
            return Mamba2Mixer(ctx, f"{name}.mamba", _mamba_config(ctx))
        return Attention(ctx, f"{name}.self_attn", rope, qkv_bias=bias, out_bias=bias, scale=scale)

    def layer(name: str, index: int) -> DecoderLayer:
        input_norm = _scaled_add_norm if index else AddRMSNorm  # the first adds the embeddings, which no sublayer made
        return DecoderLayer(
            input_norm(ctx, f"{name}.input_layernorm"),
            mixer(name, index),
            _scaled_add_norm(ctx, f"{name}.post_attention_layernorm"),
            _mlp(ctx, name),
        )

    prefix = "" if "norm.weight" in ctx.weights else "model."
    multiplier, logit_scale = ctx.number("embedding_multiplier"), 1 / _positive(ctx, "logits_scaling")
    embedding = Embedding(ctx, f"{prefix}embed_tokens", "lm_head", scale=multiplier, logit_scale=logit_scale)
    layers = [layer(f"{prefix}layers.{index}", index) for index in range(ctx.num_layers)]
    return Decoder(ctx, embedding, layers, _scaled_add_norm(ctx, f"{prefix}norm"))


def _scaled_add_norm(ctx: BuildContext, name: str) -> AddNorm:
    kernels, multiplier, norm = ctx.kernels, ctx.number("residual_multiplier"), AddRMSNorm(ctx, name)

    def add_norm(x: Tensor, residual: Tensor) -> Tensor:
        kernels.scale(x, multiplier)
        return norm(x, residual)

    return add_norm


def _mamba_config(ctx: BuildContext) -> Mamba2Config:
    require_silu(ctx, "hidden_act")
    num_heads = ctx.size("mamba_n_heads")
    return Mamba2Config(
        num_heads,
        head_size=max(ctx.size("mamba_expand") * ctx.hidden_size // num_heads, 1),
        num_groups=ctx.size("mamba_n_groups"),
        state_size=ctx.size("mamba_d_state"),
        conv_width=ctx.size("mamba_d_conv"),
        conv_bias=bool(ctx.config["mamba_conv_bias"]),
        projection_bias=bool(ctx.config.get("mamba_proj_bias")),
    )


def _mlp(ctx: BuildContext, layer: str) -> FeedForward:
    activation, name = read_activation(ctx), f"{layer}.block_sparse_moe"
    shared = MLP(ctx, f"{layer}.shared_mlp", ctx.size("shared_intermediate_size"), activation, names=_MLP_NAMES)
    if not ctx.config["num_local_experts"]:
        return shared
    shape = ExpertShape(ctx.size("num_local_experts"), ctx.hidden_size, ctx.size("intermediate_size"))
    if f"{name}.router.weight" in ctx.weights:  # transformers' own names, in place of the published ones
        router_name, weights = f"{name}.router", find_experts(ctx, f"{name}.experts", shape)
    else:
        router_name = f"{name}.router.layer"
        weights = StackedExperts(ctx, f"{name}.input_linear.weight", f"{name}.output_linear.weight", shape)
    router = Router(ctx, router_name, shape.num_experts, MoERouting(ctx.size("num_experts_per_tok")))
    return MoEBlock(ctx, router, RoutedExperts(ctx, weights, activation), shared)


def _positive(ctx: BuildContext, key: str) -> float:
    if not (value := ctx.number(key)):
        raise SetupError(f"The model's {key} must be above 0.")
    return value
