"""The Responses API's kinds of tools. Chat templates know only functions, so each tool is shown as a function."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from steadylm.gateway.conversation import MAX_TOOLS, Function, ToolMode, ToolName
from steadylm.gateway.errors import ApiError
from steadylm.gateway.request_body import FailFastList, JsonObject, RequestPart
from steadylm.system.errors import short_repr

CUSTOM_INPUT = "input"
"""The one parameter of the function that stands for a custom tool."""
TOOL_SEARCH = "tool_search"
Address = tuple[str | None, str]
"""The namespace and the name by which the client knows a tool."""

HostedType = Literal[
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "clock",
    "video_read",
]
_HOSTED_TYPES = get_args(HostedType)
_OWN_TYPES = ("function", "custom", "namespace", TOOL_SEARCH)
_MAX_QUALIFIED_LENGTH = 120  # a function's name may have 128 characters, and this one may get a number
_OUTER_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")


class FunctionTool(Function):
    type: Literal["function"]

    def as_function(self) -> Function:
        return self


class TextInput(RequestPart):
    type: Literal["text"]


class GrammarInput(RequestPart):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(RequestPart):
    """A tool that takes free-form text."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: TextInput | GrammarInput = Field(TextInput(type="text"), discriminator="type")

    def as_function(self) -> Function:
        """A JSON schema can hold a regex, so that is enforced. It cannot hold a Lark grammar, which is only shown."""
        text, about = {"type": "string", "description": "The tool's whole input, as plain text."}, self.description
        if isinstance(self.format, GrammarInput):
            kind = "Lark grammar" if self.format.syntax == "lark" else "regular expression"
            about = _paragraphs(about, f"`{CUSTOM_INPUT}` must match this {kind}:\n{self.format.definition}")
            if self.format.syntax == "regex":
                text["pattern"] = f"^(?:{_OUTER_ANCHORS.sub('', self.format.definition)})$"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
        return Function(name=self.name, description=about, parameters=parameters, strict="pattern" in text)


class ToolSearchTool(RequestPart):
    """The client looks up more tools, and sends them in a `tool_search_output` item."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: JsonObject | None = None

    @property
    def name(self) -> str:
        return TOOL_SEARCH

    def as_function(self) -> Function:
        return Function(name=self.name, description=self.description, parameters=self.parameters)


class NamespaceTool(RequestPart):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: FailFastList[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(max_length=MAX_TOOLS)


class HostedTool(RequestPart):
    """A tool that OpenAI's service would run. It is left out of the prompt and of the response's `tools`."""

    type: HostedType


def _check_tool_type(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    if (kind := tool.get("type")) not in (*_OWN_TYPES, *_HOSTED_TYPES):
        problem = f"has the type {short_repr(kind)}, which is not supported" if isinstance(kind, str) else "has no type"
        raise ValueError(f"{problem}; declare it with one of the types {', '.join(_OWN_TYPES)}")
    if "function" in tool and "name" not in tool:
        raise ValueError("has the form of chat completions; put its name and parameters beside its type")
    return tool


Tool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | ToolSearchTool | HostedTool,
    Field(discriminator="type"),
    BeforeValidator(_check_tool_type),
]


class ToolSelector(RequestPart):
    type: str
    name: str | None = None
    namespace: str | None = None

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if self.type in ("function", "custom", "namespace") and self.name is None:
            raise ValueError(f"has the type {self.type}, but no name")
        return self


class ToolChoice(ToolSelector):
    """The tool that must be called, or with the type `allowed_tools`, the `tools` that may be."""

    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[ToolSelector] = Field([], max_length=MAX_TOOLS)

    def echo(self) -> JsonObject:
        return self.model_dump(exclude_none=True, exclude=None if self.type == "allowed_tools" else {"mode", "tools"})


@dataclass(frozen=True, slots=True)
class CallableTool:
    """A tool that the model can call: one of the request's, or a member of one of its namespaces."""

    definition: FunctionTool | CustomTool | ToolSearchTool
    namespace: NamespaceTool | None = None

    @property
    def address(self) -> Address:
        return self.namespace.name if self.namespace else None, self.definition.name


