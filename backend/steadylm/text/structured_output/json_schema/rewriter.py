"""Rewrites a schema in normal form into the subset that llguidance enforces, and records what is lost.

A keyword that llguidance lacks is replaced by an equivalent, or else left out. Leaving one out only ever allows more
values. For example, `dependentRequired: {"a": ["b"]}` becomes "there is no `a`, or there are both `a` and `b`".

Each subschema becomes an `allOf` of parts. One part has the keywords that llguidance knows, and each other keyword
gives a part of its own. llguidance multiplies out the unions among the parts, so `_within_limits` may give some up.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from steadylm.text.structured_output.json_schema import ecma_regex
from steadylm.text.structured_output.json_schema.analysis import (
    ALL_TYPES,
    Analysis,
    Intersection,
    Types,
    applies,
    listed_values,
    type_of,
    value_key,
)
from steadylm.text.structured_output.json_schema.check import create_validator
from steadylm.text.structured_output.json_schema.ecma_regex import NEVER, PatternError
from steadylm.text.structured_output.json_schema.native import compile_error
from steadylm.text.structured_output.json_schema.negation import negate
from steadylm.text.structured_output.json_schema.normal_form import (
    BOUNDS,
    DEFINITIONS,
    DEPENDENCIES,
    META_SCHEMA_REFERENCE,
    NATIVE_PATTERN,
    PLACE,
    NormalSchema,
    Schema,
)
from steadylm.text.structured_output.json_schema.subset import (
    MAX_BOUND,
    InexpressibleError,
    all_of,
    any_of,
    expansion,
    intersect_expansions,
    native_pattern,
    of_types,
)

# An equivalent is often a union, and the unions at one place multiply. Each alternative is work for every mask.
_MAX_ALTERNATIVES = 16
_MAX_EXPANDED_SIZE = 2000
_MAX_OVERLAPPING_OPTIONS = 12
_MAX_OVERLAPPING_PATTERNS = 3
_MAX_LISTED_ARRAYS = 100
_MAX_NAME_SCHEMA_DEPTH = 3
_COPIED = ("type", "format", "minLength", "maxLength", "minItems", "maxItems", "required")
_UUID = "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"

_Node = dict[str, Any]


class Features(NamedTuple):
    """What the rewriter may use. llguidance refuses some combinations of things that it takes one by one."""

    property_counts: bool = True
    """`minProperties` and `maxProperties`."""
    equivalents: bool = True
    """Replacements for the keywords that llguidance lacks."""
    intersections: bool = True
    """`allOf`. Without it, only one part of each subschema is kept."""


class Loss(NamedTuple):
    """A keyword that the grammar does not enforce in full."""

    keyword: str
    place: str


class _Part(NamedTuple):
    """One of the schemas whose intersection stands for a subschema."""

    source: Loss
    """What to record if this part is given up."""
    schema: Schema
    fallback: Schema | None = None
    """For an equivalent, the wider schema to use if it is too large."""


def rewrite(schema: NormalSchema, features: Features, coerce_one_of: bool) -> tuple[Schema, list[Loss]]:
    """With `coerce_one_of`, a `oneOf` whose options may overlap becomes an `anyOf`, and counts as lost."""
    rewriter = _Rewriter(schema, features, coerce_one_of)
    root, definitions = rewriter.rewrite(schema.root), {}
    for reference in rewriter.references:  # the list grows meanwhile
        definitions[reference.removeprefix(DEFINITIONS)] = rewriter.rewrite(schema.resolve(reference))
    if definitions and isinstance(root, dict):
        root = root | {"$defs": definitions}
    return root, list(dict.fromkeys(rewriter.losses))


class _Rewriter:
    def __init__(self, schema: NormalSchema, features: Features, coerce_one_of: bool) -> None:
        self._schema, self._analysis = schema, Analysis(schema)
        self._features, self._coerce_one_of = features, coerce_one_of
        self.references: list[str] = []
        self.losses: list[Loss] = []
        self._equivalents: dict[str, Callable[[_Node, Types], Schema]] = {
            "not": self._not,
            "if": self._if,
            "uniqueItems": self._unique_items,
            "contains": self._contains,
            "unevaluatedItems": self._unevaluated_items,
            "unevaluatedProperties": self._unevaluated_properties,
            "propertyNames": self._property_names,
        }

    def rewrite(self, node: Schema, types: Types = ALL_TYPES) -> Schema:
        """`types` are those that the surrounding keywords allow at this place."""
        parts = [part for part in self._parts(node, types) if part.schema is not True]
        if any(part.fallback is not None for part in parts):
            parts = self._within_limits(parts)
        if len(parts) > 1 and not self._features.intersections:
            kept = next((part for part in parts if part.source.keyword != "type"), parts[0])
            self.losses += [part.source for part in parts if part is not kept]
            return kept.schema
        return all_of(part.schema for part in parts)

    def _lose(self, keyword: str, node: _Node) -> None:
        self.losses.append(Loss(keyword, node[PLACE]))

    def _within_limits(self, parts: list[_Part]) -> list[_Part]:
        """Keep each equivalent, in order, unless it would make the intersection too large."""
        sizes = [expansion(part.schema if part.fallback is None else part.fallback) for part in parts]
        total, kept = intersect_expansions(sizes), []
        for part, size in zip(parts, sizes, strict=True):
            if part.fallback is not None:
                # The total counts the fallback. Estimate what it would be with the equivalent instead.
                wanted = expansion(part.schema)
                factor = wanted.alternatives / size.alternatives
                grown = total._replace(
                    alternatives=math.ceil(min(total.alternatives, _MAX_EXPANDED_SIZE) * factor),
                    size=math.ceil(min(total.size, _MAX_EXPANDED_SIZE) * factor) + wanted.size,
                )
                fits = grown.alternatives <= _MAX_ALTERNATIVES and grown.size <= _MAX_EXPANDED_SIZE
                if self._features.equivalents and (fits or factor <= 1):
                    total = grown
                else:
                    self.losses.append(part.source)
                    part = _Part(part.source, part.fallback)
            if part.schema is not True:
                kept.append(part)
        return kept

    def _parts(self, node: Schema, types: Types) -> list[_Part]:
        """llguidance writes properties in the order in which it meets them, so the parts keep the schema's order."""
        types &= self._analysis.types(node)
        if isinstance(node, bool) or not types:
            return [_Part(Loss("allOf", "#"), bool(types))]
        node = {keyword: value for keyword, value in node.items() if applies(keyword, types)}
        values = listed_values(node)
        if values is not None and (self._features.equivalents or _only_lists_values(node)):
            return [_Part(Loss("enum", node[PLACE]), self._enum(node, values))]
        before: list[_Part] = []
        after: list[_Part] = []
        equivalents: list[_Part] = []
        native = self._native_keywords(node, equivalents)
        parts = before if "properties" in node else after
        for keyword, value in node.items():
            source = Loss(keyword, node[PLACE])
            if keyword == "properties":
                parts = after
            elif keyword in ("const", "enum"):
                parts.append(_Part(source, {keyword: value}))
            elif keyword == "$ref":
                parts.append(_Part(source, self._reference(value)))
            elif keyword == META_SCHEMA_REFERENCE:
                self._lose("$ref", node)
            elif keyword == "allOf":
                parts += [part for each in value for part in self._parts(each, types)]
            elif keyword == "anyOf":
                parts.append(_Part(source, any_of([self.rewrite(each, types) for each in value])))
            elif keyword == "oneOf":
                parts.append(self._one_of(node, types))
            elif keyword in DEPENDENCIES:
                for name, needs in value.items():
                    equivalents.append(_Part(source, self._dependency(node, name, needs, types), fallback=True))
            elif keyword in self._equivalents:
                try:
                    equivalents.append(_Part(source, self._equivalents[keyword](node, types), fallback=True))
                except InexpressibleError:
                    self.losses.append(source)
        name = next((keyword for keyword in native if keyword != "type"), "type")
        return [*before, _Part(Loss(name, node[PLACE]), native or True), *after, *equivalents]

    def _reference(self, reference: str) -> Schema:
        target = self._schema.resolve(reference)
        if target is True or not self._analysis.types(target):  # llguidance refuses a definition that nothing matches
            return target is True
        if reference not in self.references:
            self.references.append(reference)
        return {"$ref": reference}

    def _enum(self, node: _Node, values: list[Any]) -> Schema:
        """Trying each value enforces all the other keywords, whatever they are."""
        if _only_lists_values(node) and "integer" not in node.get("type", ()):
            types = node.get("type")
            values = [value for value in values if types is None or type_of(value) in types]
        else:
            values = list(filter(create_validator(self._schema, node).is_valid, values))
        if any(type(value) is int and abs(value) > 2**53 for value in values):  # llguidance would round it
            self._lose("const" if "const" in node else "enum", node)
        return {"enum": values} if values else False

    # The keywords that llguidance has.

    def _native_keywords(self, node: _Node, more_parts: list[_Part]) -> _Node:
        native = {keyword: node[keyword] for keyword in _COPIED if keyword in node}
        for keyword in ("items", "additionalProperties"):
            if keyword in node:
                native[keyword] = self.rewrite(node[keyword])
        if "prefixItems" in node:
            native["prefixItems"] = [self.rewrite(each) for each in node["prefixItems"]]
        if "properties" in node:
            native["properties"] = {name: self.rewrite(each) for name, each in node["properties"].items()}
        if node.get("patternProperties"):
            native |= self._pattern_properties(node, native.get("additionalProperties", True))
        if NATIVE_PATTERN in node:
            native["pattern"] = node[NATIVE_PATTERN]
        if "pattern" in node:
            patterns = self._string_patterns(node)
            native |= {"pattern": patterns.pop()} if patterns else {}
            more_parts += [_Part(Loss("pattern", node[PLACE]), {"pattern": each}) for each in patterns]
        self._drop_costly_lengths(node, native)
        for keyword in ("minProperties", "maxProperties"):
            if keyword in node:
                self._property_count(keyword, node, native, more_parts)
        return native | self._number_keywords(node)

    def _number_keywords(self, node: _Node) -> _Node:
        kept = {}
        for keyword in filter(node.__contains__, BOUNDS):
            bound = max(-MAX_BOUND, min(node[keyword], MAX_BOUND))
            # A bound such as int64's is tightened. Every output is still valid.
            is_tighter = (bound > 0) == (keyword in ("maximum", "exclusiveMaximum"))
            if bound == node[keyword] or is_tighter:
                kept[keyword] = bound
            else:
                self._lose(keyword, node)
        if "multipleOf" in node:
            with_step = kept | {"multipleOf": node["multipleOf"]}
            if not compile_error(with_step):
                return with_step
            self._lose("multipleOf", node)
        return kept

    def _drop_costly_lengths(self, node: _Node, native: _Node) -> None:
        """llguidance must prove that some string has both the pattern and the length, and it may give up."""
        string: _Node = {key: native[key] for key in ("pattern", "format", "minLength", "maxLength") if key in native}
        lengths = [keyword for keyword in string if keyword.endswith("Length")]
        if 0 < len(lengths) < len(string) and compile_error(string):
            for keyword in lengths:
                del native[keyword]
                self._lose(keyword, node)

    def _string_patterns(self, node: _Node) -> list[str]:
        """Patterns that must all match. llguidance intersects them lazily, which is cheaper than one DFA for all."""
        try:
            pieces = ecma_regex.split_lookaheads(node["pattern"])
        except PatternError:
            pieces = [node["pattern"]]
        patterns = []
        for piece in pieces:
            try:
                patterns.append(native_pattern(piece))
            except InexpressibleError:
                self._lose("pattern", node)
                with contextlib.suppress(InexpressibleError, PatternError):
                    patterns.append(native_pattern(ecma_regex.drop_lookarounds(piece)))
        return patterns

    def _pattern_properties(self, node: _Node, additional: Schema) -> _Node:
        """llguidance needs patterns that no name matches two of."""
        by_pattern: dict[str, Schema] = {}
        for pattern, subschema in node["patternProperties"].items():
            value = self.rewrite(subschema)
            try:
                if "properties" in node and not self._features.intersections:
                    raise InexpressibleError  # a listed name that matches the pattern has two schemas
                plain = native_pattern(pattern)
                by_pattern[plain] = all_of([by_pattern.get(plain, True), value])
            except InexpressibleError:
                self._lose("patternProperties", node)
                additional = any_of([additional, value])
        if "propertyNames" in node and self._features.equivalents:
            try:
                if (allowed := self._name_pattern(node["propertyNames"])) is not None:
                    by_pattern = _make_disjoint(by_pattern | {native_pattern(ecma_regex.match_none([allowed])): False})
            except InexpressibleError:
                self._lose("propertyNames", node)
        try:
            by_pattern = _make_disjoint(by_pattern)
        except InexpressibleError:
            self._lose("patternProperties", node)
            by_pattern = {ecma_regex.match_any(by_pattern): any_of(by_pattern.values())}
        return {"patternProperties": by_pattern, "additionalProperties": additional}

    def _property_count(self, keyword: str, node: _Node, native: _Node, more_parts: list[_Part]) -> None:
        """llguidance counts properties only in some objects, chiefly those whose listed properties are all required."""
        count, required = node[keyword], node.get("required", [])
        optional = [name for name in native.get("properties", ()) if name not in required]
        is_closed = native.get("additionalProperties") is False and "patternProperties" not in native
        if keyword == "minProperties" and count <= len(required):
            return
        if keyword == "maxProperties" and is_closed and count >= len(required) + len(optional):
            return
        outline: _Node = {name: native[name] for name in ("required", "minProperties") if name in native}
        outline |= {"properties": dict.fromkeys(native.get("properties", ()), True), keyword: count}
        if self._features.property_counts and not compile_error(outline | {"additionalProperties": not is_closed}):
            native[keyword] = count
        elif self._features.property_counts and keyword == "minProperties" and count == len(required) + 1:
            # The one more property is an optional one, or else an unlisted one, which llguidance can count.
            ways: list[Schema] = [{"required": [name]} for name in optional]
            if not is_closed:
                ways.append({"properties": dict.fromkeys(optional, False), keyword: count})
            more_parts.append(_Part(Loss(keyword, node[PLACE]), any_of(ways), fallback=True))
        else:
            self._lose(keyword, node)

    # Equivalents of the keywords that llguidance lacks. True stands for a keyword that constrains nothing.

    def _negate(self, node: Schema, types: Types) -> Schema:
        return negate(node, types, self._analysis, self.rewrite)

    def _not(self, node: _Node, types: Types) -> Schema:
        return self._negate(node["not"], types)

    def _if(self, node: _Node, types: Types) -> Schema:
        """Either the condition holds and so does `then`, or it fails and `else` holds."""
        then, otherwise = (self.rewrite(node.get(keyword, True), types) for keyword in ("then", "else"))
        if then is True and otherwise is True:
            return True
        try:
            fails = True if then is True else self._negate(node["if"], types)
        except InexpressibleError:
            self._lose("if", node)
            fails = True
        holds = True if otherwise is True else self.rewrite(node["if"], types)
        return any_of([all_of([holds, then]), all_of([fails, otherwise])])

    def _one_of(self, node: _Node, types: Types) -> _Part:
        """Each option excludes the others that it may overlap with. Most often there are none."""
        source = Loss("oneOf", node[PLACE])
        options = [self.rewrite(each, types) for each in node["oneOf"]]
        context: _Node = {keyword: node[keyword] for keyword in ("required", "properties") if keyword in node}
        values = [Intersection(self._analysis, [each, context]) for each in node["oneOf"]]
        overlaps: dict[int, dict[int, Types]] = {}
        for first, second in itertools.combinations(range(len(options)), 2):
            if shared := types & self._analysis.shared_types(values[first], values[second]):
                overlaps.setdefault(first, {})[second] = overlaps.setdefault(second, {})[first] = shared
                if self._coerce_one_of or len(overlaps) > _MAX_OVERLAPPING_OPTIONS:
                    self.losses.append(source)
                    return _Part(source, any_of(options))
        exclusive = list(options)
        for index, others in overlaps.items():
            own_types = types & values[index].types
            for other, shared in others.items():
                try:
                    ways = [of_types(own_types - shared, own_types), self._negate(node["oneOf"][other], shared)]
                    exclusive[index] = all_of([exclusive[index], any_of(ways)])
                except InexpressibleError:
                    self.losses.append(source)
        return _Part(source, any_of(exclusive), any_of(options) if overlaps else None)

    def _dependency(self, node: _Node, name: str, needs: list[str] | Schema, types: Types) -> Schema:
        required = node.get("required", [])
        if isinstance(needs, list):
            missing = [each for each in needs if each != name and each not in required]
            consequence: Schema = {"required": missing} if missing else True
        else:
            consequence = self.rewrite(needs, frozenset({"object"}))
        if consequence is True:
            return True
        present = all_of([{"type": "object", "required": [name]}, consequence])
        if name in required:
            return any_of([of_types(types - {"object"}, types), present])
        return any_of([{"properties": {name: False}}, present])

    def _unique_items(self, node: _Node, types: Types) -> Schema:
        """A set of a few possible values is a list of all its orderings."""
        most = node.get("maxItems", math.inf)
        if node.get("items") is False:
            most = min(most, len(node.get("prefixItems", ())))
        if most <= 1:
            return True
        items = Intersection(self._analysis, [node.get("items", True)])
        values = [False, True] if items.types == {"boolean"} else items.values
        if values is None or "prefixItems" in node:
            raise InexpressibleError
        values = list({value_key(value): value for value in values}.values())
        lengths = range(node.get("minItems", 0), min(most, len(values)) + 1)
        orderings = itertools.chain.from_iterable(itertools.permutations(values, length) for length in lengths)
        arrays = list(map(list, itertools.islice(orderings, _MAX_LISTED_ARRAYS + 1)))
        if len(arrays) > _MAX_LISTED_ARRAYS:
            raise InexpressibleError
        return any_of([of_types(types - {"array"}, types), {"enum": arrays} if arrays else False])

    def _contains(self, node: _Node, types: Types) -> Schema:
        least, most = node.get("minContains", 1), node.get("maxContains")
        counts = {"minItems": least} if least else {}
        if node["contains"] is True and most is not None:
            counts["maxItems"] = most
        elif node["contains"] is not True and (least or most is not None):
            self._lose("contains", node)
        return counts or True

    def _unevaluated_items(self, node: _Node, types: Types) -> Schema:
        if "items" in node or node["unevaluatedItems"] is True:
            return True
        if "contains" in node or next(self._applied_in_place(node), None) is not None:
            raise InexpressibleError
        rest = self.rewrite(node["unevaluatedItems"])
        return {"prefixItems": [True] * len(node.get("prefixItems", ())), "items": rest}

    def _unevaluated_properties(self, node: _Node, types: Types) -> Schema:
        """This is `additionalProperties` for the names that no subschema at this place lists."""
        if node["unevaluatedProperties"] is True:
            return True
        always = self._analysis.conjuncts([{key: node[key] for key in node if key != "unevaluatedProperties"}])
        if any(map(_evaluates_every_name, always)):
            return True
        possibly = {id(each): each for each in always}
        pending = list(always)
        for each in pending:  # the list grows meanwhile
            for inner in self._applied_in_place(each):
                if isinstance(inner, dict) and id(inner) not in possibly:
                    possibly[id(inner)] = inner
                    pending.append(inner)
        if any(map(_evaluates_every_name, pending)):
            raise InexpressibleError
        if _listed_names(pending) != _listed_names(always):
            self._lose("unevaluatedProperties", node)
        rest = {"additionalProperties": node["unevaluatedProperties"], PLACE: node[PLACE]}
        return self.rewrite(_listed_names(pending) | rest, types)

    def _applied_in_place(self, node: _Node) -> Iterator[Schema]:
        """The subschemas that may apply to the same value as `node`."""
        for keyword, value in node.items():
            if keyword in ("allOf", "anyOf", "oneOf"):
                yield from value
            elif keyword in ("if", "then", "else"):
                yield value
            elif keyword in DEPENDENCIES:
                yield from (each for each in value.values() if not isinstance(each, list))
            elif keyword == "$ref":
                yield self._schema.resolve(value)

    def _property_names(self, node: _Node, types: Types) -> Schema:
        if node.get("patternProperties") and self._features.equivalents:
            return True  # `_pattern_properties` has done it
        names = node["propertyNames"]
        if (values := Intersection(self._analysis, [names]).values) is not None:
            validator = create_validator(self._schema, names)
            allowed = [each for each in values if isinstance(each, str) and validator.is_valid(each)]
            return {"properties": dict.fromkeys(allowed, True), "additionalProperties": False}
        if (pattern := self._name_pattern(names)) is None:
            return True
        plain = native_pattern(pattern)
        return {"patternProperties": {} if plain == NEVER else {plain: True}, "additionalProperties": False}

    def _name_pattern(self, names: Schema, depth: int = 0) -> str | None:
        """The strings that match a schema, as a pattern that may have lookaheads. None stands for every string."""
        if "string" not in self._analysis.types(names):
            return NEVER
        patterns = []
        for node in self._analysis.conjuncts([names]):
            if "minLength" in node or "maxLength" in node:
                least, most = node.get("minLength", 0), node.get("maxLength", "")
                patterns.append(NEVER if most != "" and most < least else rf"^[\s\S]{{{least},{most}}}$")
            for keyword, value in node.items():
                if keyword in ("pattern", NATIVE_PATTERN):
                    patterns.append(value)
                elif keyword == "format" and value == "uuid":
                    patterns.append(_UUID)
                elif keyword in ("const", "enum"):
                    texts = value if keyword == "enum" else [value]
                    patterns.append(ecma_regex.match_exactly(each for each in texts if isinstance(each, str)))
                elif keyword in ("anyOf", "not") and depth < _MAX_NAME_SCHEMA_DEPTH:
                    inner = [
                        self._name_pattern(each, depth + 1) or "^"
                        for each in (value if keyword == "anyOf" else [value])
                    ]
                    patterns.append(ecma_regex.match_any(inner) if keyword == "anyOf" else ecma_regex.match_none(inner))
                elif keyword in ("format", "anyOf", "oneOf", "not", "if"):
                    raise InexpressibleError
        return ecma_regex.match_all(patterns) if len(patterns) > 1 else next(iter(patterns), None)


