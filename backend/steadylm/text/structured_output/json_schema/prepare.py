"""Turns a client's JSON schema into one that llguidance enforces, and says what was left out.

Most schemas go to llguidance as they are. Only one that it refuses is read into normal form and rewritten.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llguidance import LLMatcher

from steadylm.system.errors import short_repr
from steadylm.text.structured_output.json_schema.check import create_validator
from steadylm.text.structured_output.json_schema.native import compile_error
from steadylm.text.structured_output.json_schema.normal_form import (
    ENFORCED_FORMATS,
    TYPE_NAMES,
    has_misleading_id,
    normalize,
)
from steadylm.text.structured_output.json_schema.rewriter import Features, Loss, rewrite
from steadylm.text.structured_output.json_schema.subset import compile_built, inline_intersected_references

_OPTIONS = "x-guidance"
# If whitespace were free, a model could emit it forever. A schema's own `x-guidance` overrides this layout.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_APPROXIMATIONS = {"lenient": False, "coerce_one_of": False}
_NATIVE_ONLY = Features(property_counts=False, equivalents=False)
_ATTEMPTS = (Features(), Features(property_counts=False), _NATIVE_ONLY, _NATIVE_ONLY._replace(intersections=False))
"""From the rewriting that enforces most to the one that llguidance is likeliest to take."""
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "x-guidance"}
_PLAIN_DRAFTS = ("http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema")
_RANGE_KEYWORDS = {
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
}


class PreparedSchema(NamedTuple):
    enforced: dict[str, Any]
    """What goes after `%json` in a Lark grammar."""
    unenforced: tuple[str, ...]
    """Each keyword that the rewriter left out or weakened, with its place: `uniqueItems at '#/properties/tags'`.

    An output can be invalid even if this is empty. llguidance passes over what the schema's own `x-guidance` tells it
    to, and it has gaps such as February 29 of any year. So every finished output needs `find_mismatch`.
    """
    is_rewritten: bool


def prepare_schema(schema: Any, *, strict: bool) -> PreparedSchema:
    """Raise ValueError if the schema is invalid or unsatisfiable or, with `strict`, cannot be enforced in full.

    The root's `x-guidance.lenient` overrides `strict`. With `x-guidance.coerce_one_of`, `oneOf` is read as `anyOf`,
    even if strict. This runs in the sandbox.
    """
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    if not isinstance(options := schema.get(_OPTIONS, {}), dict):
        raise ValueError(f"{_OPTIONS} must be a JSON object")
    if "lenient" in options:
        strict = not options["lenient"]
    try:
        return _prepare(schema, strict, coerce_one_of=bool(options.get("coerce_one_of")))
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None


def _prepare(schema: dict[str, Any], strict: bool, coerce_one_of: bool) -> PreparedSchema:
    grammars = LLMatcher.grammar_from_json_schema(json.dumps(_drop_unknown_formats(schema)), _JSON_LAYOUT)
    as_given = json.loads(grammars)["grammars"][0]["json_schema"]
    # llguidance finds the root by its URI, so a misleading `$id` would have it enforce a subschema instead.
    if is_plain(as_given) or not (compile_error(as_given) or has_misleading_id(schema)):
        return PreparedSchema(as_given, (), is_rewritten=False)
    exact_options = {_OPTIONS: as_given[_OPTIONS] | _NO_APPROXIMATIONS}
    enforced, losses = _rewrite_until_accepted(schema, exact_options, coerce_one_of)
    refused = [loss for loss in losses if not (coerce_one_of and loss.keyword == "oneOf")]
    if strict and refused:
        others = f" (and {len(refused) - 1} more)" if len(refused) > 1 else ""
        raise ValueError(
            f"{_describe(refused[0])}{others} cannot be enforced, and the request is strict; remove the keyword,"
            " or turn strict off to have the finished output checked instead"
        )
    return PreparedSchema(enforced, tuple(map(_describe, losses)), is_rewritten=True)


def _rewrite_until_accepted(
    schema: dict[str, Any], options: dict[str, Any], coerce_one_of: bool
) -> tuple[dict[str, Any], list[Loss]]:
    """Try ever simpler rewritings, and return the first that llguidance takes."""
    normal = normalize(schema)
    create_validator(normal, normal.root)  # what can be neither enforced nor checked is refused
    tried, error = [], ""
    for features in _ATTEMPTS:
        rewritten, losses = rewrite(normal, features, coerce_one_of)
        if rewritten is False:
            raise ValueError("Unsatisfiable schema: its keywords contradict each other")
        document = {} if rewritten is True else rewritten
        for candidate in _spellings(document):
            if candidate not in tried:
                tried.append(candidate)
                enforced, error = compile_built(candidate, options)
                if not error:
                    return enforced, losses
    raise ValueError(error)


def _spellings(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Equivalent forms. The second is larger, and is built only if llguidance refuses the first."""
    yield document
    yield inline_intersected_references(document)


def _describe(loss: Loss) -> str:
    return f"{loss.keyword} at {short_repr(loss.place, 100)}"


def _drop_unknown_formats(node: Any) -> Any:
    """llguidance refuses a `format` that it cannot enforce, although JSON Schema makes it an annotation."""
    if isinstance(node, list):
        return [_drop_unknown_formats(each) for each in node]
    if not isinstance(node, dict):
        return node
    kept = dict(node)
    for keyword, value in node.items():
        if keyword == "format" and isinstance(value, str) and value not in ENFORCED_FORMATS:
            del kept[keyword]
        elif keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: _drop_unknown_formats(each) for name, each in value.items()}
        elif keyword not in ("const", "enum"):
            kept[keyword] = _drop_unknown_formats(value)
    return kept


def is_plain(node: Any) -> bool:
    """Whether a client's schema is so simple that llguidance surely takes it, and that some value matches it.

    Most tools' parameters are. Asking llguidance takes a millisecond, and a request may have 512 tools.
    """
    if not isinstance(node, dict) or node.get("$schema", _PLAIN_DRAFTS[0]) not in _PLAIN_DRAFTS:
        return False
    keywords, own_type = node.keys() - _ANNOTATIONS, node.get("type", "null")
    if keywords == {"anyOf"}:
        return _is_list_of(is_plain, node["anyOf"])
    keywords.discard("type")
    if keywords == {"enum"} and node.get("type", "string") == "string":
        return _is_list_of(lambda value: isinstance(value, str), node["enum"])
    if keywords == {"format"} and own_type == "string":
        return node["format"] in ENFORCED_FORMATS
    if isinstance(own_type, str) and own_type in _RANGE_KEYWORDS:
        low, high = _RANGE_KEYWORDS[own_type]
        ends = [node.get(low, 0), node.get(high, 2**31)]
        if not (all(type(end) is int for end in ends) and 0 <= ends[0] <= ends[1] <= 2**31):
            return False
        keywords -= {low, high}
    if not keywords:
        return _is_list_of(TYPE_NAMES.__contains__, own_type if isinstance(own_type, list) else [own_type])
    if own_type == "array":
        return keywords == {"items"} and is_plain(node["items"])
    properties, required = node.get("properties", {}), node.get("required", [])
    return (
        own_type == "object"
        and keywords <= {"properties", "required", "additionalProperties"}
        and isinstance(node.get("additionalProperties", True), bool)
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and all(map(is_plain, properties.values()))
    )


def _is_list_of(test: Callable[[Any], bool], values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(map(test, values))
