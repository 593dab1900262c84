"""The FastAPI application and its routes. A route's docstring is its description in /openapi.json."""

import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from importlib import metadata

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from steadylm.config.api_keys import NO_KEYS, ApiKeys
from steadylm.config.settings import GATEWAY_DEFAULTS, GatewaySettings
from steadylm.gateway import tokenization
from steadylm.gateway.anthropic import routes as anthropic_routes
from steadylm.gateway.auth import Authenticator
from steadylm.gateway.backend import Backend
from steadylm.gateway.chat import ChatHandler, ChatRequest
from steadylm.gateway.completions import CompletionHandler, CompletionRequest
from steadylm.gateway.errors import ApiError
from steadylm.gateway.handler import backend_of, create_router, generate
from steadylm.gateway.json_io import json_response
from steadylm.gateway.middleware import RequestContext, RequestGuard
from steadylm.gateway.paths import not_found_message
from steadylm.gateway.request_body import JsonObject, model_card, model_cards
from steadylm.gateway.responses import routes as responses_routes
from steadylm.gateway.responses.store import ResponseStore
from steadylm.gateway.upstream import Upstream
from steadylm.system.errors import short_repr

_VERSION = metadata.version("steadylm")
_routes = create_router("OpenAI")
_ROUTERS = (_routes, responses_routes.router, anthropic_routes.router)


def create_app(
    connect: Callable[[], Upstream], keys: ApiKeys = NO_KEYS, settings: GatewaySettings = GATEWAY_DEFAULTS
) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.backend = Backend(connect())
        yield
        await app.state.backend.close()

    # FastAPI's two documentation pages are off, because they load scripts from a CDN.
    app = FastAPI(title="steadylm", version=_VERSION, lifespan=lifespan, docs_url=None, redoc_url=None)
    for router in _ROUTERS:
        app.include_router(router)
    app.state.response_store = ResponseStore(settings.response_store_bytes)
    app.state.authenticator = Authenticator(keys)
    app.add_middleware(RequestGuard, authenticator=app.state.authenticator)
    if settings.allowed_origins:
        app.add_middleware(  # around the guard, so that a preflight needs no key, and errors get the headers too
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["Retry-After"],
        )
    app.add_exception_handler(HTTPException, _raise_as_api_error)
    return app


async def _raise_as_api_error(request: Request, error: Exception) -> Response:
    """The router's own errors, such as 404, are answered by `RequestGuard` like all others."""
    assert isinstance(error, HTTPException)
    if request.headers.get("upgrade", "").lower() == "websocket":  # on this status, Codex falls back to HTTP at once
        raise ApiError(426, "this server has no WebSocket API; POST the request over HTTP, with `stream` for events")
    if error.status_code == 404:
        routes = {route.path for router in _ROUTERS for route in router.routes if isinstance(route, APIRoute)}
        raise ApiError(404, not_found_message(RequestContext.of(request).path, routes))
    raise ApiError(error.status_code, f"{error.detail}; /openapi.json lists the routes", headers=error.headers)


@_routes.post("/v1/completions")
async def completions(body: CompletionRequest, request: Request) -> Response:
    handler = CompletionHandler(body, await backend_of(request).server_info())
    return await generate(request, handler, stream=body.stream, user=body.user)


@_routes.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    handler = ChatHandler(body, await backend_of(request).server_info())
    return await generate(request, handler, stream=body.stream, user=body.user)


@_routes.post("/tokenize")
async def tokenize(body: tokenization.TokenizeRequest, request: Request) -> Response:
    return await json_response(await tokenization.tokenize(backend_of(request), body))


@_routes.post("/detokenize")
async def detokenize(body: tokenization.DetokenizeRequest, request: Request) -> Response:
    return await json_response(await tokenization.detokenize(backend_of(request), body))


@_routes.get("/v1/models")
async def models(request: Request) -> JsonObject:
    cards = [_card_for_client(card, request) for card in model_cards(await backend_of(request).server_info())]
    return {"object": "list", "data": cards}


@_routes.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> JsonObject:
    """The card of a LoRA adapter or of the base model. Without adapters, any name gives the base model's."""
    return _card_for_client(model_card(name, await backend_of(request).server_info()), request)


def _card_for_client(card: JsonObject, request: Request) -> JsonObject:
    """Anthropic's clients, which always send their API's version, read other fields than OpenAI's."""
    if "anthropic-version" not in request.headers:
        return card
    return card | {
        "type": "model",
        "display_name": card["id"],
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(card["created"])),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"] - 1,
    }


@_routes.head("/health", include_in_schema=False)
@_routes.get("/health")
async def health(request: Request) -> Response:
    """200 if requests are accepted and the engine is making progress, or else 503."""
    await backend_of(request).check_health()
    return Response()


@_routes.head("/health_generate", include_in_schema=False)
@_routes.get("/health_generate")
async def health_generate(request: Request) -> Response:
    """200 if a token can be generated, or else 503."""
    await backend_of(request).check_generation()
    return Response()


@_routes.get("/version")
async def version() -> JsonObject:
    return {"version": _VERSION}


async def _report(request: Request, name: str) -> Response:
    """`llm` writes the reports. They pass through the gateway unparsed."""
    return Response(await backend_of(request).control({"inspect": name}), media_type="application/json")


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
    answer = await backend_of(request).control({"cancel": request_id})
    if not json.loads(answer)["cancelled"]:
        raise ApiError(404, f"no live request has the id {short_repr(request_id)}; /status lists them")
    return Response(answer, media_type="application/json")


@_routes.get("/prometheus/metrics")
async def prometheus_metrics(request: Request) -> Response:
    """The contents of Triton's metrics port."""
    if (text := await backend_of(request).metrics()) is None:
        raise ApiError(404, "this gateway does not know Triton's metrics port; start it with --triton-metrics-url")
    return Response(text, media_type="text/plain; version=0.0.4")
