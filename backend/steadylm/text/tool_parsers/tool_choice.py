"""The JSON schema that forces a tool call, for `tool_choice="required"` or a named function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steadylm.protocol.errors import RequestError
from steadylm.system.errors import short_repr

MAX_PARALLEL_CALLS = 8
"""Without a limit, a weak model keeps calling until it runs out of tokens."""

_MAY_ADD_PROPERTIES = frozenset(
    ("$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "additionalProperties", "unevaluatedProperties")
)


class ToolDefinition(NamedTuple):
    name: str
    parameters: dict[str, Any]
    strict: bool


def build_tool_choice_schema(tools: Sequence[ToolDefinition], name: str | None, parallel: bool) -> dict[str, Any]:
    """With a `name`, the schema of that tool's arguments. With None, the schema of an array of calls to any tool."""
    allowed = [tool for tool in tools if name in (None, tool.name)]
    if not allowed:
        wanted = "a tool" if name is None else f"the tool {short_repr(name)}"
        raise RequestError.invalid("tool_choice", f"asks for {wanted}, but tools has no such entry")
    if name is None:
        calls = {"anyOf": [_call_schema(tool, index) for index, tool in enumerate(allowed)]}
        schema = {"type": "array", "items": calls, "minItems": 1, "maxItems": MAX_PARALLEL_CALLS if parallel else 1}
    else:
        schema = arguments_schema(allowed[0].parameters)
    # llguidance reads its options at the root only, so one strict tool makes all of them strict.
    return schema | {"x-guidance": {"lenient": not any(tool.strict for tool in allowed), "coerce_one_of": True}}


def _call_schema(tool: ToolDefinition, index: int) -> dict[str, Any]:
    """The `$id` makes the arguments a schema document of their own, so their `$ref`s still resolve.

    It is relative to the call's `$id`, so two tools that bring the same relative `$id` do not collide.
    """
    return {
        "$id": f"https://tools.invalid/{index}/",
        "type": "object",
        "properties": {
            "name": {"const": tool.name},
            "arguments": {"$id": "arguments"} | arguments_schema(tool.parameters),
        },
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def arguments_schema(parameters: object) -> dict[str, Any]:
    """A tool's parameters as the schema of an object. If it lists its properties, it allows no others."""
    if not isinstance(parameters, dict):
        return {"type": "object", "allOf": [parameters]}
    # `$schema` could name an older draft, in which the `$id` of `_call_schema` would not always apply.
    schema = {key: value for key, value in parameters.items() if key != "$schema"} or {"properties": {}}
    return {"type": "object"} | schema | ({"additionalProperties": False} if _lists_every_property(schema) else {})


def _lists_every_property(schema: dict[str, Any]) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and _MAY_ADD_PROPERTIES.isdisjoint(schema)
    )
