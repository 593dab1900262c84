"""A request's messages and content blocks, and the chat messages that they become."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, ValidationInfo, field_validator

from steadylm.gateway.anthropic.signature import read_signature
from steadylm.gateway.anthropic.validation import ClosedPart, one_of
from steadylm.gateway.chat_prompt import SourcedMessage
from steadylm.gateway.images import ChatContent, ImageSource, chat_content
from steadylm.gateway.request_body import FailFastList, JsonObject, RequestPart, json_text, unsupported

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class TextBlock(RequestPart):
    type: Literal["text"]
    text: str

    def for_template(self) -> str:
        return self.text


PlainText = str | FailFastList[Annotated[TextBlock, one_of("text")]]


class _Base64Source(RequestPart):
    type: Literal["base64"]
    data: str


class _UrlSource(RequestPart):
    type: Literal["url"]
    url: str


class ImageBlock(RequestPart):
    type: Literal["image"]
    source: Annotated[_Base64Source | _UrlSource, Discriminator("type"), one_of("base64", "url")]

    def for_template(self, place: str) -> ImageSource:
        if isinstance(self.source, _UrlSource):
            return ImageSource(place, url=self.source.url)
        return ImageSource(place, base64=self.source.data)


class _Citations(RequestPart):
    enabled: Annotated[bool, unsupported("citing sources")] = False


class _TextSource(RequestPart):
    type: Literal["text"]
    data: str


class _ContentSource(RequestPart):
    type: Literal["content"]
    content: PlainText


class DocumentBlock(RequestPart):
    type: Literal["document"]
    source: Annotated[_TextSource | _ContentSource, Discriminator("type"), one_of("text", "content")]
    title: str = ""
    context: str = ""
    citations: _Citations | None = None

    def for_template(self) -> str:
        text = self.source.data if isinstance(self.source, _TextSource) else text_of(self.source.content)
        return _quoted("document", text, Title=self.title, Context=self.context)


class SearchResultBlock(RequestPart):
    type: Literal["search_result"]
    source: str
    title: str
    content: PlainText
    citations: _Citations | None = None

    def for_template(self) -> str:
        return _quoted("search_result", text_of(self.content), Title=self.title, Source=self.source)


class ToolReferenceBlock(RequestPart):
    """The result of a client's own tool search. It loads a tool that has `defer_loading`."""

    type: Literal["tool_reference"]
    tool_name: str

    def for_template(self) -> str:
        return f"The tool {self.tool_name} is now available."


_ResultBlock = Annotated[
    TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock,
    Discriminator("type"),
    one_of("text", "image", "document", "search_result", "tool_reference"),
]


class ToolResultBlock(RequestPart):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | FailFastList[_ResultBlock] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def for_template(self, place: str) -> JsonObject:
        """Chat templates have no flag for a failed call, so the text says it."""
        content = _content_of(_placed(self.content, f"{place}.content"))
        if self.is_error or self.status == "failed":
            content = _with_prefix("Error: ", content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class ToolUseBlock(RequestPart):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject

    def for_template(self) -> JsonObject:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": json_text(self.input)}}


class ThinkingBlock(RequestPart):
    type: Literal["thinking"]
    signature: Any = None
    thinking: str = Field("", validate_default=True)

    @field_validator("thinking")
    @classmethod
    def _restore_omitted_thoughts(cls, thoughts: str, info: ValidationInfo) -> str:
        if thoughts or not (signature := info.data["signature"]):
            return thoughts
        try:
            return read_signature(str(signature))
        except ValueError:
            raise ValueError("is empty, and this server cannot read the block's signature; remove the block") from None


_UserBlock = Annotated[
    TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolResultBlock,
    Discriminator("type"),
    one_of("text", "image", "document", "search_result", "tool_result"),
]
_AssistantBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock, Discriminator("type"), one_of("text", "thinking", "tool_use")
]


class UserMessage(ClosedPart):
    role: Literal["user"]
    content: str | FailFastList[_UserBlock]


class AssistantMessage(ClosedPart):
    role: Literal["assistant"]
    content: str | FailFastList[_AssistantBlock]


class _TurnConfig(ClosedPart):
    effort: Effort | None = None


