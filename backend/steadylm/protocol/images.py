"""An image of a prompt, as the engine receives it."""

from dataclasses import dataclass, field
from typing import NamedTuple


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
