"""The events that an output parser emits, and a scanner for writing such parsers as straight-line code."""

import json
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Protocol, TypeVar


@dataclass(frozen=True, slots=True)
class ContentDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallStart:
    name: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    """The next piece of the latest call's JSON arguments."""

    text: str


ParserEvent = ContentDelta | ReasoningDelta | ToolCallStart | ArgumentsDelta


class OutputParser(Protocol):
    """Parses one output. However the text is split into chunks, the merged events are the same. None is empty."""

    def feed(self, text: str) -> list[ParserEvent]: ...

    def finish(self) -> list[ParserEvent]:
        """Return the events that were held back. Nothing may be fed after this."""


def merge_events(events: Iterable[ParserEvent]) -> list[ParserEvent]:
    """Join neighboring deltas of the same kind, and drop empty ones."""
    result: list[ParserEvent] = []
    for kind, run in groupby((event for event in events if isinstance(event, ToolCallStart) or event.text), type):
        if kind is ToolCallStart:
            result += run
        else:
            result.append(kind("".join(event.text for event in run if not isinstance(event, ToolCallStart))))
    return result


T = TypeVar("T")
ScanStep = Generator[None, None, T]
"""A generator that yields whenever it needs more text. Call it with `yield from`."""

Sink = Callable[[str], object]

_SPACE = re.compile(r"\s+")
_NO_LIMIT = sys.maxsize // 2


def discard(text: str) -> None:
    """The sink for text that is skipped."""


class Scanner(ABC):
    """A streaming parser, written as a generator that `feed` resumes with more text.

    The cursor looks ahead by at most one marker, and moves back only over a few markers and words, so the time is
    linear in the text. Text is kept only while its meaning is open. Each decision waits for the characters that it
    depends on, so chunk boundaries cannot change it.
    """

    def __init__(self) -> None:
        self._text, self._cursor, self._ended = "", 0, False
        self._held: list[str] = []  # text that has been consumed, and is not yet known to be content or markup
        self._events: list[ParserEvent] = []
        self._coroutine = self._read()

    @abstractmethod
    def _read(self) -> ScanStep[None]:
        """Read the whole output into `_events`."""

    def feed(self, text: str) -> list[ParserEvent]:
        self._text, self._cursor = self._text[self._cursor :] + text, 0
        next(self._coroutine, None)
        events, self._events = self._events, []
        return merge_events(events)

    def finish(self) -> list[ParserEvent]:
        self._ended = True
        return self.feed("")

    def _consume(self, length: int) -> str:
        text = self._text[self._cursor : self._cursor + length]
        self._cursor += len(text)
        self._held.append(text)
        return text

    def _release(self) -> str:
        """Return the held text, and stop holding it."""
        text, self._held = "".join(self._held), []
        return text

    def _mark(self) -> int:
        """A place to `_rewind` to. It is valid until the next `_release`."""
        return len(self._held)

    def _rewind(self, mark: int) -> None:
        text = "".join(self._held[mark:])
        del self._held[mark:]
        if len(text) <= self._cursor:
            self._cursor -= len(text)
        else:  # part of it came in an earlier chunk
            self._text, self._cursor = text + self._text[self._cursor :], 0

    def _peek(self) -> ScanStep[str]:
        """The next character, or "" at the end of the output."""
        while self._cursor == len(self._text) and not self._ended:
            yield
        return self._text[self._cursor : self._cursor + 1]

    def _lookahead(self, *markers: str) -> ScanStep[str]:
        """Return the first of the markers that comes next, or "". The cursor stays."""
        for marker in markers:
            while marker.startswith(ahead := self._text[self._cursor : self._cursor + len(marker)]):
                if ahead == marker:
                    return marker
                if self._ended:
                    break
                yield
        return ""

    def _accept(self, *markers: str) -> ScanStep[str]:
        """Consume white space, and then one of the markers if it is there."""
        yield from self._skip_space()
        return self._consume(len((yield from self._lookahead(*markers))))

    def _skip_space(self) -> ScanStep[None]:
        yield from self._consume_while(_SPACE)

    def _consume_while(
        self, characters: re.Pattern[str], sink: Sink = discard, limit: int = _NO_LIMIT
    ) -> ScanStep[None]:
        """Consume characters for as long as they match, but at most `limit`."""
        while limit and (yield from self._peek()):
            if not (match := characters.match(self._text, self._cursor, self._cursor + limit)):
                return
            limit -= len(match[0])
            sink(self._consume(len(match[0])))

    def _consume_word(self, characters: re.Pattern[str], limit: int = _NO_LIMIT) -> ScanStep[str]:
        """Consume white space, and then a run of characters."""
        pieces: list[str] = []
        yield from self._skip_space()
        yield from self._consume_while(characters, pieces.append, limit)
        return "".join(pieces)

    def _consume_until(self, markers: tuple[str, ...], sink: Sink) -> ScanStep[None]:
        """Consume everything before the next marker, or before the end."""
        ordinary = none_of("".join(marker[0] for marker in markers))
        while True:
            yield from self._consume_while(ordinary, sink)
            if not (yield from self._peek()) or (yield from self._lookahead(*markers)):
                return
            sink(self._consume(1))


