"""The parser for each kind of request: plain text, optional tool calls, an answer in a format, and forced calls.

Each may start with reasoning. `prompt_ending` shows whether the prompt has opened or closed that already.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from steadylm.text.tool_parsers.base import (
    ArgumentsDelta,
    ContentDelta,
    OutputParser,
    ParserEvent,
    ScanStep,
    ToolCallStart,
)
from steadylm.text.tool_parsers.formats import REASONING_PARSERS, TOOL_PARSERS
from steadylm.text.tool_parsers.output_scanner import OutputScanner
from steadylm.text.tool_parsers.syntax import CallSyntax, JsonCalls, ReasoningFormat
from steadylm.text.tool_parsers.turn import MAX_LINE_BREAKS, ReasoningState

_FORCED_CALLS = CallSyntax((), JsonCalls(in_array=True))
_LINE_BREAKS = re.compile("\n+")


def create_tool_parser(
    tool_format: str,
    tools: Mapping[str, Any] | Collection[str],
    reasoning_format: str | None = None,
    prompt_ending: str = "",
) -> OutputParser:
    """For free text. Anything that is not reasoning or a call to one of `tools` is content.

    `tools` are names, or map each name to the schema of its parameters.
    """
    reasoning = _reasoning(reasoning_format)
    if not tools and not reasoning:
        return create_plain_parser()
    return OutputScanner(
        TOOL_PARSERS[tool_format].syntaxes if tools else (),
        tools if isinstance(tools, Mapping) else dict.fromkeys(tools),
        reasoning,
        thinking=ReasoningState.after(prompt_ending, reasoning) is ReasoningState.OPEN,
    )


def create_answer_parser(
    tool_format: str, tools: Mapping[str, Any], reasoning_format: str | None = None, prompt_ending: str = ""
) -> OutputParser:
    """For either an answer in a format, or nothing but calls. The answer stays whole, whatever markers it spells."""
    if not tools and not reasoning_format:
        return create_plain_parser()
    return _AnswerScanner(TOOL_PARSERS[tool_format].syntaxes if tools else (), tools, reasoning_format, prompt_ending)


def create_forced_parser(
    name: str | None, reasoning_format: str | None = None, prompt_ending: str = ""
) -> OutputParser:
    """For an answer that follows `build_tool_choice_schema` with the same `name`."""
    if name is None:
        return _RequiredCallScanner([_FORCED_CALLS], None, reasoning_format, prompt_ending)
    return _NamedCallScanner(name, reasoning_format, prompt_ending)


def create_plain_parser() -> OutputParser:
    return _PlainParser()


def _reasoning(reasoning_format: str | None) -> ReasoningFormat | None:
    return REASONING_PARSERS[reasoning_format] if reasoning_format else None


class _PlainParser:
    def feed(self, text: str) -> list[ParserEvent]:
        return [ContentDelta(text)] if text else []

    def finish(self) -> list[ParserEvent]:
        return []


class _AnswerScanner(OutputScanner):
    """Reads what `structured_output/turn_grammar.py` allows for a turn that has an `answer`."""

    def __init__(
        self,
        syntaxes: Sequence[CallSyntax],
        schemas: Mapping[str, Any] | None,
        reasoning_format: str | None,
        prompt_ending: str,
    ) -> None:
        state = ReasoningState.after(prompt_ending, reasoning := _reasoning(reasoning_format))
        super().__init__(
            syntaxes, schemas, None if state is ReasoningState.CLOSED else reasoning, state is ReasoningState.OPEN
        )

    def _read(self) -> ScanStep[None]:
        if self._syntaxes and not self._thinking:
            yield from self._drop_line_breaks()
        if reasoning := self._reasoning:
            begin = yield from self._lookahead(reasoning.begin, f"\n{reasoning.begin}")
            if self._consume(len(begin)) or self._thinking:
                yield from self._read_reasoning(reasoning)
            while markup := (yield from self._lookahead(*reasoning.answer_markup)):
                self._consume(len(markup))
                self._release()
        yield from self._read_answer()

    def _drop_line_breaks(self) -> ScanStep[None]:
        yield from self._consume_while(_LINE_BREAKS, limit=MAX_LINE_BREAKS)
        self._release()

    def _read_answer(self) -> ScanStep[None]:
        while self._openers:
            yield from self._skip_space()
            if not ((yield from self._lookahead(*self._openers)) and (yield from self._read_calls())):
                break
        self._emit_content()
        yield from self._read_rest(self._emit_content)

    def _read_rest(self, emit_held: Callable[[], None]) -> ScanStep[None]:
        """Emit the rest of the output. Markup such as `<|END_RESPONSE|>` is dropped only if nothing follows it."""
        markup = self._reasoning.answer_markup if self._reasoning else ()
        while (yield from self._peek()):
            emit_held()
            yield from self._consume_until(markup, lambda _: emit_held())
            self._consume(len((yield from self._lookahead(*markup))))


class _RequiredCallScanner(_AnswerScanner):
    def _markers_that_end(self, reasoning: ReasoningFormat) -> tuple[str, ...]:
        return (reasoning.end,)  # these calls have no marker of their own

    def _emit_content(self, _latest_piece: str = "") -> None:
        """The schema allows no content, so the held text can only be the start of a truncated call."""
        self._release()


class _NamedCallScanner(_AnswerScanner):
    def __init__(self, name: str, reasoning_format: str | None, prompt_ending: str) -> None:
        super().__init__((), None, reasoning_format, prompt_ending)
        self._name = name

    def _read_answer(self) -> ScanStep[None]:
        if (yield from self._peek()):
            self._events.append(ToolCallStart(self._name))
            yield from self._read_rest(lambda: self._events.append(ArgumentsDelta(self._release())))
