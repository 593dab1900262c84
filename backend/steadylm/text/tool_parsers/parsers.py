"""The parser for each kind of request: plain text, optional tool calls, forced tool calls, and reasoning."""

import re
from collections.abc import Collection

from steadylm.text.tool_parsers.base import (
    ArgumentsDelta,
    ContentDelta,
    OutputParser,
    ParserEvent,
    ReasoningDelta,
    Scanner,
    ScanStep,
    ToolCallStart,
)
from steadylm.text.tool_parsers.formats import TOOL_PARSERS, CallScanner

THINK, END_THINK = "<think>", "</think>"
_NEWLINES = re.compile(r"[\r\n]+")


def create_plain_parser() -> OutputParser:
    return _PlainParser()


def create_tool_parser(tool_format: str, names: Collection[str]) -> OutputParser:
    """For `tool_choice="auto"`. Anything that is not a call to one of `names` is content."""
    return TOOL_PARSERS[tool_format](frozenset(names))


def create_forced_parser(name: str | None) -> OutputParser:
    """For output that follows `build_tool_choice_schema` with the same `name`."""
    return _RequiredToolParser(names=None) if name is None else _NamedToolParser(name)


def create_reasoning_parser(inner: OutputParser, thinking: bool) -> OutputParser:
    """Split off leading reasoning, and give the rest to `inner`. `thinking` means that the prompt opened the tag."""
    return _ReasoningParser(inner, thinking)


def prompt_opens_reasoning(prompt_ending: str) -> bool:
    return prompt_ending.rstrip().endswith(THINK)


class _PlainParser:
    def feed(self, text: str) -> list[ParserEvent]:
        return [ContentDelta(text)] if text else []

    def finish(self) -> list[ParserEvent]:
        return []


class _NamedToolParser:
    def __init__(self, name: str) -> None:
        self._unsent: list[ParserEvent] = [ToolCallStart(name)]

    def feed(self, text: str) -> list[ParserEvent]:
        if not text:
            return []
        events, self._unsent = self._unsent, []
        return [*events, ArgumentsDelta(text)]

    def finish(self) -> list[ParserEvent]:
        return []


class _RequiredToolParser(CallScanner):
    _openers = ("[",)

    def _read_calls(self) -> ScanStep[bool]:
        return (yield from self._read_json_calls())

    def _emit_content(self, _latest_piece: str = "") -> None:
        """The schema allows no content, so the held text can only be the start of a truncated call."""
        self._release()


class _ReasoningParser(Scanner):
    def __init__(self, inner: OutputParser, thinking: bool) -> None:
        super().__init__()
        self._inner, self._thinking = inner, thinking

    def _read(self) -> ScanStep[None]:
        if (yield from self._accept(THINK)) or self._thinking:
            yield from self._skip_space()
            self._release()
            yield from self._take_until((END_THINK,), lambda _: self._events.append(ReasoningDelta(self._release())))
            yield from self._accept(END_THINK)
            yield from self._take_while(_NEWLINES)
            self._release()
        self._feed_inner()
        yield from self._take_until((), self._feed_inner)
        self._events += self._inner.finish()

    def _feed_inner(self, _latest_piece: str = "") -> None:
        self._events += self._inner.feed(self._release())


def detect_reasoning(chat_template: str) -> bool:
    return THINK in chat_template or END_THINK in chat_template
