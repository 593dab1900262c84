"""The vision tower of each `model_type` that reads images. The language model must skip the tower's tensors."""

from collections.abc import Callable
from typing import NamedTuple

from steadylm.models.context import BuildContext
from steadylm.models.vision.gemma3 import Gemma3Tower
from steadylm.models.vision.gemma4 import Gemma4Tower
from steadylm.models.vision.gemma4_unified import Gemma4UnifiedTower
from steadylm.models.vision.interface import VisionEncoder
from steadylm.models.vision.qwen3_vl import qwen3_5_tower, qwen3_vl_tower
from steadylm.models.vision.smolvlm import SmolVLMTower


class Tower(NamedTuple):
    build: Callable[[BuildContext], VisionEncoder]
    tensors: tuple[str, ...]
    """Globs for its tensors. `build` must read or skip every tensor that matches."""


QWEN3_VL = Tower(qwen3_vl_tower, ("model.visual.*", "visual.*", "model.language_model.visual.*"))
QWEN3_5 = Tower(qwen3_5_tower, QWEN3_VL.tensors)
SMOLVLM = Tower(SmolVLMTower, ("model.vision_model.*", "model.connector.*"))

TOWERS = {
    "gemma3": Tower(Gemma3Tower, ("*vision_tower.*", "*multi_modal_projector.*")),
    "gemma4": Tower(Gemma4Tower, ("model.vision_tower.*", "model.embed_vision.*")),
    "gemma4_unified": Tower(Gemma4UnifiedTower, ("model.vision_embedder.*", "model.embed_vision.*")),
    "idefics3": SMOLVLM,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5,
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL,
    "smolvlm": SMOLVLM,
}