class Toolset:
    """A request's tools under the names that the model sees, and what its `tool_choice` leaves of them."""

    def __init__(self, declared: Sequence[Tool], loaded: Sequence[Tool], choice: ToolMode | ToolChoice) -> None:
        """`loaded` are the tools that input items bring. Such a tool replaces an earlier one of its name."""
        self.accepted = [tool for tool in (*declared, *loaded) if not _is_hosted(tool)]
        """The response's `tools`."""
        own = list(_callable_tools(declared))
        by_address = {tool.address: tool for tool in own}
        if len(by_address) < len(own):
            raise ApiError.invalid("tools", "has two functions of one name")
        by_address |= {tool.address: tool for tool in _callable_tools(loaded)}
        if len(by_address) > MAX_TOOLS:
            problem = f"comes to {len(by_address)} tools, with those in namespaces and input; the limit is {MAX_TOOLS}"
            raise ApiError.invalid("tools", problem)
        self._names = _distinct_names(list(by_address))
        self._offered = {self._names[address]: tool for address, tool in by_address.items()}

        self.mode: ToolMode
        self.forced_name: str | None = None
        if isinstance(choice, str):
            self.mode = choice
        elif choice.type == "allowed_tools":
            self.mode = choice.mode
            allowed = {name for selector in choice.tools for name in self._select(selector)}
            self._offered = {name: tool for name, tool in self._offered.items() if name in allowed}
        else:
            self.mode, names = "required", self._select(choice)
            if len(names) == 1:
                self.forced_name = names[0]
            else:  # any tool of a namespace, or a hosted tool
                self._offered = {name: self._offered[name] for name in names}
        if self.mode == "required" and not self._offered:
            problem = "forces a call, but leaves no tool that the client runs; this server runs no hosted tools"
            raise ApiError.invalid("tool_choice", problem)

    def functions(self) -> list[Function]:
        """A namespace's description is shown once, with its first tool."""
        functions, described = [], set()
        for name, tool in self._offered.items():
            function = tool.definition.as_function()
            if namespace := tool.namespace:
                about = function.description
                if namespace.description and namespace.name not in described:
                    described.add(namespace.name)
                    about = _paragraphs(about, f"About the {namespace.name} tools: {namespace.description}")
                function = function.model_copy(update={"name": name, "description": about})
            functions.append(function)
        return functions

    def function_name(self, namespace: str | None, name: str) -> str:
        """The name that an earlier call has in the prompt. Its tool may no longer be in the request."""
        return self._names.get((namespace, name)) or (qualified_name(namespace, name) if namespace else name)

    def function_names(self, tools: Sequence[Tool]) -> list[str]:
        return [self._names[tool.address] for tool in _callable_tools(tools)]

    def called(self, function_name: str) -> CallableTool | None:
        return self._offered.get(function_name)

    def _select(self, selector: ToolSelector) -> list[str]:
        """The names of the functions that a selector stands for. A hosted tool has none."""
        if selector.type in _HOSTED_TYPES or (selector.type == TOOL_SEARCH and (None, TOOL_SEARCH) not in self._names):
            return []
        wanted = selector.name or selector.type
        if selector.type == "namespace":
            names = [name for (namespace, _), name in self._names.items() if namespace == wanted]
        else:
            names = [
                name
                for name in self._spelled(selector.namespace, wanted)
                if self._offered[name].definition.type == selector.type
            ]
            if len(names) > 1:
                problem = f"names {short_repr(wanted)}, which several namespaces have; add its `namespace`"
                raise ApiError.invalid("tool_choice", problem)
        if not names:
            problem = f"asks for {short_repr(wanted)}, which is not in tools with that type"
            raise ApiError.invalid("tool_choice", problem)
        return names

    def _spelled(self, namespace: str | None, name: str) -> list[str]:
        """OpenAI's `tool_choice` has no field for a namespace, so clients leave it out or write `namespace.name`."""
        prefix, _, rest = name.rpartition(".")
        if found := self._names.get((namespace, name)) or self._names.get((namespace or prefix, rest)):
            return [found]
        return [] if namespace else [each for (_, own), each in self._names.items() if own == name]


def _is_hosted(tool: Tool) -> bool:
    return isinstance(tool, HostedTool) or (isinstance(tool, ToolSearchTool) and tool.execution == "server")


def _callable_tools(tools: Iterable[Tool]) -> Iterator[CallableTool]:
    for tool in itertools.filterfalse(_is_hosted, tools):
        assert not isinstance(tool, HostedTool)
        if isinstance(tool, NamespaceTool):
            yield from (CallableTool(member, tool) for member in tool.tools)
        else:
            yield CallableTool(tool)


def _distinct_names(addresses: list[Address]) -> dict[Address, str]:
    """A tool outside a namespace keeps its name. Where a qualified name is taken, it gets a number."""
    names: dict[Address, str] = {(namespace, name): name for namespace, name in addresses if namespace is None}
    taken = set(names.values())
    for namespace, name in addresses:
        if namespace is not None:
            plain = qualified_name(namespace, name)
            candidates = itertools.chain([plain], (f"{plain}_{number}" for number in itertools.count(2)))
            names[namespace, name] = next(each for each in candidates if each not in taken)
            taken.add(names[namespace, name])
    return names


def qualified_name(namespace: str, name: str) -> str:
    """Not a dot, which has a meaning of its own in several models' call syntax."""
    return f"{namespace}__{name}"[-_MAX_QUALIFIED_LENGTH:]


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
