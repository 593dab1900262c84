"""A chat with tools, as both /v1/chat/completions and /v1/responses ask for one."""

import json
import secrets
import string
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from steadylm.gateway.bodies import Items, Object, Part, guide_inputs, json_text
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import Piece
from steadylm.serving.description import Description
from steadylm.text.tools.events import Arguments, CallStart, Content, Event, Parser, Reasoning
from steadylm.text.tools.formats import FORMATS
from steadylm.text.tools.parsers import (
    END_THINK,
    THINK,
    forced_parser,
    plain_parser,
    prompt_is_thinking,
    reasoning_parser,
    tool_parser,
)
from steadylm.text.tools.schema import Tool, forced_schema

MAX_TOOLS = 512
ToolName = Annotated[str, Field(pattern=r"^[^\s\"\\]{1,128}$")]
ToolMode = Literal["none", "auto", "required"]
_PROMPT_ENDING_TOKENS = 8  # enough for `<think>` and a line break


class Function(Part):
    name: ToolName
    description: str | None = None
    parameters: Object | None = None
    strict: bool = False

    def for_template(self) -> Object:
        return {
            "type": "function",
            "function": self.model_dump(include={"name", "description", "parameters"}, exclude_none=True),
        }


class TemplateFields(Part):
    """trtllm-serve's ways to steer the chat template."""

    model_config = ConfigDict(extra="forbid")

    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Object = {}
    documents: Items[Object] | None = None

    def template_inputs(self, **variables: Any) -> dict[str, Any]:
        given = {name: value for name, value in {"documents": self.documents, **variables}.items() if value is not None}
        given |= self.chat_template_kwargs
        return {
            "add_generation_prompt": self.add_generation_prompt,
            "add_special_tokens": self.add_special_tokens,
            "chat_template": self.chat_template or None,
            "chat_template_kwargs": json_text(given) if given else None,
        }


@dataclass(frozen=True)
class Conversation:
    messages: list[Object]
    functions: list[Function]
    mode: ToolMode
    name: str | None
    """The function that must be called, if one is named. The mode is then `required`."""
    parallel: bool
    guided: bool
    """Whether the request has a format for its answer."""
    description: Description

    def __post_init__(self) -> None:
        names = [function.name for function in self.functions]
        if len(set(names)) < len(names):
            raise ApiError.about("tools", "has two functions of one name")
        if self.mode == "required" and (not names or self.name not in (None, *names)):
            raise ApiError.about("tool_choice", "asks for a function that is not in tools")

    def prompt_inputs(self) -> dict[str, Any]:
        tools = [function.for_template() for function in self.functions] if self.mode != "none" else []
        return {
            "messages": json_text(self.messages),
            "tools": json_text(tools) if tools else None,
        }

    def answer_inputs(self) -> dict[str, Any]:
        """What the parsers need of the output. These overrule the request's own."""
        if self.mode == "required":
            tools = [Tool(each.name, each.parameters or {}, each.strict) for each in self.functions]
            guide = guide_inputs(("json_schema", json_text(forced_schema(tools, self.name, self.parallel))))
            return guide | {"stop_words": None, "stop_token_ids": None}  # they could only break a call
        markers = FORMATS[self.description.tool_format].MARKUP if self._may_call else ()
        return {
            "kept_special_tokens": [*markers, *((THINK, END_THINK) if self.description.reasons else ())],
            "prompt_text_tokens": _PROMPT_ENDING_TOKENS if self.description.reasons else None,
        }

    def field_names(self) -> dict[str, str]:
        return (
            dict.fromkeys(("guided_decoding_guide", "guided_decoding_guide_type"), "tools")
            if self.mode == "required"
            else {}
        )

    def parser(self, prompt_ending: str) -> Parser:
        if self.mode == "required":
            return forced_parser(self.name)
        names = [function.name for function in self.functions]
        parser = tool_parser(self.description.tool_format, names) if self._may_call else plain_parser()
        if self.description.reasons and not self.guided:  # a grammar holds from the first token
            return reasoning_parser(parser, prompt_is_thinking(prompt_ending))
        return parser

    def new_call_id(self) -> str:
        """It comes back in later messages, and Mistral's templates insist on nine letters or digits."""
        prefix, length = ("", 9) if self.description.tool_format == "mistral" else ("call_", 24)
        return prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))

    @property
    def _may_call(self) -> bool:
        return self.mode == "auto" and bool(self.functions) and not self.guided


class Turn:
    """One answer of the assistant, read piece by piece."""

    def __init__(self, conversation: Conversation, first: Piece) -> None:
        self._parser, self._parallel = conversation.parser(first.prompt_text), conversation.parallel
        self._num_calls = 0
        self._arguments: list[str] = []  # of the latest call
        self.cut = False
        """Whether one of the client's stops has ended it in the middle of a call."""

    def read(self, piece: Piece) -> list[Event]:
        events = list(filter(self._take, self._parser.feed(piece.text)))
        if piece.finish_reason:
            # A parser makes the best of an open call, so one that is not whole by now was not written whole.
            whole = not self._num_calls or _is_json("".join(self._arguments))
            held = list(filter(self._take, self._parser.finish()))
            self.cut = piece.stop_reason is not None and (not whole or CallStart in map(type, held))
            events += held
        return events

    def _take(self, event: Event) -> bool:
        """False if it belongs to a call too many."""
        self._num_calls += isinstance(event, CallStart)
        if not (self._parallel or self._num_calls <= 1):
            return isinstance(event, Content | Reasoning)
        if isinstance(event, CallStart):
            self._arguments.clear()
        elif isinstance(event, Arguments):
            self._arguments.append(event.text)
        return True


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
