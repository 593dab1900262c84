"""A chat with tools: what chat completions, the Responses API and the Messages API have in common."""

import json
import secrets
import string
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import OutputDelta
from steadylm.gateway.images import images_in
from steadylm.gateway.receipts.format import Chat
from steadylm.gateway.request_body import JsonObject, RequestPart, json_text
from steadylm.gateway.response_format import OutputSpec, describes_whole_output, structured_output_inputs
from steadylm.protocol.grammar import SCHEMA_MISMATCH
from steadylm.protocol.images import IMAGES
from steadylm.protocol.response import ServerInfo
from steadylm.text.chat_messages import ANSWER_IN_JSON, ROLE_SYNONYMS
from steadylm.text.tool_parsers.base import (
    ArgumentsDelta,
    ContentDelta,
    OutputParser,
    ParserEvent,
    ReasoningDelta,
    ToolCallStart,
)
from steadylm.text.tool_parsers.formats import TOOL_PARSERS
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.tool_parsers.parsers import create_answer_parser, create_forced_parser, create_tool_parser
from steadylm.text.tool_parsers.tool_choice import ToolDefinition, build_tool_choice_schema
from steadylm.text.tool_parsers.turn import PROMPT_TAIL_TOKENS, TURN_GUIDE_TYPE, Turn

MAX_TOOLS = 512
ToolName = Annotated[str, Field(pattern=r"^[^\s\"\\]{1,128}$")]
ToolMode = Literal["none", "auto", "required"]
_ID_CHARACTERS = string.ascii_letters + string.digits
_read_output_format = lru_cache(maxsize=4)(OutputFormat.from_json)


class Function(RequestPart):
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False

    def for_template(self) -> JsonObject:
        return {
            "type": "function",
            "function": self.model_dump(include={"name", "description", "parameters"}, exclude_none=True),
        }


