"""Checks whether a parser reads back the made-up call and reasoning that a chat template has written.

`text/template_probes.py` renders them. A "turn" here is all that the template writes after the user's question.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from steadylm.text.template_probes import ARGUMENTS, PARAMETERS, THOUGHT, TOOL_NAME, TemplateProbe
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


class Leftover(NamedTuple):
    """The text around a call that a parser has taken for content."""

    before: str
    after: str


def read_call(probe: TemplateProbe, syntaxes: Sequence[CallSyntax]) -> Leftover | None:
    """Parse the template's call. None if the parser does not find exactly one call, with the right arguments."""
    for turn in probe.call_turns:
        events = _parse(OutputScanner(syntaxes, {TOOL_NAME: PARAMETERS}), turn)
        match [event for event in events if not isinstance(event, ContentDelta)]:
            case [ToolCallStart() as start, ArgumentsDelta(arguments)] if _are_the_probes(arguments):
                index = events.index(start)
                return Leftover(_text(events[:index], ContentDelta), _text(events[index:], ContentDelta))
    return None


def reads_reasoning(probe: TemplateProbe, reasoning: ReasoningFormat) -> bool:
    """Whether the template puts this format's markers around reasoning. The first may end the generation prompt."""
    for turn in probe.reasoning_turns:
        before, _, after = turn.partition(THOUGHT)
        if any(text.rstrip().endswith(reasoning.begin) for text in (before, probe.generation_prompt)):
            events = _parse(OutputScanner((), {}, reasoning, thinking=True), THOUGHT + after)
            if _text(events, ReasoningDelta).strip() == THOUGHT:
                return True
    return False


def is_turn_header(probe: TemplateProbe, text: str) -> bool:
    """Whether `text` only opens the assistant's turn, as `<|im_start|>assistant` does.

    A parser may leave such a header unread, because it is part of the prompt and the model never writes it. Any other
    text before a call is markup that would end up in the answer's content.
    """
    headers = (probe.generation_prompt, probe.answer_header)
    return any(_normalized(header).startswith(_normalized(text)) for header in headers)


def generated_part(probe: TemplateProbe, turn: str) -> str:
    """The part of a turn that the model would write, which starts where the turn leaves the generation prompt."""
    prompt = probe.generation_prompt
    differences = (index for index, (one, other) in enumerate(zip(turn, prompt, strict=False)) if one != other)
    return turn[next(differences, len(prompt)) :]


def _parse(scanner: OutputScanner, text: str) -> list[ParserEvent]:
    return merge_events(scanner.feed(text) + scanner.finish())


def _text(events: list[ParserEvent], kind: type[ContentDelta | ReasoningDelta]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


def _are_the_probes(arguments: str) -> bool:
    try:
        return bool(json.loads(arguments) == ARGUMENTS)
    except ValueError:
        return False


def _normalized(header: str) -> str:
    """Remove white space and reasoning markers, as templates write an empty `<think></think>` in some turns only."""
    for reasoning in REASONING_PARSERS.values():
        header = header.replace(reasoning.begin, "").replace(reasoning.end, "")
    return "".join(header.split())
