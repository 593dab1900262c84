"""Writes "does not match this schema" in the subset that llguidance enforces. `not`, `if` and `oneOf` need that."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from steadylm.text.structured_output.json_schema.analysis import ALL_TYPES, NUMBERS, Analysis, Types, applies, type_of
from steadylm.text.structured_output.json_schema.ecma_regex import NEVER, match_exactly, match_none
from steadylm.text.structured_output.json_schema.normal_form import PLACE, TYPE_OF_KEYWORD, Schema
from steadylm.text.structured_output.json_schema.subset import (
    MAX_BOUND,
    InexpressibleError,
    all_of,
    any_of,
    native_pattern,
    of_types,
)

_OPPOSITE_BOUND = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_MAX_SUBSCHEMAS = 200
"""For one negation. It also ends the descent into a recursive schema."""
_MAX_DEPTH = 16


def negate(node: Schema, types: Types, analysis: Analysis, rewrite: Callable[[Schema, Types], Schema]) -> Schema:
    """Return a schema that a value of `types` matches just if it does not match `node`, or raise InexpressibleError.

    Leaving out a keyword here would forbid valid values, so nothing is left out. Under a second `not` it is safe
    again, and `rewrite` takes over.
    """
    return _Negation(analysis, rewrite).of_schema(node, types, 0)


class _Negation:
    def __init__(self, analysis: Analysis, rewrite: Callable[[Schema, Types], Schema]) -> None:
        self._analysis, self._rewrite = analysis, rewrite
        self._num_subschemas = 0

    def of_schema(self, node: Schema, types: Types, depth: int) -> Schema:
        """A value fails a schema by having another type, or by failing any one keyword."""
        self._num_subschemas += 1
        if self._num_subschemas > _MAX_SUBSCHEMAS or depth > _MAX_DEPTH:
            raise InexpressibleError
        possible = types & self._analysis.types(node)
        ways = [of_types(types - possible, within=types)]
        if possible and isinstance(node, dict):
            for keyword, value in node.items():
                if keyword not in (PLACE, "type") and applies(keyword, possible):
                    ways += self._ways_to_fail(keyword, value, possible, depth + 1)
        return any_of(ways) if possible else True

    def _ways_to_fail(self, keyword: str, value: Any, types: Types, depth: int) -> Iterator[Schema]:
        typed = {"type": TYPE_OF_KEYWORD.get(keyword)}
        match keyword:
            case "$ref":
                yield self.of_schema(self._analysis.schema.resolve(value), types, depth)
            case "not":
                yield self._rewrite(value, types)
            case "allOf":
                yield from (self.of_schema(each, types, depth) for each in value)
            case "anyOf":
                yield all_of(self.of_schema(each, types, depth) for each in value)
            case "const" | "enum":
                yield from _other_values(value if keyword == "enum" else [value], types)
            case "required":
                yield from (typed | {"properties": {name: False}} for name in value)
            case "properties":
                for name, each in value.items():
                    if (failing := self.of_schema(each, ALL_TYPES, depth)) is not False:
                        yield typed | {"properties": {name: failing}, "required": [name]}
            case "pattern":
                yield _strings_without(value)
            case "minLength" | "minItems":
                yield typed | {keyword.replace("min", "max"): value - 1}
            case "maxLength" | "maxItems":
                yield typed | {keyword.replace("max", "min"): value + 1}
            case _ if keyword in _OPPOSITE_BOUND and abs(value) <= MAX_BOUND:
                yield typed | {_OPPOSITE_BOUND[keyword]: value}
            case "items" | "additionalProperties" | "propertyNames" if value is True:
                pass
            case _:
                raise InexpressibleError


def _strings_without(pattern: str) -> Schema:
    plain = native_pattern(match_none([pattern]))
    return False if plain == NEVER else {"type": "string", "pattern": plain}


def _other_values(values: list[Any], types: Types) -> Iterator[Schema]:
    """The values of `types` that are not among `values`."""
    if types & {"array", "object"}:
        raise InexpressibleError
    if "null" in types and None not in values:
        yield {"type": "null"}
    if "boolean" in types:
        yield from ({"const": flag} for flag in (False, True) if not any(value is flag for value in values))
    if "string" in types:
        yield _strings_without(match_exactly(value for value in values if isinstance(value, str)))
    if types & NUMBERS:
        numbers = sorted({value for value in values if type_of(value) == "number"})
        if any(abs(number) > 2**53 for number in numbers):
            raise InexpressibleError
        for low, high in itertools.pairwise([None, *numbers, None]):
            gap = {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
            yield {keyword: value for keyword, value in gap.items() if value is not None}