@dataclass(frozen=True)
class Conversation:
    messages: list[JsonObject]
    functions: list[Function]
    mode: ToolMode
    name: str | None
    """The function that must be called, if one is named. The mode is then `required`."""
    parallel: bool
    output_spec: OutputSpec | None
    server_info: ServerInfo
    thinking_budget: int | None = None
    """The most tokens that the model may spend on reasoning."""

    def __post_init__(self) -> None:
        names = [function.name for function in self.functions]
        if len(set(names)) < len(names):
            raise ApiError.invalid("tools", "has two functions of one name")
        if self.mode == "required" and (not names or self.name not in (None, *names)):
            raise ApiError.invalid("tool_choice", "asks for a function that is not in tools")

    def prompt_inputs(self) -> dict[str, Any]:
        """If the chat has images, `Backend.with_image_files` must read them before these inputs are sent."""
        tools = [function.for_template() for function in self.functions] if self.mode != "none" else []
        inputs = {
            "messages": json_text(self._prompt_messages, fallback=lambda image: {"type": "image"}),
            "tools": json_text(tools) if tools else None,
        }
        return inputs | {IMAGES: images} if (images := images_in(self.messages)) else inputs

    def output_inputs(self) -> dict[str, Any]:
        """The tensors that make the output fit the parser. They override the request's own."""
        spec = (TURN_GUIDE_TYPE, msgspec.json.encode(self._turn).decode()) if self._turn else self._answer_spec
        inputs = structured_output_inputs(spec) | {
            "kept_special_tokens": self._output_format.kept_special_tokens(self._may_call),
            "prompt_text_tokens": PROMPT_TAIL_TOKENS if self._output_format.has_reasoning else None,
        }
        no_stops = {"stop_words": None, "stop_token_ids": None}  # a stop could only break a forced call
        return inputs | no_stops if self.mode == "required" else inputs

    def for_receipt(self) -> tuple[Chat, dict[str, str | None]]:
        """What a verifier derives `output_inputs` and the parser from: a `Chat`, and the answer's own format."""
        functions = [
            each.model_dump(include=set(Function.model_fields), exclude_defaults=True) for each in self.functions
        ]
        chat = Chat(
            functions=json_text(functions) if functions else None,
            tool_choice=self.mode,
            required_function=self.name,
            parallel_tool_calls=self.parallel,
            thinking_token_budget=self.thinking_budget,
        )
        kind, guide = self.output_spec or (None, None)
        return chat, {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}

    def field_names(self) -> dict[str, str]:
        if self.output_spec and self.mode != "required":
            return {}
        return dict.fromkeys(("guided_decoding_guide", "guided_decoding_guide_type"), "tools")

    def parser(self, prompt_ending: str) -> OutputParser:
        tool_format, turn = self._output_format.tool_format, self._turn
        tools = {function.name: function.parameters for function in self.functions} if self._may_call else {}
        if self._answer_spec is None or self._answer_spec[0] == "structural_tag":
            return create_tool_parser(tool_format, tools, self._reasoning_format, prompt_ending)
        reasoning_format = self._reasoning_format if turn else None  # or else the format applies from the first token
        if self.mode == "required":
            return create_forced_parser(self.name, reasoning_format, prompt_ending)
        return create_answer_parser(tool_format, tools if turn else {}, reasoning_format, prompt_ending)

    def new_call_id(self, name: str, index: int) -> str:
        """An id for the answer's call number `index`, in the form that the model expects to see in later prompts."""
        earlier = (message.get("tool_calls") for message in self.messages)  # not validated in the gateway
        number = index + sum(len(calls) for calls in earlier if isinstance(calls, list))
        random = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(24))
        return TOOL_PARSERS[self._output_format.tool_format].call_id.format(random=random, name=name, index=number)

    @property
    def _prompt_messages(self) -> list[JsonObject]:
        """If the model must either call or answer in JSON, each tool result says so."""
        if not (self._may_call and self.output_spec and self.output_spec[0] in ("json", "json_schema")):
            return self.messages
        return [
            each | {ANSWER_IN_JSON: True} if ROLE_SYNONYMS.get(each["role"], each["role"]) == "tool" else each
            for each in self.messages
        ]

    @property
    def _output_format(self) -> OutputFormat:
        info = self.server_info
        return _read_output_format(info.output_format, info.tool_format, info.has_reasoning)

    @property
    def _reasoning_format(self) -> str | None:
        return self._output_format.reasoning_format if self._output_format.has_reasoning else None

    @property
    def _may_call(self) -> bool:
        return self.mode == "auto" and bool(self.functions)

    @cached_property
    def _answer_spec(self) -> OutputSpec | None:
        """The format of what follows the reasoning. Forced calls are plain JSON, which any model can write."""
        if self.mode != "required":
            return self.output_spec
        tools = [ToolDefinition(each.name, each.parameters or {}, each.strict) for each in self.functions]
        return "json_schema", json_text(build_tool_choice_schema(tools, self.name, self.parallel))

    @cached_property
    def _turn(self) -> Turn | None:
        """What the server is to compose a grammar from. None if `_answer_spec` alone says what the output may be."""
        answer, reasons = self._answer_spec, self._reasoning_format is not None
        budget = self.thinking_budget if reasons else None
        # A structural tag has its own rules for the calls.
        functions = self.functions if self._may_call and not (answer and answer[0] == "structural_tag") else []
        if answer and describes_whole_output(answer, self._reasoning_format):
            if functions or budget is not None:
                other = "tools" if functions else "a budget for thinking"
                raise ApiError(400, f"a format that names a token or the end of reasoning cannot go with {other}")
            return None
        has_several_parts = answer and (reasons or functions)
        if not (has_several_parts or budget is not None or any(each.strict for each in functions)):
            return None
        tools = (ToolDefinition(each.name, (each.strict and each.parameters) or {}, each.strict) for each in functions)
        return Turn(answer, tuple(tools), self.parallel, budget)


class AssistantTurn:
    """Parses one answer, delta by delta, into content, reasoning and tool calls."""

    def __init__(self, conversation: Conversation, first_output: OutputDelta) -> None:
        self._parser, self._parallel = conversation.parser(first_output.prompt_text), conversation.parallel
        self._num_calls = 0
        self._arguments: list[str] = []  # of the latest call
        self.was_cut_in_call = False
        """Whether a stop string or stop token ended the answer in the middle of a tool call."""
        self.schema_mismatch: str | None = None
        """How the finished answer or call differs from a part of its schema that the grammar could not enforce."""

    def read(self, output: OutputDelta) -> list[ParserEvent]:
        events = list(filter(self._accept, self._parser.feed(output.text)))
        if output.finish_reason:
            if str(output.stop_reason).startswith(f"{SCHEMA_MISMATCH}: "):
                self.schema_mismatch = str(output.stop_reason)
            # `finish` completes an open call as best it can, so check the arguments before calling it.
            is_complete = not self._num_calls or _is_json("".join(self._arguments))
            held = list(filter(self._accept, self._parser.finish()))
            was_stopped = output.stop_reason is not None and not self.schema_mismatch
            self.was_cut_in_call = was_stopped and (not is_complete or ToolCallStart in map(type, held))
            events += held
        return events

    def _accept(self, event: ParserEvent) -> bool:
        """Return False for the events of a second call if `parallel_tool_calls` is off."""
        self._num_calls += isinstance(event, ToolCallStart)
        if not (self._parallel or self._num_calls <= 1):
            return isinstance(event, ContentDelta | ReasoningDelta)
        if isinstance(event, ToolCallStart):
            self._arguments.clear()
        elif isinstance(event, ArgumentsDelta):
            self._arguments.append(event.text)
        return True


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
