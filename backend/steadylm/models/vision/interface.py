"""`VisionEncoder`: the interface between a vision tower and the model runner."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Pixels = NDArray[np.float32]
"""One tile of an image, from `ImageProcessor.preprocess`. Each family's processor states its shape."""

Result = TypeVar("Result")
Stages = Generator[int, None, Result]
"""A computation that can be paused. It yields the multiply-adds of each stage that it has run, and returns its result.

The runner runs as many stages as a step's budget allows. Where it pauses must not affect the result.
"""


class MRoPE(NamedTuple):
    """Multimodal RoPE, in which some of a token's frequencies follow its row in the image, and some its column.

    The tensors are on the CPU, even in a dry run, because the ranks that load no tower need them too.
    """

    table: Tensor
    """The language model's `rope_table`."""
    axes: Tensor
    """From `mrope_axes`."""


class VisionEncoder(ABC):
    """A tile is encoded alone, so its bits depend on nothing else. Only rank 0 encodes, and without LoRA."""

    num_deepstack_levels = 0
    """How many of the language model's first layers get image features added to their output."""
    bidirectional = False
    """Whether an image's tokens see one another in the language model. They must then be computed in one step."""
    mrope: MRoPE | None = None

    @abstractmethod
    def encode(self, tile: Pixels) -> Stages[Tensor]:
        """Returns a row for each placeholder token, in the kernels' dtype: its embedding, then each DeepStack level."""

    @abstractmethod
    def warm_up(self) -> Stages[object]:
        """Runs each kernel of `encode`, on far fewer patches than an image has."""

    @abstractmethod
    def workspace_bytes(self, num_tokens: int) -> int:
        """Estimates the most memory that `encode` holds for a tile of up to this many tokens."""
