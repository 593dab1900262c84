"""Builds schemas in the subset of JSON Schema that llguidance enforces.

A built subschema is a boolean, a lone `allOf`, `anyOf` or `$ref`, or a set of keywords with none of these three.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from steadylm.text.structured_output.json_schema.analysis import NUMBERS, Types
from steadylm.text.structured_output.json_schema.ecma_regex import PatternError
from steadylm.text.structured_output.json_schema.native import compile_error, takes_pattern
from steadylm.text.structured_output.json_schema.normal_form import DEFINITIONS, Schema
from steadylm.text.structured_output.json_schema.regex_automaton import to_plain_regex

MAX_BOUND = 10**18
"""llguidance computes a range of numbers in 64-bit integers."""
_UNSATISFIABLE = re.compile(r"Unsatisfiable schema(?s:.*?)(?:while processing json-schema:///#/\$defs/(\w+)\s*)?")
_REFERENCE_SIZE = 10
"""A guess, as a reference's target may not have been built yet."""


class InexpressibleError(Exception):
    """The subset has no equivalent."""


class Expansion(NamedTuple):
    """What a schema grows to when llguidance multiplies out its intersections of unions."""

    alternatives: int
    size: int
    """The number of subschemas and constants in all the alternatives."""


def compile_built(document: dict[str, Any], options: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return a built schema with its options, and llguidance's error. Raise ValueError if no value matches it.

    llguidance refuses a definition that no value matches, even an optional one, so that is replaced by `false`. It has
    no error codes, so this reads its wording, which a test pins.
    """
    while found := _UNSATISFIABLE.fullmatch(error := compile_error(document | options)):
        definitions = dict(document.get("$defs", {}))
        root = {keyword: value for keyword, value in document.items() if keyword != "$defs"}
        if definitions.pop(found[1], None) is None:
            raise ValueError(error)
        forbid = functools.partial(_forbid_reference, DEFINITIONS + found[1])
        if not isinstance(rest := forbid(root), dict):
            raise ValueError(error.partition("\n")[0])
        document = rest | {"$defs": {name: forbid(each) for name, each in definitions.items()}}
    return document | options, error


def _forbid_reference(reference: str, schema: Schema) -> Schema:
    if schema == {"$ref": reference}:
        return False
    if isinstance(schema, bool):
        return schema
    forbid = functools.partial(_forbid_reference, reference)
    if operands := _operands(schema):
        return (all_of if "allOf" in schema else any_of)(map(forbid, operands))
    return _map_children(schema, forbid)


def native_pattern(pattern: str) -> str:
    """Return a pattern that llguidance takes, and that matches the same strings."""
    try:
        plain = pattern if takes_pattern(pattern) else to_plain_regex(pattern)
    except PatternError:
        raise InexpressibleError from None
    if not takes_pattern(plain):
        raise InexpressibleError
    return plain


def all_of(schemas: Iterable[Schema]) -> Schema:
    return _join("allOf", schemas, decisive=False)


def any_of(schemas: Iterable[Schema]) -> Schema:
    return _join("anyOf", schemas, decisive=True)


def _join(keyword: str, schemas: Iterable[Schema], decisive: bool) -> Schema:
    """`decisive` is the boolean operand that settles the result. Nested lists of the same keyword are flattened."""
    terms: list[Schema] = []
    for schema in schemas:
        if schema is decisive:
            return decisive
        if isinstance(schema, dict):
            terms += schema.get(keyword, [schema])
    if len(terms) > 1:
        return {keyword: terms}
    return terms[0] if terms else not decisive


def of_types(types: Types, within: Types) -> Schema:
    """A schema that allows the values of `types`, given that a value is of one of the types `within`."""
    types &= within
    if not types or types == within:
        return bool(types)
    if "fraction" not in types:
        return {"type": sorted(types)}
    if "integer" in within - types:  # no type stands for the fractions alone
        raise InexpressibleError
    return {"type": sorted(types - NUMBERS | {"number"})}


def expansion(schema: Schema) -> Expansion:
    if isinstance(schema, bool):
        return Expansion(1, 1)
    if "allOf" in schema:
        return intersect_expansions(list(map(expansion, schema["allOf"])))
    if "anyOf" in schema:
        return Expansion(*map(sum, zip(*map(expansion, schema["anyOf"]), strict=True)))
    sizes = [_REFERENCE_SIZE if "$ref" in schema else 1, len(schema.get("enum", ()))]

    def measure(child: Schema) -> Schema:
        sizes.append(expansion(child).size)
        return child

    _map_children(schema, measure)
    return Expansion(1, sum(sizes))


def intersect_expansions(parts: list[Expansion]) -> Expansion:
    alternatives = math.prod(part.alternatives for part in parts)
    return Expansion(alternatives, sum(part.size * alternatives // part.alternatives for part in parts))


def inline_intersected_references(document: dict[str, Any]) -> dict[str, Any]:
    """Return an equivalent schema in which no `allOf` has a `$ref` as an operand.

    llguidance cannot intersect a definition while it is still reading it, as when a base class has a property whose
    value is a subclass. So the target is copied in. Each such `allOf` becomes a definition, which ends the copying.
    """
    intersections: dict[str, Schema] = {}

    def has_reference(schema: Schema) -> bool:
        return isinstance(schema, dict) and ("$ref" in schema or any(map(has_reference, _operands(schema))))

    def hoist(schema: Schema, is_operand: bool = False) -> Schema:
        if isinstance(schema, bool):
            return schema
        if operands := _operands(schema):
            hoisted = {
                keyword: [hoist(each, is_operand or keyword == "allOf") for each in operands] for keyword in schema
            }
            if is_operand or "allOf" not in schema or not has_reference(schema):
                return hoisted
            intersections[name := f"allOf{len(intersections)}"] = hoisted
            return {"$ref": DEFINITIONS + name}
        return _map_children(schema, hoist)

    def inline(schema: Schema, open_names: tuple[str, ...]) -> Schema:
        if isinstance(schema, dict) and "$ref" in schema:
            name = schema["$ref"].removeprefix(DEFINITIONS)
            return schema if name in open_names else inline(definitions[name], (*open_names, name))
        if isinstance(schema, dict) and (operands := _operands(schema)):
            return {keyword: [inline(each, open_names) for each in operands] for keyword in schema}
        return schema

    root = hoist({keyword: value for keyword, value in document.items() if keyword != "$defs"})
    definitions = {name: hoist(each) for name, each in document.get("$defs", {}).items()} | intersections
    if not intersections or isinstance(root, bool):
        return document
    return root | {"$defs": definitions | {name: inline(each, ()) for name, each in intersections.items()}}


def _operands(schema: dict[str, Any]) -> list[Schema]:
    return schema.get("allOf") or schema.get("anyOf") or []


def _map_children(schema: dict[str, Any], change: Callable[[Schema], Schema]) -> dict[str, Any]:
    """Apply `change` to the subschemas of a value's items and properties."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("items", "additionalProperties"):
            changed[keyword] = change(value)
        elif keyword == "prefixItems":
            changed[keyword] = list(map(change, value))
        elif keyword in ("properties", "patternProperties"):
            changed[keyword] = {name: change(each) for name, each in value.items()}
    return changed
