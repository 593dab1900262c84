"""The routes of embedding and reranking models. A route's docstring is its description in /openapi.json."""

from fastapi import Request, Response

from steadylm.gateway.backend import Backend
from steadylm.gateway.generation_routes import POOLING_ROUTES
from steadylm.gateway.handler import backend_for, create_router, request_origin
from steadylm.gateway.json_io import json_response
from steadylm.gateway.middleware import RequestContext
from steadylm.gateway.pooling import embeddings, scoring

router = create_router("OpenAI")


@router.post("/v1/embeddings")
async def create_embeddings(body: embeddings.EmbeddingRequest, request: Request) -> Response:
    """Embed texts or token ids."""
    backend, response_id = await _backend(request, body.model), body.response_id("embd")
    origin = request_origin(request, response_id, body.user)
    return await json_response(await embeddings.embed(backend, body, response_id, origin))


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: scoring.RerankRequest, request: Request) -> Response:
    """Order documents by their relevance to a query, as Cohere's and Jina's APIs do."""
    backend, response_id = await _backend(request, body.model), body.response_id("rerank")
    origin = request_origin(request, response_id, body.user)
    return await json_response(await scoring.rerank(backend, body, response_id, origin))


@router.post("/score")
@router.post("/v1/score")
async def score(body: scoring.ScoreRequest, request: Request) -> Response:
    """Score pairs of texts, as vLLM's API does."""
    backend, response_id = await _backend(request, body.model), body.response_id("score")
    origin = request_origin(request, response_id, body.user)
    return await json_response(await scoring.score(backend, body, response_id, origin))


async def _backend(request: Request, model: str | None) -> Backend:
    return await backend_for(request, model, *POOLING_ROUTES[RequestContext.of(request).path])
