"""The FastAPI application and its routes. A route's docstring is its description in /openapi.json."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable
from importlib import metadata
from typing import Protocol

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from steadylm.config.api_keys import NO_KEYS, ApiKeys
from steadylm.gateway import tokenization
from steadylm.gateway.auth import Authenticator, fair_share_user
from steadylm.gateway.backend import Backend
from steadylm.gateway.chat import ChatHandler, ChatRequest
from steadylm.gateway.completions import CompletionHandler, CompletionRequest
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest, Generation
from steadylm.gateway.json_io import EventStream, JsonRoute, json_response
from steadylm.gateway.middleware import RequestContext, RequestGuard
from steadylm.gateway.request_body import JsonObject, SamplingBody, model_card, model_cards
from steadylm.gateway.responses import ResponsesHandler, ResponsesRequest
from steadylm.gateway.triton_client import RequestOrigin
from steadylm.gateway.upstream import Upstream
from steadylm.protocol.request import MAX_CLIENT_ID_LENGTH, MAX_TRACE_HEADER_BYTES, TRACE_HEADERS
from steadylm.system.errors import short_repr

_VERSION = metadata.version("steadylm")
_routes = APIRouter(route_class=JsonRoute, responses={"4XX": {"description": "Refused, in OpenAI's shape of error"}})


def create_app(connect: Callable[[], Upstream], keys: ApiKeys = NO_KEYS) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.backend = Backend(connect())
        yield
        await app.state.backend.close()

    # FastAPI's two documentation pages are off, because they load scripts from a CDN.
    app = FastAPI(title="steadylm", version=_VERSION, lifespan=lifespan, docs_url=None, redoc_url=None)
    app.include_router(_routes)
    app.state.authenticator = Authenticator(keys)
    app.add_middleware(RequestGuard, authenticator=app.state.authenticator)
    app.add_exception_handler(HTTPException, _raise_as_api_error)
    return app


async def _raise_as_api_error(request: Request, error: Exception) -> Response:
    """The router's own errors, such as 404, are answered by `RequestGuard` like all others."""
    assert isinstance(error, HTTPException)
    raise ApiError(error.status_code, f"{error.detail}; /openapi.json lists the routes", headers=error.headers)


def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


class _Handler(Protocol):
    """Translates one request of one API: its body into a `GenerateRequest`, and the outputs into its response."""

    id: str

    def generate_request(self) -> GenerateRequest: ...

    async def full_response(self, generation: Generation) -> JsonObject: ...

    def stream_events(self, generation: Generation) -> AsyncIterator[JsonObject | str]: ...


def _origin(request: Request, body: SamplingBody, handler: _Handler) -> RequestOrigin:
    headers = Headers(scope=request.scope)  # `request.headers` only says that the body is JSON
    return RequestOrigin(
        client_id=headers.get("x-request-id", "")[:MAX_CLIENT_ID_LENGTH] or handler.id,
        trace_context=tuple(
            (name, headers[name][:MAX_TRACE_HEADER_BYTES]) for name in TRACE_HEADERS if name in headers
        ),
        user=fair_share_user(RequestContext.of(request).key_name, body.user),
    )


async def _generate(request: Request, body: SamplingBody, handler: _Handler) -> Response:
    context = RequestContext.of(request)
    generation = _backend(request).start(handler.generate_request(), _origin(request, body, handler))
    context.on_exit = generation.abort
    await generation.wait_until_accepted()
    context.is_accepted = True
    if body.stream:
        return EventStream(handler.stream_events(generation))
    return await json_response(await handler.full_response(generation))


@_routes.post("/v1/completions")
async def completions(body: CompletionRequest, request: Request) -> Response:
    return await _generate(request, body, CompletionHandler(body, await _backend(request).server_info()))


@_routes.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    return await _generate(request, body, ChatHandler(body, await _backend(request).server_info()))


@_routes.post("/v1/responses")
async def responses(body: ResponsesRequest, request: Request) -> Response:
    return await _generate(request, body, ResponsesHandler(body, await _backend(request).server_info()))


@_routes.post("/tokenize")
async def tokenize(body: tokenization.TokenizeRequest, request: Request) -> Response:
    return await json_response(await tokenization.tokenize(_backend(request), body))


@_routes.post("/detokenize")
async def detokenize(body: tokenization.DetokenizeRequest, request: Request) -> Response:
    return await json_response(await tokenization.detokenize(_backend(request), body))


@_routes.get("/v1/models")
async def models(request: Request) -> JsonObject:
    return {"object": "list", "data": model_cards(await _backend(request).server_info())}


@_routes.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> JsonObject:
    """The card of a LoRA adapter or of the base model. Without adapters, any name gives the base model's."""
    return model_card(name, await _backend(request).server_info())


@_routes.head("/health", include_in_schema=False)
@_routes.get("/health")
async def health(request: Request) -> Response:
    """200 if requests are accepted and the engine is making progress, or else 503."""
    await _backend(request).check_health()
    return Response()


@_routes.head("/health_generate", include_in_schema=False)
@_routes.get("/health_generate")
async def health_generate(request: Request) -> Response:
    """200 if a token can be generated, or else 503."""
    await _backend(request).check_generation()
    return Response()


@_routes.get("/version")
async def version() -> JsonObject:
    return {"version": _VERSION}


async def _report(request: Request, name: str) -> Response:
    """`llm` writes the reports. They pass through the gateway unparsed."""
    return Response(await _backend(request).control({"inspect": name}), media_type="application/json")


@_routes.get("/status")
async def status(request: Request) -> Response:
    """What `steadylm top` shows: rates, latencies, findings and the live requests."""
    return await _report(request, "status")


@_routes.get("/trace")
async def trace(request: Request) -> Response:
    """The latest steps and requests, as a timeline that Perfetto opens."""
    return await _report(request, "trace")


@_routes.get("/metrics")
async def iterations(request: Request) -> Response:
    """The engine steps since the last call, with trtllm-serve's keys."""
    return await _report(request, "iterations")


@_routes.get("/perf_metrics")
async def perf_metrics(request: Request) -> Response:
    """The requests that have ended since the last call, with trtllm-serve's keys."""
    return await _report(request, "perf_metrics")


@_routes.post("/requests/{request_id}/cancel")
async def cancel(request_id: str, request: Request) -> Response:
    """Cancel the request that has this `id` in `/status`."""
    answer = await _backend(request).control({"cancel": request_id})
    if not json.loads(answer)["cancelled"]:
        raise ApiError(404, f"no live request has the id {short_repr(request_id)}; /status lists them")
    return Response(answer, media_type="application/json")


@_routes.get("/prometheus/metrics")
async def prometheus_metrics(request: Request) -> Response:
    """The contents of Triton's metrics port."""
    if (text := await _backend(request).metrics()) is None:
        raise ApiError(404, "this gateway does not know Triton's metrics port; start it with --triton-metrics-url")
    return Response(text, media_type="text/plain; version=0.0.4")
