"""Qwen3-VL and Qwen3.5: an image keeps its size, rounded to whole tokens, within a range of areas."""

import math
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from steadylm.multimodal.files import ImageError
from steadylm.multimodal.processor import ImageLayout, ImageProcessor, SpellToken

_MAX_ASPECT_RATIO = 200  # transformers' limit


class QwenImageProcessor(ImageProcessor):
    """The one tile's pixels are `[patch rows, patch columns, 3 * temporal_patch_size * patch_size * patch_size]`.

    The first two axes give only the size. Flattened, the patches are in transformers' order: token by token, and row
    by row within a token's square of `spatial_merge_size` patches a side.
    """

    transformers_class = "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil"
    options = ("min_pixels", "max_pixels")

    def _read_config(self, config: dict[str, Any]) -> None:
        hf, vision = self._hf, config["vision_config"]
        own = (hf.patch_size, hf.merge_size, hf.temporal_patch_size)
        wanted = (
            vision.get("patch_size", 16),
            vision.get("spatial_merge_size", 2),
            vision.get("temporal_patch_size", 2),
        )
        if own != wanted:
            raise ValueError(f"its patch, merge and temporal patch sizes are {own}, and the model's are {wanted}")
        self._token_size: int = hf.patch_size * hf.merge_size
        self._min_area, self._max_area = hf.size.shortest_edge, hf.size.longest_edge  # transformers' names for them
        self.image_token_id = config.get("image_token_id", 151_655 if "vl" in config["model_type"] else 248_056)
        # Rounding a side up to a whole token can take a narrow image beyond the area that it was scaled to.
        least, most = self._min_area / self._token_size**2, self._max_area / self._token_size**2
        scaled_up = least + math.sqrt(least * _MAX_ASPECT_RATIO) + math.sqrt(least) + 1
        self.max_tile_tokens = math.ceil(max(most, math.sqrt(most * _MAX_ASPECT_RATIO), scaled_up))

    def layout(self, width: int, height: int) -> ImageLayout:
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            problem = f"one side may be at most {_MAX_ASPECT_RATIO} times the other"
            raise ImageError(f"has {width} by {height} pixels; for this model, {problem}")
        height, width = self._module.smart_resize(height, width, self._token_size, self._min_area, self._max_area)
        return ImageLayout(1, (height // self._token_size, width // self._token_size))

    def expansion(self, layout: ImageLayout, spell: SpellToken) -> str:
        """The chat template writes the tokens around the image."""
        return spell(self.image_token_id) * math.prod(layout.grid)

    def _tiles(self, image: Image.Image) -> list[NDArray[Any]]:
        features = self._hf([image], return_tensors=None)
        _, rows, columns = features["image_grid_thw"][0]
        return [features["pixel_values"].reshape(rows, columns, -1)]
