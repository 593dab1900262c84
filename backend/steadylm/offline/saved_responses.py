"""Finds the receipts in a file that a user has saved, each with the response around it.

The file is any series of JSON values: one, several on their own lines, a list, or the `data:` lines of a stream.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadylm.gateway.receipts.format import RECEIPT_OBJECT
from steadylm.gateway.request_body import JsonObject
from steadylm.offline.shown_answers import ANSWER_KEYS
from steadylm.system.errors import SetupError, short_repr
from steadylm.system.text import decode_text

MAX_FILE_BYTES = 2**30
# White space, the byte order marks of joined files, and all that a stream of events has besides its JSON.
_BETWEEN_VALUES = re.compile(r"(?:[\s\ufeff\x1a\0]+|(?:event|id|retry)?:.*|data:|\[DONE\])*")


@dataclass(frozen=True)
class SavedResponse:
    label: str
    """Where it is in the file, such as `line 3`."""
    receipt: Any
    """The parsed JSON, which is not yet validated. None if the response has none."""
    documents: list[JsonObject]
    """The whole response, or the events of a stream. A bare receipt has none."""
    why_no_receipt: str = "it has no receipt; ask for one with return_receipt, and not through a stream() helper"


class ReceiptFile:
    """Iterating over it parses it anew, so that a large file is never held as objects."""

    def __init__(self, path: Path) -> None:
        self.name = "stdin" if str(path) == "-" else str(path)
        try:
            with open(sys.stdin.fileno(), "rb", closefd=False) if str(path) == "-" else path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise SetupError(f"{self.name} cannot be read: {error.strerror}.") from None
        if len(data) > MAX_FILE_BYTES:
            raise SetupError(f"{self.name} is over the limit of {MAX_FILE_BYTES:,} bytes; split it.")
        if data.startswith(b"\x1f\x8b"):
            raise SetupError(f"{self.name} is compressed; unpack it, or pipe `zcat` into `steadylm verify -`.")
        try:
            self._text = decode_text(data)
        except UnicodeError as error:
            raise SetupError(f"{self.name} is neither UTF-8 nor UTF-16: {error}.") from None

    def __iter__(self) -> Iterator[SavedResponse]:
        """Raises SetupError where the file stops being JSON."""
        pending: list[JsonObject] = []  # the events so far of a response whose receipt has yet to come
        pending_label = ""
        for label, value in self._values():
            if pending and not _continues(pending[0], value):
                yield SavedResponse(pending_label, None, pending)
                pending = []
            if not isinstance(value, dict):
                yield SavedResponse(label, None, [], "it is not a JSON object")
            elif value.get("object") == RECEIPT_OBJECT:
                yield SavedResponse(label, value, [])
            elif _is_batch_line(value):
                yield _batch_line(f"{label}, {short_repr(value['custom_id'])}", value)
            elif isinstance(error := value.get("error"), dict) and "receipt" not in value:
                yield SavedResponse(label, None, [], f"it is the error {short_repr(error.get('message'), 300)}")
            elif value != {"type": "message_stop"}:  # Anthropic's last event follows the one with the receipt
                pending_label = pending_label if pending else label
                pending.append(value)
                if (receipt := _receipt_in(value)) is not None:
                    yield SavedResponse(pending_label, receipt, pending)
                    pending = []
        if pending:
            yield SavedResponse(pending_label, None, pending)

    def _values(self) -> Iterator[tuple[str, Any]]:
        text, decoder = self._text, json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
        line, counted, start = 1, 0, _skip(self._text, 0)
        while start < len(text):
            line, counted = line + text.count("\n", counted, start), start
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                place = f"line {error.lineno}, column {error.colno}"
                raise SetupError(f"{self.name} is not valid JSON at {place}: {error.msg}.") from None
            except (ValueError, RecursionError) as error:
                raise SetupError(f"The JSON that begins at line {line} of {self.name} is refused: {error}.") from None
            if isinstance(value, list):
                yield from ((f"item {number} of the list at line {line}", each) for number, each in enumerate(value, 1))
            else:
                yield f"line {line}", value
            start = _skip(text, end)


def _skip(text: str, start: int) -> int:
    match = _BETWEEN_VALUES.match(text, start)
    assert match
    return match.end()


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
    """Refuses a repeated key, because a person would read its first value, and only its last would be checked."""
    if len(value := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {short_repr(key)} twice")
    return value


def _continues(first: JsonObject, value: Any) -> bool:
    """Whether `value` is a further event of the stream that began with `first`."""
    if not isinstance(value, dict) or value.get("object") == RECEIPT_OBJECT or "custom_id" in value:
        return False
    if first.get("type") in ("message_start", "response.created"):
        return value.get("type") not in (None, first["type"], "message")
    return "choices" in first and first.get("object") != "chat.completion" and value.get("id") == first.get("id")


def _receipt_in(document: JsonObject) -> Any:
    response = document.get("response")  # an event of the Responses API holds the response
    return (response if isinstance(response, dict) else document).get("receipt")


def _is_batch_line(value: JsonObject) -> bool:
    """A batch's line has its answer in `response` alone."""
    return "custom_id" in value and not any(key in value for key in ANSWER_KEYS if key != "response")


def _batch_line(label: str, line: JsonObject) -> SavedResponse:
    response = line.get("response")
    if line.get("error") or not (isinstance(response, dict) and isinstance(body := response.get("body"), dict)):
        return SavedResponse(label, None, [], "its request failed, so it has no receipt")
    return SavedResponse(label, body.get("receipt"), [body])
