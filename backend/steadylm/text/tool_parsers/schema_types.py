"""Looks up the types that a tool's schema allows for an argument."""

from typing import Any

MAX_SUBSCHEMAS = 64
"""The most subschemas that one lookup visits. References can form cycles."""

_MAX_REFERENCE_LENGTH = 1024
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_JSON_TYPES = frozenset((*_TYPE_NAMES.values(), "null"))


def json_type(value: Any) -> str:
    """An integer counts as a `number`."""
    return _TYPE_NAMES.get(type(value), "null")


def argument_types(parameters: Any, key: str) -> frozenset[str]:
    """The JSON types of the argument `key`. Empty if the schema, which a client wrote, does not say."""
    objects = _alternatives([parameters], parameters)
    listed = [each["properties"].get(key) for each in objects if isinstance(each.get("properties"), dict)]
    starts = [schema for schema in listed if schema is not None]
    types: set[str] = set()
    for schema in _alternatives(starts or [each.get("additionalProperties") for each in objects], parameters):
        named = _items(schema.get("type")) or [schema.get("type")]
        types.update("number" if name == "integer" else name for name in named if isinstance(name, str))
        types.update(map(json_type, [schema["const"]] if "const" in schema else _items(schema.get("enum"))))
    return _JSON_TYPES & types


def _alternatives(starts: list[Any], root: Any) -> list[dict[str, Any]]:
    """The schemas, and those that they combine or refer to."""
    found = starts[:MAX_SUBSCHEMAS]
    for schema in found:  # the list grows
        if isinstance(schema, dict):
            inner = [each for keyword in ("anyOf", "oneOf", "allOf") for each in _items(schema.get(keyword))]
            if isinstance(reference := schema.get("$ref"), str):
                inner.append(resolve_reference(reference, root))
            found += inner[: MAX_SUBSCHEMAS - len(found)]
    return [schema for schema in found if isinstance(schema, dict)]


def _items(value: Any) -> list[Any]:
    return value[:MAX_SUBSCHEMAS] if isinstance(value, list) else []


def resolve_reference(reference: str, root: Any) -> Any:
    """Follow a reference such as `#/$defs/Unit`. Return None if it leads out of the schema."""
    document, *steps = reference[:_MAX_REFERENCE_LENGTH].split("/")
    target = root if document == "#" else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
