"""Turns a request's `images` tensor into the engine's `ImageInput`s.

`tokenizer` has usually checked the same files. They are checked again, because a client may call `llm` directly.
"""

import math
from collections.abc import Sequence

from steadylm.config.settings import Settings
from steadylm.multimodal.reader import CheckedImage, ImageReader, locate_images
from steadylm.protocol.errors import RequestError
from steadylm.protocol.fields import InputRow
from steadylm.protocol.images import IMAGES, ImageInput, image_tensor_bytes


class ImageInputs:
    """Safe to use from several threads."""

    def __init__(self, settings: Settings, max_tile_tokens: int) -> None:
        """`max_tile_tokens` is the engine's limit, or 0 if it has no vision encoder."""
        self._reader, self._max_tile_tokens = ImageReader(settings), max_tile_tokens

    @property
    def refusal(self) -> str:
        """Why no images are taken, as a clause. Empty if they are."""
        if self._reader.refusal or self._max_tile_tokens:
            return self._reader.refusal
        return "the engine has not loaded the model's vision encoder; the server's log says why"

    @property
    def unused_options(self) -> list[str]:
        """Those of the `mm_processor_kwargs` that this model's processor does not have."""
        return [] if self.refusal else self._reader.processor.unused_options

    def read(self, rows: Sequence[InputRow]) -> Sequence[Sequence[CheckedImage]]:
        """Each batch row's images."""
        if not image_tensor_bytes(rows):
            return [()] * len(rows)
        if self.refusal:
            raise RequestError.invalid(IMAGES, f"cannot be used, as {self.refusal}")
        return self._reader.read([list(filter(None, row[IMAGES])) for row in rows])

    def locate(self, prompt_ids: Sequence[int], images: Sequence[CheckedImage]) -> tuple[ImageInput, ...]:
        if not images:
            return ()
        if (num_tokens := max(math.prod(image.layout.grid) for image in images)) > self._max_tile_tokens:
            problem = (
                f"has an image that the encoder would turn into {num_tokens} tokens at once; this server's limit is"
                f" {self._max_tile_tokens}. Send a smaller image, or see mm_processor_kwargs and max_num_tokens"
            )
            raise RequestError.invalid(IMAGES, problem)
        return locate_images(prompt_ids, self._reader.processor.image_token_id, images)
