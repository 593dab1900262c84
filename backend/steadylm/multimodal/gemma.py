"""Gemma 3 scales an image to one square. Gemma 4 keeps its aspect ratio, and scales it to a budget of tokens."""

import math
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from steadylm.multimodal.files import ImageError
from steadylm.multimodal.processor import ImageLayout, ImageProcessor, SpellToken


class Gemma3ImageProcessor(ImageProcessor):
    """The one tile's pixels are `[3, image_size, image_size]`. Pan and scan is off, as it is in transformers."""

    transformers_class = "gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil"

    def _read_config(self, config: dict[str, Any]) -> None:
        size, image_size = self._hf.size, config["vision_config"].get("image_size", 224)
        if (size.height, size.width) != (image_size, image_size):
            raise ValueError(f"its size is {size.width} by {size.height}, and the model takes {image_size} a side")
        self.image_token_id = config.get("image_token_index", 262_144)
        self._begin_id, self._end_id = config.get("boi_token_index", 255_999), config.get("eoi_token_index", 256_000)
        self.max_tile_tokens = config.get("mm_tokens_per_image", 256)

    def layout(self, width: int, height: int) -> ImageLayout:
        side = math.isqrt(self.max_tile_tokens)
        return ImageLayout(1, (side, side))

    def placeholder(self, spell: SpellToken) -> str:
        return spell(self._begin_id)

    def expansion(self, layout: ImageLayout, spell: SpellToken) -> str:
        tokens = spell(self.image_token_id) * self.max_tile_tokens
        return f"\n\n{spell(self._begin_id)}{tokens}{spell(self._end_id)}\n\n"

    def _tiles(self, image: Image.Image) -> list[NDArray[Any]]:
        return list(self._hf([image], do_pan_and_scan=False, return_tensors=None)["pixel_values"])


class Gemma4ImageProcessor(ImageProcessor):
    """The one tile's pixels are `[patch rows, patch columns, patch_size * patch_size * 3]`, without padding.

    A token pools a square of `pooling_kernel_size` patches a side.
    """

    transformers_class = "gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil"
    options = ("max_soft_tokens",)

    def _read_config(self, config: dict[str, Any]) -> None:
        for key, default in (("patch_size", 16), ("pooling_kernel_size", 3)):
            if (own := getattr(self._hf, key)) != (wanted := config["vision_config"].get(key, default)):
                raise ValueError(f"its {key} is {own}, and the model's is {wanted}")
        self.image_token_id = config.get("image_token_id", 258_880)
        self._begin_id, self._end_id = config.get("boi_token_id", 255_999), config.get("eoi_token_id", 258_882)
        self.max_tile_tokens = self._hf.max_soft_tokens

    def layout(self, width: int, height: int) -> ImageLayout:
        patch_size, pooling = self._hf.patch_size, self._hf.pooling_kernel_size
        try:
            height, width = self._module.get_aspect_ratio_preserving_size(
                height, width, patch_size, self.max_tile_tokens * pooling**2, pooling
            )
        except ValueError:
            raise ImageError(f"has {width} by {height} pixels, which the model cannot scale to its grid") from None
        return ImageLayout(1, (height // (patch_size * pooling), width // (patch_size * pooling)))

    def expansion(self, layout: ImageLayout, spell: SpellToken) -> str:
        return f"{spell(self._begin_id)}{spell(self.image_token_id) * math.prod(layout.grid)}{spell(self._end_id)}"

    def _tiles(self, image: Image.Image) -> list[NDArray[Any]]:
        rows, columns = (side * self._hf.pooling_kernel_size for side in self.layout(*image.size).grid)
        padded = self._hf([image], return_tensors=None)["pixel_values"][0]
        return [padded[: rows * columns].reshape(rows, columns, -1)]
