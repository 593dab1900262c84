"""Turns arguments that a model writes as tags or as literals into JSON, while they stream.

Arguments that are cut short or malformed stay unclosed, so that a client cannot take them for the whole.
"""

import json
import re
import sys
from collections.abc import Iterable
from typing import Any

from steadylm.text.tool_parsers.base import ArgumentsDelta, JsonScanner, ScanStep, Sink, none_of
from steadylm.text.tool_parsers.formats import PYTHON_ARGUMENTS, to_json
from steadylm.text.tool_parsers.schema_types import argument_types, json_type
from steadylm.text.tool_parsers.syntax import LiteralArguments, TaggedArguments

MAX_WORD_LENGTH = 256
"""The most characters in a tool's name, a call's id or a tagged argument's key."""

_CONSTANTS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_FLOAT = re.compile(r"-?([0-9]{1,20}\.|\.[0-9]{1,20})")
_BARE_WORD = none_of(",:=()[]{}\"'<")
_FIRST_KEY = re.compile(r"[\w$@. -]+")
_HEX_DIGITS = re.compile("[0-9a-fA-F]+")
_HEX_ESCAPE_LENGTHS = {"x": 2, "u": 4, "U": 8}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "\n": ""}


class ArgumentScanner(JsonScanner):
    """Each `_consume` method gives its sink the JSON, piece by piece."""

    def _consume_tagged(
        self, tags: TaggedArguments, closers: tuple[str, ...], schema: Any, sink: Sink
    ) -> ScanStep[None]:
        """Consume a call's arguments, up to one of its `closers`. `schema` is the tool's."""
        sink("{")
        comma = ""
        value_begins = [marker.strip() for marker in (tags.string_begin, tags.value_begin) if marker]
        while (yield from self._accept(tags.key_begin)):
            key = yield from self._consume_word(none_of(f"\n{tags.key_end[0]}"), MAX_WORD_LENGTH)
            if not (yield from self._accept(tags.key_end)):
                return
            begin = (yield from self._accept(*value_begins)) if value_begins else ""
            if value_begins and not begin:
                return
            sink(f"{comma}{to_json(key := key.rstrip())}: ")
            comma = ", "
            if tags.string_begin:
                types = frozenset(["string"] if begin == tags.string_begin.strip() else ["object"])
            else:
                types = argument_types(schema, key)
            if not (yield from self._consume_typed_value(tags, closers, types, sink)):
                return
        if (yield from self._lookahead(*closers)):
            sink("}")

    def _consume_typed_value(
        self, tags: TaggedArguments, closers: tuple[str, ...], types: frozenset[str], sink: Sink
    ) -> ScanStep[bool]:
        """A string streams. Any other value is held until it ends. Return False if the output ends first."""
        if types == {"string"}:
            sink('"')
            if ended := (yield from self._consume_tagged_text(tags, closers, lambda piece: sink(_escaped(piece)))):
                sink('"')
        else:
            pieces: list[str] = []
            if ended := (yield from self._consume_tagged_text(tags, closers, pieces.append)):
                sink(_typed_json("".join(pieces), types))
        return ended

    def _consume_tagged_text(self, tags: TaggedArguments, closers: tuple[str, ...], sink: Sink) -> ScanStep[bool]:
        """Nothing is escaped, so a closing tag counts only if the next argument or the call's end follows it."""
        value_end = tags.value_end.strip()
        ends = (tags.padding + value_end, value_end, *tags.unclosed_ends)
        self._consume(len((yield from self._lookahead(tags.padding))))
        while True:
            yield from self._consume_until(ends, sink)
            end = yield from self._lookahead(*ends)
            if not end or end in tags.unclosed_ends:
                return bool(end)
            mark = self._mark()
            self._consume(len(end))
            yield from self._skip_space()
            if (yield from self._lookahead(tags.key_begin, *closers)) or not (yield from self._peek()):
                return True
            self._rewind(mark)
            sink(self._consume(len(end)))

    def _literals_follow(self, syntax: LiteralArguments) -> ScanStep[bool]:
        """Whether a keyword argument comes next, or the end of the arguments. The cursor stays."""
        mark = self._mark()
        if (yield from self._consume_word(_FIRST_KEY, MAX_WORD_LENGTH)):
            found = yield from self._accept(syntax.assign)
        else:
            found = yield from self._accept(syntax.close, *(() if syntax.is_python else syntax.quotes))
        self._rewind(mark)
        return bool(found)

    def _consume_literals(self, syntax: LiteralArguments, sink: Sink) -> ScanStep[None]:
        """Consume arguments after their opening bracket, through the closing one. Tuples become arrays."""
        sink("{")
        depth, comma = 1, ""  # a comma waits for the next item, because JSON allows none before a bracket
        while depth:
            yield from self._skip_space()
            character = yield from self._peek()
            if not character or (yield from self._lookahead(*self._markers)):
                return
            if character == ",":
                self._consume(1)
                comma = ", "
                continue
            if character in ")]}":
                depth -= 1
                sink("}" if self._consume(1) == "}" or not depth else "]")
            elif character in "([{":
                depth += 1
                sink(comma + self._consume(1).replace("(", "["))
            elif character in ":=":
                self._consume(1)
                sink(": ")
            elif quote := (yield from self._accept(*syntax.quotes)):
                sink(comma + '"')
                yield from self._consume_quoted(quote, syntax.is_python, sink)
            else:
                word = (yield from self._consume_word(_BARE_WORD)).rstrip() or self._consume(1)
                is_key = yield from self._lookahead(":", "=")
                sink(comma + (to_json(word) if is_key else _word_as_json(word)))
            comma = ""

    def _consume_quoted(self, quote: str, has_escapes: bool, sink: Sink) -> ScanStep[None]:
        """Consume a string after its opening quote, through the closing one."""
        stops = (quote, "\\") if has_escapes else (quote,)
        while True:
            yield from self._consume_until(stops, lambda piece: sink(_escaped(piece)))
            if not (stop := self._consume(len((yield from self._lookahead(*stops))))):
                return
            if stop == quote:
                sink('"')
                return
            sink((yield from self._read_python_escape()))

    def _read_python_escape(self) -> ScanStep[str]:
        """Return what follows a backslash, as JSON. As in Python, an unknown escape keeps its backslash."""
        yield from self._peek()
        letter = self._consume(1)
        if letter in _ESCAPES:
            return _escaped(_ESCAPES[letter])
        pieces: list[str] = []
        length = _HEX_ESCAPE_LENGTHS.get(letter, 0)
        yield from self._consume_while(_HEX_DIGITS, pieces.append, length)
        digits = "".join(pieces)
        if digits and len(digits) == length and int(digits, 16) <= sys.maxunicode:
            return json.dumps(chr(int(digits, 16)))[1:-1]  # stays an escape, since it may be half a surrogate pair
        return _escaped(f"\\{letter}{digits}")


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]


