"""Turns a client's JSON schema into one that llguidance enforces, and says what was left out.

Most schemas go to llguidance as they are. Only one that it refuses is read into normal form and rewritten.
"""

import json
from typing import Any, NamedTuple

from llguidance import LLMatcher

from steadylm.system.errors import short_repr
from steadylm.text.structured_output.json_schema.normal_form import ENFORCED_FORMATS, normalize
from steadylm.text.structured_output.json_schema.rewriter import Features, Loss, rewrite
from steadylm.text.structured_output.json_schema.subset import (
    compile_built,
    compile_error,
    inline_intersected_references,
    is_plain,
)

_OPTIONS = "x-guidance"
# If whitespace were free, a model could emit it forever. A schema's own `x-guidance` overrides this layout.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_APPROXIMATIONS = {"lenient": False, "coerce_one_of": False}
_NATIVE_ONLY = Features(property_counts=False, equivalents=False)
_ATTEMPTS = (Features(), Features(property_counts=False), _NATIVE_ONLY, _NATIVE_ONLY._replace(intersections=False))
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


class PreparedSchema(NamedTuple):
    enforced: dict[str, Any]
    """What goes after `%json` in a Lark grammar."""
    unenforced: tuple[str, ...]
    """Each keyword that was left out or weakened, with its place: `uniqueItems at '#/properties/tags'`.

    An output can be invalid even if this is empty, because llguidance has gaps of its own. For example, it allows a
    repeated key and February 29 of any year. So every finished output needs `find_mismatch`.
    """


def prepare_schema(schema: Any, *, strict: bool) -> PreparedSchema:
    """Raise ValueError if the schema is invalid or unsatisfiable or, with `strict`, cannot be enforced in full.

    The root's `x-guidance.lenient` overrides `strict`. With `x-guidance.coerce_one_of`, `oneOf` is read as `anyOf`,
    even if strict. This runs in the sandbox.
    """
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    if not isinstance(options := schema.get(_OPTIONS, {}), dict):
        raise ValueError(f"{_OPTIONS} must be a JSON object")
    try:
        return _prepare(schema, options, strict=not options.get("lenient", not strict))
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None


def _prepare(schema: dict[str, Any], options: dict[str, Any], strict: bool) -> PreparedSchema:
    grammars = LLMatcher.grammar_from_json_schema(json.dumps(_drop_unknown_formats(schema)), _JSON_LAYOUT)
    as_given = json.loads(grammars)["grammars"][0]["json_schema"]
    exact_options = {_OPTIONS: as_given[_OPTIONS] | _NO_APPROXIMATIONS}
    if is_plain(as_given) or not compile_error(as_given | exact_options):
        return PreparedSchema(as_given, ())
    is_lenient, coerce_one_of = bool(options.get("lenient")), bool(options.get("coerce_one_of"))
    if (is_lenient or coerce_one_of) and not compile_error(as_given):
        return PreparedSchema(as_given, _approximated_keywords(schema, is_lenient))
    enforced, losses = _rewrite_until_accepted(schema, exact_options, coerce_one_of)
    refused = [loss for loss in losses if not (coerce_one_of and loss.keyword == "oneOf")]
    if strict and refused:
        others = f" (and {len(refused) - 1} more)" if len(refused) > 1 else ""
        raise ValueError(
            f"{_describe(refused[0])}{others} cannot be enforced, and the request is strict; remove the keyword,"
            " or turn strict off to have the finished output checked instead"
        )
    return PreparedSchema(enforced, tuple(map(_describe, losses)))


def _approximated_keywords(schema: dict[str, Any], is_lenient: bool) -> tuple[str, ...]:
    """What llguidance passes over, at the request of the schema's own options."""
    try:
        _, losses = rewrite(normalize(schema), _NATIVE_ONLY, coerce_one_of=True)
    except ValueError as error:  # the fault is in a keyword that llguidance passes over
        return (f"an invalid keyword: {error}",)
    return tuple(_describe(loss) for loss in losses if is_lenient or loss.keyword == "oneOf")


def _rewrite_until_accepted(
    schema: dict[str, Any], options: dict[str, Any], coerce_one_of: bool
) -> tuple[dict[str, Any], list[Loss]]:
    """Try ever simpler rewritings, and return the first that llguidance takes."""
    normal = normalize(schema)
    normal.validator(normal.root)  # what can be neither enforced nor checked is refused
    tried, error = [], ""
    for features in _ATTEMPTS:
        rewritten, losses = rewrite(normal, features, coerce_one_of)
        if rewritten is False:
            raise ValueError("Unsatisfiable schema: its keywords contradict each other")
        document = {} if rewritten is True else rewritten
        for change in (dict, inline_intersected_references):
            if (candidate := change(document)) not in tried:
                tried.append(candidate)
                enforced, error = compile_built(candidate, options)
                if not error:
                    return enforced, losses
    raise ValueError(error)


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
