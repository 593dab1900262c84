"""The grammar of a call's arguments, for the formats that write them as tags or as literals and not as JSON.

It follows the schema's types, enums, properties and items, and the bounds of numbers, strings and arrays. It passes
over any other keyword, so the finished call is validated as well.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from steadylm.text.structured_output.lark import (
    ANY_TEXT,
    EMPTY,
    OPTIONAL_NEWLINE,
    LarkBuilder,
    literal,
    one_of,
    optional,
    repeated,
    sequence,
    text_without,
)
from steadylm.text.tool_parsers.formats import PYTHON_ARGUMENTS, to_json
from steadylm.text.tool_parsers.schema_types import resolve_reference
from steadylm.text.tool_parsers.syntax import LiteralArguments, TaggedArguments
from steadylm.text.tool_parsers.writer import write_literal

Schema = dict[str, Any]

_ANY_VALUE: Schema = {}
# Any key that the parser can read back: inside a tag, without quotes, and as a JSON string.
_TAGGED_KEY = r'/[^\s<>"][^\n<>"]{0,127}/'
_BARE_KEY = r"/[\pL0-9_$@.-][\pL0-9_$@. -]*/"
_QUOTED_KEY = r'/"([^"\\\x00-\x1F]|\\["\\])*"/'
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_SCALAR_KEYWORDS = (
    *("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
)


@dataclass(frozen=True)
class _Notation:
    """How values are written."""

    write: Callable[[Any], str]
    comma: str = ", "
    raw_quote: str = ""
    """Stands around a string that has no escapes, and keys then have no quotes. Empty for JSON's strings and keys."""


_JSON = _Notation(to_json)
_PYTHON = _Notation(partial(write_literal, PYTHON_ARGUMENTS))


