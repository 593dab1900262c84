"""The language models of Qwen3-VL, dense and MoE. `models/vision/qwen3_vl.py` has their tower.

They are Qwen3's. For text, M-RoPE equals RoPE, and the model runner supplies what differs after an image.
"""

from dataclasses import replace

from steadylm.models.architectures.qwen import qwen3, qwen3_moe
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder
from steadylm.models.vision.towers import QWEN3_VL

_FIXED = {"use_sliding_window": False, "norm_topk_prob": True}
"""Qwen3's options, which transformers does not read for Qwen3-VL."""


def qwen3_vl(ctx: BuildContext) -> Decoder:
    return qwen3(_text_context(ctx), prefix="model.language_model.")


def qwen3_vl_moe(ctx: BuildContext) -> Decoder:
    return qwen3_moe(_text_context(ctx), prefix="model.language_model.")


def _text_context(ctx: BuildContext) -> BuildContext:
    ctx.weights.skip(*QWEN3_VL.tensors)
    return replace(ctx, checkpoint=replace(ctx.checkpoint, config=ctx.config | _FIXED))