def _word_as_json(word: str) -> str:
    if _JSON_NUMBER.fullmatch(word):
        return word
    return _CONSTANTS.get(word) or to_json(float(word) if _PYTHON_FLOAT.fullmatch(word) else word)


def _typed_json(text: str, types: frozenset[str]) -> str:
    """The JSON for a tagged value. It is a string unless it reads as another value, which `types` must not rule out."""
    candidates: Iterable[str] = [stripped := text.strip()]
    if types and (stripped in _CONSTANTS or stripped.startswith(("[", "{", "("))):
        candidates = (convert(stripped) for convert in (str, _python_as_json))  # some templates print Python's repr
    for candidate in candidates:
        found = _type_of_json(candidate)
        if found not in (None, "string") and (found in types or "string" not in types):
            return candidate
    return to_json(text)


def _type_of_json(text: str) -> str | None:
    """None if the text is not JSON. Integers are not converted, because Python limits their length."""
    try:
        return json_type(json.loads(text, parse_int=len, parse_constant=int))  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None


class _PythonValueScanner(ArgumentScanner):
    def _read(self) -> ScanStep[None]:
        pieces: list[str] = []
        yield from self._consume_literals(PYTHON_ARGUMENTS, pieces.append)
        if not (yield from self._peek()) and pieces[-1] == "}":
            self._events.append(ArgumentsDelta("".join(pieces[1:-1])))


def _python_as_json(text: str) -> str:
    """Read the text as the only argument of a call. Return "" if it is more or less than that."""
    scanner = _PythonValueScanner()
    events = scanner.feed(text + PYTHON_ARGUMENTS.close) + scanner.finish()
    return "".join(event.text for event in events if isinstance(event, ArgumentsDelta))
