"""Writes tool calls as a model would, for chat templates that cannot."""

from collections.abc import Sequence
from typing import Any

from steadylm.text.tool_parsers.formats import ToolCall, to_json
from steadylm.text.tool_parsers.syntax import (
    CallSyntax,
    JsonCalls,
    LiteralArguments,
    Maybe,
    Part,
    Slot,
    TaggedArguments,
)


def write_calls(syntax: CallSyntax, calls: Sequence[ToolCall]) -> str:
    bodies = [_body(syntax, call, index) for index, call in enumerate(calls)]
    if isinstance(syntax.body, JsonCalls) and syntax.body.in_array:
        bodies = [f"[{', '.join(bodies)}]"]
    written = (
        "".join(_part(part, call.name, index) for part in (*syntax.head, body, *syntax.tail))
        for index, (call, body) in enumerate(zip(calls, bodies, strict=False))
    )
    return "".join([*syntax.begin, syntax.separator.join(written), *syntax.end])


def _part(part: Part, name: str, index: int) -> str:
    if isinstance(part, Slot):
        return {Slot.NAME: name, Slot.INDEX: str(index), Slot.ID: f"call{index:05}"}[part]
    return part.written if isinstance(part, Maybe) else part


def _body(syntax: CallSyntax, call: ToolCall, index: int) -> str:
    body = syntax.body
    if isinstance(body, JsonCalls):
        if body.name_key is None:
            return to_json({call.name: call.arguments})
        numbered = {body.index_key: str(index)} if body.index_key else {}
        return to_json(numbered | {body.name_key: call.name, body.arguments_key: call.arguments})
    # A client may send back arguments that are no object. Where each argument needs a key, they get one.
    arguments = call.arguments if isinstance(call.arguments, dict) else {"arguments": call.arguments}
    if isinstance(body, TaggedArguments):
        return "".join(_tagged(body, key, value) for key, value in arguments.items())
    if isinstance(body, LiteralArguments):
        return (
            body.comma.join(key + body.assign + write_literal(body, value) for key, value in arguments.items())
            + body.close
        )
    return to_json(call.arguments)


def _tagged(tags: TaggedArguments, key: str, value: Any) -> str:
    if isinstance(value, str):
        begin, text = tags.string_begin or tags.value_begin, value
    else:
        begin, text = tags.value_begin, to_json(value)
    return "".join((tags.key_begin, key, tags.key_end, begin, tags.padding, text, tags.padding, tags.value_end))


def write_literal(syntax: LiteralArguments, value: Any) -> str:
    if isinstance(value, list):
        return "[" + syntax.comma.join([write_literal(syntax, item) for item in value]) + "]"
    if isinstance(value, dict):
        keys = [f"{to_json(key)}: " if syntax.is_python else f"{key}:" for key in value]
        pairs = [key + write_literal(syntax, item) for key, item in zip(keys, value.values(), strict=True)]
        return "{" + syntax.comma.join(pairs) + "}"
    if isinstance(value, str):
        return to_json(value) if syntax.is_python else syntax.quotes[-1] + value + syntax.quotes[-1]
    return repr(value) if syntax.is_python else to_json(value)
