"""Reading text that is still arriving, in code that reads as if it were all there."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import TypeVar

from steadylm.text.tools.events import Event, joined

T = TypeVar("T")
Waiting = Generator[None, None, T]
"""A step that yields when it needs more text. Call it with `yield from`."""

Sink = Callable[[str], object]

_SPACE = re.compile(r"\s+")


def discard(text: str) -> None:
    """The sink for text that is only to be got past."""


class Scanner(ABC):
    """A parser whose state is the place where `_read` is waiting.

    The cursor never moves back, and looks ahead by one marker at most, so time is linear in the text. Decisions wait
    for the characters that they depend on, so the cuts between pieces cannot change them.
    """

    def __init__(self) -> None:
        self._text, self._cursor, self._ended = "", 0, False
        self._held: list[str] = []  # behind the cursor, and not yet known to be either text or markup
        self._events: list[Event] = []
        self._reading = self._read()

    @abstractmethod
    def _read(self) -> Waiting[None]:
        """Read the whole output into `_events`."""

    def feed(self, text: str) -> list[Event]:
        self._text, self._cursor = self._text[self._cursor :] + text, 0
        next(self._reading, None)
        events, self._events = self._events, []
        return joined(events)

    def finish(self) -> list[Event]:
        self._ended = True
        return self.feed("")

    def _take(self, length: int) -> str:
        text = self._text[self._cursor : self._cursor + length]
        self._cursor += len(text)
        self._held.append(text)
        return text

    def _release(self) -> str:
        """The held text, which is then held no longer."""
        text, self._held = "".join(self._held), []
        return text

    def _peek(self) -> Waiting[str]:
        """The next character, or "" at the end of the output."""
        while self._cursor == len(self._text) and not self._ended:
            yield
        return self._text[self._cursor : self._cursor + 1]

    def _sees(self, *markers: str) -> Waiting[str]:
        """The first of the markers that comes next, or ""."""
        for marker in markers:
            while marker.startswith(ahead := self._text[self._cursor : self._cursor + len(marker)]):
                if ahead == marker:
                    return marker
                if self._ended:
                    break
                yield
        return ""

    def _accept(self, *markers: str) -> Waiting[str]:
        """Take white space, and then one of the markers if it is there."""
        yield from self._space()
        return self._take(len((yield from self._sees(*markers))))

    def _space(self) -> Waiting[None]:
        yield from self._run(_SPACE)

    def _run(self, characters: re.Pattern[str], sink: Sink = discard) -> Waiting[None]:
        """Take characters for as long as they are of one class."""
        while (yield from self._peek()) and (match := characters.match(self._text, self._cursor)):
            sink(self._take(len(match[0])))

    def _word(self, characters: re.Pattern[str]) -> Waiting[str]:
        """Take white space, and then a run of characters."""
        pieces: list[str] = []
        yield from self._space()
        yield from self._run(characters, pieces.append)
        return "".join(pieces)

    def _until(self, markers: tuple[str, ...], sink: Sink) -> Waiting[None]:
        """Take everything before the next marker, or before the end."""
        ordinary = _none_of("".join(marker[0] for marker in markers))
        while True:
            yield from self._run(ordinary, sink)
            if not (yield from self._peek()) or (yield from self._sees(*markers)):
                return
            sink(self._take(1))


def _none_of(characters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(characters)}]+" if characters else "(?s).+")
