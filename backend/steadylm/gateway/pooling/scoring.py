"""The rerank API, which Cohere, Jina and vLLM share, and vLLM's score API."""

import asyncio
import time
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from steadylm.gateway.backend import Backend
from steadylm.gateway.errors import ApiError
from steadylm.gateway.json_io import LazyList
from steadylm.gateway.pooling.client import Pooled, pool
from steadylm.gateway.pooling.request import PoolingBody, token_usage
from steadylm.gateway.request_body import INT32_MAX, FailFastList, JsonObject, RequestPart, unsupported
from steadylm.gateway.triton_client import RequestOrigin
from steadylm.protocol.pooling_request import MAX_INPUTS

_Texts = str | FailFastList[str]
_PAIR_FIELDS = ("use_activation", "max_tokens_per_query", "max_tokens_per_doc")


class _Side(NamedTuple):
    """The first or the second texts of a request's pairs, and the field that they came in."""

    field: str
    texts: list[str]


class _ScoringBody(PoolingBody):
    use_activation: bool | None = Field(None, description="True gives a sigmoid, and false the logit.")
    max_tokens_per_query: int = Field(0, ge=0, le=INT32_MAX, description="Cut each query to N tokens. 0 is off.")
    max_tokens_per_doc: int = Field(
        0, ge=0, le=INT32_MAX, description="Cut each document to N tokens, or to fewer if its pair needs it. 0 is off."
    )


class Document(RequestPart):
    """As at Cohere, only `text` is ranked, and the other keys come back with it."""

    model_config = ConfigDict(extra="allow")

    text: str


class RerankRequest(_ScoringBody):
    query: str
    documents: str | FailFastList[str | Document]
    top_n: int = Field(0, ge=0, le=INT32_MAX, description="How many of the best to return. 0 is all.")
    return_documents: bool = True
    rank_fields: Annotated[Any, unsupported("ranking by other fields than text", ["text"])] = None
    max_chunks_per_doc: Annotated[int, unsupported("splitting a document into chunks", 1)] = 0


class ScoreRequest(_ScoringBody):
    """vLLM has several names for each side of the pairs."""

    queries: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    text_1: _Texts | None = None
    text_2: _Texts | None = None
    data_1: _Texts | None = None
    data_2: _Texts | None = None

    def side(self, *names: str) -> _Side:
        given = [name for name in names if getattr(self, name) is not None]
        if not given:
            raise ApiError.invalid(names[0], f"is required; its other names are {' and '.join(names[1:])}")
        if len(given) > 1:
            raise ApiError.invalid(given[1], f"is another name for {given[0]}; send only one")
        texts = getattr(self, given[0])
        return _Side(given[0], [texts] if isinstance(texts, str) else texts)


async def rerank(backend: Backend, body: RerankRequest, response_id: str, origin: RequestOrigin) -> JsonObject:
    given = [body.documents] if isinstance(body.documents, str) else body.documents
    documents = [{"text": each} if isinstance(each, str) else each.model_dump() for each in given]
    texts = [document["text"] for document in documents]
    model_name = (await backend.server_info()).model_name
    pooled = await _score_pairs(backend, body, _Side("query", [body.query]), _Side("documents", texts), origin)
    scores = pooled.values.tolist()
    best_first = sorted(range(len(scores)), key=lambda index: -scores[index])  # ties keep their order
    ranking = best_first[: body.top_n or None]

    def result(index: int) -> JsonObject:
        document = {"document": documents[index]} if body.return_documents else {}
        return {"index": index, "relevance_score": scores[index], **document}

    return {
        "id": response_id,
        "object": "list",
        "model": model_name,
        "system_fingerprint": pooled.system_fingerprint,
        "results": LazyList(result, ranking),
        "usage": token_usage(pooled.num_tokens),
    }


async def score(backend: Backend, body: ScoreRequest, response_id: str, origin: RequestOrigin) -> JsonObject:
    queries, documents = body.side("queries", "text_1", "data_1"), body.side("documents", "text_2", "items", "data_2")
    model_name = (await backend.server_info()).model_name
    pooled = await _score_pairs(backend, body, queries, documents, origin)
    scores = enumerate(pooled.values.tolist())
    return {
        "id": response_id,
        "object": "list",
        "created": int(time.time()),
        "model": model_name,
        "system_fingerprint": pooled.system_fingerprint,
        "data": [{"object": "score", "index": index, "score": value} for index, value in scores],
        "usage": token_usage(pooled.num_tokens),
    }


async def _score_pairs(
    backend: Backend, body: _ScoringBody, queries: _Side, documents: _Side, origin: RequestOrigin
) -> Pooled:
    """One query goes with every document. Several go with one document each."""
    for field, texts in (queries, documents):
        if not texts:
            raise ApiError.invalid(field, "is an empty list; send at least one text")
        if len(texts) > MAX_INPUTS:
            raise ApiError.invalid(field, f"has {len(texts)} items; the limit is {MAX_INPUTS}")
    if len(queries.texts) not in (1, len(documents.texts)):
        problem = f"has {len(queries.texts)} items; it must have 1, or {len(documents.texts)} as {documents.field} has"
        raise ApiError.invalid(queries.field, problem)
    if (await backend.server_info()).task == "embed":
        return await _cosine_similarities(backend, body, queries, documents, origin)

    shared = body.shared_inputs() | {
        "use_activation": body.use_activation,
        "max_tokens_per_query": body.max_tokens_per_query or None,
        "max_tokens_per_doc": body.max_tokens_per_doc or None,
    }
    groups: Sequence[list[str]] = [documents.texts] if len(queries.texts) == 1 else [[each] for each in documents.texts]
    rows = [{"query": query, "documents": group, **shared} for query, group in zip(queries.texts, groups, strict=True)]
    return await pool(backend, rows, body.field_names({"query": queries.field, "documents": documents.field}), origin)


async def _cosine_similarities(
    backend: Backend, body: _ScoringBody, queries: _Side, documents: _Side, origin: RequestOrigin
) -> Pooled:
    """How vLLM scores with an embedding model. `prompt_name` is for the queries, as it is with a reranker."""
    for name in _PAIR_FIELDS:
        if getattr(body, name) != type(body).model_fields[name].default:
            raise ApiError.invalid(name, "is for rerankers, and this model scores by the cosine of its embeddings")

    async def embed(side: _Side, **inputs: Any) -> Pooled:
        rows = [{**body.shared_inputs(), "text_input": text, "normalize": True, **inputs} for text in side.texts]
        pooled = await pool(backend, rows, body.field_names({"text_input": side.field}), origin)
        return pooled._replace(values=pooled.values.reshape(len(rows), -1))

    first, second = await embed(queries), await embed(documents, prompt_name=None)
    cosines = await asyncio.to_thread(_dot_products, first.values, second.values)
    return Pooled(cosines, first.num_tokens + second.num_tokens, second.system_fingerprint)


def _dot_products(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    """The products are exact in float64, and are added from left to right. `np.sum` does not specify its order."""
    pairs = zip(np.broadcast_to(first, second.shape), second, strict=True)
    return np.array([np.cumsum(left.astype(np.float64) * right)[-1] for left, right in pairs], np.float32)
