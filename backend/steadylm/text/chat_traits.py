"""The form in which a template wants every chat: the types of ids, arguments and content, and where reasoning goes."""

import base64
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from steadylm.text.chat_messages import IMAGE_MARK, REASONING_KEYS, ROLE_SYNONYMS, Chat, Message
from steadylm.text.chat_rendering import WRITABLE_MESSAGES
from steadylm.text.tool_parsers.formats import to_json


class CallIds(Enum):
    AS_SENT = auto()
    NINE_CHARACTERS = auto()
    """Mistral's templates refuse any other length."""
    NAMED = auto()
    """Such as `functions.get_tide:0`. Kimi's templates write a call's id in place of its name."""


@dataclass(frozen=True)
class TemplateTraits:
    """What `TemplateProbe` has learned about a template."""

    roles_with_parts: frozenset[str] = frozenset()
    """The roles whose content must be a list of parts, as in LLaVA's template."""
    knows_developer: bool = False
    needs_tool_list: bool = False
    """Whether `tools` must be a list even if there are none."""
    writes_to_messages: bool = False
    """Whether the template assigns to a message's fields. llama.cpp allows that, but Jinja does not for a dict."""
    ignores_tools: bool = False
    ignores_calls: bool = False
    arguments_as_json: bool = False
    """Whether a call's arguments must be JSON text, and not an object."""
    call_ids: CallIds = CallIds.AS_SENT
    separates_reasoning: bool = False
    """Whether the template writes the tag that ends reasoning, or looks for it in an earlier answer."""
    shows_reasoning: bool = False
    """Whether the template ever writes a message's reasoning."""
    reasoning_as_part: bool = False
    """Whether reasoning must be a content part of the type `thinking`, as in Ministral's template."""


def template_variables(chat: Chat, traits: TemplateTraits) -> dict[str, Any]:
    """Return the chat as the template's variables, in the form that the traits ask for."""
    messages = chat.messages
    if traits.call_ids is not CallIds.AS_SENT:
        messages = list(_with_mapped_ids(messages, traits.call_ids))
    if traits.arguments_as_json:
        messages = list(map(_with_json_arguments, messages))
    messages = [_with_parts(message, traits.roles_with_parts) for message in messages]
    variables: dict[str, Any] = {
        "messages": [_with_reasoning(message, traits.reasoning_as_part) for message in messages],
        "tools": chat.tools if chat.tools or traits.needs_tool_list else None,
    }
    if chat.documents:
        variables["documents"] = chat.documents
    if traits.writes_to_messages:
        variables[WRITABLE_MESSAGES] = True
    return variables


def _with_mapped_ids(messages: list[Message], style: CallIds) -> Iterator[Message]:
    """A new id depends only on the chat up to its call, so a chat's next turn still hits the prefix cache."""
    new_ids: dict[str, str] = {}
    num_calls = 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            old, named = str(call["id"]), f"functions.{call['function']['name']}:{num_calls}"
            new_ids[old] = named if style is CallIds.NAMED else _nine_characters(old)
            calls.append(call | {"id": new_ids[old]})
            num_calls += 1
        if calls:
            message = message | {"tool_calls": calls}
        if message["role"] == "tool":
            old = str(message.get("tool_call_id", ""))
            message = message | {"tool_call_id": new_ids.get(old) or _nine_characters(old)}
        yield message


def _nine_characters(call_id: str) -> str:
    return call_id if len(call_id) == 9 else base64.b32encode(hashlib.sha256(call_id.encode()).digest()).decode()[:9]


def _with_json_arguments(message: Message) -> Message:
    def convert(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else to_json(arguments)
        return call | {"function": call["function"] | {"arguments": text}}

    return message | {"tool_calls": list(map(convert, message["tool_calls"]))} if "tool_calls" in message else message


def _with_parts(message: Message, roles: frozenset[str]) -> Message:
    """Only an image divides the text, because templates put nothing between two parts."""
    content = message["content"]
    if content and IMAGE_MARK in content:
        pieces = filter(None, re.split(f"({IMAGE_MARK})", content))
        parts = [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
        return message | {"content": parts}
    if ROLE_SYNONYMS.get(message["role"], message["role"]) in roles:
        return message | {"content": [{"type": "text", "text": content}]}
    return message


def _with_reasoning(message: Message, as_part: bool) -> Message:
    """Templates read different keys, so the reasoning is given under all of them."""
    reasoning, content = message.get("reasoning_content"), message["content"]
    if not reasoning:
        return message
    if as_part and message["role"] == "assistant":
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
    return message | dict.fromkeys(REASONING_KEYS, reasoning)
