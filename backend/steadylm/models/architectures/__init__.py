"""The native architectures. Each is a function that builds a model from the shared layers.

To add one, list it in `ARCHITECTURES`, and put its config defaults in `checkpoint/model_types.py`.
"""

from collections.abc import Callable

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.kernels.interface import Kernels
from steadylm.models.architectures import deepseek, gemma3, gpt2, llama, mistral, qwen
from steadylm.models.context import BuildContext
from steadylm.models.interface import Model
from steadylm.models.loader import WeightLoader
from steadylm.models.lora import LoRAManager
from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from steadylm.models.transformers_backend import build_fallback_model

ARCHITECTURES: dict[str, Callable[[BuildContext], Model]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma3": gemma3.gemma3,
    "gemma3_text": gemma3.gemma3,
    "gpt2": gpt2.gpt2,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
}


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    weights: WeightLoader | None = None,
    max_seq_len: int | None = None,
    lora_manager: LoRAManager | None = None,
    load_mtp: bool = False,
    tp_group: TPGroup = SINGLE_RANK,
) -> Model:
    weights = weights or WeightLoader.from_checkpoint(checkpoint)
    ctx = BuildContext(checkpoint, kernels, weights, max_seq_len, lora_manager, load_mtp, tp_group)
    return ARCHITECTURES.get(checkpoint.config["model_type"], build_fallback_model)(ctx)
