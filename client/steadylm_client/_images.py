"""Reads a request's images, from the `images` option or from the parts of its messages."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from steadylm_client._errors import ClientError, Status, refusal


def image_files(images: object) -> list[bytes]:
    """One image stands for a list of one."""
    if isinstance(images, str | bytes | bytearray) or not isinstance(images, Iterable):
        return [_image_file(images)]
    return list(map(_image_file, images))


def without_images(messages: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return the messages with `{"type": "image"}` in place of each part that holds an image, and those images."""
    images = []

    def bare(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("image", "image_url") or (image := part.get(kind)) is None:
            return part
        images.append(image.get("url") if isinstance(image, Mapping) else image)
        return {"type": "image"}

    def with_bare_parts(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        return {**message, "content": list(map(bare, content))} if isinstance(content, list | tuple) else message

    return list(map(with_bare_parts, messages)), images


def _image_file(image: object) -> bytes:
    """A string is never read as a path, so that messages which came from someone else cannot name a local file."""
    if isinstance(image, os.PathLike):
        path = Path(image)
        try:
            image = path.read_bytes()
        except OSError as error:
            raise ClientError(Status.INVALID_ARG, f"the image {path} cannot be read: {error.strerror}") from None
    if isinstance(image, str) and image[:5].lower() == "data:":
        return image.encode(errors="replace")
    if not isinstance(image, bytes | bytearray) or not image:
        raise refusal("each image", "a file's bytes, a pathlib.Path to one, or a data: URL", image)
    return bytes(image)
