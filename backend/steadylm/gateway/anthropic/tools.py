"""A request's `tools` and `tool_choice`, and the functions that they offer to the model."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Tag, field_validator

from steadylm.gateway.anthropic.validation import ClosedPart
from steadylm.gateway.conversation import Function, ToolMode, ToolName
from steadylm.gateway.errors import ApiError
from steadylm.gateway.request_body import FailFastList, JsonObject, RequestPart, json_text
from steadylm.system.errors import short_repr

_TOOL_SEARCH = "tool_search_tool_"
_HOSTED_TYPES = ("web_search_", "web_fetch_", "code_execution_", "advisor_", _TOOL_SEARCH)
"""The beginnings of the types of the tools that Anthropic's own servers run."""
_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class CustomTool(ClosedPart):
    """Anthropic's name for a function that the client runs. In the Responses API, a custom tool is something else."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    input_examples: FailFastList[JsonObject] = []
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool | None = None
    allowed_callers: FailFastList[str] = ["direct"]
    cache_control: JsonObject | None = None

    @field_validator("allowed_callers")
    @classmethod
    def _allows_the_model(cls, callers: list[str]) -> list[str]:
        if "direct" not in callers:
            raise ValueError("must include direct, as this server runs no code that could call the tool")
        return callers

    def to_function(self) -> Function:
        examples = [f"Example input: {json_text(example)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return Function(name=self.name, description=description, parameters=self.input_schema, strict=self.strict)


class HostedTool(RequestPart):
    """It is left out of the prompt, and the response names it in `omitted_tools`."""

    type: str
    name: ToolName

    @field_validator("type")
    @classmethod
    def _is_hosted(cls, kind: str) -> str:
        """A client would run a tool such as `bash_20250124` itself, but only Anthropic's models know its schema."""
        if not kind.startswith(_HOSTED_TYPES):
            raise ValueError(f"{short_repr(kind)} is not supported; leave out the type, and give an input_schema")
        return kind


def _tool_class(given: Any) -> str:
    return "HostedTool" if isinstance(given, dict) and given.get("type") not in (None, "custom") else "CustomTool"


Tool = Annotated[
    Annotated[CustomTool, Tag("CustomTool")] | Annotated[HostedTool, Tag("HostedTool")], Discriminator(_tool_class)
]


class ToolChoice(ClosedPart):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @property
    def mode(self) -> ToolMode:
        return _MODES[self.type]


class OfferedTools(NamedTuple):
    functions: list[Function]
    omitted: list[str]
    """The names of the hosted tools."""
    streamed: frozenset[str]
    """The names of the tools whose input is sent as it is generated."""


def offered_tools(tools: Sequence[Tool], choice: ToolChoice, referenced: Collection[str]) -> OfferedTools:
    """`referenced` names the deferred tools that the client's own tool search has loaded."""
    hosted = [tool for tool in tools if isinstance(tool, HostedTool)]
    omitted = [tool.name for tool in hosted]
    # The model cannot use a hosted tool search, so it is shown every tool that the search could have found.
    shows_all = any(tool.type.startswith(_TOOL_SEARCH) for tool in hosted)
    shown = [
        tool
        for tool in tools
        if isinstance(tool, CustomTool)
        and (shows_all or not tool.defer_loading or tool.name in referenced or tool.name == choice.name)
    ]
    if (choice.type == "tool") != (choice.name is not None):
        raise ApiError.invalid("tool_choice.name", "is required with the type tool, and not allowed with any other")
    if choice.name in omitted or (choice.type == "any" and omitted and not shown):
        problem = f"forces the hosted tool {choice.name or omitted[0]}, which this server cannot run"
        raise ApiError.invalid("tool_choice", f"{problem}; use auto, or run the tool in the client")
    streamed = frozenset(tool.name for tool in shown if _streams_input(tool, choice))
    return OfferedTools([tool.to_function() for tool in shown], omitted, streamed)


def _streams_input(tool: CustomTool, choice: ToolChoice) -> bool:
    """Input that is not JSON makes Anthropic's SDK raise. So by default, only input that follows a grammar streams."""
    if tool.eager_input_streaming is not None:
        return tool.eager_input_streaming
    return tool.strict or choice.mode == "required"
