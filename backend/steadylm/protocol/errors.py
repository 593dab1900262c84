"""The error that ends one request, and its two forms on Triton's ports.

Triton carries an error from model to model, and down a gRPC stream, as a bare string. So that string begins with
Triton's name for the status, and the rest depends on who asked:

    Triton's own clients    INVALID_ARG: top_p must be from 0 to 1, not 2
    the gateway             INVALID_ARG: {"message": "top_p must be ...", "code": "invalid_input", "field": "top_p"}

The gateway asks for the second form with a request parameter. A parameter, unlike a tensor, reaches every step of an
ensemble without being declared in config.pbtxt, so this works with a repository that an earlier release wrote.
Control requests do not ask for it, so that `steadylm top` also works against a server of an earlier release.
"""

import contextlib
import json
import re
from enum import StrEnum

JSON_ERRORS_PARAMETER = "steadylm_json_errors"


class Status(StrEnum):
    """Triton's names for its error codes, and gRPC's for a deadline, for which Triton has none."""

    INVALID_ARG = "INVALID_ARG"
    UNAVAILABLE = "UNAVAILABLE"
    INTERNAL = "INTERNAL"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"

    @property
    def triton_code(self) -> str:
        """The name of the `TritonError` code that carries this status."""
        return "CANCELLED" if self is Status.DEADLINE_EXCEEDED else self.value


class ErrorCode(StrEnum):
    """What went wrong. Programs branch on this, and never on the message."""

    INVALID_INPUT = "invalid_input"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    REQUEST_TOO_LARGE = "request_too_large"
    OVERLOADED = "overloaded"
    """A queue is full. The server is healthy, and a retry may succeed."""
    UNAVAILABLE = "unavailable"
    """The server is starting, shutting down or unreachable."""
    OUTDATED_REPOSITORY = "outdated_repository"
    """The stored config.pbtxt does not declare an input that the caller needs."""
    SERVER_FAILED = "server_failed"
    """The server failed for good while it had this request. Another replica could finish the request."""
    INTERNAL = "internal"
    """This request failed, and would fail on another replica too."""
    TIMED_OUT = "timed_out"
    """A pooling request has passed its time limit. Only Triton's own clients get this; the gateway gets a result."""

    @property
    def status(self) -> Status:
        match self:
            case ErrorCode.INVALID_INPUT | ErrorCode.CONTEXT_LENGTH_EXCEEDED | ErrorCode.REQUEST_TOO_LARGE:
                return Status.INVALID_ARG
            case ErrorCode.OVERLOADED | ErrorCode.UNAVAILABLE | ErrorCode.OUTDATED_REPOSITORY:
                return Status.UNAVAILABLE
            case ErrorCode.TIMED_OUT:
                return Status.DEADLINE_EXCEEDED
        return Status.INTERNAL


class RefusalReason(StrEnum):
    """Why a request was not accepted: the `reason` label of `steadylm_requests_refused_total`."""

    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"
    INVALID_INPUT = "invalid_input"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    REQUEST_TOO_LARGE = "request_too_large"
    INTERNAL = "internal"
    # Only the gateway refuses for the reasons below.
    UNAUTHORIZED = "unauthorized"
    NOT_FOUND = "not_found"
    SLOW_UPLOAD = "slow_upload"
    TOO_MANY_CONNECTIONS = "too_many_connections"

    @classmethod
    def of(cls, code: ErrorCode) -> "RefusalReason":
        is_down = code in (ErrorCode.OUTDATED_REPOSITORY, ErrorCode.SERVER_FAILED)
        return cls.UNAVAILABLE if is_down else cls(code.value)


_DEFAULT_CODES = {
    Status.INVALID_ARG: ErrorCode.INVALID_INPUT,
    Status.UNAVAILABLE: ErrorCode.UNAVAILABLE,
    Status.INTERNAL: ErrorCode.INTERNAL,
}
_STATUS_PREFIX = re.compile(f"({'|'.join(_DEFAULT_CODES)}): (.*)", re.DOTALL)


class RequestError(Exception):
    """One request cannot be served. Other requests are not affected.

    `field` is the input tensor at fault, if there is one. The message then begins with that name.
    """

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INVALID_INPUT, field: str | None = None) -> None:
        assert message.startswith(field or "")
        super().__init__(message)
        self.code, self.field = code, field

    @classmethod
    def invalid(cls, field: str, problem: str, code: ErrorCode = ErrorCode.INVALID_INPUT) -> "RequestError":
        """For example, `RequestError.invalid("top_p", "must be from 0 to 1, not 2")`."""
        return cls(f"{field} {problem}", code, field)

    @classmethod
    def overloaded(cls, cause: str) -> "RequestError":
        return cls(f"{cause}; try again soon", ErrorCode.OVERLOADED)

    @classmethod
    def queue_full(cls, setting: str, value: int, *, is_displaced: bool = False) -> "RequestError":
        cause = f"the queue is full ({setting} is {value})"
        if is_displaced:
            cause += ", and this request gave way to a higher priority or to a user with less in the queue"
        return cls.overloaded(cause)

    def copy(self) -> "RequestError":
        """For raising one error in many places. An exception that is raised again keeps every earlier traceback."""
        return RequestError(str(self), self.code, self.field)

    def with_field_name(self, name: str) -> "RequestError":
        """The same error for a caller that knows the field by another name, such as `stop` for `stop_words`."""
        return RequestError(name + str(self).removeprefix(self.field or ""), self.code, name)

    def to_wire(self, as_json: bool = True) -> str:
        body = json.dumps({"message": str(self), "code": self.code, "field": self.field}) if as_json else str(self)
        return f"{self.code.status}: {body}"

    @classmethod
    def from_wire(cls, text: str, default_code: ErrorCode = ErrorCode.INTERNAL) -> "RequestError":
        """Read either form, after any words that Triton put in front. Triton's own errors get `default_code`."""
        match = _STATUS_PREFIX.search(text)
        if match is None:
            return cls(text, default_code)
        status, body = match.groups()
        with contextlib.suppress(ValueError, TypeError, KeyError):  # the plain form
            parts = json.loads(body)
            return cls(parts["message"], ErrorCode(parts["code"]), parts["field"])
        return cls(body, _DEFAULT_CODES[Status(status)])
