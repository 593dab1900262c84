"""An answer's content blocks, and the events that stream them."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator

import pydantic_core

from steadylm.gateway.anthropic.signature import write_signature
from steadylm.gateway.request_body import JsonObject, json_text
from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ParserEvent, ToolCallStart

INVALID_JSON = "INVALID_JSON"
"""A call's `input` must be an object. Whatever else the model has written is passed on under this key."""


class _Block(ABC):
    def __init__(self) -> None:
        self.chunks: list[str] = []

    @abstractmethod
    def empty(self) -> JsonObject:
        """The block as `content_block_start` has it."""

    @abstractmethod
    def delta(self, text: str) -> JsonObject: ...

    @abstractmethod
    def finish(self, text: str, is_cut: bool) -> tuple[JsonObject, list[JsonObject]]:
        """Return the whole block, and the deltas that are left to send."""


class _Text(_Block):
    def empty(self) -> JsonObject:
        return {"type": "text", "text": ""}

    def delta(self, text: str) -> JsonObject:
        return {"type": "text_delta", "text": text}

    def finish(self, text: str, is_cut: bool) -> tuple[JsonObject, list[JsonObject]]:
        return self.empty() | {"text": text}, []


class _Thinking(_Block):
    def __init__(self, is_omitted: bool) -> None:
        super().__init__()
        self._is_omitted = is_omitted

    def empty(self) -> JsonObject:
        return {"type": "thinking", "thinking": "", "signature": ""}

    def delta(self, text: str) -> JsonObject:
        return {"type": "thinking_delta", "thinking": "" if self._is_omitted else text}

    def finish(self, text: str, is_cut: bool) -> tuple[JsonObject, list[JsonObject]]:
        shown, signature = ("", write_signature(text)) if self._is_omitted else (text, write_signature())
        block = self.empty() | {"thinking": shown, "signature": signature}
        return block, [{"type": "signature_delta", "signature": signature}]


class _ToolUse(_Block):
    """Input that is not streamed is held until it ends. Its deltas are empty meanwhile, so the stream does not idle."""

    def __init__(self, name: str, is_streamed: bool) -> None:
        super().__init__()
        # Not `Conversation.new_call_id`, as Anthropic's clients refuse ids such as Kimi's `functions.tide:0`. When
        # this id comes back in a chat, the server gives it the form that the chat template needs.
        self._id, self._name, self._is_streamed = f"toolu_{uuid.uuid4().hex[:24]}", name, is_streamed

    def empty(self) -> JsonObject:
        return {"type": "tool_use", "id": self._id, "name": self._name, "input": {}}

    def delta(self, text: str) -> JsonObject:
        return {"type": "input_json_delta", "partial_json": text if self._is_streamed else ""}

    def finish(self, text: str, is_cut: bool) -> tuple[JsonObject, list[JsonObject]]:
        """A cut call streams as unfinished JSON. Its `input` has the finished values, as the SDK would read them."""
        try:
            arguments = pydantic_core.from_json(text or "{}", allow_inf_nan=False, allow_partial=is_cut)
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            arguments = {INVALID_JSON: text}
            text = json_text(arguments)
        held = [] if self._is_streamed else [{"type": "input_json_delta", "partial_json": text}]
        return self.empty() | {"input": arguments}, held


class ContentWriter:
    """Turns a parser's events into the stream's events. `blocks` is what a client gets by accumulating those."""

    def __init__(self, streamed_tools: Collection[str], omits_thoughts: bool) -> None:
        self._streamed_tools, self._omits_thoughts = streamed_tools, omits_thoughts
        self.blocks: list[JsonObject] = []
        self._open: _Block | None = None

    @property
    def has_call(self) -> bool:
        return any(block["type"] == "tool_use" for block in self.blocks)

    def write(self, parsed: ParserEvent) -> Iterator[JsonObject]:
        if block := self._block_begun_by(parsed):
            yield from self.close()
            self._open = block
            yield self._event("start", content_block=block.empty())
        if not isinstance(parsed, ToolCallStart):
            assert self._open is not None
            self._open.chunks.append(parsed.text)
            yield self._event("delta", delta=self._open.delta(parsed.text))

    def close(self, is_cut: bool = False) -> Iterator[JsonObject]:
        """`is_cut` means that a limit or a stop sequence has ended the answer, and not the model."""
        if self._open is not None:
            block, deltas = self._open.finish("".join(self._open.chunks), is_cut)
            yield from (self._event("delta", delta=delta) for delta in deltas)
            yield self._event("stop")
            self.blocks.append(block)
            self._open = None

    def _block_begun_by(self, parsed: ParserEvent) -> _Block | None:
        match parsed:
            case ToolCallStart(name):
                return _ToolUse(name, name in self._streamed_tools)
            case ArgumentsDelta():
                return None
            case ContentDelta():
                return None if isinstance(self._open, _Text) else _Text()
            case _:
                return None if isinstance(self._open, _Thinking) else _Thinking(self._omits_thoughts)

    def _event(self, name: str, **fields: JsonObject) -> JsonObject:
        return {"type": f"content_block_{name}", "index": len(self.blocks), **fields}
