"""Tools, calls and results as ordinary message text, for chat templates that have no place for them."""

from itertools import groupby
from typing import Any

from steadylm.text.messages import Message
from steadylm.text.tools.formats import FORMATS, Call, to_json

_EXAMPLE = Call("function_name", {"argument_name": "value"})


def with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]], tool_format: str) -> list[Message]:
    """Describe the tools in the system message, or else in the first user message: some templates refuse a new one."""
    if not tools:
        return messages
    guide = _guide(tools, tool_format)
    roles = [message["role"] for message in messages]
    if "system" in roles:
        index = roles.index("system")
        content = _paragraphs(messages[index]["content"], guide)
    elif "user" in roles:
        index = roles.index("user")
        content = _paragraphs(guide, messages[index]["content"])
    else:
        return [{"role": "user", "content": guide}, *messages]
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def with_calls_as_text(messages: list[Message], tool_format: str) -> list[Message]:
    """Calls become text, and results user turns. Each is merged with its neighbours, so that roles still alternate."""
    result: list[Message] = []
    for role, group in groupby(messages, lambda message: "user" if message["role"] == "tool" else message["role"]):
        turn = list(group)
        if any(message["role"] == "tool" or "tool_calls" in message for message in turn):
            turn = [{"role": role, "content": _paragraphs(*(_text(message, tool_format) for message in turn))}]
        result += turn
    return result


def _guide(tools: list[dict[str, Any]], tool_format: str) -> str:
    functions = [
        {key: value for key in ("name", "description", "parameters") if (value := tool["function"].get(key))}
        for tool in tools
    ]
    return _paragraphs(
        "\n".join(["You can call these functions:", *map(to_json, functions)]),
        f"To call one, write this, with its name and arguments:\n{FORMATS[tool_format].write([_EXAMPLE])}",
        "If you need no function, just answer.",
    )


def _text(message: Message, tool_format: str) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{message['content']}\n</tool_response>"
    calls = [Call(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return _paragraphs(message["content"], FORMATS[tool_format].write(calls) if calls else "")


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
