"""GPT-2: learned position embeddings, LayerNorm, and Conv1D weights, which are stored transposed."""

from dataclasses import replace

from torch import Tensor

from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder, DecoderLayer
from steadylm.models.layers.attention import Attention
from steadylm.models.layers.embedding import Embedding
from steadylm.models.layers.mlp import MLP, MLPNames, read_activation
from steadylm.models.layers.norms import AddLayerNorm
from steadylm.models.loader import WeightLoader
from steadylm.models.rope import identity_rope_table
from steadylm.system import portable_math

_QKV = ("q_proj", "k_proj", "v_proj")


def gpt2(ctx: BuildContext) -> Decoder:
    ctx.refuse_options("add_cross_attention")
    ctx.weights.skip("*.attn.bias", "*.attn.masked_bias")  # the causal mask
    prefix = "" if "wte.weight" in ctx.weights else "transformer."
    embedding = Embedding(ctx, f"{prefix}wte", "lm_head", positions=f"{prefix}wpe")
    ctx = replace(ctx, weights=_Conv1DLoader(ctx.weights))
    rope = identity_rope_table(ctx.heads.size, ctx.max_positions).to(ctx.kernels.device)
    eps, intermediate_size = ctx.number("layer_norm_epsilon"), ctx.size("intermediate_size", 4 * ctx.hidden_size)
    activation = read_activation(ctx, "activation_function")

    def layer(name: str, index: int) -> DecoderLayer:
        scale = portable_math.rsqrt(ctx.heads.size) if ctx.config["scale_attn_weights"] else 1.0
        if ctx.config.get("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        return DecoderLayer(
            AddLayerNorm(ctx, f"{name}.ln_1", eps),
            Attention(ctx, f"{name}.attn", rope, qkv_bias=True, out_bias=True, scale=scale),
            AddLayerNorm(ctx, f"{name}.ln_2", eps),
            MLP(ctx, f"{name}.mlp", intermediate_size, activation, bias=True, names=MLPNames(("c_fc",), "c_proj")),
        )

    layers = [layer(f"{prefix}h.{index}", index) for index in range(ctx.num_layers)]
    return Decoder(ctx, embedding, layers, AddLayerNorm(ctx, f"{prefix}ln_f", eps))


class _Conv1DLoader(WeightLoader):
    """Presents GPT-2's tensors as `Attention` and `MLP` ask for them. Q, K and V are the thirds of `c_attn`."""

    def __init__(self, loader: WeightLoader) -> None:
        self._loader = loader

    def __contains__(self, name: str) -> bool:
        return name in self._loader

    def read_matrix(self, name: str, out_features: int, in_features: int) -> Tensor:
        return self.read(f"{name}.weight", in_features, out_features).T.contiguous()

    def read(self, name: str, *shape: int) -> Tensor:
        module, _, parameter = name.rpartition(".")
        parent, _, projection = module.rpartition(".")
        if projection in _QKV:
            fused = self._loader.read(f"{parent}.c_attn.{parameter}", *shape[:-1], 3 * shape[-1])
            return fused.chunk(3, -1)[_QKV.index(projection)]
        return self._loader.read(name.replace(".o_proj.", ".c_proj."), *shape)
