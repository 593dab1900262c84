"""OpenAI's /v1/embeddings API."""

import base64
import time
from typing import Annotated, Any, Literal

from pydantic import Field

from steadylm.gateway.backend import Backend
from steadylm.gateway.completions import Prompt
from steadylm.gateway.errors import ApiError
from steadylm.gateway.json_io import LazyList
from steadylm.gateway.pooling.client import pool
from steadylm.gateway.pooling.request import PoolingBody, token_usage
from steadylm.gateway.request_body import Count, JsonObject, unsupported
from steadylm.gateway.triton_client import RequestOrigin
from steadylm.protocol.pooling_request import MAX_INPUTS


class EmbeddingRequest(PoolingBody):
    messages: Annotated[Any, unsupported("embedding a chat", advice="send its text as input")] = None
    input: Prompt
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None

    # vLLM's extensions
    add_special_tokens: bool | None = Field(None, description="Default: for text, not for token ids.")
    normalize: bool | None = Field(None, description="Default: as the model says.")
    use_activation: bool | None = Field(None, description="Another name for `normalize`.")
    embed_dtype: Annotated[str, unsupported("any type but float32", "float32")] = ""
    endianness: Annotated[str, unsupported("big-endian output", "native", "little")] = ""

    def inputs(self) -> list[Any]:
        """Texts, or lists of token ids."""
        given: Any = self.input
        if given == []:
            raise ApiError.invalid("input", "is an empty list; send at least one text")
        inputs = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if len(inputs) > MAX_INPUTS:
            raise ApiError.invalid("input", f"has {len(inputs)} items; the limit is {MAX_INPUTS}")
        return inputs

    def rows(self) -> list[dict[str, Any]]:
        if len({self.normalize, self.use_activation} - {None}) > 1:
            raise ApiError.invalid("use_activation", "is another name for normalize, and differs from it; send one")
        shared = self.shared_inputs() | {
            "dimensions": self.dimensions,
            "add_special_tokens": self.add_special_tokens,
            "normalize": self.use_activation if self.normalize is None else self.normalize,
        }
        return [{"text_input" if isinstance(each, str) else "input_ids": each, **shared} for each in self.inputs()]


async def embed(backend: Backend, body: EmbeddingRequest, response_id: str, origin: RequestOrigin) -> JsonObject:
    model_name, rows = (await backend.server_info()).model_name, body.rows()
    pooled = await pool(backend, rows, body.field_names({"text_input": "input", "input_ids": "input"}), origin)
    embeddings = pooled.values.reshape(len(rows), -1)

    def item(index: int) -> JsonObject:
        values = embeddings[index]
        encoded = base64.b64encode(values.data).decode() if body.encoding_format == "base64" else values.tolist()
        return {"object": "embedding", "index": index, "embedding": encoded}

    return {
        "id": response_id,
        "object": "list",
        "created": int(time.time()),
        "model": model_name,
        "system_fingerprint": pooled.system_fingerprint,
        "data": LazyList(item, range(len(rows))),
        "usage": token_usage(pooled.num_tokens),
    }
