"""The routes that take a step of an engine, and the fields of a body that decide whether a full server has room.

The `LoadShedder` reads these fields without validating the rest. `handler.generate` runs only for a route in
`GENERATION_ROUTES`, so a new API cannot be left out of it.
"""

from typing import Annotated

import msgspec

_Priority = Annotated[float, msgspec.Meta(ge=0, le=1)]


class _OpenAIFields(msgspec.Struct):
    model: str | None = None
    user: str | None = None
    priority: _Priority | None = None


class _AnthropicMetadata(msgspec.Struct):
    user_id: str | None = None


class _AnthropicFields(msgspec.Struct):
    model: str | None = None
    metadata: _AnthropicMetadata | None = None
    openai_user: str | None = msgspec.field(default=None, name="user")
    priority: _Priority | None = None

    @property
    def user(self) -> str | None:
        return (self.metadata.user_id if self.metadata else None) or self.openai_user


VERIFY_ROUTE = "/v1/verify"
GENERATION_ROUTES: dict[str, type[_OpenAIFields] | type[_AnthropicFields]] = {
    "/v1/completions": _OpenAIFields,
    "/v1/chat/completions": _OpenAIFields,
    "/v1/responses": _OpenAIFields,
    "/v1/messages": _AnthropicFields,
    VERIFY_ROUTE: _OpenAIFields,
}
POOLING_ROUTES = {
    "/v1/embeddings": ("embed",),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"), ("score", "embed")),
}
"""Each with the tasks of the models that can answer it. The first task is preferred."""


def tasks_of(path: str) -> tuple[str, ...]:
    """Empty for any other route."""
    return ("generate",) if path in GENERATION_ROUTES else POOLING_ROUTES.get(path, ())


def read_admission_fields(path: str, body: bytes) -> _OpenAIFields | _AnthropicFields:
    """Raises `msgspec.DecodeError` if the body is not JSON, or if one of the fields is invalid."""
    kind = GENERATION_ROUTES.get(path, _OpenAIFields)
    fields: _OpenAIFields | _AnthropicFields = msgspec.json.decode(body, type=kind)
    return fields
