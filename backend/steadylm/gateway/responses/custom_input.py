"""Reads a custom tool's free-form input out of the JSON arguments that the model writes for it, as they stream."""

import json
import re

import pydantic_core

from steadylm.gateway.responses.tools import CUSTOM_INPUT

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_PLAIN = re.compile(r'[^"\\]+')
_ESCAPE = re.compile(
    r'\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4})|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})'
)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


class CustomInputReader:
    """However the arguments are split, the pieces that `feed` and `finish` return join to the same text.

    Arguments that begin as `{"input": "` are decoded as they come. Any others are held until the end.
    """

    def __init__(self) -> None:
        self._held = ""
        self._has_opened = self._has_closed = False

    def feed(self, text: str) -> str:
        if self._has_closed:
            return ""
        self._held += text
        if not self._has_opened and (opening := _OPENING.match(self._held)):
            self._has_opened, self._held = True, self._held[opening.end() :]
        return self._decode(is_last=False) if self._has_opened else ""

    def finish(self) -> str:
        return self._decode(is_last=True) if self._has_opened else _input_of(self._held)

    def _decode(self, is_last: bool) -> str:
        pieces, text, position = [], self._held, 0
        while position < len(text) and not self._has_closed:
            if match := _PLAIN.match(text, position):
                pieces.append(match[0])
            elif match := _ESCAPE.match(text, position):
                pieces.append(json.loads(f'"{match[0]}"'))
            elif text[position] == '"':
                self._has_closed = True
            elif is_last or len(text) - position >= _LONGEST_ESCAPE:
                pieces.append("\\")  # it begins no valid escape, so it stands for itself
            else:
                break
            position = match.end() if match else position + 1
        self._held = text[position:]
        return "".join(pieces)


def _input_of(arguments: str) -> str:
    """A model may give the parameter another name. If there is no one string to take, the tool gets what it wrote."""
    try:
        value = pydantic_core.from_json(arguments)
    except ValueError:
        return arguments
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else value.get(CUSTOM_INPUT)
    return value if isinstance(value, str) else arguments
