"""Every failure, in OpenAI's shape and with the status that its clients act on."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse

from steadylm.core.errors import RequestError, Status, quoted, suggestion

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
_CODES = {"(max_seq_len)": (400, "context_length_exceeded"), "(max_prompt_bytes)": (413, "request_too_large")}
"""By the setting that a refusal ends with."""
_WORDING = {
    r"^\w+ should | or instance of \w+": "",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
    "greater than": "above",
}
"""From pydantic's words to those of Triton's refusals."""


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def about(cls, param: str, complaint: str) -> "ApiError":
        return cls(400, f"{param} {complaint}", param)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.body(), self.status, {**_HEADERS.get(self.status, {}), **(headers or {})})


def from_triton(error: RequestError, fields: Mapping[str, str]) -> ApiError:
    """A refusal begins with the input at fault. `fields` has the request's own name for each input."""
    if error.status is not Status.INVALID_ARG:
        return ApiError(429 if error.is_busy else 503 if error.status is Status.UNAVAILABLE else 500, str(error))
    tensor, rest = re.split(r"(?=\W|$)", str(error), maxsplit=1)
    status, code = next((ending for setting, ending in _CODES.items() if rest.endswith(setting)), (400, None))
    return ApiError(status, fields.get(tensor, tensor) + rest, fields.get(tensor), code)


def from_validation(faults: Sequence[Mapping[str, Any]], body: Any, known: Iterable[str]) -> ApiError:
    """pydantic has a complaint for each type that a value might have had. Those that got furthest are the true ones."""
    located = [(_path(fault, body), fault) for fault in faults[:100]]
    first = located[0][0][:1]
    path = max((path for path, _ in located if path[:1] == first), key=_depth)
    if not path:
        return ApiError(400, "the body must be a JSON object")
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in path)[1:]
    relevant = [fault for where, fault in located if where == path]
    relevant = [fault for fault in relevant if not fault["type"].endswith("_type")] or relevant
    match relevant[0]["type"]:
        case "missing":
            return ApiError.about(param, "is required")
        case "extra_forbidden":
            return ApiError.about(param, f"is not a known field{suggestion(param, known)}")
        case "value_error":
            return ApiError.about(param, str(relevant[0]["ctx"]["error"]))
    complaints = dict.fromkeys(_reworded(fault["msg"]) for fault in relevant)
    return ApiError.about(param, f"must {' or '.join(complaints)}, not {_glimpse(relevant[0]['input'])}")


def _glimpse(value: Any) -> str:
    """A collection can be too long to write out even once."""
    return reprlib.repr(value)[:200] if isinstance(value, list | dict) else quoted(value)


def _depth(path: list[Any]) -> tuple[int, bool]:
    """An object's wrong `type` accounts for whatever else is wrong with it."""
    return len(path), path[-1:] == ["type"]


def _reworded(complaint: str) -> str:
    for theirs, ours in _WORDING.items():
        complaint = re.sub(theirs, ours, complaint)
    return complaint


def _path(fault: Mapping[str, Any], value: Any) -> list[Any]:
    """The fault's place in the body, without the names of types that pydantic puts between the keys."""
    path, steps = [], fault["loc"][1:]
    for step in steps:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]
    return [*path, steps[-1]] if fault["type"] == "missing" and steps and path[-1:] != [steps[-1]] else path
