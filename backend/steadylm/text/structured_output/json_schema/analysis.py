"""What can be told about the values of a schema in normal form, without listing them.

Every answer errs on one side: a type that is ruled out is impossible, and schemas that are found disjoint are so.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from steadylm.text.structured_output.json_schema.normal_form import TYPE_OF_KEYWORD, NormalSchema, Schema

Types = frozenset[str]
"""JSON's types, with `number` divided into `integer` and `fraction`."""

NUMBERS: Types = frozenset(("integer", "fraction"))
ALL_TYPES: Types = NUMBERS | {"null", "boolean", "string", "array", "object"}
_TYPE_OF_CLASS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_MAX_DEPTH = 4
_MAX_COMPARISONS = 200_000


def types_named(names: Iterable[str]) -> Types:
    return frozenset().union(*(NUMBERS if name == "number" else {name} for name in names))


def type_of(value: Any) -> str:
    return _TYPE_OF_CLASS.get(type(value), "number")


def applies(keyword: str, types: Types) -> bool:
    """Whether the keyword constrains a value of any of these types."""
    own_type = TYPE_OF_KEYWORD.get(keyword)
    return own_type is None or own_type in types or (own_type == "number" and bool(types & NUMBERS))


def listed_values(node: dict[str, Any]) -> list[Any] | None:
    """The values of `const` or `enum`. Other keywords may rule out some of them."""
    return [node["const"]] if "const" in node else node.get("enum")


def value_key(value: Any) -> Any:
    """A hashable key that is equal where JSON values are: 1 equals 1.0, but not true."""
    if isinstance(value, list):
        return "array", tuple(map(value_key, value))
    if isinstance(value, dict):
        return "object", frozenset((name, value_key(each)) for name, each in value.items())
    return type_of(value), value


class Analysis:
    def __init__(self, schema: NormalSchema) -> None:
        self.schema = schema
        self._types: dict[int, tuple[Schema, Types]] = {}  # holding the node keeps its id from being reused
        self._num_comparisons = 0

    def types(self, node: Schema) -> Types:
        """The types that a matching value may have."""
        if isinstance(node, bool):
            return ALL_TYPES if node else frozenset()
        if id(node) not in self._types:
            self._types[id(node)] = node, ALL_TYPES  # the answer inside a cycle of references
            types = types_named(node["type"]) if "type" in node else ALL_TYPES
            if (values := listed_values(node)) is not None:
                types &= types_named(set(map(type_of, values)))
            for each in self._required_subschemas(node):
                types &= self.types(each)
            for keyword in ("anyOf", "oneOf"):
                if keyword in node:
                    types &= frozenset().union(*map(self.types, node[keyword]))
            self._types[id(node)] = node, types
        return self._types[id(node)][1]

    def conjuncts(self, nodes: Iterable[Schema]) -> list[dict[str, Any]]:
        """These subschemas, and all that they bring in through `allOf` and `$ref`."""
        found: dict[int, dict[str, Any]] = {}
        pending = list(nodes)
        for node in pending:  # the list grows meanwhile
            if isinstance(node, dict) and id(node) not in found:
                found[id(node)] = node
                pending += self._required_subschemas(node)
        return list(found.values())

    def shared_types(self, first: "Intersection", second: "Intersection", depth: int = 0) -> Types:
        """The types of the values that may match both. If there are none, the two are disjoint."""
        types = first.types & second.types
        self._num_comparisons += 1
        if not types or depth > _MAX_DEPTH or self._num_comparisons > _MAX_COMPARISONS:
            return types
        if first.value_keys is not None and second.value_keys is not None:
            common = first.value_keys & second.value_keys
            return types & types_named({name for name, _ in common}) if common else frozenset()
        if "object" in types:
            for name in (*first.required, *second.required):
                if not self.shared_types(first.member(name), second.member(name), depth + 1):
                    types -= {"object"}
                    break
        for union, other in ((first, second), (second, first)):
            if types and union.options:
                return types & frozenset().union(*(self.shared_types(each, other, depth + 1) for each in union.options))
        return types

    def _required_subschemas(self, node: dict[str, Any]) -> Iterator[Schema]:
        yield from node.get("allOf", ())
        if "$ref" in node:
            yield self.schema.resolve(node["$ref"])


class Intersection:
    """The values that match several subschemas at once."""

    def __init__(self, analysis: Analysis, nodes: Sequence[Schema]) -> None:
        self._analysis, self._nodes = analysis, analysis.conjuncts(nodes)
        self._members: dict[str, Intersection] = {}
        self.types = ALL_TYPES.intersection(*map(analysis.types, nodes))
        self.required = list(dict.fromkeys(name for node in self._nodes for name in node.get("required", ())))
        self.values = next((each for each in map(listed_values, self._nodes) if each is not None), None)
        """A list that includes every matching value, if one is known."""
        self.value_keys = None if self.values is None else frozenset(map(value_key, self.values))

    @functools.cached_property
    def options(self) -> list["Intersection"]:
        """The alternatives of the first union, if there is one. Every matching value matches one of them."""
        union = next((node[name] for node in self._nodes for name in ("anyOf", "oneOf") if name in node), ())
        return [Intersection(self._analysis, [each]) for each in union]

    def member(self, name: str) -> "Intersection":
        """The values that an object's property may have."""
        if name not in self._members:
            nodes = []
            for node in self._nodes:
                otherwise = True if "patternProperties" in node else node.get("additionalProperties", True)
                nodes.append(node.get("properties", {}).get(name, otherwise))
            self._members[name] = Intersection(self._analysis, nodes)
        return self._members[name]