class SystemMessage(ClosedPart):
    """An instruction in the middle of a chat."""

    role: Literal["system"]
    content: PlainText = ""
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _TurnConfig = _TurnConfig()


Message = Annotated[
    UserMessage | AssistantMessage | SystemMessage,
    Discriminator("role"),
    one_of("user", "assistant", "system", key="role"),
]
_TextualBlock = TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
_Block = _TextualBlock | ImageBlock | ToolResultBlock | ToolUseBlock | ThinkingBlock
_PlacedBlock = tuple[str, _Block]
"""A block with its place in the request, such as `messages[2].content[0]`."""


def chat_messages(system: PlainText, messages: Sequence[Message]) -> Iterator[SourcedMessage]:
    """Neighbors of one role are one turn, as at Anthropic. Each tool result becomes a message of its own."""
    if system_text := text_of(system):
        yield SourcedMessage("system", {"role": "system", "content": system_text})
    for role, run in groupby(_shown(messages), lambda numbered: numbered[1].role):
        turn = [(f"messages[{index}]", message) for index, message in run]
        blocks = [block for place, message in turn for block in _placed(message.content, f"{place}.content")]
        for message in [_assistant_message(blocks)] if role == "assistant" else _other_messages(role, blocks):
            yield SourcedMessage(turn[0][0], message)


def referenced_tools(messages: Sequence[Message]) -> set[str]:
    results = (block for message in messages for block in message.content if isinstance(block, ToolResultBlock))
    return {block.tool_name for result in results for block in result.content if isinstance(block, ToolReferenceBlock)}


def text_of(content: str | Iterable[_Block]) -> str:
    """The blocks that are text, with a line break between them, as for the text parts of a chat completion."""
    if isinstance(content, str):
        return content
    return "\n".join(block.for_template() for block in content if isinstance(block, _TextualBlock))


def _shown(messages: Sequence[Message]) -> Iterator[tuple[int, Message]]:
    """Skip the system messages that have expired or have no text, and an empty prefill."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    for index, message in enumerate(messages):
        if isinstance(message, SystemMessage):
            has_expired = message.clear_at == "next_user_message" and index < last_user
            if message.content and not has_expired:
                yield index, message
        else:
            is_prefill = message.role == "assistant" and index == len(messages) - 1
            if message.content or not is_prefill:
                yield index, message


def _placed(content: str | Sequence[_Block], place: str) -> list[_PlacedBlock]:
    if isinstance(content, str):
        return [(place, TextBlock(type="text", text=content))] if content else []
    return [(f"{place}[{index}]", block) for index, block in enumerate(content)]


def _content_of(blocks: Iterable[_PlacedBlock]) -> ChatContent:
    return chat_content(
        block.for_template(place) if isinstance(block, ImageBlock) else text_of([block]) for place, block in blocks
    )


def _with_prefix(prefix: str, content: ChatContent) -> ChatContent:
    if isinstance(content, str):
        return prefix + content
    if isinstance(first := content[0], ImageSource):
        return [{"type": "text", "text": prefix}, *content]
    return [first | {"text": prefix + first["text"]}, *content[1:]]


def _assistant_message(placed: Sequence[_PlacedBlock]) -> JsonObject:
    blocks = [block for _, block in placed]
    message: JsonObject = {"role": "assistant", "content": text_of(blocks)}
    if thoughts := "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)):
        message["reasoning_content"] = thoughts
    if calls := [block.for_template() for block in blocks if isinstance(block, ToolUseBlock)]:
        message["tool_calls"] = calls
    return message


def _other_messages(role: str, blocks: Sequence[_PlacedBlock]) -> list[JsonObject]:
    messages: list[JsonObject] = []
    for are_results, run in groupby(blocks, lambda placed: isinstance(placed[1], ToolResultBlock)):
        if are_results:
            messages += (block.for_template(place) for place, block in run if isinstance(block, ToolResultBlock))
        else:
            messages.append({"role": role, "content": _content_of(run)})
    return messages or [{"role": role, "content": ""}]


def _quoted(tag: str, text: str, **headings: str) -> str:
    lines = [f"{name}: {value}" for name, value in headings.items() if value]
    return "\n".join([f"<{tag}>", *lines, text, f"</{tag}>"])
