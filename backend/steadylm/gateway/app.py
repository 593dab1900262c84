"""The FastAPI application and its routes. A route's docstring is its description in /openapi.json."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from steadylm.config.api_keys import NO_KEYS, ApiKeys
from steadylm.config.settings import GATEWAY_DEFAULTS, GatewaySettings
from steadylm.gateway import monitoring, tokenization, updates
from steadylm.gateway.anthropic import routes as anthropic_routes
from steadylm.gateway.auth import Authenticator
from steadylm.gateway.chat import ChatHandler, ChatRequest
from steadylm.gateway.completions import CompletionHandler, CompletionRequest
from steadylm.gateway.errors import ApiError
from steadylm.gateway.handler import backend_for, create_router, generate, registry_of
from steadylm.gateway.json_io import json_response
from steadylm.gateway.middleware import RequestContext, RequestGuard
from steadylm.gateway.model_registry import ModelRegistry
from steadylm.gateway.paths import not_found_message
from steadylm.gateway.pooling import routes as pooling_routes
from steadylm.gateway.pooling import tokenization as pooling_tokenization
from steadylm.gateway.receipts import routes as receipt_routes
from steadylm.gateway.request_body import JsonObject, model_card, model_cards
from steadylm.gateway.responses import routes as responses_routes
from steadylm.gateway.responses.store import ResponseStore
from steadylm.gateway.upstream import Upstream

_routes = create_router("OpenAI")
_ROUTERS = (
    _routes,
    monitoring.router,
    responses_routes.router,
    anthropic_routes.router,
    pooling_routes.router,
    receipt_routes.router,
    updates.router,
)


def create_app(
    connect: Callable[[], Upstream], keys: ApiKeys = NO_KEYS, settings: GatewaySettings = GATEWAY_DEFAULTS
) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.models = ModelRegistry(connect())
        yield
        await app.state.models.close()

    # FastAPI's two documentation pages are off, because they load scripts from a CDN.
    app = FastAPI(title="steadylm", version=monitoring.VERSION, lifespan=lifespan, docs_url=None, redoc_url=None)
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
    backend = await backend_for(request, body.model, "generate")
    handler = CompletionHandler(body, await backend.server_info())
    return await generate(request, handler, body, user=body.user)


@_routes.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    backend = await backend_for(request, body.model, "generate")
    handler = ChatHandler(body, await backend.server_info())
    return await generate(request, handler, body, user=body.user)


@_routes.post("/tokenize")
async def tokenize(body: tokenization.TokenizeRequest, request: Request) -> Response:
    backend = await backend_for(request, body.model)
    if (await backend.server_info()).task == "generate":
        return await json_response(await tokenization.tokenize(backend, body))
    return await json_response(await pooling_tokenization.tokenize(backend, body))


@_routes.post("/detokenize")
async def detokenize(body: tokenization.DetokenizeRequest, request: Request) -> Response:
    backend = await backend_for(request, body.model)
    if (await backend.server_info()).task == "generate":
        return await json_response(await tokenization.detokenize(backend, body))
    return await json_response(await pooling_tokenization.detokenize(backend, body))


@_routes.get("/v1/models")
async def models(request: Request) -> JsonObject:
    registry = registry_of(request)
    await registry.refresh()
    described = [backend.last_server_info for backend in await registry.loaded() if backend.last_server_info]
    cards = [_card_for_client(card, request) for server_info in described for card in model_cards(server_info)]
    return {"object": "list", "data": cards}


@_routes.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> JsonObject:
    """The card of a model or of a LoRA adapter. A lone, unnamed model without adapters answers to any name."""
    await registry_of(request).refresh()
    backend = await backend_for(request, name)
    return _card_for_client(model_card(name, await backend.server_info()), request)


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
