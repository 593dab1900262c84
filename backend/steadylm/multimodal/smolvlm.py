"""SmolVLM and Idefics3: an image is scaled, and cut into square tiles. A last tile holds the whole image."""

import math
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from steadylm.multimodal.files import ImageError
from steadylm.multimodal.processor import ImageLayout, ImageProcessor, SpellToken, blank_pixels

_SEPARATOR, _WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"


class SmolVLMImageProcessor(ImageProcessor):
    """A tile's pixels are `[3, image_size, image_size]`. No tile is padded, so there is no pixel mask."""

    transformers_class = "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil"
    options = ("size", "do_image_splitting")
    num_opening_tokens = 2

    def _read_config(self, config: dict[str, Any]) -> None:
        vision = config["vision_config"]
        self._tile_size: int = self._hf.max_image_size["longest_edge"]
        if self._tile_size != (image_size := vision.get("image_size", 224)):
            raise ValueError(f"its tiles have {self._tile_size} pixels a side, and the model takes {image_size}")
        side = image_size // vision.get("patch_size", 32) // config.get("scale_factor", 2)
        self._grid = (side, side)
        self.image_token_id = config.get("image_token_id", 128_257)
        self.max_tile_tokens, self.max_tiles = side * side, self.layout(1, 1).num_tiles  # a square has the most

    def layout(self, width: int, height: int) -> ImageLayout:
        if not self._hf.do_image_splitting:
            return ImageLayout(1, self._grid)
        height, width = self._module.get_resize_output_image_size(
            blank_pixels(width, height), self._hf.size.longest_edge
        )
        # The longer side grows to whole tiles, and then the other one does. This rounds as transformers does.
        aspect_ratio = width / height
        if width >= height:
            columns = math.ceil(width / self._tile_size)
            rows = math.ceil(int(columns * self._tile_size / aspect_ratio) / self._tile_size)
        else:
            rows = math.ceil(height / self._tile_size)
            columns = math.ceil(int(rows * self._tile_size * aspect_ratio) / self._tile_size)
        if not rows * columns:
            raise ImageError("is too narrow for the model, as scaling leaves it less than one pixel wide")
        if rows * columns == 1:
            return ImageLayout(1, self._grid)
        return ImageLayout(rows * columns + 1, self._grid, tiles_per_row=columns)

    def expansion(self, layout: ImageLayout, spell: SpellToken) -> str:
        tokens = spell(self.image_token_id) * self.max_tile_tokens
        whole = f"{_SEPARATOR}{_WHOLE_IMAGE}{tokens}{_SEPARATOR}"
        if layout.num_tiles == 1:
            return whole
        rows, columns = (layout.num_tiles - 1) // layout.tiles_per_row, layout.tiles_per_row
        lines = (
            "".join(f"{_SEPARATOR}<row_{row + 1}_col_{column + 1}>{tokens}" for column in range(columns))
            for row in range(rows)
        )
        return "\n".join((*lines, "", whole))

    def _tiles(self, image: Image.Image) -> list[NDArray[Any]]:
        return list(self._hf([[image]], do_pad=False, return_tensors=None)["pixel_values"][0])
