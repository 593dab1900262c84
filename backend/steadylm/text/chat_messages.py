"""Validates a chat's JSON inputs, and rewrites its messages for templates that have no place for tools."""

import contextlib
import json
from itertools import groupby
from typing import Any

from steadylm.protocol.errors import RequestError
from steadylm.system.errors import short_repr
from steadylm.text.tool_parsers.detection import OutputFormat
from steadylm.text.tool_parsers.formats import ToolCall, to_json

Message = dict[str, Any]
_MAX_DEPTH = 64
_EXAMPLE_CALL = ToolCall("function_name", {"argument_name": "value"})


def parse_messages(text: str) -> list[Message]:
    """Return messages whose `content` is a string, and whose tool calls have parsed arguments."""
    messages = _parse_json(text, "messages")
    if not isinstance(messages, list) or not messages:
        raise RequestError.invalid("messages", 'must be a list with at least one {"role": ..., "content": ...}')
    return [_parse_message(message, index) for index, message in enumerate(messages)]


def parse_tools(text: str) -> list[dict[str, Any]]:
    tools = _parse_json(text, "tools")
    if not isinstance(tools, list) or not all(map(_has_function_name, tools)):
        raise RequestError.invalid("tools", 'must be a list of {"type": "function", "function": {"name": ...}}')
    return tools


def parse_template_kwargs(text: str) -> dict[str, Any]:
    kwargs = _parse_json(text, "chat_template_kwargs")
    if not isinstance(kwargs, dict):
        raise RequestError.invalid("chat_template_kwargs", "must be a JSON object")
    return kwargs


def _parse_json(text: str, field: str) -> Any:
    try:
        value = json.loads(text.removeprefix("\ufeff"))
        json.dumps(value, ensure_ascii=False).encode()  # fails if an escape spells half a surrogate pair
    except (ValueError, RecursionError) as error:
        problem = f"must be JSON of valid Unicode text: {short_repr(str(error), 120)}"
        raise RequestError.invalid(field, problem) from None
    level = [value]
    for _ in range(_MAX_DEPTH):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, list | dict)
        )
        level = [item for container in containers for item in container]
        if not level:
            return value
    raise RequestError.invalid(field, f"is nested too deeply; the limit is {_MAX_DEPTH} levels")


def _parse_message(message: Any, index: int) -> Message:
    def invalid(problem: str) -> RequestError:
        return RequestError(f"messages[{index}]{problem}", field="messages")

    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise invalid(" must be an object with a string role")
    parsed = {key: value for key, value in message.items() if value is not None}
    if calls := parsed.pop("tool_calls", None):
        if not isinstance(calls, list) or not all(map(_has_function_name, calls)):
            raise invalid('.tool_calls must be a list of {"function": {"name": ..., "arguments": ...}}')
        parsed["tool_calls"] = list(map(_with_parsed_arguments, calls))
    content = parsed.get("content", "" if parsed["role"] == "assistant" else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if isinstance(content, list) and (kind := next(filter(None, map(_non_text_type, content)), None)):
        raise invalid(f".content has a part of the type {short_repr(kind)}; images, audio and video are not served")
    if not isinstance(content, str):
        raise invalid(".content must be a string or a list of text parts")
    return parsed | {"content": content}


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send arguments as JSON text. Text that a model left unfinished stays text."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(RequestError):
            arguments = _parse_json(arguments, "arguments")
    return {"id": "", "type": "function"} | call | {"function": call["function"] | {"arguments": arguments}}


def _has_function_name(value: Any) -> bool:
    function = value.get("function") if isinstance(value, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _non_text_type(part: Any) -> Any:
    return isinstance(part, dict) and part.get("type") != "text" and part.get("type")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def with_tools_as_text(
    messages: list[Message], tools: list[dict[str, Any]], output_format: OutputFormat
) -> list[Message]:
    """Describe the tools in the system message or the first user message. Some templates refuse a new message."""
    if not tools:
        return messages
    instructions = _tool_instructions(tools, output_format)
    roles = [message["role"] for message in messages]
    if "system" in roles:
        index = roles.index("system")
        content = _paragraphs(messages[index]["content"], instructions)
    elif "user" in roles:
        index = roles.index("user")
        content = _paragraphs(instructions, messages[index]["content"])
    else:
        return [{"role": "user", "content": instructions}, *messages]
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def with_calls_as_text(messages: list[Message], output_format: OutputFormat) -> list[Message]:
    """Turn tool calls into text and tool results into user turns. Neighbors are merged, so roles still alternate."""
    result: list[Message] = []
    for role, group in groupby(messages, lambda message: "user" if message["role"] == "tool" else message["role"]):
        turn = list(group)
        if any(message["role"] == "tool" or "tool_calls" in message for message in turn):
            turn = [{"role": role, "content": _paragraphs(*(_as_text(message, output_format) for message in turn))}]
        result += turn
    return result


def _tool_instructions(tools: list[dict[str, Any]], output_format: OutputFormat) -> str:
    functions = [
        {key: value for key in ("name", "description", "parameters") if (value := tool["function"].get(key))}
        for tool in tools
    ]
    example = output_format.write_calls([_EXAMPLE_CALL])
    return _paragraphs(
        "\n".join(["You can call these functions:", *map(to_json, functions)]),
        f"To call one, write this, with its name and arguments:\n{example}",
        "If you need no function, just answer.",
    )


def _as_text(message: Message, output_format: OutputFormat) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{message['content']}\n</tool_response>"
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [ToolCall(function["name"], function["arguments"]) for function in functions]
    return _paragraphs(message["content"], output_format.write_calls(calls) if calls else "")


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
