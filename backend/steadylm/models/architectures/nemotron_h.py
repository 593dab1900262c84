"""Nemotron-H and Nemotron 3. A layer is one sublayer: Mamba 2, attention without RoPE, an ungated MLP, or an MoE."""

from steadylm.kernels.interface import MoERouting
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder, MixerSublayer, MLPSublayer, Sublayer
from steadylm.models.layers.attention import Attention
from steadylm.models.layers.embedding import Embedding
from steadylm.models.layers.expert_weights import ExpertShape, find_experts
from steadylm.models.layers.experts import RoutedExperts
from steadylm.models.layers.mlp import MLP, MLPNames, read_activation
from steadylm.models.layers.moe import LatentMoE, MoEBlock
from steadylm.models.layers.norms import AddRMSNorm
from steadylm.models.layers.recurrent import Mamba2Config, Mamba2Mixer, require_silu
from steadylm.models.layers.router import Router
from steadylm.system.errors import SetupError, short_repr

_MLP_NAMES = MLPNames(("up_proj",), "down_proj")
_PREFIXES = ("backbone.", "model.", "")
_OLDER_KEYS = {
    "mamba_conv_bias": "use_conv_bias",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_n_groups": "n_groups",
}


def nemotron_h(ctx: BuildContext) -> Decoder:
    ctx.refuse_options("sliding_window")
    ctx.weights.skip("mtp.*")
    renamed = {key: ctx.config[older] for older, key in _OLDER_KEYS.items() if older in ctx.config}
    ctx = ctx.with_config(rms_norm_eps=ctx.number("layer_norm_epsilon"), **renamed)
    prefix = next((each for each in _PREFIXES if f"{each}norm_f.weight" in ctx.weights), "backbone.")
    # Published checkpoints have the plural. Some releases of transformers 5 save a fine-tune with the singular.
    table = "embedding" if f"{prefix}embedding.weight" in ctx.weights else "embeddings"
    embedding = Embedding(ctx, f"{prefix}{table}", "lm_head")
    layers = [[_sublayer(ctx, f"{prefix}layers.{index}", kind)] for index, kind in enumerate(_layer_kinds(ctx))]
    return Decoder(ctx, embedding, layers, AddRMSNorm(ctx, f"{prefix}norm_f"))


def _layer_kinds(ctx: BuildContext) -> list[object]:
    """A config lists its layers by name, or in a pattern such as "M-M*E". `num_hidden_layers` may be absent."""
    kinds = ctx.optional_list("layers_block_type") or ctx.optional_list("layer_types")
    if not (kinds := kinds or list(str(ctx.config.get("hybrid_override_pattern") or ""))):
        raise SetupError("The model's config.json needs layers_block_type or hybrid_override_pattern.")
    return kinds


def _sublayer(ctx: BuildContext, layer: str, kind: object) -> Sublayer:
    norm, name = AddRMSNorm(ctx, f"{layer}.norm"), f"{layer}.mixer"
    match kind:
        case "M" | "mamba" | "linear_attention":
            return MixerSublayer(norm, Mamba2Mixer(ctx, name, _mamba_config(ctx)))
        case "*" | "attention" | "full_attention":
            return MixerSublayer(norm, Attention(ctx, name, rope=None))
        case "-" | "mlp":
            return MLPSublayer(norm, _mlp(ctx, name, ctx.size("intermediate_size")))
        case "E" | "moe":
            return MLPSublayer(norm, _moe(ctx, name))
    raise SetupError(f"The model has layers of the type {short_repr(kind)}, which steadylm lacks.")


def _mamba_config(ctx: BuildContext) -> Mamba2Config:
    require_silu(ctx, "mamba_hidden_act")
    return Mamba2Config(
        num_heads=ctx.size("mamba_num_heads"),
        head_size=ctx.size("mamba_head_dim"),
        num_groups=ctx.size("n_groups"),
        state_size=ctx.size("ssm_state_size"),
        conv_width=ctx.size("conv_kernel"),
        conv_bias=bool(ctx.config["use_conv_bias"]),
        projection_bias=bool(ctx.config.get("use_bias")),
    )


def _mlp(ctx: BuildContext, name: str, size: int) -> MLP:
    return MLP(ctx, name, size, read_activation(ctx, "mlp_hidden_act"), bool(ctx.config.get("mlp_bias")), _MLP_NAMES)


def _moe(ctx: BuildContext, name: str) -> MoEBlock:
    routing = MoERouting(
        ctx.size("num_experts_per_tok"),
        renormalize=bool(ctx.config["norm_topk_prob"]),
        scale=ctx.number("routed_scaling_factor"),
        sigmoid=True,
        num_groups=ctx.size("n_group"),
        top_k_groups=ctx.size("topk_group"),
    )
    latent_size = ctx.size("moe_latent_size", ctx.hidden_size)
    shape = ExpertShape(ctx.size("n_routed_experts"), latent_size, ctx.size("moe_intermediate_size"))
    gate, activation = f"{name}.gate", read_activation(ctx, "mlp_hidden_act")
    router = Router(ctx, gate, shape.num_experts, routing, correction_bias=f"{gate}.e_score_correction_bias")
    experts = RoutedExperts(ctx, find_experts(ctx, f"{name}.experts", shape, _MLP_NAMES), activation)
    shared = _mlp(ctx, f"{name}.shared_experts", ctx.size("moe_shared_expert_intermediate_size"))
    if not ctx.config.get("moe_latent_size"):
        return MoEBlock(ctx, router, experts, shared)
    ctx.refuse_options("mlp_bias")
    return LatentMoE(ctx, name, latent_size, router, experts, shared)
