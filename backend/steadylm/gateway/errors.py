"""Errors in OpenAI's and Anthropic's formats, with the HTTP statuses that their clients act on."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse

from steadylm.protocol.errors import ErrorCode, RefusalReason, RequestError, Status
from steadylm.system.errors import short_repr

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_ANTHROPIC_DETAILS = {"thread": {"error_code": "thread_unsupported_request", "unsupported": []}}
"""By the refused field. The SDK's tool runner sends `thread` by default. On this code, it sends whole chats instead."""
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
_FROM_ERROR_CODE = {
    ErrorCode.INVALID_INPUT: (400, None),
    ErrorCode.CONTEXT_LENGTH_EXCEEDED: (400, "context_length_exceeded"),
    ErrorCode.REQUEST_TOO_LARGE: (413, "request_too_large"),
    ErrorCode.OVERLOADED: (429, None),
    ErrorCode.UNAVAILABLE: (503, None),
    ErrorCode.OUTDATED_REPOSITORY: (503, None),
    ErrorCode.SERVER_FAILED: (500, None),
    ErrorCode.INTERNAL: (500, None),
}
"""The HTTP status, and OpenAI's `code`."""
_REFUSAL_REASONS = {
    401: RefusalReason.UNAUTHORIZED,
    403: RefusalReason.UNAUTHORIZED,
    404: RefusalReason.NOT_FOUND,
    405: RefusalReason.NOT_FOUND,
    408: RefusalReason.SLOW_UPLOAD,
    413: RefusalReason.REQUEST_TOO_LARGE,
    426: RefusalReason.NOT_FOUND,
    429: RefusalReason.OVERLOADED,
    500: RefusalReason.INTERNAL,
    503: RefusalReason.UNAVAILABLE,
}
_ADVICE = {
    ErrorCode.CONTEXT_LENGTH_EXCEEDED: (
        ". The prompt is too long: with any output, it is longer than the model's context length, so shorten it"
    ),
    ErrorCode.REQUEST_TOO_LARGE: ". The prompt is too long, so shorten it",
}
"""Keep these words. LiteLLM, LangChain and Anthropic's clients look for them, and then trim or summarize the chat."""
_CODES_AFTER_ACCEPTANCE = ("cancelled", "timeout", "slow_reader")
_REWORDING = {
    r"^\w+ should | or instance of \w+": "",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
    "greater than": "above",
}
"""Makes pydantic's messages read like the server's own."""


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        after_acceptance: bool = False,
    ) -> None:
        """`after_acceptance` marks the failure of a request that the server had taken on. That is not a refusal."""
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.after_acceptance = after_acceptance or code in _CODES_AFTER_ACCEPTANCE
        self._headers = {**_HEADERS.get(status, {}), **(headers or {})}

    @property
    def refusal_reason(self) -> RefusalReason:
        if self.code in (RefusalReason.CONTEXT_LENGTH_EXCEEDED, RefusalReason.TOO_MANY_CONNECTIONS):
            return RefusalReason(self.code)
        return _REFUSAL_REASONS.get(self.status, RefusalReason.INVALID_INPUT)

    @classmethod
    def invalid(cls, param: str, problem: str) -> "ApiError":
        return cls(400, f"{param} {problem}", param)

    @classmethod
    def body_too_large(cls, limit: int) -> "ApiError":
        return cls(413, f"the body is over the limit of {limit} bytes", code="request_too_large")

    @classmethod
    def shutting_down(cls) -> "ApiError":
        return cls(503, "the server is shutting down")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        details = {"details": _ANTHROPIC_DETAILS[self.param]} if self.param in _ANTHROPIC_DETAILS else {}
        return {"type": "error", "error": {"type": kind, "message": str(self), **details}}

    def response(self, path: str) -> JSONResponse:
        """The request's path decides whose format the error has."""
        is_anthropic = f"{path}/".startswith("/v1/messages/")
        return JSONResponse(self.anthropic_body() if is_anthropic else self.body(), self.status, self._headers)


def from_triton(error: RequestError, fields: Mapping[str, str]) -> ApiError:
    """`fields` maps a tensor's name to the API field that it came from."""
    status, code = _FROM_ERROR_CODE[error.code]
    param = fields.get(error.field or "") if error.code.status is Status.INVALID_ARG else None
    message = str(error.with_field_name(param) if param else error) + _ADVICE.get(error.code, "")
    return ApiError(status, message, param, code, after_acceptance=error.code.status is Status.INTERNAL)


def from_validation(errors: Sequence[Mapping[str, Any]], body: Any) -> ApiError:
    """pydantic reports an error for each member of a union. The relevant ones are those with the deepest path."""
    located = [(_path(error, body), error) for error in errors[:100]]
    first = located[0][0][:1]
    path = max((path for path, _ in located if path[:1] == first), key=_depth)
    if not path:
        return ApiError(400, "the body must be a JSON object")
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in path)[1:]
    relevant = [error for where, error in located if where == path]
    relevant = [error for error in relevant if not error["type"].endswith("_type")] or relevant
    match relevant[0]["type"]:
        case "missing":
            return ApiError.invalid(param, "is required")
        case "extra_forbidden":
            return ApiError.invalid(param, "is not a known field")
        case "too_long" | "string_too_long":
            given, limit = relevant[0]["input"], relevant[0]["ctx"]["max_length"]
            unit = "characters" if isinstance(given, str) else "items"
            return ApiError.invalid(param, f"has {len(given)} {unit}; the limit is {limit}")
        case "value_error":
            return ApiError.invalid(param, str(relevant[0]["ctx"]["error"]))
    problems = dict.fromkeys(_reworded(error["msg"]) for error in relevant)
    return ApiError.invalid(param, f"must {' or '.join(problems)}, not {_abbreviate(relevant[0]['input'])}")


def _abbreviate(value: Any) -> str:
    """A collection can be too large to format in full."""
    return reprlib.repr(value)[:200] if isinstance(value, list | dict) else short_repr(value)


def _depth(path: list[Any]) -> tuple[int, bool]:
    """A wrong `type` wins a tie, because it explains whatever else is wrong with its object."""
    return len(path), path[-1:] == ["type"]


def _reworded(problem: str) -> str:
    for theirs, ours in _REWORDING.items():
        problem = re.sub(theirs, ours, problem)
    return problem


def _path(error: Mapping[str, Any], value: Any) -> list[Any]:
    """The error's path in the body, without the type names that pydantic puts between the keys."""
    path, steps = [], error["loc"]
    for step in steps:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]
    return [*path, steps[-1]] if error["type"] == "missing" and steps and path[-1:] != [steps[-1]] else path
