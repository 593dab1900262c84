"""The routes of the Messages API. A route's docstring is its description in /openapi.json."""

from fastapi import Request, Response

from steadylm.gateway.anthropic.handler import MessagesHandler
from steadylm.gateway.anthropic.prompt import MessagesPrompt
from steadylm.gateway.anthropic.request import MessagesRequest, PromptBody
from steadylm.gateway.handler import backend_for, create_router, generate
from steadylm.gateway.json_io import json_response
from steadylm.gateway.request_body import JsonObject, adapter_named

router = create_router("Anthropic")


@router.post("/v1/messages")
async def messages(body: MessagesRequest, request: Request) -> Response:
    backend = await backend_for(request, body.model, "generate")
    handler = MessagesHandler(body, await backend.server_info())
    with handler.prompt.translating_errors():
        await handler.prompt.edit_context(backend)
        return await generate(request, handler, body, user=body.metadata.user_id)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: PromptBody, request: Request) -> Response:
    """The length of the prompt that /v1/messages would give the model. It may be more than the model can take."""
    backend = await backend_for(request, body.model, "generate")
    server_info = await backend.server_info()
    adapter_named(body.model, server_info)
    prompt = MessagesPrompt(body, server_info)
    with prompt.translating_errors():
        await prompt.edit_context(backend)
        num_tokens = await prompt.count_tokens(backend)
    count: JsonObject = {"input_tokens": num_tokens}
    if body.context_management:
        cleared = sum(edit["cleared_input_tokens"] for edit in prompt.applied_edits)
        count["context_management"] = {"original_input_tokens": num_tokens + cleared}
    if prompt.tools.omitted:
        count["omitted_tools"] = prompt.tools.omitted
    return await json_response(count)
