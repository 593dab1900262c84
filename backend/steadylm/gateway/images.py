"""The images of a chat: from the parts of the three APIs' requests to the files in the `images` tensor."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from steadylm.gateway.errors import ApiError, from_triton
from steadylm.gateway.generation import GenerateRequest
from steadylm.gateway.image_fetch import FETCH_TIMEOUT_S, fetch_image
from steadylm.multimodal.files import ImageError, check_signature, from_base64, from_data_url
from steadylm.protocol.errors import RequestError
from steadylm.protocol.images import IMAGES, check_image_bytes, check_image_count
from steadylm.protocol.response import ServerInfo

TOO_MANY_IMAGES = "too_many_images"


class ImageSource:
    """An image as the request gives it. It is read only once it is in a prompt, so truncation can drop it for free."""

    def __init__(self, place: str, *, url: str = "", base64: str | None = None) -> None:
        self.place = place
        """Such as `messages[0].content[1]`."""
        self._url, self._base64 = url, base64
        self._file: bytes | None = None

    async def read(self, server_info: ServerInfo, max_bytes: int) -> bytes:
        """A fetch ends soon after `max_bytes`, and then gives what it has. Raises ImageError."""
        if self._file is not None:
            return self._file
        if self._base64 is not None and not _is_data_url(self._base64):
            file = from_base64(self._base64.encode())
        elif _is_data_url(url := self._base64 or self._url):
            file = from_data_url(url.encode())
        else:
            file = await fetch_image(url, server_info.allowed_media_domains, max_bytes)
        check_signature(file)
        if len(file) <= max_bytes:  # so it is whole
            self._file = file
        return file


ChatContent = str | list[dict[str, str] | ImageSource]
"""A chat message's content. It is a list of parts only if it has an image."""


def chat_content(pieces: Iterable[str | ImageSource]) -> ChatContent:
    """Neighboring texts are joined with a line break."""
    parts: list[dict[str, str] | ImageSource] = []
    for are_texts, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        if are_texts:
            parts.append({"type": "text", "text": "\n".join(map(str, run))})
        else:
            parts += (piece for piece in run if isinstance(piece, ImageSource))
    if any(isinstance(part, ImageSource) for part in parts):
        return parts
    return "".join(part["text"] for part in parts if isinstance(part, dict))


def images_in(messages: Iterable[dict[str, object]]) -> list[ImageSource]:
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return [part for content in contents for part in content if isinstance(part, ImageSource)]


async def read_images(request: GenerateRequest, server_info: ServerInfo) -> GenerateRequest:
    """Replaces the `ImageSource`s in a chat's `images` with their files. The server's errors then name their places."""
    sources: Sequence[ImageSource] = request.rows[0][IMAGES]
    if server_info.why_no_images:
        raise ApiError.invalid(sources[0].place, f"is an image, but {server_info.why_no_images}")
    fields = {f"{IMAGES}[{index}]": source.place for index, source in enumerate(sources)}
    fields |= {**request.fields, IMAGES: request.fields["messages"]}
    try:
        check_image_count(len(sources), server_info.max_images)
    except RequestError as error:
        raise ApiError(400, str(error.with_field_name(fields[IMAGES])), fields[IMAGES], TOO_MANY_IMAGES) from None
    try:
        files = await _read_files(sources, server_info)
    except RequestError as error:
        raise from_triton(error, fields) from None
    return replace(request, rows=[{**request.rows[0], IMAGES: files}], fields=fields)


async def _read_files(sources: Sequence[ImageSource], server_info: ServerInfo) -> list[bytes]:
    files: list[bytes] = []
    size, deadline_s = 0, asyncio.get_running_loop().time() + FETCH_TIMEOUT_S
    for source in sources:
        try:
            async with asyncio.timeout_at(deadline_s):
                files.append(await source.read(server_info, server_info.max_image_bytes - size))
        except ImageError as error:
            raise ApiError.invalid(source.place, str(error)) from None
        except TimeoutError:
            problem = f"could not be fetched in time; the limit for all of a request's images is {FETCH_TIMEOUT_S} s"
            raise ApiError.invalid(source.place, problem) from None
        size += len(files[-1])
        check_image_bytes(size, server_info.max_image_bytes)
    return files


def _is_data_url(text: str) -> bool:
    return text.lstrip()[:5].lower() == "data:"
