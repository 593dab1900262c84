"""One parser for each thing that a request can ask of the output. A parser reads one output."""

import re
from collections.abc import Collection

from steadylm.text.tools.calls import CallScanner
from steadylm.text.tools.events import Arguments, CallStart, Content, Event, Parser, Reasoning
from steadylm.text.tools.formats import FORMATS
from steadylm.text.tools.scanner import Scanner, Waiting

THINK, END_THINK = "<think>", "</think>"
_NEWLINES = re.compile(r"[\r\n]+")


def plain_parser() -> Parser:
    return _Plain()


def tool_parser(tool_format: str, names: Collection[str]) -> Parser:
    """For free output, with its special tokens as text. Whatever is not a call to one of `names` is content."""
    return FORMATS[tool_format](frozenset(names))


def forced_parser(name: str | None) -> Parser:
    """For output that was made under `forced_schema` with the same `name`."""
    return _ForcedArray(names=None) if name is None else _ForcedArguments(name)


def reasoning_parser(inner: Parser, thinking: bool) -> Parser:
    """Thoughts at the start are reasoning, and the rest is `inner`'s. `thinking`: the prompt has opened the tag."""
    return _Thoughts(inner, thinking)


def prompt_is_thinking(prompt_ending: str) -> bool:
    return prompt_ending.rstrip().endswith(THINK)


class _Plain:
    def feed(self, text: str) -> list[Event]:
        return [Content(text)] if text else []

    def finish(self) -> list[Event]:
        return []


class _ForcedArguments:
    def __init__(self, name: str) -> None:
        self._unsent: list[Event] = [CallStart(name)]

    def feed(self, text: str) -> list[Event]:
        if not text:
            return []
        events, self._unsent = self._unsent, []
        return [*events, Arguments(text)]

    def finish(self) -> list[Event]:
        return []


class _ForcedArray(CallScanner):
    _openers = ("[",)

    def _calls(self) -> Waiting[bool]:
        return (yield from self._json_calls())

    def _show(self, _latest_piece: str = "") -> None:
        """The schema allows no content, so this can only be the first words of a call that was cut short."""
        self._release()


class _Thoughts(Scanner):
    def __init__(self, inner: Parser, thinking: bool) -> None:
        super().__init__()
        self._inner, self._thinking = inner, thinking

    def _read(self) -> Waiting[None]:
        if (yield from self._accept(THINK)) or self._thinking:
            yield from self._space()
            self._release()
            yield from self._until((END_THINK,), lambda _: self._events.append(Reasoning(self._release())))
            yield from self._accept(END_THINK)
            yield from self._run(_NEWLINES)
            self._release()
        self._pass_on()
        yield from self._until((), self._pass_on)
        self._events += self._inner.finish()

    def _pass_on(self, _latest_piece: str = "") -> None:
        self._events += self._inner.feed(self._release())
