"""The frontend's side of images: checks a request's files, and finds the tokens that each has in the prompt.

A file is decoded whole in a sandbox before any other process opens it. So a damaged one is refused at once, and one
that crashes or stalls a decoder ends only the sandbox.
"""

import hashlib
import json
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.pins import Pins, Reader
from steadylm.config.settings import Settings
from steadylm.multimodal.files import ImageError, image_file
from steadylm.multimodal.registry import load_image_processor, why_no_images
from steadylm.protocol.errors import RequestError
from steadylm.protocol.images import IMAGES, ImageInput, TokenSpan, check_image_bytes, check_image_count
from steadylm.system.errors import SetupError
from steadylm.text.sandbox import Sandbox, SandboxJob, SandboxLimits

if TYPE_CHECKING:
    from steadylm.multimodal.processor import ImageLayout, ImageProcessor

_MAX_REMEMBERED_FILES = 4096
_MIN_CPU_S, _PIXELS_PER_CPU_S = 10, 6_400_000
_BASE_MEMORY_BYTES, _MEMORY_BYTES_PER_PIXEL = 256 * 2**20, 32
"""A picture can exist in several copies while it is decoded, flattened and turned upright."""


class CheckedImage(NamedTuple):
    data: bytes
    digest: bytes
    layout: "ImageLayout"


class ImageReader:
    """The sandbox starts with the first image. Safe to use from several threads."""

    def __init__(self, settings: Settings) -> None:
        """`settings` must be pinned."""
        self._settings = settings
        limits = SandboxLimits(
            cpu_s=max(_MIN_CPU_S, settings.max_image_pixels // _PIXELS_PER_CPU_S),
            memory_bytes=_BASE_MEMORY_BYTES + _MEMORY_BYTES_PER_PIXEL * settings.max_image_pixels,
        )
        self._sandbox = Sandbox(_decoding_job, str(settings.max_image_pixels), limits)
        self._sizes: LRUCache[bytes, tuple[int, int]] = LRUCache(_MAX_REMEMBERED_FILES)
        """By digest. Each turn of a chat sends its earlier images again."""
        self._lock = threading.Lock()
        self._processor: ImageProcessor | None = None
        self.refusal = ""
        """Why the model takes no images, as a clause. Empty if it takes them."""
        with Pins.of_server().reading(settings, Reader.TOKENIZER):
            checkpoint = Checkpoint.open(Path(settings.model))
            try:
                self._processor = load_image_processor(checkpoint, settings)
                self.refusal = "" if self._processor else str(why_no_images(checkpoint, settings))
            except SetupError:  # the engine reports it, and the model can still serve text
                self.refusal = "the model's image processor cannot be set up; the server's log says why"

    @property
    def processor(self) -> "ImageProcessor":
        if self._processor is None:
            raise RequestError.invalid(IMAGES, f"cannot be used, as {self.refusal}")
        return self._processor

    def read(self, rows: Sequence[Sequence[bytes]]) -> list[list[CheckedImage]]:
        """Takes each batch row's items of the `images` tensor. The limits are for all rows together."""
        processor = self.processor
        check_image_count(sum(map(len, rows)), self._settings.max_images_per_request)
        files = [[_file(item, index) for index, item in enumerate(row)] for row in rows]
        check_image_bytes(sum(len(data) for row in files for data in row), self._settings.max_image_bytes)
        return [[self._check(data, index, processor) for index, data in enumerate(row)] for row in files]

    def close(self) -> None:
        self._sandbox.close()

    def _check(self, data: bytes, index: int, processor: "ImageProcessor") -> CheckedImage:
        digest, field = hashlib.sha256(data).digest(), f"{IMAGES}[{index}]"
        with self._lock:
            size = self._sizes.get(digest)
        try:
            if size is None:
                width, height, problem = json.loads(self._sandbox.run(data, field))
                if problem:
                    raise ImageError(problem)
                with self._lock:
                    size = self._sizes[digest] = width, height
            return CheckedImage(data, digest, processor.layout(*size))
        except ImageError as error:
            raise RequestError.invalid(field, str(error)) from None


def locate_images(
    prompt_ids: Sequence[int], image_token_id: int, images: Sequence[CheckedImage]
) -> tuple[ImageInput, ...]:
    """Deals the prompt's image tokens out to the images, in order. None may be left over."""
    positions = [position for position, token in enumerate(prompt_ids) if token == image_token_id]
    needed = sum(image.layout.num_tiles * math.prod(image.layout.grid) for image in images)
    if len(positions) != needed:
        problem = f"need {needed} image tokens (id {image_token_id}), and the prompt has {len(positions)}"
        raise RequestError.invalid(IMAGES, f"has images that {problem}")
    located, first = [], 0
    for data, digest, layout in images:
        length, spans = math.prod(layout.grid), []
        for _ in range(layout.num_tiles):
            spans.append(span := TokenSpan(positions[first], positions[first + length - 1] + 1))
            if span.stop - span.start != length:
                problem = f"needs {length} image tokens in a row from position {span.start}, and others interrupt them"
                raise RequestError.invalid(IMAGES, f"has an image that {problem}")
            first += length
        located.append(ImageInput(data, digest, tuple(spans), layout.grid))
    return tuple(located)


def _file(item: bytes, index: int) -> bytes:
    try:
        return image_file(item)
    except ImageError as error:
        raise RequestError.invalid(f"{IMAGES}[{index}]", str(error)) from None


def _decoding_job(max_pixels: str) -> SandboxJob[bytes]:
    from steadylm.multimodal.decoding import decode_image

    def measure(data: bytes) -> str:
        """Return the upright picture's width and height, and the problem if there is one, as JSON."""
        try:
            return json.dumps([*decode_image(data, int(max_pixels)).size, ""])
        except ImageError as error:
            return json.dumps([0, 0, str(error)])

    return measure
