"""Refuses requests for overload from their raw bytes, at a fraction of what it costs to pass them to the application.

This is only a shortcut. It gives the application's own 429, and only when the upstream is sure to refuse the request.
The rest goes on to the application: a request that is large or has not fully arrived, bad JSON, a wrong key.
"""

import contextlib
from email.utils import formatdate
from typing import Annotated, NamedTuple

import httptools
import msgspec
from starlette.datastructures import Headers

from steadylm.gateway.auth import Authenticator, fair_share_user
from steadylm.gateway.backend import Backend
from steadylm.gateway.errors import ApiError, from_triton
from steadylm.gateway.request_body import tensor_priority

MAX_REQUEST_BYTES = 2**16
_GENERATION_PATHS = ("/v1/completions", "/v1/chat/completions", "/v1/responses")


class Refusal(NamedTuple):
    response: bytes
    keeps_alive: bool


class _AdmissionFields(msgspec.Struct):
    """The fields of a body that admission depends on. The decoder skips the others."""

    user: str | None = None
    priority: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None


class _RawRequest:
    """Parses some bytes with httptools, which calls the `on_*` methods."""

    def __init__(self, data: bytes) -> None:
        self.path, self.headers, self.body = "", list[tuple[bytes, bytes]](), b""
        self.keeps_alive = self._is_complete = False
        self._num_begun = 0
        self._parser = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._is_complete = False
        finally:
            del self._parser  # it refers back to this object

    @property
    def is_one_whole_request(self) -> bool:
        return self._is_complete and self._num_begun == 1

    def on_message_begin(self) -> None:
        self._num_begun += 1

    def on_url(self, url: bytes) -> None:
        self.path += url.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self._is_complete = True
        self.keeps_alive = self._parser.should_keep_alive() and self._parser.get_http_version() == "1.1"


class LoadShedder:
    def __init__(self, backend: Backend, authenticator: Authenticator) -> None:
        self._backend, self._authenticator = backend, authenticator

    def is_active(self) -> bool:
        """Requests are parsed twice only while the server is refusing some."""
        return self._backend.is_overloaded()

    def refuse(self, data: bytes) -> Refusal | None:
        """`data` is all that a connection has sent since its last request. A refusal is counted, and must be sent."""
        if len(data) > MAX_REQUEST_BYTES or not data.startswith(b"POST "):
            return None
        request = _RawRequest(data)
        if (error := self._certain_error(request)) is None:
            return None
        self._backend.count_refusal(error.refusal_reason)
        return Refusal(_to_http(error, request.keeps_alive), request.keeps_alive)

    def _certain_error(self, request: _RawRequest) -> ApiError | None:
        if request.is_one_whole_request and request.path in _GENERATION_PATHS:
            with contextlib.suppress(ApiError, msgspec.DecodeError, UnicodeError, RecursionError):
                key_name = self._authenticator.check(request.path, Headers(raw=request.headers))
                fields = msgspec.json.decode(request.body, type=_AdmissionFields)
                user, priority = fair_share_user(key_name, fields.user), tensor_priority(fields.priority)
                if error := self._backend.certain_refusal(user, priority):
                    return from_triton(error, {})
        return None


def _to_http(error: ApiError, keeps_alive: bool) -> bytes:
    response = error.response()
    headers = [(b"date", formatdate(usegmt=True).encode()), *response.raw_headers]
    if not keeps_alive:
        headers.append((b"connection", b"close"))
    head = b"".join(b"%b: %b\r\n" % header for header in headers)
    return b"HTTP/1.1 429 Too Many Requests\r\n%b\r\n%b" % (head, bytes(response.body))
