"""The items of a request's `input`, and the chat messages that they become."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from steadylm.gateway.chat_prompt import SourcedMessage
from steadylm.gateway.conversation import MAX_TOOLS
from steadylm.gateway.messages import ContentPart, content_for_template
from steadylm.gateway.request_body import FailFastList, JsonObject, RequestPart, json_text
from steadylm.gateway.responses.tools import CUSTOM_INPUT, TOOL_SEARCH, Tool, Toolset
from steadylm.system.errors import short_repr

UNENCRYPTED = "unencrypted:"
"""Begins this server's `encrypted_content`. The reasoning follows as plain text, so that any gateway can read it."""


class _Item(RequestPart):
    id: str | None = None

    id_prefix: ClassVar[str] = ""

    def listed(self) -> JsonObject:
        """The item as `GET /v1/responses/{id}/input_items` shows it."""
        return self.model_dump(exclude_none=True) | {"status": "completed"}


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | FailFastList[ContentPart]

    id_prefix = "msg"

    def listed(self) -> JsonObject:
        parts = [ContentPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        return super().listed() | {"content": [_listed_part(part, self.role) for part in parts]}


def _listed_part(part: ContentPart, role: str) -> JsonObject:
    if part.is_image:
        return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}
    kind = {"type": "output_text", "annotations": []} if role == "assistant" else {"type": "input_text"}
    return kind | {"text": part.text or part.refusal}


class _ReasoningPart(RequestPart):
    type: str | None = None
    text: str = ""


_ReasoningParts = Annotated[
    FailFastList[
        Annotated[_ReasoningPart, BeforeValidator(lambda part: {"text": part} if isinstance(part, str) else part)]
    ],
    BeforeValidator(lambda parts: [parts] if isinstance(parts, str) else parts),
]
"""A plain string stands for a part, or for the whole list."""


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: _ReasoningParts = []
    encrypted_content: str | None = None
    summary: _ReasoningParts = []

    id_prefix = "rs"

    @property
    def text(self) -> str:
        """The reasoning, from the fullest form that the client has kept. Empty if none can be read."""
        carried = self.encrypted_content or ""
        return (
            "\n\n".join(part.text for part in self.content if part.text)
            or (carried.removeprefix(UNENCRYPTED) if carried.startswith(UNENCRYPTED) else "")
            or "\n\n".join(part.text for part in self.summary if part.text)
        )


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None

    def json_arguments(self) -> str:
        raise NotImplementedError


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str = ""

    id_prefix = "fc"

    def json_arguments(self) -> str:
        return self.arguments


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    id_prefix = "ctc"

    def json_arguments(self) -> str:
        return json_text({CUSTOM_INPUT: self.input})


class ToolSearchCallItem(_CallItem):
    type: Literal["tool_search_call"]
    name: str = Field(TOOL_SEARCH, exclude=True)
    execution: Literal["client"] = "client"
    arguments: Any = {}

    id_prefix = "tsc"

    def json_arguments(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json_text(self.arguments)


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | FailFastList[ContentPart]

    id_prefix = "fco"

    def listed(self) -> JsonObject:
        if isinstance(self.output, list) and any(part.is_image for part in self.output):
            return super().listed() | {"output": [_listed_part(part, "tool") for part in self.output]}
        return super().listed() | {"output": content_for_template(self.output, "output")}


class ToolSearchOutputItem(_Item):
    type: Literal["tool_search_output"]
    call_id: str
    execution: Literal["client"] = "client"
    tools: FailFastList[Tool] = Field(max_length=MAX_TOOLS)

    id_prefix = "tso"


class AdditionalToolsItem(_Item):
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: FailFastList[Tool] = Field(max_length=MAX_TOOLS)

    id_prefix = "at"


class ItemReference(_Item):
    type: Literal["item_reference"]
    id: str


_ITEM_TYPES = (
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "tool_search_call",
    "tool_search_output",
    "additional_tools",
    "item_reference",
)


def _with_type(item: Any) -> Any:
    """A message and a reference may leave out their `type`."""
    if not isinstance(item, dict):
        return item
    if not (kind := item.get("type")):
        return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}
    if kind not in _ITEM_TYPES:
        named = f"the type {short_repr(kind)}" if isinstance(kind, str) else "a type that is not a string"
        raise ValueError(f"has {named}, which cannot be put in a prompt; the types are {', '.join(_ITEM_TYPES)}")
    return item


InputItem = Annotated[
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | ToolSearchCallItem
    | CallOutputItem
    | ToolSearchOutputItem
    | AdditionalToolsItem
    | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
SourcedItem = tuple[str, InputItem]
"""An item with its place in the request, such as `input[2]`, for error messages."""


def loaded_tools(items: Sequence[InputItem]) -> list[Tool]:
    return [
        tool for item in items if isinstance(item, ToolSearchOutputItem | AdditionalToolsItem) for tool in item.tools
    ]


def without_earlier_reasoning(items: Sequence[SourcedItem]) -> list[SourcedItem]:
    """Keep the reasoning of the current turn, which begins with the last user message."""
    users = (index for index, (_, item) in enumerate(items) if isinstance(item, MessageItem) and item.role == "user")
    start = max(users, default=0)
    earlier = [(source, item) for source, item in items[:start] if not isinstance(item, ReasoningItem)]
    return [*earlier, *items[start:]]


def chat_messages(items: Sequence[SourcedItem], toolset: Toolset) -> list[SourcedMessage]:
    """A call joins the assistant's message before it. Reasoning joins the message or call after it."""
    messages: list[SourcedMessage] = []
    thoughts: dict[int, list[str]] = {}  # by the index of their message
    waiting: list[tuple[str, str]] = []  # the sources and texts of reasoning that has no message yet

    def add_to_answer(source: str) -> JsonObject:
        """Give the waiting reasoning to the assistant's message at the end, which is opened if there is none."""
        if not messages or messages[-1].message["role"] != "assistant":
            messages.append(SourcedMessage(source, {"role": "assistant", "content": ""}))
        if waiting:
            thoughts.setdefault(len(messages) - 1, []).extend(text for _, text in waiting)
            waiting.clear()
        return messages[-1].message

    for source, item in items:
        if isinstance(item, ReasoningItem):
            if text := item.text:
                waiting.append((source, text))
        elif isinstance(item, _CallItem):
            function = {"name": toolset.function_name(item.namespace, item.name), "arguments": item.json_arguments()}
            add_to_answer(source).setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        elif isinstance(item, MessageItem) and item.role == "assistant":
            messages.append(SourcedMessage(source, _message(item, source, toolset)))
            add_to_answer(source)
        elif isinstance(item, MessageItem | CallOutputItem | ToolSearchOutputItem):
            if waiting:
                add_to_answer(waiting[0][0])
            messages.append(SourcedMessage(source, _message(item, source, toolset)))
        else:
            assert isinstance(item, AdditionalToolsItem), "references are resolved first"
    if waiting:
        add_to_answer(waiting[0][0])
    for index, texts in thoughts.items():
        messages[index].message["reasoning_content"] = "\n\n".join(texts)
    return messages


def _message(item: MessageItem | CallOutputItem | ToolSearchOutputItem, source: str, toolset: Toolset) -> JsonObject:
    if isinstance(item, MessageItem):
        return {"role": item.role, "content": content_for_template(item.content, f"{source}.content")}
    if isinstance(item, CallOutputItem):
        content = content_for_template(item.output, f"{source}.output")
    else:  # the definitions are in the prompt's list of tools
        content = json_text({"loaded_tools": toolset.function_names(item.tools)})
    return {"role": "tool", "tool_call_id": item.call_id, "content": content}
