"""Learns what a chat template does by rendering made-up chats through it.

Every text in such a chat is a sentinel: a number that occurs nowhere else. A sentinel that is missing from the prompt
shows what the template has dropped. Sentinels are digits, so that escaping or a change of case does not hide them.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from steadylm.protocol.errors import RequestError
from steadylm.text.chat_messages import Chat, Message, Tool
from steadylm.text.chat_reshaping import CallIds, TemplateTraits, template_variables
from steadylm.text.tool_parsers.formats import to_json

Render = Callable[[dict[str, Any]], str | RequestError]
"""Runs a template on its variables. A refusal is returned. Only the sandbox's own errors are raised."""

_SENTINEL = re.compile("7391[0-9]{7}8264")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MAX_OUTLINE_TOOLS = 2


def _sentinel(number: int) -> str:
    return f"7391{number:07}8264"


def find_sentinels(prompt: str) -> set[str]:
    return set(_SENTINEL.findall(prompt))


class Place(NamedTuple):
    """A part of a request, by its indices. With no message, it is the tools."""

    message: int | None = None
    call: int | None = None


class Outline:
    """A chat's structure, with sentinels for its texts. Chats that differ only in their texts have equal outlines."""

    def __init__(self, chat: Chat, indices: Iterable[int]) -> None:
        """`indices` are the messages to include."""
        self.places: dict[str, Place] = {}
        """For each sentinel, the part of the request that it stands for."""
        self._call_ids: dict[str, str] = {"": ""}
        self.chat = Chat(
            [self._message(chat.messages[index], index) for index in indices],
            [_tool(self._stand_in(Place())) for _ in chat.tools[:_MAX_OUTLINE_TOOLS]],
        )

    def _stand_in(self, place: Place) -> str:
        sentinel = _sentinel(len(self.places))
        self.places[sentinel] = place
        return sentinel

    def _message(self, message: Message, index: int) -> Message:
        """Reasoning gets no sentinel, because most templates leave that of earlier turns out on purpose."""
        outline = message | {field: "Hm." for field in _REASONING_FIELDS if message.get(field)}
        if message["content"].strip():
            outline["content"] = self._stand_in(Place(index))
        if "tool_call_id" in message:
            outline["tool_call_id"] = self._call_id(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            outline["tool_calls"] = [self._call(call, Place(index, n)) for n, call in enumerate(calls)]
        return outline

    def _call(self, call: dict[str, Any], place: Place) -> dict[str, Any]:
        if arguments := call["function"]["arguments"]:
            sentinel = self._stand_in(place)
            arguments = {"key": sentinel} if isinstance(arguments, dict) else sentinel
        function = {"name": self._stand_in(place), "arguments": arguments}
        return {"id": self._call_id(call["id"]), "type": call["type"], "function": function}

    def _call_id(self, call_id: Any) -> str:
        return self._call_ids.setdefault(str(call_id), f"{len(self._call_ids):09}")


def _tool(name: str) -> Tool:
    properties = {"key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    return {"type": "function", "function": {"name": name, "description": "Looks up.", "parameters": parameters}}


def _said(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


_TEXT, _THOUGHT, _NAME, _VALUE = map(_sentinel, range(4))
_QUESTION = _said("user", "Hi")
_CALL_ID = "call_1"
_ARGUMENTS = {"key": _VALUE}
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_TOOL_LOOP = [_QUESTION, _said("assistant", "", tool_calls=[_CALL]), _said("tool", _TEXT, tool_call_id=_CALL_ID)]
_CHAT_WITH_TEXT_IN = {
    "user": [_said("user", _TEXT)],
    "system": [_said("system", _TEXT), _QUESTION],
    "assistant": [_QUESTION, _said("assistant", _TEXT), _QUESTION],
}


def probe_traits(render: Render, reasoning_markers: tuple[str, str]) -> TemplateTraits:
    """A trait keeps its default if its probes are refused, as by a template that needs a request's variables."""
    prober = _Prober(render)
    prober.learn_plain_chats()
    prober.learn_developer_role()
    prober.learn_tools()
    prober.learn_calls()
    prober.learn_parts("tool", _TOOL_LOOP)
    prober.learn_reasoning(*reasoning_markers)
    return prober.traits


class _Prober:
    """Each probe is rendered with the traits that the earlier ones have found."""

    def __init__(self, render: Render) -> None:
        self._render, self.traits = render, TemplateTraits()

    def _prompt(
        self, messages: list[Message], tools: Iterable[Tool] = (), thinking: bool | None = None, **trial: Any
    ) -> str:
        """Empty if the template refuses. `trial` has traits to try out."""
        variables = template_variables(Chat(messages, list(tools)), replace(self.traits, **trial))
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        prompt = self._render(variables | {"add_generation_prompt": messages[-1]["role"] != "assistant"})
        return prompt if isinstance(prompt, str) else ""

    def _learn(self, **traits: Any) -> None:
        self.traits = replace(self.traits, **traits)

    def learn_plain_chats(self) -> None:
        if not self._prompt([_QUESTION]) and self._prompt([_QUESTION], needs_tool_list=True):
            self._learn(needs_tool_list=True)
        for role, messages in _CHAT_WITH_TEXT_IN.items():
            self.learn_parts(role, messages)

    def learn_parts(self, role: str, messages: list[Message]) -> None:
        """A string comes first, because a template that wants one would print a list's brackets."""
        roles = self.traits.roles_with_parts | {role}
        if _TEXT not in self._prompt(messages) and _TEXT in self._prompt(messages, roles_with_parts=roles):
            self._learn(roles_with_parts=roles)

    def learn_developer_role(self) -> None:
        """A template that prints any role's name does not know this one, and neither does its model."""
        known, made_up = (self._prompt([_said(role, _TEXT), _QUESTION]).lower() for role in ("developer", "zookeeper"))
        self._learn(knows_developer=_TEXT in known and known != made_up.replace("zookeeper", "developer"))

    def learn_tools(self) -> None:
        prompt = self._prompt([_QUESTION], [_tool(_NAME)])
        self._learn(ignores_tools=bool(prompt) and _NAME not in prompt)

    def learn_calls(self) -> None:
        tools, was_rendered = [_tool("look_up")], False
        for call_ids in (CallIds.AS_SENT, CallIds.NINE_CHARACTERS):
            prompt = self._prompt(_TOOL_LOOP, tools, call_ids=call_ids)
            if _VALUE not in prompt or repr(_ARGUMENTS) in prompt:
                from_json = self._prompt(_TOOL_LOOP, tools, call_ids=call_ids, arguments_as_json=True)
                if to_json(_ARGUMENTS) in from_json:
                    prompt = from_json
                    self._learn(arguments_as_json=True)
            if _VALUE in prompt:
                self._learn(call_ids=CallIds.NAMED if _NAME not in prompt and _CALL_ID in prompt else call_ids)
                return
            was_rendered |= bool(prompt)
        self._learn(ignores_calls=was_rendered)

    def learn_reasoning(self, begin: str, end: str) -> None:
        # A marker that ends every turn, as gpt-oss's does, is no sign that the text before it is reasoning.
        if not end or _TEXT + end in self._prompt(_CHAT_WITH_TEXT_IN["user"]):
            return
        question, call, result = _TOOL_LOOP
        inline, answer = f"{begin}{_THOUGHT}{end}{_TEXT}", _said("assistant", "Bye")
        prompt = self._prompt([question, _said("assistant", inline), question, answer])
        cuts_it_out = _TEXT in prompt and inline not in prompt
        thought = {"reasoning_content": _THOUGHT}
        prompts = (
            self._prompt([question], thinking=False)
            + self._prompt([question, answer, question, answer | thought], thinking=True)
            + self._prompt([question, call | thought, result], thinking=True)
        )
        self._learn(separates_reasoning=cuts_it_out or end in prompts, shows_reasoning=_THOUGHT in prompts)
