"""The routes of the Responses API. A route's docstring is its description in /openapi.json."""

import contextlib
from typing import Annotated, Literal, TypeVar

from fastapi import Request, Response
from pydantic import Field, ValidationError

from steadylm.gateway.auth import key_digest
from steadylm.gateway.errors import ApiError, from_validation
from steadylm.gateway.handler import backend_for, create_router, generate, registry_of
from steadylm.gateway.json_io import json_response
from steadylm.gateway.middleware import RequestContext
from steadylm.gateway.request_body import RequestPart, unsupported
from steadylm.gateway.responses.handler import ResponsesHandler
from steadylm.gateway.responses.history import History, response_not_found
from steadylm.gateway.responses.prompt import ResponsesPrompt
from steadylm.gateway.responses.request import ResponsesRequest
from steadylm.gateway.responses.store import ResponseStore, StoredResponse
from steadylm.system.errors import short_repr

router = create_router("OpenAI")
Query = TypeVar("Query", bound=RequestPart)


class _RetrieveQuery(RequestPart):
    stream: Annotated[bool, unsupported("replaying a stream")] = False


class _PageQuery(RequestPart):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


@router.post("/v1/responses")
async def responses(body: ResponsesRequest, request: Request) -> Response:
    with contextlib.ExitStack() as cleanup:
        prompt = await _prompt_of(body, request, cleanup)
        handler = ResponsesHandler(body, prompt, _store_of(request), key_digest(request.headers))
        with prompt.translating_errors():
            response = await generate(request, handler, body, user=body.user)
        # A stream outlives this function and keeps its prompt, so that memory counts until the request is over.
        context = RequestContext.of(request)
        assert context.on_exit is not None
        cleanup.callback(context.on_exit)
        context.on_exit = cleanup.pop_all().close
    return response


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, request: Request) -> Response:
    """The `usage.input_tokens` that /v1/responses would report for this body."""
    with contextlib.ExitStack() as cleanup:
        prompt = await _prompt_of(body, request, cleanup)
        body.chosen_adapter(prompt.conversation.server_info)
        with prompt.translating_errors():
            backend = await backend_for(request, body.model, "generate")
            count = await prompt.count_tokens(backend, body.truncate_prompt_tokens)
    return await json_response({"object": "response.input_tokens", "input_tokens": count})


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, request: Request) -> Response:
    """A stored response, for the API key that made it."""
    _read_query(_RetrieveQuery, request)
    return Response(_stored(response_id, request).body, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, request: Request) -> Response:
    """The responses that follow it in a chain can then no longer be continued."""
    if not _store_of(request).delete(key_digest(request.headers), response_id):
        raise response_not_found(response_id)
    return await json_response({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(response_id: str, request: Request) -> Response:
    """A page of the conversation that a stored response answered. It takes `after`, `limit` and `order`."""
    query = _read_query(_PageQuery, request)
    with contextlib.ExitStack() as cleanup:
        history = _history_of(request, cleanup)
        items = await history.input_of(_stored(response_id, request))
    if query.order == "desc":
        items.reverse()
    if query.after is not None:
        places = [index for index, item in enumerate(items) if item.id == query.after]
        if not places:
            raise ApiError.invalid("after", f"is {short_repr(query.after)}, which is not the id of one of these items")
        items = items[places[-1] + 1 :]  # the last place, so that paging ends even if a client has repeated an id
    page = items[: query.limit]
    return await json_response(
        {
            "object": "list",
            "data": [item.listed() for item in page],
            "first_id": page[0].id if page else None,
            "last_id": page[-1].id if page else None,
            "has_more": len(items) > len(page),
        }
    )


async def _prompt_of(body: ResponsesRequest, request: Request, cleanup: contextlib.ExitStack) -> ResponsesPrompt:
    backend = await backend_for(request, body.model, "generate")
    history = _history_of(request, cleanup)
    items = await history.conversation(body.previous_response_id, body.items)
    prompt = ResponsesPrompt(body, items, await backend.server_info())
    if body.truncation == "auto":
        with prompt.translating_errors():
            await prompt.truncate(backend)
    return prompt


def _history_of(request: Request, cleanup: contextlib.ExitStack) -> History:
    """The memory of the items that it reads is accounted for until `cleanup` closes."""
    store, models, body_bytes = _store_of(request), registry_of(request), len(RequestContext.of(request).body)
    reserve_memory = cleanup.enter_context(store.accounting_for_copies())
    key = key_digest(request.headers)
    return History(store, key, models.max_prompt_bytes, body_bytes, reserve_memory, models.max_image_bytes)


def _store_of(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.response_store
    return store


def _stored(response_id: str, request: Request) -> StoredResponse:
    if (response := _store_of(request).get(key_digest(request.headers), response_id)) is None:
        raise response_not_found(response_id)
    return response


def _read_query(kind: type[Query], request: Request) -> Query:
    """FastAPI would refuse a bad parameter with 422, and not in OpenAI's shape of error."""
    given = dict(request.query_params)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise from_validation(error.errors(include_url=False), given) from None
