"""What wraps every request: the API key check, the limits on its body, and cancellation when the client disconnects."""

import asyncio
import contextlib
import hashlib
import hmac
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steadylm.config.settings import Settings
from steadylm.gateway.errors import ApiError

_UNAUTHENTICATED_PATHS = ("/health", "/health_generate", "/version")
_BODY_BYTES_PER_PROMPT_BYTE = 4  # JSON's escapes can triple a text
_MIN_BODY_BYTES = 2**20
_MAX_HELD_BYTES = 256 * 2**20
_BODY_TIMEOUT_S = 60


def on_exit(request: Request, release: Callable[[], None]) -> None:
    """Call `release` once the request is over, however it ends."""
    request.scope["steadylm.exits"].callback(release)


class RequestGuard:
    """This waits on the socket itself and cancels the handler, so no inner middleware can hide a disconnect."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key_digest = api_key and _digest(api_key.encode(errors="surrogateescape"))
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        with contextlib.ExitStack() as exits, contextlib.suppress(ClientDisconnect):
            try:
                if scope["path"] not in _UNAUTHENTICATED_PATHS:
                    self._check_key(Headers(scope=scope))
                body = await self._read_body(Request(scope, receive), exits)
            except ApiError as error:
                await error.response()(scope, receive, send)
            else:
                await self._handle({**scope, "steadylm.exits": exits}, body, receive, send)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # compare digests, so that timing does not reveal even the length
        given = _digest(key.strip(" \t").encode("latin-1"))
        if self._key_digest and not (hmac.compare_digest(given, self._key_digest) and scheme.lower() == "bearer"):
            raise ApiError(
                401, "the API key is missing or wrong; send `Authorization: Bearer KEY`", code="invalid_api_key"
            )

    async def _read_body(self, request: Request, exits: contextlib.ExitStack) -> bytes:
        server_info = request.app.state.backend.last_server_info
        # The setting's default applies until `llm` has answered.
        max_prompt_bytes = server_info.max_prompt_bytes if server_info else Settings.max_prompt_bytes
        limit = max(max_prompt_bytes * _BODY_BYTES_PER_PROMPT_BYTE, _MIN_BODY_BYTES)
        if request.scope["path"] in _UNAUTHENTICATED_PATHS:
            limit = 0
        too_large = ApiError(413, f"the body is over the limit of {limit} bytes", code="request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        exits.callback(lambda: self._hold(-len(body)))
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                async for chunk in request.stream():
                    if len(body) + len(chunk) > limit:
                        raise too_large
                    if chunk and self._held_bytes + len(chunk) > max(_MAX_HELD_BYTES, limit):
                        raise ApiError(429, "the requests in progress fill the gateway's memory; try again soon")
                    body += chunk
                    self._hold(len(chunk))
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
        return bytes(body)

    def _hold(self, size: int) -> None:
        self._held_bytes += size

    async def _handle(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        handling = asyncio.ensure_future(self._app(scope, replay.get, send))
        disconnect = asyncio.ensure_future(receive())  # after the body, the only message left is a disconnect
        try:
            await asyncio.wait([handling, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            handling.cancel()
        await asyncio.wait([handling])
        if not handling.cancelled():
            handling.result()


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
