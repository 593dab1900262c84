"""Renders a made-up call and made-up thoughts through a chat template, and reads them back."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from steadylm.text.tool_parsers.base import (
    ArgumentsDelta,
    ContentDelta,
    ParserEvent,
    ReasoningDelta,
    ToolCallStart,
    merge_events,
)
from steadylm.text.tool_parsers.formats import REASONING_PARSERS
from steadylm.text.tool_parsers.output_scanner import OutputScanner
from steadylm.text.tool_parsers.syntax import CallSyntax, ReasoningFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_QUESTION, _THOUGHT, _ANSWER = "ProbeQuestion", "ProbeThought", "ProbeAnswer"
_NAME, _VALUE = "probe_tool", "ProbeValue"
_ARGUMENTS = {"count": 3, "hours": [6, 18], "place": _VALUE}
_SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A count."},
        "hours": {"type": "array", "items": {"type": "integer"}, "description": "Some hours."},
        "place": {"type": "string", "description": "A place."},
    },
    "required": list(_ARGUMENTS),
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _SCHEMA}}]


def _call_message(arguments: Any, content: str | None = "") -> dict[str, Any]:
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    return {"content": content, "tool_calls": [call]}


# Templates differ in the shape that they want. Some show thoughts only before a call.
_CALL_MESSAGES = [
    _call_message(form, content) for form in (_ARGUMENTS, json.dumps(_ARGUMENTS)) for content in ("", None)
]
_THOUGHT_FIELDS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
_THOUGHT_MESSAGES: list[dict[str, Any]] = [
    {"content": _ANSWER, **_THOUGHT_FIELDS},
    _call_message(_ARGUMENTS) | _THOUGHT_FIELDS,
    {"content": [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]},
]


class TemplateProbe:
    """What a chat template writes after a user's question."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast") -> None:
        self._tokenizer = tokenizer
        self._prompt = self._render(None)
        self._before_answer, _, self.after_answer = self._render({"content": _ANSWER}).partition(_ANSWER)
        self.calls = [text for text in map(self._render, _CALL_MESSAGES) if _NAME in text and _VALUE in text]
        """The turn with the call, for each shape of message that the template writes."""
        # A template that expects a string prints a list of parts as it is, with the thought in quotes.
        self.thoughts = [
            text
            for text in map(self._render, _THOUGHT_MESSAGES)
            if _THOUGHT in text and f"'{_THOUGHT}'" not in text and f'"{_THOUGHT}"' not in text
        ]

    def _render(self, answer: dict[str, Any] | None) -> str:
        """Without an `answer`, the generation prompt. Empty if the template refuses, or if there is none."""
        messages = [{"role": "user", "content": _QUESTION}, *([{"role": "assistant"} | answer] if answer else [])]
        tools: list[Any] = _TOOLS
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=answer is None, tokenize=False
            )
        except Exception:  # a template is a program, and can raise anything
            return ""
        return str(text).partition(_QUESTION)[2]

    def generated(self, turn: str) -> str:
        """The part of a turn that the model writes, which is what follows the generation prompt."""
        for index, (written, prompted) in enumerate(zip(turn, self._prompt, strict=False)):
            if written != prompted:
                return turn[index:]
        return turn[len(self._prompt) :]

    def call_opening(self) -> str:
        """What the model writes before the tool's name."""
        return self.generated(self.calls[0]).partition(_NAME)[0] if self.calls else ""

    def read_call(self, syntaxes: Sequence[CallSyntax]) -> tuple[str, str] | None:
        """The content that a parser leaves before and after the call. None if it does not read the call."""
        for turn in self.calls:
            events = _parse(OutputScanner(syntaxes, {_NAME: _SCHEMA}), turn)
            match [event for event in events if not isinstance(event, ContentDelta)]:
                case [ToolCallStart() as start, ArgumentsDelta(arguments)] if _is_probe(arguments):
                    index = events.index(start)
                    return _text(events[:index], ContentDelta), _text(events[index:], ContentDelta)
        return None

    def is_turn_header(self, text: str) -> bool:
        """Whether the template writes the text before any answer, and not only before a call."""
        return any(_bare(header).startswith(_bare(text)) for header in (self._prompt, self._before_answer))

    def reads_thoughts(self, reasoning: ReasoningFormat) -> bool:
        for turn in self.thoughts:
            before, _, after = turn.partition(_THOUGHT)
            if before.rstrip().endswith(reasoning.begin) or self._prompt.rstrip().endswith(reasoning.begin):
                events = _parse(OutputScanner((), {}, reasoning, thinking=True), _THOUGHT + after)
                if _text(events, ReasoningDelta).strip() == _THOUGHT:
                    return True
        return False


def _parse(scanner: OutputScanner, text: str) -> list[ParserEvent]:
    return merge_events(scanner.feed(text) + scanner.finish())


def _text(events: list[ParserEvent], kind: type[ContentDelta | ReasoningDelta]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


def _is_probe(arguments: str) -> bool:
    try:
        return bool(json.loads(arguments) == _ARGUMENTS)
    except ValueError:
        return False


def _bare(text: str) -> str:
    """The text without white space and empty reasoning, which templates write before some turns only."""
    for reasoning in REASONING_PARSERS.values():
        text = text.replace(reasoning.begin, "").replace(reasoning.end, "")
    return "".join(text.split())
