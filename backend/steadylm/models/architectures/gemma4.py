"""Gemma 4, and its "unified" form, which has the same text model.

It has Gemma 3's layout, with a V norm, larger heads in the global layers, and a scalar that multiplies the residual
stream after each layer. The small models add per-layer embeddings, and their last layers read an earlier layer's KV
cache. In the large ones, the global layers use their keys as values. The MoE has its experts beside the dense MLP.
"""

from functools import cache
from typing import Any

from torch import Tensor

from steadylm.kernels.interface import Activation, MoERouting
from steadylm.models.architectures.gemma2 import decoder_prefix, gemma_embedding, sandwich_norm
from steadylm.models.architectures.llama import AttentionFactory
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder, MixerSublayer, MLPSublayer, Sublayer
from steadylm.models.interface import MLPShape
from steadylm.models.layers import AddNorm, BatchInfo, TokenMixer
from steadylm.models.layers.attention import SharedKVAttention, ValueNormAttention
from steadylm.models.layers.expert_weights import ExpertShape, find_experts
from steadylm.models.layers.experts import RoutedExperts
from steadylm.models.layers.linear import to_device
from steadylm.models.layers.mlp import MLP, read_activation
from steadylm.models.layers.moe import MoEBlock
from steadylm.models.layers.norms import AddRMSNorm, RMSNorm
from steadylm.models.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInputSublayer
from steadylm.models.layers.router import Router
from steadylm.models.rope import rope_parameters, rope_table, rotary_dim
from steadylm.system import portable_math
from steadylm.system.errors import SetupError, short_repr

_MEDIA_MODULES = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")
_PLACEHOLDER_IDS = {"image_token_id": 258_880, "audio_token_id": 258_881, "video_token_id": 258_884}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}
_GLOBAL_LAYER_PERIOD, _GLOBAL_HEAD_SIZE = 6, 512
_DEFAULT_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


def gemma4(ctx: BuildContext) -> Decoder:
    if ctx.config.get("use_bidirectional_attention") not in (None, "vision"):
        ctx.refuse_options("use_bidirectional_attention")
    ctx.weights.skip(*(f"*{module}.*" for module in _MEDIA_MODULES))
    prefix, activation = decoder_prefix(ctx), read_activation(ctx, "hidden_activation")
    embedding = gemma_embedding(ctx, prefix, _placeholders_as_padding(ctx))
    per_layer = PerLayerEmbedding(ctx, prefix, embedding) if ctx.config.get("hidden_size_per_layer_input") else None
    names, attention = [f"{prefix}layers.{index}" for index in range(ctx.num_layers)], _attention(ctx)
    input_norms = [*(f"{name}.input_layernorm" for name in names), f"{prefix}norm"]
    norm: AddNorm = AddRMSNorm(ctx, input_norms[0])
    layers = []
    for index, name in enumerate(names):
        layer: list[Sublayer] = [MixerSublayer(norm, attention(f"{name}.self_attn", index))]
        norm = sandwich_norm(ctx, f"{name}.post_attention_layernorm", f"{name}.pre_feedforward_layernorm", offset=0)
        dense = MLPSublayer(norm, MLP(ctx, f"{name}.mlp", _intermediate_size(ctx, index), activation))
        layer.append(_MLPAndMoE(ctx, name, dense, activation) if ctx.config.get("enable_moe_block") else dense)
        if per_layer:
            layer.append(PerLayerInputSublayer(ctx, name, index, activation))
        layers.append(layer)
        post_norm = f"{name}.post_per_layer_input_norm" if per_layer else f"{name}.post_feedforward_layernorm"
        norm = sandwich_norm(ctx, post_norm, input_norms[index + 1], offset=0, sum_scale=_layer_scalar(ctx, name))
    return Decoder(ctx, embedding, layers, norm, per_layer, _mlp_shape(ctx))


class _MLPAndMoE:
    """Sums the dense MLP and the experts. Those two and the router each have their own norm of the residual stream."""

    def __init__(self, ctx: BuildContext, layer: str, dense: MLPSublayer, activation: Activation) -> None:
        hidden_size, num_experts = ctx.hidden_size, ctx.size("num_experts")
        self._kernels, self._dense, self._eps = ctx.kernels, dense, ctx.number("rms_norm_eps")
        routing, scales = MoERouting(ctx.size("top_k_experts")), f"{layer}.router.per_expert_scale"
        router = Router(ctx, f"{layer}.router.proj", num_experts, routing, expert_scales=scales)
        shape = ExpertShape(num_experts, hidden_size, ctx.size("moe_intermediate_size"))
        self._moe = MoEBlock(ctx, router, RoutedExperts(ctx, find_experts(ctx, f"{layer}.experts", shape), activation))
        router_scale = to_device(ctx, [ctx.weights.read(f"{layer}.router.scale", hidden_size)])
        self._router_norm_weight = router_scale * portable_math.rsqrt(hidden_size)
        self._moe_norm = AddRMSNorm(ctx, f"{layer}.pre_feedforward_layernorm_2")
        self._dense_post_norm = RMSNorm(ctx, hidden_size, {f"{layer}.post_feedforward_layernorm_1": 1})
        self._moe_post_norm = RMSNorm(ctx, hidden_size, {f"{layer}.post_feedforward_layernorm_2": 1})

    def __call__(self, x: Tensor, residual: Tensor, batch: BatchInfo) -> Tensor:
        kernels = self._kernels
        out = self._dense(x, residual, batch)
        self._dense_post_norm(out)
        # Every norm kernel first adds `x` to the residual stream. The dense MLP's has done so, and zeros add nothing.
        kernels.scale(x, 0)
        router_input = kernels.add_rms_norm(x, residual, self._router_norm_weight, self._eps)
        routed = self._moe(self._moe_norm(x, residual), batch, router_input)
        self._moe_post_norm(routed)
        kernels.add(out, routed)
        return out


