"""Validates a chat's JSON inputs."""

import contextlib
import json
from itertools import groupby
from typing import Any, NamedTuple

from steadylm.protocol.errors import RequestError
from steadylm.system.errors import short_repr

Message = dict[str, Any]
Tool = dict[str, Any]
Document = dict[str, Any]
ROLE_SYNONYMS = {"developer": "system", "function": "tool", "ipython": "tool"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The names that clients and templates have for an assistant's reasoning. A parsed message has only the first."""
ANSWER_IN_JSON = "answer_in_json"
"""A key of a tool's result. If it is true, a grammar lets the model go on only with JSON or with another call."""
IMAGE_MARK = "\ud800"
"""Stands for an image in a parsed message's content. It is half a surrogate pair, which a client's text cannot have."""
_IMAGE_ADVICE = 'an image is a content part, and in Triton\'s API that is {"type": "image"}, with its file in images'
_MEDIA_KEYS = {"audio": "audio and video are not served", "images": _IMAGE_ADVICE}
"""Where OpenAI's and Ollama's messages carry media outside of the content, and why each is refused."""
_MAX_DEPTH = 64


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Tool]
    documents: list[Document]


def parse_messages(text: str) -> list[Message]:
    """Return messages whose `content` is a string, with `IMAGE_MARK`s, and whose tool calls have parsed arguments."""
    messages = _parse_json(text, "messages")
    if not isinstance(messages, list) or not messages:
        raise RequestError.invalid("messages", 'must be a list with at least one {"role": ..., "content": ...}')
    return [_parse_message(message, index) for index, message in enumerate(messages)]


def count_images(messages: list[Message]) -> int:
    return sum(message["content"].count(IMAGE_MARK) for message in messages)


def parse_tools(text: str) -> list[Tool]:
    tools = _parse_json(text, "tools")
    if not isinstance(tools, list) or not all(map(_has_function_name, tools)):
        raise RequestError.invalid("tools", 'must be a list of {"type": "function", "function": {"name": ...}}')
    return tools


def parse_documents(documents: Any) -> list[Document]:
    """`documents` is one of the template's variables, so it is no longer JSON text."""
    if not isinstance(documents, list) or not all(isinstance(each, dict) for each in documents):
        raise RequestError.invalid("documents", 'must be a list of objects, such as {"title": ..., "text": ...}')
    return documents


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
    if key := next(filter(parsed.get, _MEDIA_KEYS), None):
        raise invalid(f".{key} cannot be used; {_MEDIA_KEYS[key]}")
    calls = parsed.pop("tool_calls", None)
    if not calls and parsed.get("function_call"):  # OpenAI's older form of a call
        calls = [{"function": parsed.pop("function_call")}]
    if calls:
        if not isinstance(calls, list) or not all(map(_has_function_name, calls)):
            raise invalid('.tool_calls must be a list of {"function": {"name": ..., "arguments": ...}}')
        parsed["tool_calls"] = list(map(_with_parsed_arguments, calls))
    if "content" not in message and parsed["role"] != "assistant":  # the key is probably misspelled
        raise invalid(".content must be a string, a list of text parts or null, but is missing")
    content = parsed.get("content", "")
    if isinstance(content, list) and all(_is_text_part(part) or _is_image_part(part) for part in content):
        content = _joined_parts(content)
    if isinstance(content, list) and (kind := next(filter(None, map(_other_type, content)), None)):
        advice = _MEDIA_KEYS["images" if "image" in str(kind) else "audio"]
        raise invalid(f".content has a part of the type {short_repr(kind)} that cannot be read; {advice}")
    if not isinstance(content, str):
        raise invalid(".content must be a string or a list of text parts")
    if parsed["role"] == "assistant" and IMAGE_MARK in content:
        raise invalid(" has an image, which an assistant's message cannot have")
    if isinstance(parsed.get("refusal"), str):  # where OpenAI puts the text of a declining answer
        content = "\n".join(filter(None, (content, parsed.pop("refusal"))))
    return _with_one_reasoning_key(parsed) | {"content": content}


def _with_one_reasoning_key(message: Message) -> Message:
    texts = (message.get(key) for key in REASONING_KEYS)
    reasoning = next((text for text in texts if text and isinstance(text, str)), None)
    if reasoning is None:
        return message
    others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return others | {"reasoning_content": reasoning}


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


def _joined_parts(parts: list[dict[str, Any]]) -> str:
    """Neighboring texts get a line break between them. What stands around an image is up to the template."""
    runs = groupby(parts, _is_image_part)
    return "".join(
        IMAGE_MARK * len(list(run)) if are_images else "\n".join(part["text"] for part in run)
        for are_images, run in runs
    )


def _other_type(part: Any) -> Any:
    return isinstance(part, dict) and part.get("type") != "text" and not _is_image_part(part) and part.get("type")


def _is_image_part(part: Any) -> bool:
    """A part that brings its own file or URL is not one, because that would go unread."""
    return isinstance(part, dict) and {key: value for key, value in part.items() if value} == {"type": "image"}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
