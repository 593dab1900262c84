"""What a model's output is made of, in the order it arrives."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """The next piece of the latest call's JSON arguments."""

    text: str


Event = Content | Reasoning | CallStart | Arguments


class Parser(Protocol):
    """Reads one output. However the text is cut into pieces, the events join to the same, and none is empty."""

    def feed(self, text: str) -> list[Event]: ...

    def finish(self) -> list[Event]:
        """What was held back. Nothing may be fed after this."""


def joined(events: Iterable[Event]) -> list[Event]:
    """The same events, with each run of one kind of text as a single event, and without empty ones."""
    result: list[Event] = []
    for kind, run in groupby((event for event in events if isinstance(event, CallStart) or event.text), type):
        if kind is CallStart:
            result += run
        else:
            result.append(kind("".join(event.text for event in run if not isinstance(event, CallStart))))
    return result
