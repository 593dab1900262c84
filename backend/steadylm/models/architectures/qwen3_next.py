"""Qwen3-Next: Qwen3.5-MoE's predecessor. Its gated delta nets' projections are fused, and some MLPs may be dense."""

from steadylm.models.architectures.llama import llama_mlp
from steadylm.models.architectures.qwen3_5 import qwen_hybrid, qwen_moe
from steadylm.models.context import BuildContext
from steadylm.models.interface import Model
from steadylm.models.layers import FeedForward


def qwen3_next(ctx: BuildContext) -> Model:
    return qwen_hybrid(ctx, _mlp, interleaved=True)


def _mlp(ctx: BuildContext, name: str, index: int) -> FeedForward:
    is_dense = index in ctx.optional_list("mlp_only_layers") or (index + 1) % ctx.size("decoder_sparse_step") > 0
    if is_dense or not ctx.config.get("num_local_experts"):
        return llama_mlp(ctx, name)
    return qwen_moe(ctx, name, renormalize=bool(ctx.config["norm_topk_prob"]))
