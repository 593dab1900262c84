"""Rewrites a chat into a shape that its template can render. No rewrite drops anything but earlier reasoning.

`TemplateTraits` are what a template needs of every chat, such as content parts. A `Reshaping` is what one chat may need
on top of that, such as the merging of its two system messages. `reshapings` lists those, mildest first.
"""

import base64
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from itertools import groupby, product
from typing import Any, NamedTuple

from steadylm.text.chat_messages import Chat, Message, Tool
from steadylm.text.tool_parsers.detection import OutputFormat
from steadylm.text.tool_parsers.formats import ToolCall, to_json

_EXAMPLE_CALL = ToolCall("function_name", {"argument_name": "value"})
_AFTER_RESULTS = "Use this result to answer the question."
_ROLE_SYNONYMS = {"developer": "system", "function": "tool", "ipython": "tool"}


class CallIds(Enum):
    AS_SENT = auto()
    NINE_CHARACTERS = auto()
    """Mistral's templates refuse any other length."""
    NAMED = auto()
    """Such as `functions.get_tide:0`. Kimi's templates write a call's id in place of its name."""


@dataclass(frozen=True)
class TemplateTraits:
    """What `template_probes.probe_traits` has learned about a template."""

    roles_with_parts: frozenset[str] = frozenset()
    """The roles whose content must be a list of parts, as in LLaVA's template."""
    knows_developer: bool = False
    needs_tool_list: bool = False
    """Whether `tools` must be a list even if there are none."""
    ignores_tools: bool = False
    ignores_calls: bool = False
    arguments_as_json: bool = False
    """Whether a call's arguments must be JSON text, and not an object."""
    call_ids: CallIds = CallIds.AS_SENT
    separates_reasoning: bool = False
    """Whether the template writes the tag that ends reasoning, or looks for it in an earlier answer."""
    shows_reasoning: bool = False
    """Whether the template ever writes a message's `reasoning_content`."""


class Turns(IntEnum):
    """Each level includes those before it."""

    AS_SENT = auto()
    MERGED = auto()
    """Synonyms become the standard roles, and neighbors of one role become one message."""
    SYSTEM_FIRST = auto()
    """A system message that does not open the chat becomes a user's."""
    USER_FIRST = auto()
    """If the user does not speak first, an empty user turn is added."""
    NO_SYSTEM = auto()


class Calls(IntEnum):
    AS_SENT = auto()
    ONE_PER_TURN = auto()
    APART_FROM_TEXT = auto()
    """One call a turn, and the text that came with the calls has its own turn before them."""
    AS_TEXT = auto()


class Reshaping(NamedTuple):
    tools_as_text: bool = False
    calls: Calls = Calls.AS_SENT
    turns: Turns = Turns.AS_SENT


def reshapings(chat: Chat, traits: TemplateTraits) -> Iterator[Reshaping]:
    """Roles give way before calls do, because a model calls tools best in the syntax that it was trained on."""
    tools_as_text = [False]
    if chat.tools:
        tools_as_text = [True] if traits.ignores_tools else [False, True]
    calls = [Calls.AS_SENT, Calls.AS_TEXT]
    if any("tool_calls" in message for message in chat.messages):
        calls = [Calls.AS_TEXT] if traits.ignores_calls else list(Calls)
    return map(Reshaping._make, product(tools_as_text, calls, Turns))


def reshape(chat: Chat, reshaping: Reshaping, traits: TemplateTraits, output_format: OutputFormat) -> dict[str, Any]:
    """Return the template's variables `messages` and `tools`."""
    messages, tools = chat
    if reshaping.turns >= Turns.MERGED:
        messages = _with_roles(messages, _ROLE_SYNONYMS)
    elif not traits.knows_developer:
        messages = _with_roles(messages, {"developer": "system"})
    if reshaping.tools_as_text:
        messages, tools = with_tools_as_text(messages, tools, output_format), []
    if reshaping.calls is Calls.AS_TEXT:
        messages = with_calls_as_text(messages, output_format)
    if reshaping.turns >= Turns.MERGED:
        messages = _with_regular_turns(messages, reshaping.turns)
    if reshaping.calls in (Calls.ONE_PER_TURN, Calls.APART_FROM_TEXT):
        messages = _with_one_call_per_turn(messages, text_apart=reshaping.calls is Calls.APART_FROM_TEXT)
    return template_variables(Chat(messages, tools), traits)


def template_variables(chat: Chat, traits: TemplateTraits) -> dict[str, Any]:
    """Give ids, arguments and content the types that the template expects."""
    messages = chat.messages
    if traits.call_ids is not CallIds.AS_SENT:
        messages = list(_with_mapped_ids(messages, traits.call_ids))
    if traits.arguments_as_json:
        messages = list(map(_with_json_arguments, messages))
    if traits.roles_with_parts:
        messages = [_with_parts(message, traits.roles_with_parts) for message in messages]
    return {"messages": messages, "tools": chat.tools if chat.tools or traits.needs_tool_list else None}


