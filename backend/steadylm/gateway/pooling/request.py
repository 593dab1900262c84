"""The request fields that the embeddings, rerank and score APIs share."""

import uuid
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from steadylm.gateway.request_body import INT32_MAX, JsonObject, RequestBody, bounded_like, tensor_priority
from steadylm.protocol.pooling_request import TO_MODEL_LIMIT

_PASSED_THROUGH = ("prompt_name", "truncate_prompt_tokens", "truncation_side", "cache_salt", "time_limit_s")


class PoolingBody(RequestBody):
    user: str | None = Field(None, description="Who gets a fair share, unless the server has several API keys.")

    # vLLM's extensions
    truncate_prompt_tokens: int | None = Field(
        None, ge=TO_MODEL_LIMIT, le=INT32_MAX, description="Cut each input to N tokens. -1 is the model's limit."
    )
    truncation_side: Literal["left", "right"] | None = None
    request_id: str | None = Field(None, pattern=r"^[ -~]{1,100}$", description="It ends the response's `id`.")
    cache_salt: str | None = None

    # steadylm's extensions
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as `query`.")
    priority: float | None = Field(None, ge=0, le=1, description="1 is served first. The default is 0.5.")
    time_limit_s: float | None = bounded_like("time_limit_s")

    def response_id(self, prefix: str) -> str:
        return f"{prefix}-{self.request_id or uuid.uuid4().hex}"

    def shared_inputs(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PASSED_THROUGH} | {"priority": tensor_priority(self.priority)}

    def field_names(self, renamed: Mapping[str, str]) -> dict[str, str]:
        """From a tensor's name to the API field that it came from, for error messages."""
        return {**{name: name for name in type(self).model_fields}, **renamed}


def token_usage(num_tokens: int) -> JsonObject:
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
