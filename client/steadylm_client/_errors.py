"""The one way in which a request fails, whatever the transport."""

import re
import reprlib
from enum import StrEnum

_UNDECLARED_IMAGES = re.compile("unexpected inference input 'images'|parameter 'images' has invalid type")
"""Triton's own words, on /infer and on /generate."""


class Status(StrEnum):
    """Triton's names for its error codes, and gRPC's for a deadline."""

    INVALID_ARG = "INVALID_ARG"
    NOT_FOUND = "NOT_FOUND"
    UNAVAILABLE = "UNAVAILABLE"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    CANCELLED = "CANCELLED"
    INTERNAL = "INTERNAL"


class ClientError(Exception):
    """A request was refused or broke off. `message` is the server's own, if the server answered."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return f"{self.status}: {self.message}"


def from_server(status: Status, message: str) -> ClientError:
    """steadylm writes its status before the message. That outranks the transport's, which Triton often loses."""
    message = re.sub("^in ensemble '[^']*', ", "", message)
    if _UNDECLARED_IMAGES.search(message):
        cause = "images cannot be used, as the model repository predates them; run `steadylm upgrade` on it"
        return ClientError(Status.INVALID_ARG, cause)
    label, _, rest = message.partition(": ")
    return ClientError(Status(label), rest) if label in Status.__members__ else ClientError(status, message)


def unreachable(url: str, cause: object) -> ClientError:
    return ClientError(
        Status.UNAVAILABLE, f"cannot reach a server at {url}; check the URL and that steadylm is running ({cause})"
    )


def refusal(name: str, expected: str, value: object) -> ClientError:
    return ClientError(Status.INVALID_ARG, f"{name} must be {expected}, not {reprlib.repr(value)}")
