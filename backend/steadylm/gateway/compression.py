"""Request bodies with a `Content-Encoding`."""

import zlib
from collections.abc import Mapping

from steadylm.gateway.errors import ApiError
from steadylm.system.errors import short_repr

_SUPPORTED = ("gzip", "x-gzip", "deflate")
_EITHER_HEADER = 32 + zlib.MAX_WBITS  # zlib then tells gzip from deflate by the first bytes
_FIRST_BYTES_OF_JSON = b"{ \t\r\n\xef\xfe\xff"
"""A brace, white space or a byte order mark. No gzip, deflate or zstd stream begins with one of these."""
_MAX_RATIO, _ANY_RATIO_BYTES = 32, 2**17
"""Without this limit, 4 kB could expand to two million JSON values, and hold up all streams while they are parsed."""


def compression_of(body: bytes, headers: Mapping[str, str]) -> str | None:
    """The header can mislead: a proxy may keep it after decompressing, and some clients put their charset in it."""
    if not body or body[0] in _FIRST_BYTES_OF_JSON:
        return None
    encoding = headers.get("content-encoding", "").lower()
    return None if encoding in ("", "identity") else encoding


def decompress(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Raises an `ApiError` for a body that is damaged, or that would expand beyond `max_bytes` or the ratio."""
    if encoding not in _SUPPORTED:
        message = (
            f"the body's Content-Encoding is {short_repr(encoding)}, and only gzip and deflate are supported;"
            " turn off the client's request compression"
        )
        raise ApiError(415, message, code="unsupported_content_encoding", headers={"Accept-Encoding": "gzip, deflate"})
    limit = min(max_bytes, max(_MAX_RATIO * len(body), _ANY_RATIO_BYTES))
    decompressor = zlib.decompressobj(_EITHER_HEADER)
    try:
        data = decompressor.decompress(body, limit + 1)
    except zlib.error as error:
        raise ApiError(400, f"the body is not {encoding} data, as its Content-Encoding says ({error})") from None
    if len(data) > max_bytes:
        raise ApiError.body_too_large(max_bytes)
    if len(data) > limit:
        message = f"the body expands beyond the limit of {_MAX_RATIO} times its compressed size; send it uncompressed"
        raise ApiError(413, message, code="request_too_large")
    if not decompressor.eof or decompressor.unused_data:
        raise ApiError(400, f"the body must be one complete {encoding} stream, with nothing after it")
    return data
