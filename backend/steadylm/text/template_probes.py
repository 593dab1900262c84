"""Learns what a chat template does by rendering made-up chats through it.

The probes give three things:

- the `TemplateTraits`, which say in what form the template wants a chat;
- the turns that it writes for a tool call and for reasoning, from which `tool_parsers/detection.py` picks the parsers;
- the tokens that end the model's turn.

Each text in a probe is a sentinel: a number that occurs nowhere else. A sentinel that is missing from the prompt shows
what the template has dropped. Sentinels are digits, so that escaping or a change of case does not hide them.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from steadylm.text.chat_messages import Chat, Document, Message, Tool
from steadylm.text.chat_rendering import Render, model_template, model_template_source
from steadylm.text.chat_traits import CallIds, TemplateTraits, template_variables
from steadylm.text.tool_parsers.formats import to_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_SENTINEL = re.compile("7391[0-9]{7}8264")
_CALL_END_TOKENS = ("<|call|>", "<|tool_response>", "<|observation|>", "<|eom_id|>")
"""With these, gpt-oss, Gemma 4, GLM and Llama hand over to a tool. Other models end a call as they end an answer."""


def sentinel(number: int) -> str:
    return f"7391{number:07}8264"


def find_sentinels(prompt: str) -> set[str]:
    return set(_SENTINEL.findall(prompt))


_QUESTION_TEXT, _TEXT, _VALUE, THOUGHT = map(sentinel, range(4))
TOOL_NAME = "probe_tool"
ARGUMENTS = {"count": 3, "hours": [6, 18], "place": _VALUE}
PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A count."},
        "hours": {"type": "array", "items": {"type": "integer"}, "description": "Some hours."},
        "place": {"type": "string", "description": "A place."},
    },
    "required": list(ARGUMENTS),
}


def probe_tool(name: str) -> Tool:
    return {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": PARAMETERS}}


def _said(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


_CALL_ID = "call_1"
_FUNCTION = {"name": TOOL_NAME, "arguments": ARGUMENTS}
_QUESTION, _ANSWER = _said("user", _QUESTION_TEXT), _said("assistant", _TEXT)
_CALL = _said("assistant", "", tool_calls=[{"id": _CALL_ID, "type": "function", "function": _FUNCTION}])
_RESULT = _said("tool", _TEXT, tool_call_id=_CALL_ID)
_REASONING = {"reasoning_content": THOUGHT}
_CHAT_WITH_TEXT_IN = {
    "user": [_said("user", _TEXT)],
    "system": [_said("system", _TEXT), _QUESTION],
    "assistant": [_QUESTION, _ANSWER, _QUESTION],
    "tool": [_QUESTION, _CALL, _RESULT],
}


class TemplateProbe:
    """The traits are learned at once, and each probe is rendered with the traits that the earlier ones have found.

    A trait keeps its default if the template refuses its probes, as one does that needs a request's variables.
    """

    def __init__(self, render: Render) -> None:
        self._render, self._traits = render, TemplateTraits()
        self._learn_plain_chats()
        self._learn_developer_role()
        self._learn_tools()
        self._learn_calls()
        self._learn_parts("tool")
        self._prompts_with_reasoning = self._learn_reasoning()

    @classmethod
    def of_model(cls, tokenizer: "PreTrainedTokenizerFast", has_tools: bool) -> "TemplateProbe":
        """A model without a template counts as one whose template writes nothing."""
        source = model_template_source(tokenizer, has_tools) or ""
        return cls(model_template(source, tokenizer.special_tokens_map).render)

    def traits(self, reasoning_begin: str, reasoning_end: str) -> TemplateTraits:
        """The arguments are the model's markers around reasoning, such as `<think>` and `</think>`."""
        return replace(self._traits, separates_reasoning=self._separates_reasoning(reasoning_begin, reasoning_end))

    # What the template writes after the user's question, in a chat with tools.

    @cached_property
    def generation_prompt(self) -> str:
        return self._turn(None)

    @cached_property
    def answer_header(self) -> str:
        """What stands before the text of a plain answer."""
        return self._turn(_ANSWER).partition(_TEXT)[0]

    @cached_property
    def call_turns(self) -> list[str]:
        """A turn that calls `TOOL_NAME` with `ARGUMENTS`, once for each form of the message that the template shows.

        DeepSeek R1's template shows a call only if the content is null.
        """
        turns = (self._turn(_CALL | {"content": content}) for content in ("", None))
        return [turn for turn in turns if TOOL_NAME in turn and _VALUE in turn]

    @cached_property
    def reasoning_turns(self) -> list[str]:
        """The turns that show `THOUGHT`, before an answer or before a call. Some templates do only the latter."""
        turns = (self._turn(message | _REASONING) for message in (_ANSWER, _CALL))
        return [turn for turn in turns if THOUGHT in turn]

    # The tokens that end the model's turn.

    def answer_end_token(self, special_tokens: Collection[str]) -> str | None:
        """The special token that follows an answer's text, such as `<|im_end|>`.

        It does not count if it also follows reasoning, as Harmony's `<|end|>` does. The model goes on after that.
        """
        after_answer = self._prompt([_QUESTION, _ANSWER]).partition(_TEXT)[2].lstrip()
        token = max(filter(after_answer.startswith, special_tokens), key=len, default=None)
        after_thoughts = (turn.partition(THOUGHT)[2].lstrip() for turn in self.reasoning_turns)
        return None if token and any(text.startswith(token) for text in after_thoughts) else token

    def call_end_tokens(self) -> list[str]:
        """Those of `_CALL_END_TOKENS` that the template writes between a call and its result."""
        prompt = self._prompt(_CHAT_WITH_TEXT_IN["tool"], [probe_tool(TOOL_NAME)])
        between = prompt.partition(_VALUE)[2].partition(_TEXT)[0]
        return [token for token in _CALL_END_TOKENS if token in between]

    # Rendering.

    def _prompt(
        self,
        messages: list[Message],
        tools: Iterable[Tool] = (),
        documents: Iterable[Document] = (),
        thinking: bool | None = None,
        **trial: Any,
    ) -> str:
        """Empty if the template refuses. `trial` has traits to try out."""
        variables = template_variables(Chat(messages, list(tools), list(documents)), replace(self._traits, **trial))
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        prompt = self._render(variables | {"add_generation_prompt": messages[-1]["role"] != "assistant"})
        return prompt if isinstance(prompt, str) else ""

    def _turn(self, answer: Message | None) -> str:
        messages = [_QUESTION, answer] if answer else [_QUESTION]
        return self._prompt(messages, [probe_tool(TOOL_NAME)]).partition(_QUESTION_TEXT)[2]

    # The traits.

    def _learn(self, **traits: Any) -> None:
        self._traits = replace(self._traits, **traits)

    def _learn_if_needed(self, messages: list[Message], **traits: Any) -> None:
        """Adopt the traits if the template shows `_TEXT` only with them."""
        if _TEXT not in self._prompt(messages) and _TEXT in self._prompt(messages, **traits):
            self._learn(**traits)

    def _learn_plain_chats(self) -> None:
        for documents in ([], [{"text": "A document."}]):  # Cohere's templates need the list only beside documents
            question = partial(self._prompt, [_QUESTION], documents=documents)
            if not question() and question(needs_tool_list=True):
                self._learn(needs_tool_list=True)
        for role in ("user", "system", "assistant"):
            self._learn_parts(role)
        self._learn_if_needed(_CHAT_WITH_TEXT_IN["assistant"], writes_to_messages=True)

    def _learn_parts(self, role: str) -> None:
        self._learn_if_needed(_CHAT_WITH_TEXT_IN[role], roles_with_parts=self._traits.roles_with_parts | {role})

    def _learn_developer_role(self) -> None:
        """Some templates print the name of any role. That is no sign that the model knows `developer`."""
        known, made_up = (self._prompt([_said(role, _TEXT), _QUESTION]).lower() for role in ("developer", "zookeeper"))
        self._learn(knows_developer=_TEXT in known and known != made_up.replace("zookeeper", "developer"))

    def _learn_tools(self) -> None:
        prompt = self._prompt([_QUESTION], [probe_tool(_TEXT)])
        self._learn(ignores_tools=bool(prompt) and _TEXT not in prompt)

    def _learn_calls(self) -> None:
        """The tool has another name than the call, so that the call's name is found only where the call is written."""
        messages, tools, was_rendered = _CHAT_WITH_TEXT_IN["tool"], [probe_tool("look_up")], False
        for call_ids in (CallIds.AS_SENT, CallIds.NINE_CHARACTERS):
            prompt = self._prompt(messages, tools, call_ids=call_ids)
            if _VALUE not in prompt or repr(ARGUMENTS) in prompt:
                from_json = self._prompt(messages, tools, call_ids=call_ids, arguments_as_json=True)
                if to_json(ARGUMENTS) in from_json:
                    prompt = from_json
                    self._learn(arguments_as_json=True)
            if _VALUE in prompt:
                writes_id_for_name = TOOL_NAME not in prompt and _CALL_ID in prompt
                self._learn(call_ids=CallIds.NAMED if writes_id_for_name else call_ids)
                return
            was_rendered |= bool(prompt)
        self._learn(ignores_calls=was_rendered)

    def _learn_reasoning(self) -> str:
        """Return the prompts of two chats with reasoning: before the last answer, and within a tool loop."""
        dialogue = [_QUESTION, _ANSWER, _QUESTION, _ANSWER | _REASONING]
        prompts = self._prompt(dialogue, thinking=True)
        prompts += self._prompt([_QUESTION, _CALL | _REASONING, _RESULT], thinking=True)
        if THOUGHT not in prompts:
            from_part = self._prompt(dialogue, thinking=True, reasoning_as_part=True)
            # A template that expects a string prints a list of parts as it is, with the reasoning in quotes.
            if re.search(f"""(?<!["']){THOUGHT}""", from_part):
                prompts = from_part
                self._learn(reasoning_as_part=True)
        self._learn(shows_reasoning=THOUGHT in prompts)
        return prompts

    def _separates_reasoning(self, begin: str, end: str) -> bool:
        # A marker that ends every turn, as gpt-oss's does, is no sign that the text before it is reasoning.
        if not end or _TEXT + end in self._prompt(_CHAT_WITH_TEXT_IN["user"]):
            return False
        if end in self._prompts_with_reasoning or end in self._prompt([_QUESTION], thinking=False):
            return True
        inline = f"{begin}{THOUGHT}{end}{_TEXT}"
        prompt = self._prompt([_QUESTION, _said("assistant", inline), _QUESTION, _said("assistant", "Bye")])
        return _TEXT in prompt and inline not in prompt
