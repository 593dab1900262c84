"""What the routes of all APIs share: a handler translates one request, and `generate` runs it."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Protocol

from fastapi import APIRouter, Request, Response

from steadylm.gateway.auth import fair_share_user
from steadylm.gateway.backend import Backend
from steadylm.gateway.conversation import Conversation
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest, Generation
from steadylm.gateway.generation_routes import GENERATION_ROUTES
from steadylm.gateway.json_io import EventStream, JsonRoute, json_response
from steadylm.gateway.middleware import RequestContext
from steadylm.gateway.model_registry import ANY_TASK, ModelRegistry
from steadylm.gateway.receipts.recorder import RECEIPT_FIELD, RECORDED_OUTPUTS, ReceiptRecorder
from steadylm.gateway.request_body import JsonObject, SamplingBody
from steadylm.gateway.triton_client import RequestOrigin
from steadylm.protocol.request import MAX_CLIENT_ID_LENGTH, MAX_TRACE_HEADER_BYTES, TRACE_HEADERS, random_seed
from steadylm.protocol.response import ServerInfo


class Handler(Protocol):
    """Translates one request of one API: its body into a `GenerateRequest`, and the outputs into its response."""

    id: str
    echoes: bool
    """Whether the response's text begins with a part of the prompt."""

    @property
    def conversation(self) -> Conversation | None:
        """None for a completion."""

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


async def generate(request: Request, handler: Handler, body: SamplingBody, *, user: str | None) -> Response:
    """`user` is the end user that the body names, for fair sharing."""
    assert request.scope["route"].path in GENERATION_ROUTES, "the load shedder must know each route that generates"
    context = RequestContext.of(request)
    backend = context.backend
    assert backend, "`backend_for` must have routed the request"
    generate_request, recorder = _with_seeds(await backend.with_image_files(handler.generate_request())), None
    if body.return_receipt:
        generate_request, recorder = _with_recorder(generate_request, handler, await backend.server_info())
    generation = backend.start(generate_request, request_origin(request, handler.id, user))
    context.on_exit = generation.abort
    await generation.wait_until_accepted()
    context.is_accepted = True
    if recorder:
        adapter = generate_request.rows[0].get("adapter") or ""
        if fingerprint := await backend.find_fingerprint(generation.system_fingerprint or "", adapter):
            recorder.fingerprint_parts = fingerprint.parts
    if body.stream:
        return EventStream(handler.stream_events(generation))
    return await json_response(await handler.full_response(generation))


def _with_seeds(request: GenerateRequest) -> GenerateRequest:
    """Each prompt without a seed draws its own, so that a repeated prompt gets independent samples.

    Greedy decoding gets 0, and so two greedy responses stay equal in every field that describes the answer.
    """
    is_greedy = request.rows[0]["temperature"] == 0 or request.rows[0].get("top_k") == 1
    given = [row.get("seed") for row in request.rows]
    seeds = [seed if seed is not None else 0 if is_greedy else random_seed() for seed in given]
    rows = [{**row, "seed": seed % 2**64} for row, seed in zip(request.rows, seeds, strict=True)]
    shown = [seed if abs(seed) < 2**53 else str(seed) for seed in seeds]  # JavaScript would round a larger number
    return replace(request, rows=rows, seed=shown[0] if len(set(shown)) == 1 else shown)


def _with_recorder(
    request: GenerateRequest, handler: Handler, server_info: ServerInfo
) -> tuple[GenerateRequest, ReceiptRecorder]:
    if request.prompt_logprobs_only:
        raise ApiError.invalid(RECEIPT_FIELD, "cannot go with a max_tokens of 0, as there is no answer to check")
    chat, answer_format = handler.conversation.for_receipt() if handler.conversation else (None, {})
    recorder = ReceiptRecorder(request.rows, server_info, chat, handler.echoes, **answer_format)
    fields = {**request.fields, **{name: RECEIPT_FIELD for name in RECORDED_OUTPUTS if not request.rows[0].get(name)}}
    recording = replace(
        request, rows=recorder.rows, fields=fields, on_delta=recorder.record, make_receipt=recorder.finish
    )
    return recording, recorder


def request_origin(request: Request, response_id: str, user: str | None) -> RequestOrigin:
    headers = request.headers
    return RequestOrigin(
        client_id=headers.get("x-request-id", "")[:MAX_CLIENT_ID_LENGTH] or response_id,
        trace_context=tuple(
            (name, headers[name][:MAX_TRACE_HEADER_BYTES]) for name in TRACE_HEADERS if name in headers
        ),
        user=fair_share_user(RequestContext.of(request).key_name, user),
    )
