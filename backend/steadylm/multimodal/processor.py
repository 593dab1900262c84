"""`ImageProcessor`, which says for one model family what an image becomes: tokens in the prompt, and pixel arrays."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.multimodal.decoding import decode_image
from steadylm.system.errors import SetupError

SpellToken = Callable[[int], str]
"""From a token's id to its text."""


class ImageLayout(NamedTuple):
    """What an image of some size becomes."""

    num_tiles: int
    grid: tuple[int, int]
    """The rows and columns of each tile's tokens."""
    tiles_per_row: int = 0
    """For a family that marks each tile's row and column in the prompt."""


class ImageProcessor(ABC):
    """Wraps transformers' PIL image processor, so that the pixels are the ones that the model was trained on.

    `layout` needs only the image's size. So the frontend never makes pixel arrays, and the engine makes them only for
    an image that its cache lacks. Safe to use from several threads.
    """

    transformers_class: ClassVar[str]
    """The module under `transformers.models`, a colon, and the class."""
    options: ClassVar[tuple[str, ...]] = ()
    """The `mm_processor_kwargs` that this family has."""
    num_opening_tokens: ClassVar[int] = 1
    num_closing_tokens: ClassVar[int] = 1
    """The markers before an image's first image token, and after its last."""

    image_token_id: int
    """The token whose embedding is replaced by one of the image's."""
    max_tile_tokens: int
    """No tile of any image has more tokens."""
    max_tiles: int = 1
    """No image has more tiles."""

    def __init__(self, checkpoint: Checkpoint, processor_config: dict[str, Any], settings: Settings) -> None:
        given = {name: value for name, value in settings.mm_processor_kwargs.items() if name in self.options}
        self.unused_options = sorted(settings.mm_processor_kwargs.keys() - given.keys())
        self._max_pixels = settings.max_image_pixels
        module, _, name = self.transformers_class.partition(":")
        self._module: Any = importlib.import_module(f"transformers.models.{module}")
        try:
            self._hf: Any = getattr(self._module, name).from_dict(processor_config | given)
            if not self._hf.do_resize:
                raise ValueError("do_resize must be true")
            self._read_config(checkpoint.config)
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise SetupError(
                f"The image processor of {checkpoint.folder} cannot be set up: {str(error).rstrip('.')};"
                " check its preprocessor_config.json and mm_processor_kwargs, or set enable_images to false."
            ) from None

    def preprocess(self, data: bytes) -> list[NDArray[np.float32]]:
        """Decode an image file, and return the pixels of each tile, in the shape that the subclass states."""
        tiles = self._tiles(decode_image(data, self._max_pixels))
        return [np.ascontiguousarray(tile, np.float32) for tile in tiles]

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout:
        """Raises ImageError for a shape that the model cannot take."""

    def placeholder(self, spell: SpellToken) -> str:
        """What a chat template writes for one image."""
        return spell(self.image_token_id)

    @abstractmethod
    def expansion(self, layout: ImageLayout, spell: SpellToken) -> str:
        """The text that replaces the placeholder before the prompt is tokenized."""

    @abstractmethod
    def _read_config(self, config: dict[str, Any]) -> None:
        """Set the public attributes, and raise ValueError if the processor does not fit the model."""

    @abstractmethod
    def _tiles(self, image: Image.Image) -> list[NDArray[Any]]: ...


def blank_pixels(width: int, height: int) -> NDArray[np.uint8]:
    """For those functions of transformers that take an image and read only its shape. It takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, height, width))
