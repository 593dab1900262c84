"""The body of a request to /v1/responses or /v1/responses/input_tokens."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from steadylm.gateway.conversation import MAX_TOOLS, ToolMode
from steadylm.gateway.messages import TemplateFields
from steadylm.gateway.request_body import (
    INT32_MAX,
    FailFastDict,
    FailFastList,
    JsonObject,
    RequestPart,
    SamplingBody,
    bounded_like,
    unsupported,
)
from steadylm.gateway.response_format import ResponseFormat
from steadylm.gateway.responses.input_items import InputItem, MessageItem
from steadylm.gateway.responses.tools import Tool, ToolChoice


class TextFormat(ResponseFormat):
    name: str = "response"
    description: str | None = None


class TextOptions(RequestPart):
    format: TextFormat | None = None
    verbosity: str | None = Field(default=None, description="No effect.")

    def echo(self) -> JsonObject:
        shown = self.format.model_dump(by_alias=True, exclude_unset=True) if self.format else {"type": "text"}
        if self.format and self.format.type == "json_schema":
            shown["name"] = self.format.name
        return {"format": shown, "verbosity": self.verbosity}


class ReasoningOptions(RequestPart):
    effort: str | None = Field(default=None, description="The chat template's variable `reasoning_effort`.")
    summary: str | None = Field(default=None, description="Repeat the whole reasoning as its summary.")
    generate_summary: str | None = Field(default=None, description="The older name of `summary`.")
    context: Literal["auto", "current_turn", "all_turns"] = "auto"

    @property
    def wants_summary(self) -> bool:
        return (self.summary or self.generate_summary or "none") != "none"

    def echo(self) -> JsonObject:
        return {
            "effort": self.effort,
            "summary": (self.summary or self.generate_summary) if self.wants_summary else None,
            "context": "current_turn" if self.context == "auto" else self.context,
        }


class PromptCacheOptions(RequestPart):
    prewarm: Annotated[bool, unsupported("filling the cache without generating")] = False


class ResponsesRequest(SamplingBody, TemplateFields):
    input: str | FailFastList[InputItem]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: int | None = bounded_like("max_tokens")
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: int | None = Field(None, ge=-1, le=INT32_MAX, description="-1 means no limit.")
    tools: FailFastList[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: int | None = bounded_like("num_top_tokens")
    include: FailFastList[str] = []
    metadata: FailFastDict[str, str] = {}

    conversation: Annotated[Any, unsupported("keeping state other than by previous_response_id")] = None
    prompt: Annotated[Any, unsupported("a stored prompt")] = None
    background: Annotated[bool, unsupported("running in the background")] = False
    context_management: Annotated[Any, unsupported("compaction")] = None
    moderation: Annotated[Any, unsupported("moderation")] = None
    # These configure OpenAI's own service. They are accepted and have no effect.
    access_programs: JsonObject | None = None
    background_options: JsonObject | None = None
    client_metadata: JsonObject | None = None
    image: JsonObject | None = None
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    storage_routing: JsonObject | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_chain_needs_no_input(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("previous_response_id") and given.get("input") is None:
            return given | {"input": []}
        return given

    @property
    def items(self) -> list[InputItem]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
