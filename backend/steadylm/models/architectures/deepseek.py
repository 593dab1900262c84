"""DeepSeek-V3 and R1: MLA, a few dense layers, then MoE layers with grouped routing and a shared expert, and MTP."""

from collections.abc import Callable
from functools import partial

from steadylm.kernels.interface import MoERouting
from steadylm.models.architectures.llama import llama_decoder, llama_mlp
from steadylm.models.context import BuildContext
from steadylm.models.interface import Model
from steadylm.models.layers import FeedForward
from steadylm.models.layers.mla import MLAAttention
from steadylm.models.layers.mlp import MLP, read_activation
from steadylm.models.layers.moe import FusedMoE
from steadylm.models.mtp import MTPAttention, MTPLayout, with_mtp
from steadylm.models.rope import rope_parameters, rope_table, yarn_mscale
from steadylm.system.errors import SetupError, short_repr

_REQUIRED_VALUES = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def deepseek_v3(ctx: BuildContext) -> Model:
    parameters = rope_parameters(ctx.config)
    rope = rope_table(parameters, ctx.size("qk_rope_head_dim"), ctx.max_positions, ctx.kernels.device)
    mscale = yarn_mscale(parameters.get("factor", 1), parameters.get("mscale_all_dim", 0))
    return deepseek_decoder(ctx, partial(MLAAttention, rope=rope, scale_factor=mscale * mscale))


def deepseek_decoder(ctx: BuildContext, attention: Callable[[BuildContext, str], MTPAttention]) -> Model:
    """All of the model but its attention, which GLM-4-MoE replaces. `attention` takes a context and a module's name."""
    config, num_layers = ctx.config, ctx.num_layers
    for key, required in _REQUIRED_VALUES.items():
        if config.get(key, required) != required:
            raise SetupError(f"The model's {key} is {short_repr(config[key])}; steadylm supports only {required}.")

    def mlp(ctx: BuildContext, name: str, index: int = num_layers) -> FeedForward:
        return llama_mlp(ctx, name) if index < ctx.number("first_k_dense_replace") else _moe(ctx, name)

    ctx.weights.skip(*(f"model.layers.{num_layers + n}.*" for n in range(ctx.size("num_nextn_predict_layers", 1))))
    decoder = llama_decoder(ctx, lambda name, _: attention(ctx, name), partial(mlp, ctx))
    return with_mtp(ctx, decoder, MTPLayout.deepseek(num_layers), attention, mlp)


def _moe(ctx: BuildContext, name: str) -> FusedMoE:
    size = ctx.size("moe_intermediate_size")
    routing = MoERouting(
        ctx.size("num_experts_per_tok"),
        renormalize=bool(ctx.config["norm_topk_prob"]),
        scale=ctx.number("routed_scaling_factor"),
        sigmoid=True,
        num_groups=ctx.size("n_group"),
        top_k_groups=ctx.size("topk_group"),
    )
    shared = None
    if ctx.config["n_shared_experts"]:
        shared = MLP(ctx, f"{name}.shared_experts", size * ctx.size("n_shared_experts"), read_activation(ctx))
    return FusedMoE(ctx, name, ctx.size("n_routed_experts"), size, routing, shared_expert=shared)