def _attention(ctx: BuildContext) -> AttentionFactory:
    is_local = ctx.sliding_layers([(index + 1) % _GLOBAL_LAYER_PERIOD > 0 for index in range(ctx.num_layers)])
    is_local[-1] = False  # transformers makes the last layer global, whatever the config says
    windows, overrides = ctx.with_config(layer_types=None).sliding_windows(is_local), _head_overrides(ctx, is_local)
    first_shared, bias = _first_shared_layer(ctx), bool(ctx.config.get("attention_bias"))
    sources = {is_local[index]: index for index in range(first_shared)}  # the last layer of each kind that has KV
    ropes = ctx.config | {"rope_parameters": ctx.config.get("rope_parameters") or _DEFAULT_ROPES}

    @cache
    def rope(local: bool, head_size: int) -> Tensor:
        parameters = rope_parameters(ropes, "sliding_attention" if local else "full_attention")
        return rope_table(parameters, rotary_dim(parameters, head_size), ctx.max_positions, ctx.kernels.device)

    def attention(name: str, index: int) -> TokenMixer:
        local, heads = is_local[index], ctx.with_config(**overrides[index]).heads
        arguments = ctx, name, rope(local, heads.size), windows[index]
        options: dict[str, Any] = {"heads": heads, "qkv_bias": bias, "out_bias": bias, "scale": 1, "qk_norm_offset": 0}
        options["bidirectional_spans"] = local and ctx.config.get("use_bidirectional_attention") == "vision"
        if index < first_shared:
            k_eq_v = bool(ctx.config.get("attention_k_eq_v")) and not local
            return ValueNormAttention(*arguments, k_eq_v=k_eq_v, **options)
        if local not in sources or overrides[sources[local]] != overrides[index]:
            raise SetupError(f"The model's layer {index} shares a KV cache, and no earlier layer has one of its kind.")
        ctx.weights.skip(f"{name}.k_proj.*", f"{name}.v_proj.*", f"{name}.k_norm.*")  # published, but never used
        return SharedKVAttention(*arguments, source_layer=sources[local], **options)

    return attention


def _head_overrides(ctx: BuildContext, is_local: list[bool]) -> list[dict[str, Any]]:
    """Returns each layer's own config values. Published configs describe the global layers with two keys, and
    transformers saves those as `per_layer_config`."""
    if "per_layer_config" not in ctx.config:
        global_layer = {"head_dim": ctx.size("global_head_dim", _GLOBAL_HEAD_SIZE)}
        if ctx.config.get("attention_k_eq_v") and ctx.config.get("num_global_key_value_heads"):
            global_layer["num_key_value_heads"] = ctx.size("num_global_key_value_heads")
        return [{} if local else global_layer for local in is_local]
    given = ctx.config["per_layer_config"] or {}
    if not isinstance(given, dict) or not all(
        key.isdecimal() and isinstance(values, dict) and values.keys() <= _PER_LAYER_KEYS
        for key, values in given.items()
    ):
        raise SetupError(
            f"The model's per_layer_config may give a layer's index only {' and '.join(sorted(_PER_LAYER_KEYS))},"
            f" but it is {short_repr(given)}."
        )
    by_index = {int(key): values for key, values in given.items()}
    return [by_index.get(index, {}) for index in range(len(is_local))]


def _first_shared_layer(ctx: BuildContext) -> int:
    return ctx.num_layers - (ctx.size("num_kv_shared_layers") if ctx.config.get("num_kv_shared_layers") else 0)


def _intermediate_size(ctx: BuildContext, index: int) -> int:
    is_wide = ctx.config.get("use_double_wide_mlp") and index >= _first_shared_layer(ctx)
    return ctx.size("intermediate_size") * (2 if is_wide else 1)


def _mlp_shape(ctx: BuildContext) -> MLPShape:
    """Beside experts, the dense MLP counts as several more of them."""
    widest = _intermediate_size(ctx, ctx.num_layers - 1)
    if not ctx.config.get("enable_moe_block"):
        return MLPShape(widest)
    expert_size = ctx.size("moe_intermediate_size")
    return MLPShape(expert_size, ctx.size("top_k_experts") + -(-widest // expert_size))


def _layer_scalar(ctx: BuildContext, layer: str) -> float:
    scalar = ctx.weights.read(f"{layer}.layer_scalar", 1)
    return 1.0 if scalar.is_meta else float(scalar)


def _placeholders_as_padding(ctx: BuildContext) -> dict[int, int]:
    """A multimodal model looks up the pad token for each placeholder. An image replaces only the main embedding."""
    if "text_config" not in ctx.config:
        return {}
    if (pad_id := int(ctx.number("pad_token_id"))) >= ctx.size("vocab_size"):
        raise SetupError(f"The model's pad_token_id is {pad_id}, which is outside its vocabulary.")
    ctx = ctx.with_config(**_PLACEHOLDER_IDS | ctx.config)
    return {int(ctx.number(key)): pad_id for key in _PLACEHOLDER_IDS if ctx.config[key] is not None}
