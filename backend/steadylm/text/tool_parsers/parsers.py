"""The parser for each kind of request: plain text, optional tool calls, forced tool calls, and reasoning."""

from collections.abc import Collection, Mapping
from typing import Any

from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, OutputParser, ParserEvent, ToolCallStart
from steadylm.text.tool_parsers.formats import REASONING_PARSERS, TOOL_PARSERS
from steadylm.text.tool_parsers.output_scanner import OutputScanner
from steadylm.text.tool_parsers.syntax import CallSyntax, JsonCalls

_FORCED_CALLS = CallSyntax((), JsonCalls(in_array=True))


def create_tool_parser(
    tool_format: str,
    tools: Mapping[str, Any] | Collection[str],
    reasoning_format: str | None = None,
    prompt_ending: str = "",
) -> OutputParser:
    """For output that no grammar constrains. Anything that is not reasoning or a call to one of `tools` is content.

    `tools` are names, or map each name to the schema of its parameters. `prompt_ending` shows whether the prompt has
    already opened the reasoning.
    """
    reasoning = REASONING_PARSERS[reasoning_format] if reasoning_format else None
    if not tools and not reasoning:
        return create_plain_parser()
    return OutputScanner(
        TOOL_PARSERS[tool_format].syntaxes if tools else (),
        tools if isinstance(tools, Mapping) else dict.fromkeys(tools),
        reasoning,
        thinking=reasoning is not None and prompt_ending.rstrip().endswith(reasoning.begin),
    )


def create_plain_parser() -> OutputParser:
    return _PlainParser()


def create_forced_parser(name: str | None) -> OutputParser:
    """For output that follows `build_tool_choice_schema` with the same `name`."""
    return _RequiredToolParser([_FORCED_CALLS], schemas=None) if name is None else _NamedToolParser(name)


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


class _RequiredToolParser(OutputScanner):
    def _emit_content(self, _latest_piece: str = "") -> None:
        """The schema allows no content, so the held text can only be the start of a truncated call."""
        self._release()
