"""Server errors, and helpers for error messages. These and `RequestError` share no base class, on purpose."""

import difflib
from collections.abc import Iterable


class EngineFault(Exception):
    """The engine process is gone or unusable. Its requests are not at fault, and resume in the next engine."""

    def __init__(self, cause: str, is_permanent: bool = False) -> None:
        super().__init__(cause)
        self.is_permanent = is_permanent
        """Whether another engine would fail in the same way, as when the weights have changed on disk."""


class SetupError(Exception):
    """The server cannot start as configured. The message is one sentence for the operator."""


def short_repr(value: object, limit: int = 60) -> str:
    """Escape and truncate an untrusted value for use in a message."""
    shown = repr(value)
    return shown if len(shown) <= limit else shown[:limit] + "..."


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " (did you mean X?)" for a misspelled name, or "" if no known name is close."""
    names = list(known)
    longer = [each for each in names if each.startswith(f"{name}_")][:3]
    matches = longer or difflib.get_close_matches(name[:100], names, n=1, cutoff=0.55)
    return f" (did you mean {' or '.join(matches)}?)" if matches else ""
