"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from steadylm.kernels.interface import ClampedSwiGLU, MoERouting
from steadylm.models.architectures.llama import llama_decoder, llama_rope
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder
from steadylm.models.layers.attention import Attention
from steadylm.models.layers.expert_weights import ExpertShape, StackedExperts
from steadylm.models.layers.experts import RoutedExperts
from steadylm.models.layers.moe import MoEBlock
from steadylm.models.layers.router import Router


def gpt_oss(ctx: BuildContext) -> Decoder:
    rope, bias = llama_rope(ctx), bool(ctx.config["attention_bias"])
    windows = ctx.sliding_windows([index % 2 == 0 for index in range(ctx.num_layers)])
    shape = ExpertShape(ctx.size("num_local_experts"), ctx.hidden_size, ctx.size("intermediate_size"))
    routing = MoERouting(ctx.size("num_experts_per_tok"))
    activation = ClampedSwiGLU(ctx.number("swiglu_alpha"), ctx.number("swiglu_limit"))

    def attention(name: str, index: int) -> Attention:
        return Attention(ctx, name, rope, windows[index], qkv_bias=bias, out_bias=bias, sinks=True)

    def moe(name: str, _: int) -> MoEBlock:
        router = Router(ctx, f"{name}.router", shape.num_experts, routing, bias=True)
        up, down = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
        weights = StackedExperts(ctx, up, down, shape, transposed=True, interleaved=True, bias=True)
        return MoEBlock(ctx, router, RoutedExperts(ctx, weights, activation))

    return llama_decoder(ctx, attention, moe)
