"""Qwen3.5, dense and MoE. Three layers in four are gated delta nets, and the rest are attention with an output gate.

A multimodal checkpoint's tower is in `models/vision/qwen3_vl.py`. For text, M-RoPE equals RoPE, and the model runner
supplies what differs after an image.
"""

from collections.abc import Callable
from functools import partial

from steadylm.kernels.interface import MoERouting
from steadylm.models.architectures.llama import llama_mlp
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder, DecoderLayer
from steadylm.models.interface import Model
from steadylm.models.layers import FeedForward, TokenMixer
from steadylm.models.layers.attention import GatedAttention
from steadylm.models.layers.embedding import Embedding
from steadylm.models.layers.mlp import read_activation
from steadylm.models.layers.moe import FusedMoE, GatedSharedExpert
from steadylm.models.layers.norms import AddRMSNorm
from steadylm.models.layers.recurrent import GatedDeltaNet
from steadylm.models.mtp import MTPLayout, with_mtp
from steadylm.models.rope import rope_parameters, rope_table, rotary_dim
from steadylm.models.vision.towers import QWEN3_5
from steadylm.system.errors import SetupError, short_repr

_NORM_OFFSET = 1
_MTP = MTPLayout(
    "mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", _NORM_OFFSET
)
_IS_LINEAR = {"linear_attention": True, "full_attention": False}
_PREFIXES = ("model.", "model.language_model.", "language_model.", "", "model." + "language_model." * 3)
"""Some releases of transformers 5 save a fine-tune with the last one."""


def qwen3_5(ctx: BuildContext) -> Model:
    return qwen_hybrid(ctx, lambda ctx, name, _: llama_mlp(ctx, name))


def qwen3_5_moe(ctx: BuildContext) -> Model:
    return qwen_hybrid(ctx, lambda ctx, name, _: qwen_moe(ctx, name))


def qwen_hybrid(
    ctx: BuildContext, mlp: Callable[[BuildContext, str, int], FeedForward], interleaved: bool = False
) -> Model:
    """`mlp` takes a module's name and its layer's index. `interleaved` is as in `GatedDeltaNet`."""
    if (gate := ctx.config.get("output_gate_type") or "silu") not in ("silu", "swish"):
        raise SetupError(f"The model's output_gate_type is {short_repr(gate)}; steadylm supports only swish.")
    ctx.weights.skip("mtp.*", *QWEN3_5.tensors)
    interval = ctx.size("full_attention_interval", 4)
    is_linear = ctx.layer_kinds(_IS_LINEAR, [(index + 1) % interval > 0 for index in range(ctx.num_layers)])
    parameters, bias = rope_parameters(ctx.config), bool(ctx.config.get("attention_bias"))
    rope = rope_table(parameters, rotary_dim(parameters, ctx.heads.size), ctx.max_positions, ctx.kernels.device)
    attention = partial(GatedAttention, rope=rope, qkv_bias=bias, out_bias=bias, qk_norm_offset=_NORM_OFFSET)

    def mixer(name: str, index: int) -> TokenMixer:
        if is_linear[index]:
            return GatedDeltaNet(ctx, f"{name}.linear_attn", interleaved)
        return attention(ctx, f"{name}.self_attn")

    def layer(name: str, index: int) -> DecoderLayer:
        return DecoderLayer(
            AddRMSNorm(ctx, f"{name}.input_layernorm", _NORM_OFFSET),
            mixer(name, index),
            AddRMSNorm(ctx, f"{name}.post_attention_layernorm", _NORM_OFFSET),
            mlp(ctx, f"{name}.mlp", index),
        )

    prefix = next((each for each in _PREFIXES if f"{each}norm.weight" in ctx.weights), "model.")
    embedding = Embedding(ctx, f"{prefix}embed_tokens", "lm_head")
    layers = [layer(f"{prefix}layers.{index}", index) for index in range(ctx.num_layers)]
    decoder = Decoder(ctx, embedding, layers, AddRMSNorm(ctx, f"{prefix}norm", _NORM_OFFSET))
    return with_mtp(ctx, decoder, _MTP, attention, lambda ctx, name: mlp(ctx, name, 0))


def qwen_moe(ctx: BuildContext, name: str, renormalize: bool = True) -> FusedMoE:
    routing = MoERouting(ctx.size("num_experts_per_tok"), renormalize)
    gate, shared_size = f"{name}.shared_expert_gate", ctx.size("shared_expert_intermediate_size")
    shared = GatedSharedExpert(ctx, f"{name}.shared_expert", gate, shared_size, read_activation(ctx))
    num_experts, size = ctx.size("num_local_experts"), ctx.size("moe_intermediate_size")
    return FusedMoE(ctx, name, num_experts, size, routing, shared_expert=shared)
