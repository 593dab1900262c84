"""What the routes of all APIs share: a handler translates one request, and `generate` runs it."""

from collections.abc import AsyncIterator
from typing import Protocol

from fastapi import APIRouter, Request, Response

from steadylm.gateway.auth import fair_share_user
from steadylm.gateway.backend import Backend
from steadylm.gateway.generation import GenerateRequest, Generation
from steadylm.gateway.generation_routes import GENERATION_ROUTES
from steadylm.gateway.json_io import EventStream, JsonRoute, json_response
from steadylm.gateway.middleware import RequestContext
from steadylm.gateway.model_registry import ANY_TASK, ModelRegistry
from steadylm.gateway.request_body import JsonObject
from steadylm.gateway.triton_client import RequestOrigin
from steadylm.protocol.request import MAX_CLIENT_ID_LENGTH, MAX_TRACE_HEADER_BYTES, TRACE_HEADERS


class Handler(Protocol):
    """Translates one request of one API: its body into a `GenerateRequest`, and the outputs into its response."""

    id: str

    def generate_request(self) -> GenerateRequest: ...

    async def full_response(self, generation: Generation) -> JsonObject: ...

    def stream_events(self, generation: Generation) -> AsyncIterator[JsonObject | str]: ...


def create_router(api_owner: str) -> APIRouter:
    return APIRouter(
        route_class=JsonRoute, responses={"4XX": {"description": f"Refused, in {api_owner}'s shape of error"}}
    )


def registry_of(request: Request) -> ModelRegistry:
    registry: ModelRegistry = request.app.state.models
    return registry


async def backend_for(request: Request, model: str | None, *tasks: str) -> Backend:
    """Routes the request to the model that it names, which must have one of the `tasks`, if any are given."""
    backend = RequestContext.of(request).backend = await registry_of(request).route(model, tasks or ANY_TASK)
    return backend


async def generate(request: Request, handler: Handler, *, stream: bool, user: str | None) -> Response:
    """`user` is the end user that the body names, for fair sharing."""
    assert request.scope["route"].path in GENERATION_ROUTES, "the load shedder must know each route that generates"
    context = RequestContext.of(request)
    assert context.backend, "`backend_for` must have routed the request"
    generate_request = await context.backend.with_image_files(handler.generate_request())
    generation = context.backend.start(generate_request, request_origin(request, handler.id, user))
    context.on_exit = generation.abort
    await generation.wait_until_accepted()
    context.is_accepted = True
    if stream:
        return EventStream(handler.stream_events(generation))
    return await json_response(await handler.full_response(generation))


def request_origin(request: Request, response_id: str, user: str | None) -> RequestOrigin:
    headers = request.headers
    return RequestOrigin(
        client_id=headers.get("x-request-id", "")[:MAX_CLIENT_ID_LENGTH] or response_id,
        trace_context=tuple(
            (name, headers[name][:MAX_TRACE_HEADER_BYTES]) for name in TRACE_HEADERS if name in headers
        ),
        user=fair_share_user(RequestContext.of(request).key_name, user),
    )