def with_reasoning_apart(messages: list[Message], traits: TemplateTraits, markers: tuple[str, str]) -> list[Message]:
    """Move an earlier answer's `<think>` part to `reasoning_content`.

    Templates do this themselves, but cannot find the tag once it is masked. Those that show the reasoning, such as
    Qwen3's, also trim the line breaks after it.
    """
    begin, end = markers

    def split(message: Message) -> Message:
        if message["role"] != "assistant" or end not in message["content"]:
            return message
        reasoning, *_, content = message["content"].split(end)  # as templates do, so the prompt is the one they make
        content = content.lstrip("\n") if traits.shows_reasoning else content
        return {"reasoning_content": reasoning.split(begin)[-1].strip("\n")} | message | {"content": content}

    return list(map(split, messages)) if traits.separates_reasoning else messages


def with_tools_as_text(messages: list[Message], tools: list[Tool], output_format: OutputFormat) -> list[Message]:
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
    """Turn tool calls into text and tool results into user turns. Neighbors are merged, so roles still alternate.

    A sentence after the results asks for an answer. Without it, or if it mentions functions, SmolLM2 calls again.
    """
    result: list[Message] = []
    for role, group in groupby(messages, lambda message: "user" if message["role"] == "tool" else message["role"]):
        turn = list(group)
        if any(message["role"] == "tool" or "tool_calls" in message for message in turn):
            texts = [_as_text(message, output_format) for message in turn]
            if turn[-1]["role"] == "tool":
                texts.append(_AFTER_RESULTS)
            turn = [{"role": role, "content": _paragraphs(*texts)}]
        result += turn
    return result


def _tool_instructions(tools: list[Tool], output_format: OutputFormat) -> str:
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
    text = (
        f"<tool_response>\n{message['content']}\n</tool_response>" if message["role"] == "tool" else message["content"]
    )
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [ToolCall(function["name"], function["arguments"]) for function in functions]
    return _paragraphs(text, output_format.write_calls(calls) if calls else "")


def _with_roles(messages: list[Message], roles: dict[str, str]) -> list[Message]:
    return [each | {"role": roles[each["role"]]} if each["role"] in roles else each for each in messages]


def _with_regular_turns(messages: list[Message], level: Turns) -> list[Message]:
    messages = [each for each in messages if not _is_empty_answer(each)] or messages
    num_system = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    opening, rest = messages[:num_system], messages[num_system:]
    if level >= Turns.SYSTEM_FIRST:
        rest = _with_roles(rest, {"system": "user"})
    if level >= Turns.USER_FIRST and not (rest and rest[0]["role"] == "user"):
        rest = [{"role": "user", "content": ""}, *rest]
    if level >= Turns.NO_SYSTEM:
        opening = _with_roles(opening, {"system": "user"})
    return list(map(_merged, _runs([*opening, *rest])))


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _runs(messages: list[Message]) -> list[list[Message]]:
    """Group the neighbors that can be one message. Calls end a message, and each result answers its own call."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][-1]["role"] == message["role"] != "tool" and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return runs


def _merged(run: list[Message]) -> Message:
    fields = {key: value for message in run for key, value in message.items()}
    return fields | {"content": _paragraphs(*(message["content"] for message in run))}


def _with_one_call_per_turn(messages: list[Message], text_apart: bool) -> list[Message]:
    """Each call is followed by its own result, because such templates take a result to be of the latest call."""
    turns: list[list[Message]] = []
    unanswered: dict[str, list[list[Message]]] = {}  # the turns of the latest calls, by id and in reverse order
    for message in messages:
        if message["role"] == "tool" and (waiting := unanswered.get(str(message.get("tool_call_id", "")))):
            waiting.pop().append(message)
        elif calls := message.get("tool_calls"):
            blank = {"role": message["role"], "content": ""}
            if text_apart and message["content"]:
                turns.append([blank | {"content": message["content"]}])
                message = message | blank
            split = [[(blank if index else message) | {"tool_calls": [call]}] for index, call in enumerate(calls)]
            turns += split
            unanswered = {}
            for call, turn in zip(reversed(calls), reversed(split), strict=True):
                unanswered.setdefault(str(call["id"]), []).append(turn)
        else:
            turns.append([message])
            if message["role"] != "tool":
                unanswered = {}
    return [message for turn in turns for message in turn]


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
    """There is only ever one part. Templates glue parts together, so two could spell a special token between them."""
    if _ROLE_SYNONYMS.get(message["role"], message["role"]) not in roles:
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
