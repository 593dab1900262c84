"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from steadylm.gateway.anthropic.content import Effort, Message, PlainText, SystemMessage
from steadylm.gateway.anthropic.context_editing import ContextManagement
from steadylm.gateway.anthropic.tools import Tool, ToolChoice
from steadylm.gateway.anthropic.validation import ClosedPart
from steadylm.gateway.conversation import MAX_TOOLS
from steadylm.gateway.errors import ApiError
from steadylm.gateway.messages import TemplateFields
from steadylm.gateway.request_body import (
    INT32_MAX,
    FailFastList,
    JsonObject,
    RequestBody,
    RequestPart,
    SamplingBody,
    unsupported,
)
from steadylm.gateway.response_format import OutputSpec, ResponseFormat


class Thinking(ClosedPart):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = Field(default=None, ge=0, le=INT32_MAX)
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    block_binding: JsonObject | None = Field(default=None, description="No effect: signatures are not checked.")

    @model_validator(mode="after")
    def _has_its_budget(self) -> Self:
        if self.type == "enabled" and self.budget_tokens is None:
            raise ValueError("has the type enabled, but no budget_tokens; for no limit, use the type adaptive")
        return self


class JsonFormat(ClosedPart):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")


class OutputConfig(ClosedPart):
    effort: Effort | None = Field(default=None, description="The chat template's variable `reasoning_effort`.")
    format: JsonFormat | None = None
    task_budget: Annotated[Any, unsupported("a budget for a whole task")] = None


class Metadata(RequestPart):
    user_id: str | None = Field(
        default=None, description="Who gets a fair share, unless the server has several API keys."
    )


class PromptBody(RequestBody, TemplateFields):
    """The fields that make the prompt. They are the body of count_tokens."""

    messages: FailFastList[Message]
    system: PlainText = ""
    tools: FailFastList[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = Field(default=None, description="The older name of `output_config.format`.")
    context_management: ContextManagement | None = None
    metadata: Metadata = Metadata()

    mcp_servers: Annotated[Any, unsupported("calling MCP servers")] = None
    compaction: Annotated[Any, unsupported("summarizing a chat")] = None
    resumption: Annotated[Any, unsupported("resuming a turn", {"type": "disabled"})] = None
    # These configure Anthropic's own service. They are accepted and have no effect.
    cache_control: JsonObject | None = None
    speed: str | None = None
    billing_policy: JsonObject | None = None

    @property
    def format_field(self) -> str:
        return "output_format" if self.output_format else "output_config.format"

    def output_spec(self) -> OutputSpec | None:
        if self.output_format and self.output_config.format:
            raise ApiError.invalid("output_format", "and output_config.format are both given; give only one")
        if (given := self.output_format or self.output_config.format) is None:
            return None
        return ResponseFormat(type="json_schema", schema=given.schema_, strict=given.strict).to_spec(self.format_field)

    def effort(self) -> Effort | None:
        """A system message can change the effort in the middle of a chat."""
        changes = (each.output_config.effort for each in reversed(self.messages) if isinstance(each, SystemMessage))
        return next(filter(None, changes), self.output_config.effort)

    def thinking_switch(self) -> bool | None:
        """None leaves the choice to the chat template."""
        if self.thinking.type is None:
            return self.enable_thinking
        is_on = self.thinking.type != "disabled"
        if self.enable_thinking not in (None, is_on):
            raise ApiError.invalid("enable_thinking", "contradicts thinking.type; give only one")
        return is_on


class MessagesRequest(PromptBody, SamplingBody):
    max_tokens: int = Field(ge=0, le=INT32_MAX, description="With 0, the prompt is only put in the prefix cache.")
    stop_sequences: FailFastList[str] = []

    container: Annotated[Any, unsupported("running code")] = None
    thread: Annotated[Any, unsupported("keeping a chat on the server")] = None
    server_timeout_minutes: Annotated[Any, unsupported("a limit in minutes", advice="use time_limit_s")] = None
    stop: Annotated[Any, unsupported("OpenAI's name for it", advice="use stop_sequences")] = []
    user: Annotated[Any, unsupported("OpenAI's name for it", advice="use metadata.user_id")] = None
    stream_options: Annotated[Any, unsupported("changing when usage is sent")] = None
    # These configure Anthropic's own service. They are accepted and have no effect.
    service_tier: str | None = None
    inference_geo: str | None = None
    diagnostics: JsonObject | None = None
    fallbacks: Any = None
    fallback_credit_token: Any = None
