"""What wraps every request: its path and key, the limits on its body, cancellation on a disconnect, and its error."""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steadylm.gateway.auth import PROBE_PATHS, Authenticator
from steadylm.gateway.backend import Backend
from steadylm.gateway.compression import compression_of, decompress
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation_routes import VERIFY_ROUTE
from steadylm.gateway.image_fetch import hold_memory
from steadylm.gateway.paths import canonical_path
from steadylm.gateway.receipts.format import MAX_RECEIPT_BYTES
from steadylm.protocol.images import encoded_image_bytes

REFUSAL_KEY = "steadylm.refusal"
"""The HTTP server puts an `ApiError` in the scope under this key to have the request refused."""
_CONTEXT_KEY = "steadylm.context"

_CORS_IS_OFF = "web pages may not call this server; start it with --allowed-origins and the page's origin"

_BODY_BYTES_PER_PROMPT_BYTE = 4  # JSON's escapes can triple a text
_MIN_BODY_BYTES = 2**20
_BODY_TIMEOUT_S = 60
_MAX_HELD_BYTES = 256 * 2**20
_SMALL_BODY_BYTES, _MEDIUM_BODY_BYTES, _MEDIUM_RESERVE_BYTES = 2**14, 2**20, 64 * 2**20


@dataclass(slots=True, weakref_slot=True)
class RequestContext:
    """What the guard and the route know about one request."""

    path: str
    """In its canonical form, and without the prefix that Ray Serve may put the application under."""
    key_name: str | None = None
    backend: Backend | None = None
    """The model that the request has been routed to."""
    body: bytes = b""
    held_bytes: int = 0
    is_accepted: bool = False
    """Once the server has accepted a request, an error is a failure and no longer a refusal."""
    has_responded: bool = False
    send_body: Callable[[Send], Awaitable[None]] | None = None
    """The rest of a streamed response. The guard runs it once the application has returned, so that each chunk does
    not resume a dozen of FastAPI's coroutines."""
    on_exit: Callable[[], None] | None = None
    """Called once the request is over, however it ends."""

    @staticmethod
    def of(request: Request) -> "RequestContext":
        context: RequestContext = request.scope[_CONTEXT_KEY]
        return context


