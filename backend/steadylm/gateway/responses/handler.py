"""The /v1/responses API: its input items, its output items, and the events that stream them."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from steadylm.gateway.conversation import (
    MAX_TOOLS,
    AssistantTurn,
    Conversation,
    Function,
    ToolMode,
    ToolName,
)
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest, Generation, Logprobs
from steadylm.gateway.logprobs import chat_logprobs, output_logprobs
from steadylm.gateway.messages import TemplateFields, TextPart, content_text
from steadylm.gateway.request_body import (
    FailFastDict,
    FailFastList,
    JsonObject,
    RequestPart,
    SamplingBody,
    bounded_like,
    unsupported,
)
from steadylm.gateway.response_format import ResponseFormat
from steadylm.protocol.response import ServerInfo
from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ParserEvent, ToolCallStart


class MessageItem(RequestPart):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | FailFastList[TextPart]


class FunctionCallItem(RequestPart):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class FunctionOutputItem(RequestPart):
    type: Literal["function_call_output"]
    call_id: str
    output: str | FailFastList[TextPart]


class ReasoningItem(RequestPart):
    """Earlier reasoning is left out of the prompt."""

    type: Literal["reasoning"]


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item",
        custom_error_message="be a message, a function_call, a function_call_output or reasoning",
    ),
]


class FlatFunction(Function):
    type: Literal["function"]


class FlatChoice(RequestPart):
    type: Literal["function"]
    name: ToolName


class TextOptions(RequestPart):
    format: ResponseFormat | None = None


class ReasoningOptions(RequestPart):
    effort: str | None = None


_STATELESS = unsupported("keeping state between requests")


class ResponsesRequest(SamplingBody, TemplateFields):
    input: str | FailFastList[InputItem]
    instructions: str | None = None
    max_output_tokens: int | None = bounded_like("max_tokens")
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: FailFastList[FlatFunction] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolMode | FlatChoice = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: int | None = bounded_like("num_top_tokens")
    include: FailFastList[str] = []
    metadata: FailFastDict[str, str] = {}

    previous_response_id: Annotated[Any, _STATELESS] = None
    conversation: Annotated[Any, _STATELESS] = None
    prompt: Annotated[Any, _STATELESS] = None
    background: Annotated[bool, _STATELESS] = False
    truncation: Annotated[str, unsupported("dropping items to fit", "disabled")] = "disabled"
    # These configure OpenAI's own service. They are accepted and have no effect.
    store: bool | None = None
    max_tool_calls: int | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def messages(self) -> list[JsonObject]:
        messages: list[JsonObject] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            match item:
                case MessageItem():
                    messages.append({"role": item.role, "content": content_text(item.content)})
                case FunctionCallItem():
                    if not messages or messages[-1]["role"] != "assistant":
                        messages.append({"role": "assistant", "content": ""})
                    call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    messages[-1].setdefault("tool_calls", []).append(call)
                case FunctionOutputItem():
                    messages.append(
                        {"role": "tool", "tool_call_id": item.call_id, "content": content_text(item.output)}
                    )
        return messages


@dataclass
class OutputItem:
    """One item of a response's `output`. `open`, `append` and `close` return its streaming events."""

    index: int
    id: str = field(init=False)
    chunks: list[str] = field(default_factory=list, init=False)

    id_prefix = ""
    event_prefix = ""
    """As in `response.<event_prefix>.delta`."""

    def __post_init__(self) -> None:
        self.id = f"{self.id_prefix}_{uuid.uuid4().hex}"

    def own_fields(self, text: str | None) -> JsonObject:
        """`text` is None for an item that has just been opened."""
        raise NotImplementedError

    def to_json(self, status: str) -> JsonObject:
        return {"id": self.id, "status": status} | self.own_fields(
            None if status == "in_progress" else "".join(self.chunks)
        )

    def open(self) -> Iterator[JsonObject]:
        yield {"type": "response.output_item.added", "output_index": self.index, "item": self.to_json("in_progress")}

    def append(self, text: str, logprobs: Logprobs) -> JsonObject:
        self.chunks.append(text)
        return self._event(f"{self.event_prefix}.delta", delta=text)

    def close(self, status: str) -> Iterator[JsonObject]:
        yield {"type": "response.output_item.done", "output_index": self.index, "item": self.to_json(status)}

    def _event(self, name: str, /, **fields: object) -> JsonObject:
        return {"type": f"response.{name}", "item_id": self.id, "output_index": self.index, **fields}


@dataclass
class FunctionCallOutput(OutputItem):
    call_id: str
    name: str

    id_prefix, event_prefix = "fc", "function_call_arguments"

    def own_fields(self, text: str | None) -> JsonObject:
        return {"type": "function_call", "call_id": self.call_id, "name": self.name, "arguments": text or ""}

    def close(self, status: str) -> Iterator[JsonObject]:
        yield self._event(f"{self.event_prefix}.done", name=self.name, arguments="".join(self.chunks))
        yield from super().close(status)


class _SinglePartOutput(OutputItem):
    """An item whose `content` is a list of one part."""

    def part(self, text: str) -> JsonObject:
        return {"type": self.event_prefix, "text": text}

    def open(self) -> Iterator[JsonObject]:
        yield from super().open()
        yield self._event("content_part.added", part=self.part(""))

    def close(self, status: str) -> Iterator[JsonObject]:
        part = self.part("".join(self.chunks))
        yield self._event(f"{self.event_prefix}.done", **{key: part[key] for key in part.keys() & {"text", "logprobs"}})
        yield self._event("content_part.done", part=part)
        yield from super().close(status)

    def _event(self, name: str, /, **fields: object) -> JsonObject:
        return super()._event(name, content_index=0, **fields)


