"""The items of a response's `output`, and the events that stream them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import pydantic_core

from steadylm.gateway.generation import Logprobs
from steadylm.gateway.logprobs import chat_logprobs
from steadylm.gateway.request_body import JsonObject
from steadylm.gateway.responses.custom_input import CustomInputReader
from steadylm.gateway.responses.ids import item_id
from steadylm.gateway.responses.input_items import UNENCRYPTED
from steadylm.gateway.responses.tools import CallableTool


@dataclass
class OutputItem:
    """`open`, `append` and `close` return the item's streaming events."""

    response_id: str
    index: int
    id: str = field(init=False)
    chunks: list[str] = field(default_factory=list, init=False)

    id_prefix = ""

    def __post_init__(self) -> None:
        self.id = item_id(self.id_prefix, self.response_id, self.index)

    @property
    def text(self) -> str:
        return "".join(self.chunks)

    def own_fields(self, text: str | None) -> JsonObject:
        """`text` is None for an item that has just been opened."""
        raise NotImplementedError

    def to_json(self, status: str) -> JsonObject:
        return {"id": self.id, "status": status} | self.own_fields(None if status == "in_progress" else self.text)

    def as_input(self) -> JsonObject:
        """What a later prompt needs of the item."""
        return {"id": self.id} | self.own_fields(self.text)

    def open(self) -> Iterator[JsonObject]:
        yield {"type": "response.output_item.added", "output_index": self.index, "item": self.to_json("in_progress")}

    def append(self, text: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        raise NotImplementedError

    def close(self, status: str) -> Iterator[JsonObject]:
        yield {"type": "response.output_item.done", "output_index": self.index, "item": self.to_json(status)}

    def _event(self, name: str, /, **fields: object) -> JsonObject:
        return {"type": f"response.{name}", "item_id": self.id, "output_index": self.index, **fields}


@dataclass
class MessageOutput(OutputItem):
    logprobs: Logprobs = field(default_factory=list, init=False)

    id_prefix = "msg"

    def own_fields(self, text: str | None) -> JsonObject:
        return {"type": "message", "role": "assistant", "content": [] if text is None else [self._part(text)]}

    def as_input(self) -> JsonObject:
        return {"id": self.id, "type": "message", "role": "assistant", "content": self.text}

    def open(self) -> Iterator[JsonObject]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part=self._part(""))

    def append(self, text: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        self.chunks.append(text)
        self.logprobs += logprobs
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=chat_logprobs(logprobs))

    def close(self, status: str) -> Iterator[JsonObject]:
        part = self._part(self.text)
        yield self._event("output_text.done", content_index=0, text=part["text"], logprobs=part["logprobs"])
        yield self._event("content_part.done", content_index=0, part=part)
        yield from super().close(status)

    def _part(self, text: str) -> JsonObject:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": chat_logprobs(self.logprobs[:])}


@dataclass
class ReasoningOutput(OutputItem):
    """The reasoning is in `content`. It is repeated in the fields that some clients show and send back instead."""

    with_summary: bool
    with_encrypted_content: bool

    id_prefix = "rs"

    def own_fields(self, text: str | None) -> JsonObject:
        fields: JsonObject = {"type": "reasoning", "summary": [], "content": []}
        if text is not None:
            fields["content"] = [_reasoning_part(text)]
            if self.with_summary:
                fields["summary"] = [_summary_part(text)]
            if self.with_encrypted_content:
                fields["encrypted_content"] = UNENCRYPTED + text
        return fields

    def as_input(self) -> JsonObject:
        return {"id": self.id, "type": "reasoning", "content": [_reasoning_part(self.text)]}

    def open(self) -> Iterator[JsonObject]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part=_reasoning_part(""))
        if self.with_summary:
            yield self._event("reasoning_summary_part.added", summary_index=0, part=_summary_part(""))

    def append(self, text: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        self.chunks.append(text)
        yield self._event("reasoning_text.delta", content_index=0, delta=text)
        if self.with_summary:
            yield self._event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def close(self, status: str) -> Iterator[JsonObject]:
        text = self.text
        yield self._event("reasoning_text.done", content_index=0, text=text)
        yield self._event("content_part.done", content_index=0, part=_reasoning_part(text))
        if self.with_summary:
            yield self._event("reasoning_summary_text.done", summary_index=0, text=text)
            yield self._event("reasoning_summary_part.done", summary_index=0, part=_summary_part(text))
        yield from super().close(status)


def _reasoning_part(text: str) -> JsonObject:
    return {"type": "reasoning_text", "text": text}


def _summary_part(text: str) -> JsonObject:
    return {"type": "summary_text", "text": text}


@dataclass
class CallOutput(OutputItem):
    """`append` takes the pieces of the call's JSON arguments."""

    call_id: str
    namespace: str | None
    name: str

    def _address(self) -> JsonObject:
        return {"call_id": self.call_id, "name": self.name} | ({"namespace": self.namespace} if self.namespace else {})


class FunctionCallOutput(CallOutput):
    id_prefix = "fc"

    def own_fields(self, text: str | None) -> JsonObject:
        return {"type": "function_call", **self._address(), "arguments": text or ""}

    def append(self, text: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        self.chunks.append(text)
        yield self._event("function_call_arguments.delta", delta=text)

    def close(self, status: str) -> Iterator[JsonObject]:
        yield self._event("function_call_arguments.done", name=self.name, arguments=self.text)
        yield from super().close(status)


@dataclass
class CustomCallOutput(CallOutput):
    _reader: CustomInputReader = field(default_factory=CustomInputReader, init=False)

    id_prefix = "ctc"

    def own_fields(self, text: str | None) -> JsonObject:
        return {"type": "custom_tool_call", **self._address(), "input": text or ""}

    def append(self, text: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        yield from self._append_input(self._reader.feed(text))

    def close(self, status: str) -> Iterator[JsonObject]:
        yield from self._append_input(self._reader.finish())
        yield self._event("custom_tool_call_input.done", input=self.text)
        yield from super().close(status)

    def _append_input(self, text: str) -> Iterator[JsonObject]:
        if text:
            self.chunks.append(text)
            yield self._event("custom_tool_call_input.delta", delta=text)


class ToolSearchCallOutput(CallOutput):
    """Its arguments are a JSON value and not a text, so the API has no event for their pieces."""

    id_prefix = "tsc"

    def own_fields(self, text: str | None) -> JsonObject:
        try:
            arguments = pydantic_core.from_json(text or "{}", allow_inf_nan=False)
        except ValueError:
            arguments = text
        return {"type": "tool_search_call", "call_id": self.call_id, "execution": "client", "arguments": arguments}

    def append(self, text: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        self.chunks.append(text)
        yield from ()


_CALL_OUTPUTS: dict[str, type[CallOutput]] = {
    "function": FunctionCallOutput,
    "custom": CustomCallOutput,
    "tool_search": ToolSearchCallOutput,
}


def call_output(response_id: str, index: int, call_id: str, name: str, tool: CallableTool | None) -> CallOutput:
    """A call of a tool that does not exist is passed on under the model's `name`, for the client to correct."""
    if tool is None:
        return FunctionCallOutput(response_id, index, call_id, None, name)
    return _CALL_OUTPUTS[tool.definition.type](response_id, index, call_id, *tool.address)