def _only_lists_values(node: _Node) -> bool:
    return node.keys() - {PLACE, "type"} in ({"enum"}, {"const"})


def _evaluates_every_name(node: _Node) -> bool:
    return "additionalProperties" in node or "unevaluatedProperties" in node


def _listed_names(nodes: list[_Node]) -> _Node:
    keywords = ("properties", "patternProperties")
    return {keyword: {name: True for node in nodes for name in node.get(keyword, ())} for keyword in keywords}


def _make_disjoint(by_pattern: dict[str, Schema]) -> dict[str, Schema]:
    """Return equivalent `patternProperties` in which no name matches two patterns."""
    by_pattern = {pattern: value for pattern, value in by_pattern.items() if pattern != NEVER}
    if _are_disjoint(by_pattern):
        return by_pattern
    first, *others = by_pattern.values()
    if all(value_key(each) == value_key(first) for each in others):
        return {native_pattern(ecma_regex.match_any(by_pattern)): first}
    if len(by_pattern) > _MAX_OVERLAPPING_PATTERNS:
        raise InexpressibleError
    regions = {}
    for count in range(1, len(by_pattern) + 1):
        for inside in itertools.combinations(by_pattern, count):
            outside = ecma_regex.match_none(pattern for pattern in by_pattern if pattern not in inside)
            if (region := native_pattern(ecma_regex.match_all([*inside, outside]))) != NEVER:
                regions[region] = all_of(by_pattern[pattern] for pattern in inside)
    if not _are_disjoint(regions):  # llguidance gives up on proving it for large patterns
        raise InexpressibleError
    return regions


def _are_disjoint(by_pattern: dict[str, Schema]) -> bool:
    return len(by_pattern) < 2 or not compile_error({"patternProperties": dict.fromkeys(by_pattern, True)})
