"""The time that a chat template's `strftime_now` sees, if the request gives it."""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime

from steadylm.protocol.errors import RequestError
from steadylm.system.errors import short_repr

_TIME: ContextVar[datetime | None] = ContextVar("template_time", default=None)


def parse_template_time(text: str) -> datetime:
    """A time without an offset counts as UTC, so that the server's own time zone never matters."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        problem = f"must be an ISO 8601 time such as 2026-01-31T09:30:00+01:00, not {short_repr(text)}"
        raise RequestError.invalid("template_time", problem) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


@contextlib.contextmanager
def stopped_clock(source: str, time: datetime) -> Iterator[None]:
    """While this thread is in the block, the template with this source sees `time`.

    transformers passes only plain data to a template, so `strftime_now` cannot be replaced by a variable. It is
    replaced in the compiled template instead, which transformers caches by its source.
    """
    from transformers.utils.chat_template_utils import _compile_jinja_template

    _compile_jinja_template(source).globals["strftime_now"] = _strftime_now
    token = _TIME.set(time)
    try:
        yield
    finally:
        _TIME.reset(token)


def _strftime_now(format: str) -> str:
    """What transformers' function gives on a machine with that clock and time zone. So `%z` and `%Z` are empty.

    libc would compute `%s` in this machine's time zone.
    """
    time = _TIME.get() or datetime.now()
    seconds = str(int(time.timestamp()))
    expanded = re.sub("%[%s]", lambda directive: seconds if directive[0] == "%s" else directive[0], format)
    return time.replace(tzinfo=None).strftime(expanded)