class ArgumentGrammar:
    def __init__(self, lark: LarkBuilder, parameters: Schema) -> None:
        """`parameters` has been through `prepare_schema`."""
        self._lark, self._root = lark, parameters
        self._value_rules: dict[tuple[int, _Notation], tuple[str, Any]] = {}  # keeps each schema, so its id stays

    def tagged(self, tags: TaggedArguments) -> str:
        def argument(key: str | None, schema: Any) -> str:
            lark, key_text = self._lark, _TAGGED_KEY if key is None else literal(key)
            opening = lark.terminal(OPTIONAL_NEWLINE, literal(tags.key_begin), key_text, literal(tags.key_end))
            return sequence(opening, one_of(self._tagged_value(tags, each) for each in self._alternatives(schema)))

        return one_of(self._members(each, argument, comma="") for each in self._objects())

    def literals(self, syntax: LiteralArguments) -> str:
        notation = _Notation(
            partial(write_literal, syntax), syntax.comma, "" if syntax.is_python else syntax.quotes[-1]
        )
        argument = partial(self._pair, notation, False, syntax.assign)
        members = one_of(self._members(each, argument, literal(syntax.comma)) for each in self._objects())
        return sequence(members, literal(syntax.close))

    def _objects(self) -> list[Schema]:
        return [each for each in self._alternatives(self._root) if each.get("type") == "object"] or [_ANY_VALUE]

    def _alternatives(self, schema: Any, references: tuple[str, ...] = ()) -> Iterator[Schema]:
        """Schemas that together allow the same values. Each has either a `const` or a single `type`."""
        if not isinstance(schema, dict):
            yield from self._alternatives(_ANY_VALUE) if schema is not False else ()
        elif isinstance(reference := schema.get("$ref"), str):
            if reference not in references:
                merged = _merged(_without(schema, "$ref"), resolve_reference(reference, self._root))
                yield from self._alternatives(merged, (*references, reference))
        elif parts := schema.get("allOf"):
            rest = _without(schema, "allOf") | ({"allOf": parts[1:]} if parts[1:] else {})
            for each in self._alternatives(parts[0], references):
                yield from self._alternatives(_merged(each, rest), references)
        elif keyword := next((each for each in ("anyOf", "oneOf") if each in schema), None):
            for each in schema[keyword]:
                yield from self._alternatives(_merged(_without(schema, keyword), each), references)
        elif "const" in schema or "enum" in schema:
            yield from ({"const": value} for value in ([schema["const"]] if "const" in schema else schema["enum"]))
        else:
            types = schema.get("type", "object" if "properties" in schema else _TYPES)
            yield from (schema | {"type": name} for name in ([types] if isinstance(types, str) else types))

    def _members(self, schema: Schema, member: Callable[[str | None, Any], str], comma: str) -> str:
        """An object's properties, in the schema's order. `member` gets None for a key that may be any."""
        required, others = schema.get("required", []), schema.get("additionalProperties", _ANY_VALUE)
        listed = schema.get("properties", {})
        properties = {key: listed.get(key, others) for key in (*listed, *required)}
        properties = {key: value for key, value in properties.items() if any(self._alternatives(value))}
        if not properties and any(self._alternatives(others)):
            any_member = self._lark.rule(member(None, others))
            return optional(any_member, repeated(sequence(comma, any_member)))
        # From the last property back: `first` is what can follow if none has been written yet, and `later` otherwise.
        first = later = EMPTY
        for key, value in reversed(properties.items()):
            written = self._lark.rule(member(key, value))
            if key in required:
                first, later = sequence(written, later), self._lark.rule(comma, written, later)
            else:
                first = self._lark.rule(one_of([sequence(written, later), first]))
                later = self._lark.rule(optional(comma, written), later)
        return first

    def _pair(self, notation: _Notation, quotes_key: bool, assign: str, key: str | None, schema: Any) -> str:
        if quotes_key:
            key_text = _QUOTED_KEY if key is None else literal(to_json(key))
        else:
            key_text = _BARE_KEY if key is None else literal(key)
        return sequence(self._lark.terminal(key_text, literal(assign)), self._value(notation, schema))

    def _tagged_value(self, tags: TaggedArguments, schema: Schema) -> str:
        lark, closing = self._lark, literal(tags.padding + tags.value_end.rstrip())
        is_string = schema.get("type") == "string" or isinstance(schema.get("const"), str)
        begin = (tags.string_begin if is_string else "") or tags.value_begin
        opening = sequence(OPTIONAL_NEWLINE if begin.startswith("<") else "", literal(begin + tags.padding))
        if not is_string:
            # Many templates print `True` and `None`. Without those, a model that means true could be pushed to false.
            notations = (_JSON, _PYTHON) if schema.get("type") in (None, "boolean", "null") else (_JSON,)
            value = one_of(self._typed_value(notation, schema) for notation in notations)
            return sequence(lark.terminal(opening), value, closing)
        text = _raw_string(schema, (tags.value_end.strip(), *tags.unclosed_ends))
        return sequence(lark.terminal(opening), lark.terminal(text, closing))

    def _value(self, notation: _Notation, schema: Any) -> str:
        if (key := (id(schema), notation)) not in self._value_rules:
            name = self._lark.declare_rule()
            self._value_rules[key] = name, schema
            self._lark.define_rule(
                name, one_of(self._typed_value(notation, each) for each in self._alternatives(schema))
            )
        return self._value_rules[key][0]

    def _typed_value(self, notation: _Notation, schema: Schema) -> str:
        match schema.get("type"):
            case None:
                return literal(notation.write(schema["const"]))
            case "null":
                return literal(notation.write(None))
            case "boolean":
                return one_of(literal(notation.write(value)) for value in (True, False))
            case "array":
                return sequence(literal("["), self._items(notation, schema), literal("]"))
            case "object":
                member = partial(self._pair, notation, *((False, ":") if notation.raw_quote else (True, ": ")))
                return sequence(literal("{"), self._members(schema, member, literal(notation.comma)), literal("}"))
            case "string" if quote := notation.raw_quote:
                return self._lark.terminal(literal(quote), _raw_string(schema, [quote]), literal(quote))
            case _:
                scalar = {keyword: schema[keyword] for keyword in _SCALAR_KEYWORDS if keyword in schema}
                return self._lark.json(scalar | {"x-guidance": self._root["x-guidance"]})

    def _items(self, notation: _Notation, schema: Schema) -> str:
        comma, items = literal(notation.comma), schema.get("items", _ANY_VALUE)
        if positional := schema.get("prefixItems", items if isinstance(items, list) else None):
            return f" {comma} ".join(self._value(notation, each) for each in positional)
        low, high = int(schema.get("minItems", 0)), schema.get("maxItems")
        if high == 0 or not any(self._alternatives(items)):
            return EMPTY
        item = self._value(notation, items)
        listed = sequence(item, repeated(sequence(comma, item), max(low - 1, 0), high and int(high) - 1))
        return listed if low else optional(listed)


def _raw_string(schema: Schema, forbidden: Sequence[str]) -> str:
    """A string that has no escapes, and so cannot contain what would end it. For use inside a terminal."""
    if "const" in schema:
        return literal(schema["const"])
    conditions = [text_without(forbidden)]
    if "minLength" in schema or "maxLength" in schema:
        high = schema.get("maxLength")
        conditions.append(repeated("/(?s:.)/", int(schema.get("minLength", 0)), None if high is None else int(high)))
    if pattern := schema.get("pattern"):
        regex = f"/({regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')})/"
        if not LLMatcher.validate_grammar(f"start: {regex}"):
            before, after = ("" if pattern[0] == "^" else ANY_TEXT), ("" if pattern[-1] == "$" else ANY_TEXT)
            conditions.append(f"({sequence(before, regex, after)})")
    return f"({' & '.join(conditions)})"


def _without(schema: Schema, keyword: str) -> Schema:
    return {key: value for key, value in schema.items() if key != keyword}


def _merged(first: Schema, second: Any) -> Any:
    """Both schemas at once. Where both have a keyword other than `properties` and `required`, the second's wins."""
    if not isinstance(second, dict):
        return False if second is False else first
    merged = first | second
    if "properties" in merged:
        merged["properties"] = first.get("properties", {}) | second.get("properties", {})
    if "required" in merged:
        merged["required"] = [*first.get("required", []), *second.get("required", [])]
    return merged
