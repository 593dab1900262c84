"""The vision tower of each `model_type` that reads images. The language model must skip the tower's tensors."""

from collections.abc import Callable
from typing import NamedTuple

from steadylm.models.context import BuildContext
from steadylm.models.vision.interface import VisionEncoder
from steadylm.models.vision.smolvlm import SmolVLMTower


class Tower(NamedTuple):
    build: Callable[[BuildContext], VisionEncoder]
    tensors: tuple[str, ...]
    """Globs for its tensors. `build` must read or skip every tensor that matches."""


SMOLVLM = Tower(SmolVLMTower, ("model.vision_model.*", "model.connector.*"))

TOWERS = {
    "idefics3": SMOLVLM,
    "smolvlm": SMOLVLM,
}
