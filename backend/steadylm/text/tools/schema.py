"""The JSON schema that makes any model call a tool."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steadylm.core.errors import RequestError, quoted

MAX_PARALLEL_CALLS = 8
"""A weak model would otherwise go on calling until it ran out of tokens."""

_MAY_ADD_PROPERTIES = frozenset(
    ("$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "additionalProperties", "unevaluatedProperties")
)


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]
    strict: bool


def forced_schema(tools: Sequence[Tool], name: str | None, parallel: bool) -> dict[str, Any]:
    """With a name, the schema of that tool's arguments; with None, of an array of calls to any of the tools."""
    allowed = [tool for tool in tools if name in (None, tool.name)]
    if not allowed:
        wanted = "a tool" if name is None else f"the tool {quoted(name)}"
        raise RequestError(f"tool_choice asks for {wanted}, but tools has no such entry")
    if name is None:
        calls = {"anyOf": [_call(tool, index) for index, tool in enumerate(allowed)]}
        schema = {"type": "array", "items": calls, "minItems": 1, "maxItems": MAX_PARALLEL_CALLS if parallel else 1}
    else:
        schema = _arguments(allowed[0].parameters)
    # llguidance reads its options at the root only, so one strict tool makes all of them strict.
    return schema | {"x-guidance": {"lenient": not any(tool.strict for tool in allowed), "coerce_one_of": True}}


def _call(tool: Tool, index: int) -> dict[str, Any]:
    """An `$id` makes the arguments a document of their own, within which their references resolve as they did.

    It is relative to the call's, so that tools which bring the same relative one stay apart.
    """
    return {
        "$id": f"https://tools.invalid/{index}/",
        "type": "object",
        "properties": {"name": {"const": tool.name}, "arguments": {"$id": "arguments"} | _arguments(tool.parameters)},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _arguments(parameters: object) -> dict[str, Any]:
    if not isinstance(parameters, dict):
        return {"type": "object", "allOf": [parameters]}
    # In the older drafts that `$schema` can name, the `$id` given above would not always count.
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