class ReasoningOutput(_SinglePartOutput):
    id_prefix, event_prefix = "rs", "reasoning_text"

    def own_fields(self, text: str | None) -> JsonObject:
        return {"type": "reasoning", "summary": [], "content": [] if text is None else [self.part(text)]}


@dataclass
class MessageOutput(_SinglePartOutput):
    logprobs: Logprobs = field(default_factory=list)

    id_prefix, event_prefix = "msg", "output_text"

    def own_fields(self, text: str | None) -> JsonObject:
        return {"type": "message", "role": "assistant", "content": [] if text is None else [self.part(text)]}

    def part(self, text: str) -> JsonObject:
        return super().part(text) | {"annotations": [], "logprobs": chat_logprobs(self.logprobs[:])}

    def append(self, text: str, logprobs: Logprobs) -> JsonObject:
        self.logprobs += logprobs
        return super().append(text, logprobs) | {"logprobs": chat_logprobs(logprobs)}


_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
}


class ResponsesHandler:
    """An unstreamed response is built from the same events as a stream. It is the content of the last one."""

    def __init__(self, body: ResponsesRequest, server_info: ServerInfo) -> None:
        self._body, self._adapter, tool_choice = body, body.chosen_adapter(server_info), body.tool_choice
        self._output_spec = body.text.format.to_spec("text.format") if body.text.format else None
        self._conversation = Conversation(
            messages=body.messages(),
            functions=list(body.tools),
            mode=tool_choice if isinstance(tool_choice, str) else "required",
            name=None if isinstance(tool_choice, str) else tool_choice.name,
            parallel=body.parallel_tool_calls,
            output_spec=self._output_spec,
            server_info=server_info,
        )
        self.id = f"resp_{uuid.uuid4().hex}"
        self._header = body.model_dump(include=_ECHOED_FIELDS) | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._adapter or server_info.model_name,
            "store": False,
        }
        self._done_items: list[JsonObject] = []
        self._open_item: OutputItem | None = None
        self._unsent_logprobs: Logprobs = []

    def generate_request(self) -> GenerateRequest:
        body, conversation = self._body, self._conversation
        inputs = body.sampling_inputs() | conversation.output_inputs()
        inputs |= conversation.prompt_inputs() | body.template_inputs(reasoning_effort=body.reasoning.effort)
        inputs |= {"max_tokens": body.max_output_tokens, "adapter": self._adapter}
        if body.wants_logprobs:
            inputs |= {"return_token_scores": True, "num_top_tokens": body.top_logprobs}
        names = {
            "messages": "input",
            "return_token_scores": "top_logprobs",
            "guided_decoding_guide": "text.format",
            "guided_decoding_guide_type": "text.format",
        }
        return GenerateRequest([inputs], body.field_names() | names | conversation.field_names())

    async def full_response(self, generation: Generation) -> JsonObject:
        async for event in self._events(generation):
            response: JsonObject = event.get("response", {})
        return response

    async def stream_events(self, generation: Generation) -> AsyncIterator[JsonObject]:
        numbers = itertools.count()
        try:
            async for event in self._events(generation):
                yield event | {"sequence_number": next(numbers)}
        except ApiError as error:
            response = self._response("failed", error={"code": "server_error", "message": str(error)})
            yield {"type": "response.failed", "response": response, "sequence_number": next(numbers)}

    async def _events(self, generation: Generation) -> AsyncIterator[JsonObject]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response("in_progress")}
        turn = None
        async for output in generation:
            turn = turn or AssistantTurn(self._conversation, output)
            self._unsent_logprobs += output_logprobs(output)
            for parsed in turn.read(output):
                for event in self._on_parser_event(parsed):
                    yield event
        status = "completed" if output.finish_reason == "stop" else "incomplete"
        for event in self._close("incomplete" if turn and turn.was_cut_in_call else status):
            yield event
        details = None if status == "completed" else {"reason": "max_output_tokens"}
        response = self._response(status, incomplete_details=details, usage=_usage(generation))
        yield {"type": f"response.{status}", "response": response}

    def _on_parser_event(self, parsed: ParserEvent) -> Iterator[JsonObject]:
        if isinstance(parsed, ToolCallStart):
            yield from self._close("completed")
            num_calls = sum(item["type"] == "function_call" for item in self._done_items)
            call_id = self._conversation.new_call_id(parsed.name, num_calls)
            self._open_item = FunctionCallOutput(len(self._done_items), call_id, parsed.name)
            yield from self._open_item.open()
            return
        kind = MessageOutput if isinstance(parsed, ContentDelta) else ReasoningOutput
        if not isinstance(self._open_item, FunctionCallOutput if isinstance(parsed, ArgumentsDelta) else kind):
            yield from self._close("completed")
            self._open_item = kind(len(self._done_items))
            yield from self._open_item.open()
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        yield self._open_item.append(parsed.text, logprobs)

    def _close(self, status: str) -> Iterator[JsonObject]:
        if self._open_item is not None:
            yield from self._open_item.close(status)
            self._done_items.append(self._open_item.to_json(status))
            self._open_item = None

    def _response(self, status: str, **fields: object) -> JsonObject:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return self._header | unset | {"status": status, "output": list(self._done_items), **fields}


def _usage(generation: Generation) -> JsonObject:
    return {
        "input_tokens": generation.input_tokens,
        "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": generation.output_tokens,
        # reasoning is found in the text, so its tokens are not counted
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": generation.input_tokens + generation.output_tokens,
    }
