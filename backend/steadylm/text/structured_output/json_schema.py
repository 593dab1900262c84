"""Turns a client's JSON schema into one that llguidance can enforce, and says what was left out."""

import json
from typing import Any, NamedTuple

from llguidance import LLMatcher

_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


class PreparedSchema(NamedTuple):
    enforced: dict[str, Any]
    """What goes after `%json` in a Lark grammar."""
    unenforced: tuple[str, ...]
    """Each keyword that was left out or weakened, with its place."""


def prepare_schema(schema: Any, *, strict: bool) -> PreparedSchema:
    """Raise ValueError if the schema is invalid or, with `strict`, if one of its keywords cannot be enforced."""
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict):
        raise ValueError("x-guidance must be a JSON object")
    strict = not options.get("lenient", not strict)
    enforced = _drop_unknown_formats(schema) | {"x-guidance": _JSON_LAYOUT | options | {"lenient": False}}
    if not (error := LLMatcher.validate_grammar(f"start: %json {json.dumps(enforced)}")):
        return PreparedSchema(enforced, ())
    if strict:
        raise ValueError(error.splitlines()[0])
    enforced["x-guidance"]["lenient"] = True
    return PreparedSchema(enforced, (error.splitlines()[0],))


def _drop_unknown_formats(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_drop_unknown_formats, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in ("const", "enum"):
            kept[keyword] = value
        elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            kept[keyword] = {name: _drop_unknown_formats(each) for name, each in value.items()}
        elif keyword != "format" or not isinstance(value, str) or value in _ENFORCED_FORMATS:
            kept[keyword] = _drop_unknown_formats(value)
    return kept
