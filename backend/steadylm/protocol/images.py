"""An image of a prompt as the engine receives it, and the limits on a request's images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.fields import InputRow

IMAGES = "images"
"""The input tensor. An error about one of its items has a field such as `images[2]`."""


class TokenSpan(NamedTuple):
    """The prompt positions from `start` up to, but not including, `stop`."""

    start: int
    stop: int


@dataclass(frozen=True)
class ImageInput:
    """The frontend has decoded the file once, so it is known to be whole and within the limits.

    An image is cut into one or more tiles, which are encoded independently. A tile's embeddings replace those of one
    span of image tokens. An image token outside of every span, such as a generated one, is an ordinary token.
    """

    data: bytes = field(repr=False)
    """The PNG, JPEG, WebP or GIF file."""
    digest: bytes
    """The SHA-256 of `data`."""
    spans: tuple[TokenSpan, ...]
    """One for each tile, in the order of `ImageProcessor.preprocess`, which is also their order in the prompt."""
    grid: tuple[int, int]
    """The rows and columns of each tile's tokens. Their product is the length of a span."""


def encoded_image_bytes(file_bytes: int) -> int:
    """The most that files of this size take in a request: as base64, with line breaks and JSON's escapes."""
    return file_bytes * 3 // 2


def image_tensor_bytes(rows: Sequence[InputRow]) -> int:
    """0 if the request has no image. An empty item only pads a batch row."""
    return sum(len(item) for row in rows for item in row.get(IMAGES, ()))


def check_image_count(count: int, limit: int) -> None:
    if count > limit:
        raise RequestError.invalid(IMAGES, f"has {count} images; the limit is {limit} (max_images_per_request)")


def check_image_bytes(size: int, limit: int) -> None:
    if size > limit:
        problem = f"has image files of {size} bytes or more in all; the limit is {limit} (max_image_bytes)"
        raise RequestError.invalid(IMAGES, problem, ErrorCode.REQUEST_TOO_LARGE)


def check_image_tensor(rows: Sequence[InputRow], max_image_bytes: int) -> None:
    """Refuses, before a request is queued, a tensor that is too large in whichever form it has the files."""
    if (size := image_tensor_bytes(rows)) > encoded_image_bytes(max_image_bytes):
        least_file_bytes = size * 2 // 3  # the inverse of `encoded_image_bytes`
        check_image_bytes(max(least_file_bytes, max_image_bytes + 1), max_image_bytes)