@cache
def none_of(characters: str) -> re.Pattern[str]:
    """A run of other characters. `characters` come from the formats and never from a request, so the cache is small."""
    return re.compile(f"[^{re.escape(characters)}]+" if characters else "(?s).+")


_UNESCAPED = re.compile(r'[^"\\]+')
_SCALAR = re.compile(r"[\w.+-]+")
_HEX_DIGIT = re.compile("[0-9a-fA-F]")
# Surrogates stay escaped. Half a pair is not valid text, and in JSON arguments the escape means the same.
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4})')


class JsonScanner(Scanner):
    """Finds where a JSON value ends. It follows only strings and brackets, and does not validate the rest."""

    _markers: tuple[str, ...] = ()
    """Outside a string, one of these ends a value whose brackets were left open."""

    def _consume_value(self, sink: Sink = discard) -> ScanStep[None]:
        """Consume a value. The sink gets a string's contents, nothing for null, and any other value as written."""
        if (yield from self._accept('"')):
            yield from self._consume_string(lambda piece: sink(_unescaped(piece)))
            self._consume(1)
        elif (yield from self._lookahead("{", "[")):
            yield from self._consume_brackets(sink)
        elif (scalar := (yield from self._consume_word(_SCALAR))) != "null":
            sink(scalar)

    def _read_value(self) -> ScanStep[str]:
        pieces: list[str] = []
        yield from self._consume_value(pieces.append)
        return "".join(pieces)

    def _consume_brackets(self, sink: Sink, depth: int = 0) -> ScanStep[None]:
        """Consume an object or an array, or the rest of `depth` open ones."""
        while True:
            yield from self._consume_until((*self._markers, *'"{[]}'), sink)
            if not (yield from self._peek()) or (yield from self._lookahead(*self._markers)):
                return
            sink(character := self._consume(1))
            if character == '"':
                yield from self._consume_string(sink)
                sink(self._consume(1))
            elif not (depth := depth + (1 if character in "{[" else -1)):
                return

    def _consume_string(self, sink: Sink) -> ScanStep[None]:
        """Consume a string's contents, up to its closing quote. The sink never gets half an escape."""
        yield from self._consume_while(_UNESCAPED, sink)
        while (yield from self._lookahead("\\")):
            escape = self._consume(1)
            yield from self._peek()
            escape += self._consume(1)
            while escape.startswith("\\u") and len(escape) < 6 and _HEX_DIGIT.match((yield from self._peek())):
                escape += self._consume(1)
            sink(escape)
            yield from self._consume_while(_UNESCAPED, sink)


def _unescaped(piece: str) -> str:
    return json.loads(f'"{piece}"') if _ESCAPE.fullmatch(piece) else piece
