"""A request for a response, and the chat that its items amount to."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from steadylm.gateway.bodies import Entries, Items, Object, Part, ResponseFormat, SamplingBody, lacking, like
from steadylm.gateway.chat import TextPart, joined
from steadylm.gateway.conversation import MAX_TOOLS, Function, TemplateFields, ToolMode, ToolName


class MessageItem(Part):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Items[TextPart]


class CallItem(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class ResultItem(Part):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[TextPart]


class ReasoningItem(Part):
    """Earlier thoughts are left out of the prompt."""

    type: Literal["reasoning"]


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item",
        custom_error_message="be a message, a function_call, a function_call_output or reasoning",
    ),
]


class FlatFunction(Function):
    type: Literal["function"]


class FlatChoice(Part):
    type: Literal["function"]
    name: ToolName


class TextOptions(Part):
    format: ResponseFormat | None = None


class ReasoningOptions(Part):
    effort: str | None = None


_STATELESS = lacking("keeping state between requests")


class ResponseRequest(SamplingBody, TemplateFields):
    input: str | Items[InputItem]
    instructions: str | None = None
    max_output_tokens: int | None = like("max_tokens")
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: Items[FlatFunction] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolMode | FlatChoice = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: int | None = like("num_top_tokens")
    include: Items[str] = []
    metadata: Entries[str, str] = {}

    previous_response_id: Annotated[Any, _STATELESS] = None
    conversation: Annotated[Any, _STATELESS] = None
    prompt: Annotated[Any, _STATELESS] = None
    background: Annotated[bool, _STATELESS] = False
    truncation: Annotated[str, lacking("dropping items to fit", "disabled")] = "disabled"
    # These concern OpenAI's own service, and have no effect.
    store: bool | None = None
    max_tool_calls: int | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def messages(self) -> list[Object]:
        messages: list[Object] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            match item:
                case MessageItem():
                    messages.append({"role": item.role, "content": joined(item.content)})
                case CallItem():
                    if not messages or messages[-1]["role"] != "assistant":
                        messages.append({"role": "assistant", "content": ""})
                    call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    messages[-1].setdefault("tool_calls", []).append(call)
                case ResultItem():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)})
        return messages
