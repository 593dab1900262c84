"""An image's file from the forms in which clients send it: as it is, as base64, or as a `data:` URL."""

import binascii
import re

from steadylm.system.errors import short_repr

NOT_AN_IMAGE = "is not a PNG, JPEG, WebP or GIF file"
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8", re.DOTALL)
_DATA_URL = re.compile(rb"\s*data:", re.IGNORECASE)
_BINARY = re.compile(rb"[^\t\n\r -~]")
_BINARY_WITHIN_BYTES = 32
"""The header of each image format has a byte that is not text within so many."""
_NOT_BASE64 = re.compile(rb"[^A-Za-z0-9+/]")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageError(ValueError):
    """The message completes a sentence whose subject is the image, as in "is damaged"."""


def image_file(item: bytes) -> bytes:
    """An item of the `images` tensor may have any of the three forms, because JSON cannot hold a file as it is."""
    return from_data_url(item) if _DATA_URL.match(item) else _file_or_base64(item)


def check_signature(data: bytes) -> None:
    """For a caller that knows that it has a file. `image_file` would take one of text, such as SVG, for base64."""
    if not _SIGNATURE.match(data):
        raise ImageError(NOT_AN_IMAGE if data else "is empty")


def from_data_url(url: bytes) -> bytes:
    """The media type is not read. It is often wrong, and the file's own first bytes say what it is."""
    header, comma, payload = url.partition(b",")
    if not comma:
        raise ImageError("is a data: URL without a comma; the form is data:image/png;base64,DATA")
    if b"base64" in header.lower():
        return from_base64(payload)
    return _file_or_base64(_unescape(payload))  # people forget the `;base64`


def from_base64(text: bytes) -> bytes:
    """Takes line breaks, missing padding, the URL-safe alphabet, and the escapes of a URL."""
    digits = _unescape(text).translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    if not digits:
        raise ImageError("is empty")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        stray = _NOT_BASE64.search(digits)
        cause = f"it has the character {short_repr(stray[0].decode('latin-1'))}" if stray else "it is cut short"
        raise ImageError(f"is not valid base64, as {cause}") from None


def _unescape(text: bytes) -> bytes:
    """Decodes a URL's `%41` as the `\\x41` of a Python literal.

    `urllib` loops in Python for each escape. A body can have ten million, which would stall the gateway for seconds.
    """
    if b"%" not in text:
        return text
    try:
        return text.replace(b"\\", b"\\\\").replace(b"%", b"\\x").decode("unicode_escape").encode("latin-1")
    except UnicodeDecodeError:
        raise ImageError("has a % that does not begin an escape such as %2F") from None


def _file_or_base64(data: bytes) -> bytes:
    return data if _BINARY.search(data, 0, _BINARY_WITHIN_BYTES) else from_base64(data)
