"""The routes of the Responses API. A route's docstring is its description in /openapi.json."""

from fastapi import Request, Response

from steadylm.gateway.handler import backend_of, create_router, generate
from steadylm.gateway.responses.handler import ResponsesHandler, ResponsesRequest

router = create_router("OpenAI")


@router.post("/v1/responses")
async def responses(body: ResponsesRequest, request: Request) -> Response:
    handler = ResponsesHandler(body, await backend_of(request).server_info())
    return await generate(request, handler, stream=body.stream, user=body.user)
