"""The three ways to fail. They share no base class, so that no handler mistakes one for another."""

import difflib
import re
from collections.abc import Iterable
from enum import StrEnum

_TRY_AGAIN = "; try again soon"


class Status(StrEnum):
    """Triton's names for its error codes."""

    INVALID_ARG = "INVALID_ARG"
    UNAVAILABLE = "UNAVAILABLE"
    INTERNAL = "INTERNAL"


class RequestError(Exception):
    """One request cannot be served. It concerns that request and nothing else."""

    def __init__(self, message: str, status: Status = Status.INVALID_ARG) -> None:
        super().__init__(message)
        self.status = status

    @classmethod
    def busy(cls, cause: str) -> "RequestError":
        """A refusal for want of room. Triton has no status that tells it from a server that is down."""
        return cls(cause + _TRY_AGAIN, Status.UNAVAILABLE)

    @property
    def is_busy(self) -> bool:
        return self.status is Status.UNAVAILABLE and str(self).endswith(_TRY_AGAIN)

    def labelled(self) -> str:
        """The message after its status. Triton drops the code between models, and in the middle of a stream."""
        return f"{self.status}: {self}"

    @classmethod
    def from_labelled(cls, text: str, otherwise: Status = Status.INTERNAL) -> "RequestError":
        """Triton may have put words of its own in front. An error without a label is Triton's own."""
        match = re.search(f"({'|'.join(Status)}): (.*)", text, re.DOTALL)
        return cls(match[2], Status(match[1])) if match else cls(text, otherwise)


class EngineFault(Exception):
    """The engine process is gone or unusable. Its requests are not at fault and go on in the next one."""


class SetupError(Exception):
    """The server cannot start as configured. The message is one sentence for the operator."""


def quoted(text: object, limit: int = 60) -> str:
    """Somebody else's value, escaped and cut short for use in a message."""
    shown = repr(text)
    return shown if len(shown) <= limit else shown[:limit] + "..."


def suggestion(name: str, known: Iterable[str]) -> str:
    """A clause that names what a misspelt name probably meant, or nothing."""
    names = list(known)
    longer = [each for each in names if each.startswith(f"{name}_")][:3]
    matches = longer or difflib.get_close_matches(name[:100], names, n=1, cutoff=0.55)
    return f" (did you mean {' or '.join(matches)}?)" if matches else ""
