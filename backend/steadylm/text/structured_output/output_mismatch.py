"""Takes a finished output apart, and validates its answer and its calls. This runs in the sandbox."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from steadylm.system.errors import short_repr
from steadylm.text.structured_output.json_schema.check import find_mismatch
from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ParserEvent, ToolCallStart, merge_events
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.tool_parsers.parsers import create_answer_parser, create_tool_parser
from steadylm.text.tool_parsers.turn import TURN_GUIDE_TYPE, Turn


def find_output_mismatch(
    kind: str, guide: str, output: str, output_format: OutputFormat, prompt_ending: str
) -> str | None:
    """Describe the first mismatch, or return None."""
    turn = msgspec.json.decode(guide, type=Turn) if kind == TURN_GUIDE_TYPE else Turn(answer=(kind, guide))
    reasoning_format = output_format.reasoning_format if output_format.has_reasoning else None
    parser = (create_answer_parser if turn.answer else create_tool_parser)(
        output_format.tool_format,
        {tool.name: tool.parameters for tool in turn.tools},
        reasoning_format if kind == TURN_GUIDE_TYPE else None,
        prompt_ending,
    )
    events = merge_events([*parser.feed(output), *parser.finish()])
    calls = list(_calls(events))
    strict_schemas = {tool.name: tool.parameters for tool in turn.tools if tool.strict}
    for name, arguments in calls:
        if name in strict_schemas and (mismatch := find_mismatch(strict_schemas[name], arguments)):
            return f"in the call to {short_repr(name)}, {mismatch}"
    if calls or (schema := _answer_schema(turn)) is None:
        return None
    return find_mismatch(schema, "".join(event.text for event in events if isinstance(event, ContentDelta)))


def _calls(events: list[ParserEvent]) -> Iterator[tuple[str, str]]:
    for event, following in zip(events, [*events[1:], None], strict=False):
        if isinstance(event, ToolCallStart):
            yield event.name, following.text if isinstance(following, ArgumentsDelta) else ""


def _answer_schema(turn: Turn) -> Any:
    match turn.answer:
        case "json", _:
            return {"type": "object"}
        case "json_schema", text:
            return json.loads(text.removeprefix("\ufeff"))
    return None
