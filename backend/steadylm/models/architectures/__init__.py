"""The native architectures. Each is a function that builds a model from the shared layers.

To add one, list it in `ARCHITECTURES` or `ENCODERS`, and put its config defaults in `checkpoint/config_defaults.py`.
"""

from collections.abc import Callable

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.model_types import is_encoder
from steadylm.checkpoint.pooling import PoolingConfig
from steadylm.kernels.interface import Kernels
from steadylm.models.architectures import (
    bert,
    deepseek,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    nemotron_h,
    qwen,
    qwen3_5,
    qwen3_next,
    qwen3_vl,
    smolvlm,
)
from steadylm.models.context import BuildContext
from steadylm.models.interface import Model
from steadylm.models.loader import WeightLoader
from steadylm.models.lora import LoRAManager
from steadylm.models.pooling import PoolingModel, pool_decoder
from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from steadylm.models.transformers_backend import build_fallback_model
from steadylm.system.errors import SetupError

ARCHITECTURES: dict[str, Callable[[BuildContext], Model]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma2": gemma2.gemma2,
    "gemma3": gemma3.gemma3,
    "gemma3_text": gemma3.gemma3,
    "gemma4": gemma4.gemma4,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "glm4_moe": glm4_moe.glm4_moe,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granitemoehybrid": granite.granite_moe_hybrid,
    "idefics3": smolvlm.smolvlm,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "nemotron_h": nemotron_h.nemotron_h,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_next.qwen3_next,
    "qwen3_vl": qwen3_vl.qwen3_vl,
    "qwen3_vl_moe": qwen3_vl.qwen3_vl_moe,
    "smolvlm": smolvlm.smolvlm,
}
ENCODERS: dict[str, Callable[[BuildContext], PoolingModel]] = {
    "bert": bert.bert,
    "camembert": bert.roberta,
    "distilbert": bert.distilbert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
}


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    weights: WeightLoader | None = None,
    max_seq_len: int | None = None,
    lora_manager: LoRAManager | None = None,
    load_mtp: bool = False,
    tp_group: TPGroup = SINGLE_RANK,
    pooling: PoolingConfig | None = None,
    max_rewind: int = 0,
) -> Model:
    weights = weights or WeightLoader.from_checkpoint(checkpoint)
    ctx = BuildContext(checkpoint, kernels, weights, max_seq_len, lora_manager, load_mtp, tp_group, pooling, max_rewind)
    model_type = checkpoint.config["model_type"]
    if is_encoder(checkpoint.config):
        if not pooling:
            raise SetupError(f"The model is a {model_type} encoder, which cannot generate text.")
        return ENCODERS[model_type](ctx)
    model = ARCHITECTURES.get(model_type, build_fallback_model)(ctx)
    return pool_decoder(ctx, model) if pooling else model
