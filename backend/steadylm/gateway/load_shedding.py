"""Refuses requests for overload from their raw bytes, at a fraction of what it costs to pass them to the application.

This is only a shortcut. It gives the application's own 429, and only when the upstream is sure to refuse the request.
The rest goes on to the application: a request that is large or has not fully arrived, bad JSON, a wrong key. So
does a browser's request, whose answer may need CORS headers.
"""

import contextlib
from collections.abc import Callable
from email.utils import formatdate
from typing import NamedTuple

import httptools
import msgspec

from steadylm.gateway.auth import Authenticator, fair_share_user
from steadylm.gateway.errors import ApiError, from_triton
from steadylm.gateway.generation_routes import read_admission_fields, tasks_of
from steadylm.gateway.model_registry import ModelRegistry
from steadylm.gateway.request_body import tensor_priority

MAX_REQUEST_BYTES = 2**16


class Refusal(NamedTuple):
    response: bytes
    keeps_alive: bool
    request_bytes: int


class _RawRequest:
    """Parses some bytes with httptools, which calls the `on_*` methods."""

    def __init__(self, data: bytes) -> None:
        self._target, self.headers, self.body = "", list[tuple[bytes, bytes]](), b""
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

    @property
    def path(self) -> str:
        return self._target.partition("?")[0]

    @property
    def is_from_browser(self) -> bool:
        return b"origin" in dict(self.headers)

    def on_message_begin(self) -> None:
        self._num_begun += 1

    def on_url(self, url: bytes) -> None:
        self._target += url.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self._is_complete = True
        self.keeps_alive = self._parser.should_keep_alive() and self._parser.get_http_version() == "1.1"


class LoadShedder:
    def __init__(self, models: ModelRegistry, authenticator: Authenticator) -> None:
        self._models, self._authenticator = models, authenticator

    def is_active(self) -> bool:
        """Requests are parsed twice only while the server is refusing some."""
        return self._models.is_overloaded()

    def refuse(self, read_request: Callable[[], bytes]) -> Refusal | None:
        """`read_request` gives all that a connection has sent since its last request, and is called only in overload.

        A refusal is counted, and must be sent.
        """
        if not self.is_active():
            return None
        data = read_request()
        if len(data) > MAX_REQUEST_BYTES or not data.startswith(b"POST "):
            return None
        request = _RawRequest(data)
        if (error := self._count_if_certain(request)) is None:
            return None
        return Refusal(_to_http(error, request), request.keeps_alive, len(data))

    def _count_if_certain(self, request: _RawRequest) -> ApiError | None:
        """Returns the error that the request is sure to get, if there is one, and counts it for its model."""
        if request.is_one_whole_request and (tasks := tasks_of(request.path)) and not request.is_from_browser:
            with contextlib.suppress(ApiError, msgspec.DecodeError, UnicodeError, RecursionError):
                key_name = self._authenticator.check(request.path, request.headers)
                fields = read_admission_fields(request.path, request.body)
                user, backend = fair_share_user(key_name, fields.user), self._models.route_at_once(fields.model)
                if not (backend and backend.last_server_info and backend.last_server_info.task in tasks):
                    return None
                if refusal := backend.certain_refusal(user, tensor_priority(fields.priority)):
                    error = from_triton(refusal, {})
                    backend.count_refusal(error.refusal_reason)
                    return error
        return None


def _to_http(error: ApiError, request: _RawRequest) -> bytes:
    response = error.response(request.path)
    headers = [(b"date", formatdate(usegmt=True).encode()), *response.raw_headers]
    if not request.keeps_alive:
        headers.append((b"connection", b"close"))
    head = b"".join(b"%b: %b\r\n" % header for header in headers)
    return b"HTTP/1.1 429 Too Many Requests\r\n%b\r\n%b" % (head, bytes(response.body))