class RequestGuard:
    """This waits on the socket itself and cancels the handler, so no inner middleware can hide a disconnect."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator) -> None:
        self._app, self._authenticator = app, authenticator
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        prefix = scope.get("root_path", "")
        context = RequestContext(canonical_path(scope["path"].removeprefix(prefix)))
        request = Request({**scope, "path": prefix + context.path, _CONTEXT_KEY: context}, receive, send)
        try:
            if refusal := scope.get(REFUSAL_KEY):
                raise refusal
            if _is_preflight(request):  # one gets here only if there is no `CORSMiddleware` to answer it
                raise ApiError(403, _CORS_IS_OFF, code="origin_not_allowed")
            context.key_name = self._authenticator.check(context.path, request.scope["headers"])
            limit = await _body_limit(request, context)
            context.body = await self._read_body(request, context, limit)
            # The request's tasks copy this variable, so a strong reference would tie its objects into a cycle.
            weak = weakref.proxy(context)
            token = hold_memory.set(lambda size: self._hold(weak, size, weak.held_bytes + size, limit))
            try:
                await self._handle(request, context, send)
            finally:
                hold_memory.reset(token)
        except ClientDisconnect:
            pass
        except ApiError as error:
            # A traceback ties all of the request's objects into a cycle, which only the garbage collector could free.
            error.__traceback__ = error.__context__ = None
            await _answer_error(request, context, error, send)
        except asyncio.CancelledError:
            if not request.app.state.models.has_stopped:
                raise
            # The process is about to exit. If this were raised, uvicorn would log it as a bug and answer 500.
            await _answer_error(request, context, ApiError.shutting_down(), send)
        except Exception as error:
            failure = ApiError(500, f"the gateway failed with {type(error).__name__}")
            await _answer_error(request, context, failure, send)
            raise  # for the log
        finally:
            self._held_bytes -= context.held_bytes
            if context.on_exit:
                context.on_exit()

    async def _read_body(self, request: Request, context: RequestContext, limit: int) -> bytes:
        declared_bytes = int(request.headers.get("content-length", 0))
        _check_size(declared_bytes, limit)
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                async for chunk in request.stream():
                    size = max(declared_bytes, len(body) + len(chunk))
                    _check_size(size, limit)
                    if chunk:
                        self._hold(context, len(chunk), size, limit)
                        body += chunk
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
        return self._decompressed(bytes(body), request, context, limit)

    def _decompressed(self, body: bytes, request: Request, context: RequestContext, limit: int) -> bytes:
        """The limits apply to a compressed body both as it was sent and as it comes out."""
        if (encoding := compression_of(body, request.headers)) is None:
            return body
        data = decompress(body, encoding, limit)
        if len(data) > len(body):
            self._hold(context, len(data) - len(body), len(data), limit)
        return data

    def _hold(self, context: RequestContext, new_bytes: int, body_bytes: int, body_limit: int) -> None:
        """Large bodies cannot crowd out smaller ones. The smallest are bounded by the limit on connections alone."""
        if body_bytes > _SMALL_BODY_BYTES:
            reserve = _MEDIUM_RESERVE_BYTES if body_bytes <= _MEDIUM_BODY_BYTES else 0
            if self._held_bytes + new_bytes > max(_MAX_HELD_BYTES, body_limit) + reserve:
                raise ApiError(429, "the requests in progress fill the gateway's memory; try again soon")
        context.held_bytes += new_bytes
        self._held_bytes += new_bytes

    async def _handle(self, request: Request, context: RequestContext, send: Send) -> None:
        """Raises `ClientDisconnect` if the client leaves first."""
        unread: list[Message] = [{"type": "http.request", "body": context.body}]

        async def replay_body() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def note_and_send(message: Message) -> None:
            context.has_responded = True
            await send(message)

        async def cancel_on_disconnect() -> None:
            await request.receive()  # after the body, the only message left is a disconnect
            cancel_scope.reschedule(0)

        try:
            async with asyncio.timeout(None) as cancel_scope:
                watcher = asyncio.create_task(cancel_on_disconnect())
                try:
                    await self._app(request.scope, replay_body, note_and_send)
                    if context.send_body:
                        await context.send_body(send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if cancel_scope.expired():
                raise ClientDisconnect from None
            raise


def max_body_bytes(max_prompt_bytes: int, max_image_bytes: int) -> int:
    return max(max_prompt_bytes * _BODY_BYTES_PER_PROMPT_BYTE, _MIN_BODY_BYTES) + encoded_image_bytes(max_image_bytes)


async def _body_limit(request: Request, context: RequestContext) -> int:
    """If a body that may be large is a new gateway's first request, the models are first asked for their limits."""
    if context.path in PROBE_PATHS:
        return 0
    if context.path == VERIFY_ROUTE:  # a receipt holds an answer besides its request
        return MAX_RECEIPT_BYTES + _SMALL_BODY_BYTES
    models = request.app.state.models
    known_limit = max_body_bytes(models.max_prompt_bytes, models.max_image_bytes)
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > known_limit:
        with contextlib.suppress(ApiError):
            await models.loaded()
    return max_body_bytes(models.max_prompt_bytes, models.max_image_bytes)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError.body_too_large(limit)


def _is_preflight(request: Request) -> bool:
    """A browser asks in this way whether a page from another origin may send a request."""
    headers = request.headers
    return request.method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers


async def _answer_error(request: Request, context: RequestContext, error: ApiError, send: Send) -> None:
    """Every error status is sent from here, so this is where refusals are counted."""
    if context.has_responded:
        return
    is_failed_probe = error.status == 503 and context.path in PROBE_PATHS
    if not (context.is_accepted or error.after_acceptance or is_failed_probe):
        (context.backend or request.app.state.models.first).count_refusal(error.refusal_reason)
    response = error.response(context.path)
    if not context.held_bytes and "expect" in request.headers:
        # The client was waiting for `100 Continue`, and will not send its body. Its next request would be taken for it.
        response.headers["Connection"] = "close"
    await response(request.scope, request.receive, send)
