"""Request bodies with a `Content-Encoding`."""

import zlib

from steadylm.gateway.errors import ApiError
from steadylm.system.errors import short_repr

_SUPPORTED = ("gzip", "x-gzip", "deflate")
_UNCOMPRESSED = ("", "identity", "utf-8", "utf8")  # some clients put their character set in this header
_EITHER_HEADER = 32 + zlib.MAX_WBITS  # zlib then tells gzip from deflate by the first bytes


def decompress(body: bytes, content_encoding: str, max_bytes: int) -> bytes:
    """Returns at most `max_bytes`, however much the body holds. The caller must refuse a result of that size."""
    if (encoding := content_encoding.lower()) in _UNCOMPRESSED:
        return body
    if encoding not in _SUPPORTED:
        message = (
            f"the body's Content-Encoding is {short_repr(content_encoding)}, and only gzip and deflate are supported;"
            " turn off the client's request compression"
        )
        raise ApiError(415, message, code="unsupported_content_encoding", headers={"Accept-Encoding": "gzip, deflate"})
    decompressor = zlib.decompressobj(_EITHER_HEADER)
    try:
        data = decompressor.decompress(body, max_bytes)
    except zlib.error as error:
        raise ApiError(400, f"the body is not {encoding} data, as its Content-Encoding says ({error})") from None
    if len(data) < max_bytes and (not decompressor.eof or decompressor.unused_data):
        raise ApiError(400, f"the body must be one complete {encoding} stream, with nothing after it")
    return data
