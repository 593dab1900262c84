"""Reads a JSON schema of any draft into one normal form, which the rewriter and the output's check share.

The normal form is a schema of draft 2020-12 with these properties:

- It has only the keywords that constrain a value, and only those of the types that their subschema allows.
- Each `$ref` is `#/$defs/N`. Definitions that nothing refers to are gone.
- Each subschema's `$comment` is its place in the client's schema, such as `#/properties/tags`.
- Two keywords have a meaning of their own: see `NATIVE_PATTERN` and `META_SCHEMA_REFERENCE`.
"""

import contextlib
import re
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import jsonschema_rs

from steadylm.system.errors import short_repr
from steadylm.text.structured_output.json_schema.ecma_regex import PatternError, parse, respell, unrolled_length
from steadylm.text.structured_output.json_schema.native import takes_pattern

Schema = bool | dict[str, Any]

PLACE = "$comment"
DEFINITIONS = "#/$defs/"
NATIVE_PATTERN = "nativePattern"
"""Replaces `pattern` where the check has to match it with llguidance.

That is so for Rust's syntax, such as `[[:alpha:]]`, which jsonschema_rs reads differently. It is also so for large
counts. jsonschema_rs writes those out, and cannot compile `.{0,65535}`.
"""
META_SCHEMA_REFERENCE = "metaSchemaReference"
"""Replaces a `$ref` to a meta-schema of 2019-09 or 2020-12. Only the check can follow their dynamic references."""
ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""The formats that llguidance knows. Any other `format` is an annotation."""
TYPE_NAMES = ("null", "boolean", "integer", "number", "string", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
TYPE_OF_KEYWORD = {
    **dict.fromkeys((*BOUNDS, "multipleOf"), "number"),
    **dict.fromkeys(("minLength", "maxLength", "pattern", NATIVE_PATTERN, "format"), "string"),
    **dict.fromkeys(("prefixItems", "items", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"), "array"),
    **dict.fromkeys(("contains", "minContains", "maxContains"), "array"),
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"), "object"),
    **dict.fromkeys(("required", "propertyNames", "minProperties", "maxProperties"), "object"),
    **dict.fromkeys(DEPENDENCIES, "object"),
}
"""A value of any other type passes these keywords."""

_COUNTS = {end + name for end in ("min", "max") for name in ("Length", "Items", "Properties", "Contains")}
_SUBSCHEMA = {"not", "if", "then", "else", "items", "additionalItems", "unevaluatedItems", "contains", "propertyNames"}
_SUBSCHEMA |= {"additionalProperties", "unevaluatedProperties"}
_SUBSCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SUBSCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_FIRST_DRAFT = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains", "$recursiveRef"), 2019),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), 2019),
    **dict.fromkeys(("prefixItems", "$dynamicRef"), 2020),
}
"""In an earlier draft, such a keyword is an annotation."""
_META_SCHEMA = re.compile(r"https?://json-schema\.org/draft(?:-0([467])|/(2019)-09|/(2020)-12)/schema#?")
_BUNDLED_META_SCHEMAS = {f"http://json-schema.org/draft-0{draft}/schema": draft for draft in (4, 6, 7)}
_DYNAMIC_META_SCHEMA = re.compile(r"https://json-schema\.org/draft/(2019-09|2020-12)/schema#?")
_MAX_UNROLLED_LENGTH = 256


@dataclass(frozen=True)
class NormalSchema:
    root: Schema
    definitions: dict[str, Schema]

    def resolve(self, reference: str) -> Schema:
        return self.definitions[reference.removeprefix(DEFINITIONS)]


def normalize(schema: Any) -> NormalSchema:
    """Raise ValueError if the schema is invalid, or refers to something outside it.

    Without a known `$schema`, the draft is 2020-12. The older forms of tuples, exclusive bounds and dependencies are
    understood in every draft.
    """
    return _Normalizer(schema).run()


def has_misleading_id(schema: Any) -> bool:
    """Whether the root's URI also names a subschema, as when a property has `"$id": ""`."""
    return _References(schema).has_misleading_id


def child_place(place: str, name: str | int) -> str:
    return f"{place}/{str(name).replace('~', '~0').replace('/', '~1')}"


def _invalid(problem: str, place: str) -> ValueError:
    return ValueError(problem if place == "#" else f"{problem}, at {short_repr(place, 100)}")


class _Scope(NamedTuple):
    base_uri: str
    draft: int


class _References:
    """Finds what a reference names. Nothing is fetched: the older drafts' meta-schemas come with jsonschema_rs."""

    def __init__(self, schema: Any) -> None:
        self.scopes: dict[str, _Scope] = {}
        """By place, for each subschema whose scope differs from its parent's."""
        self._targets: dict[str, tuple[Any, str]] = {}
        self._dynamic_anchors: list[str] = []
        self.has_misleading_id = False
        self._add_document(schema, "https://schema.invalid/", "#")

    def scope_at(self, place: str) -> _Scope:
        while place not in self.scopes:
            place = place.rpartition("/")[0]
        return self.scopes[place]

    def find(self, reference: str, scope: _Scope) -> tuple[Any, str] | None:
        """Return the target and its place."""
        address, _, fragment = reference.partition("#")
        uri = _join_uri(scope.base_uri, address) if address else scope.base_uri
        if uri not in self._targets and uri in _BUNDLED_META_SCHEMAS:
            self._add_meta_schema(uri, _BUNDLED_META_SCHEMAS[uri])
        if fragment and not fragment.startswith("/"):
            return self._targets.get(f"{uri}#{fragment}")
        try:
            node, place = self._targets[uri]
            for step in unquote(fragment).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                node, place = node[int(name) if isinstance(node, list) else name], child_place(place, name)
        except (LookupError, TypeError, ValueError):
            return None
        return node, place

    def is_ambiguous(self, dynamic_reference: str) -> bool:
        """With one anchor of its name or none, a dynamic reference is an ordinary one."""
        return self._dynamic_anchors.count(dynamic_reference.partition("#")[2]) > 1

    def _add_meta_schema(self, uri: str, draft: int) -> None:
        registry = jsonschema_rs.Registry([("urn:referrer", {"$ref": uri})], draft=draft, retriever=_refuse_to_fetch)
        self._add_document(registry.resolver("urn:referrer").lookup(uri).contents, uri, f"{uri}#")

    def _add_document(self, schema: Any, uri: str, place: str) -> None:
        self._targets[uri], self.scopes[place] = (schema, place), _Scope(uri, 2020)
        self._index(schema, place, self.scopes[place])

    def _index(self, node: Any, place: str, scope: _Scope) -> None:
        if isinstance(node, list):
            for index, each in enumerate(node):
                self._index(each, f"{place}/{index}", scope)
        if not isinstance(node, dict):
            return
        scope = self._enter(node, place, scope)
        for keyword, value in node.items():
            if keyword in _SUBSCHEMA_MAPS and isinstance(value, dict):
                for name, each in value.items():
                    self._index(each, child_place(f"{place}/{keyword}", name), scope)
            elif keyword in _SUBSCHEMA or keyword in _SUBSCHEMA_LISTS:
                self._index(value, f"{place}/{keyword}", scope)

    def _enter(self, node: dict[str, Any], place: str, scope: _Scope) -> _Scope:
        """Record the names that a subschema gives itself, and return its scope."""
        if isinstance(node.get("$schema"), str) and (known := _META_SCHEMA.fullmatch(node["$schema"])):
            scope = self.scopes[place] = _Scope(scope.base_uri, int(known[1] or known[2] or known[3]))
        identifier, anchors = node.get("id" if scope.draft == 4 else "$id"), [node.get("$anchor")]
        if isinstance(identifier, str) and (scope.draft > 7 or "$ref" not in node or place == "#"):
            address, _, fragment = identifier.partition("#")
            anchors.append(fragment)
            if address:
                scope = self.scopes[place] = _Scope(_join_uri(scope.base_uri, address), scope.draft)
                self._targets.setdefault(scope.base_uri, (node, place))
            is_anchor = scope.draft <= 7 and identifier.startswith("#")
            if not is_anchor and place == "#":
                self.has_misleading_id |= fragment.startswith("/")
            elif not is_anchor:
                self.has_misleading_id |= not fragment and scope.base_uri == self.scopes["#"].base_uri
        if isinstance(dynamic := "" if node.get("$recursiveAnchor") is True else node.get("$dynamicAnchor"), str):
            self._dynamic_anchors.append(dynamic)
        for anchor in (*anchors, dynamic):
            if anchor and isinstance(anchor, str):
                self._targets.setdefault(f"{scope.base_uri}#{anchor}", (node, place))
        return scope


def _join_uri(base_uri: str, address: str) -> str:
    """`urljoin` alone resolves nothing against a scheme that it does not know, such as `app:`."""
    scheme, _, rest = base_uri.partition(":")
    joined = urlsplit(urljoin(f"https:{rest}", address))
    return joined._replace(scheme=urlsplit(address).scheme or scheme, netloc=joined.netloc.lower()).geturl()


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError("the server fetches no schemas")


class _Normalizer:
    def __init__(self, schema: Any) -> None:
        self._schema, self._references = schema, _References(schema)
        self._targets: list[tuple[Any, str]] = []
        self._numbers: dict[str, int] = {}

    def run(self) -> NormalSchema:
        root, definitions = self._subschema(self._schema, "#", self._references.scope_at("#")), {}
        for number, (target, place) in enumerate(self._targets):  # the list grows meanwhile
            definitions[str(number)] = self._subschema(target, place, self._references.scope_at(place))
        return NormalSchema(root, definitions)

    def _subschema(self, node: Any, place: str, scope: _Scope) -> Schema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise _invalid(f"a schema must be an object or a boolean, not {short_repr(node)}", place)
        scope = self._references.scopes.get(place, scope)
        if scope.draft <= 7 and "$ref" in node:
            node = {"$ref": node["$ref"]}  # these drafts ignore what stands beside a reference
        types = _read_types(node.get("type", list(TYPE_NAMES)), place)
        if not types or any(node.get(keyword) == [] for keyword in ("enum", "anyOf", "oneOf")):
            return False
        has_tuple = isinstance(node.get("items"), list)
        normal: dict[str, Any] = {}
        for keyword, value in _with_numeric_bounds(node).items():
            own_type = "array" if keyword == "additionalItems" else TYPE_OF_KEYWORD.get(keyword)
            if own_type and own_type not in types and not (own_type == "number" and "integer" in types):
                continue
            if scope.draft < _FIRST_DRAFT.get(keyword, 0) or (keyword == "additionalItems" and not has_tuple):
                continue
            if keyword == "type":
                normal[keyword] = types
            elif keyword == "$ref" and isinstance(value, str) and _DYNAMIC_META_SCHEMA.fullmatch(value):
                normal[META_SCHEMA_REFERENCE] = value
            elif keyword in _REFERENCES:
                if "$ref" in normal:
                    raise _invalid(f"only one of {', '.join(_REFERENCES)} is supported in a subschema", place)
                normal["$ref"] = self._reference(keyword, value, place, scope)
            elif keyword == "items" and has_tuple:
                normal["prefixItems"] = self._subschemas(value, f"{place}/items", scope)
            elif keyword in _SUBSCHEMA:
                name = "items" if keyword == "additionalItems" else keyword
                normal[name] = self._subschema(value, f"{place}/{keyword}", scope)
            elif keyword in _SUBSCHEMA_LISTS:
                normal[keyword] = self._subschemas(value, f"{place}/{keyword}", scope)
            elif keyword in ("properties", "patternProperties", *DEPENDENCIES):
                normal[keyword] = self._members(keyword, value, place, scope)
            elif keyword == "pattern":
                pattern = _read_pattern(_read_value(keyword, value, place))
                normal[NATIVE_PATTERN if _needs_llguidance(pattern) else keyword] = pattern
            elif (own_type and keyword != NATIVE_PATTERN) or keyword in ("const", "enum"):
                normal[keyword] = _read_value(keyword, value, place)
        normal = {keyword: value for keyword, value in normal.items() if not _says_nothing(keyword, value)}
        return normal | {PLACE: place} if normal else True

    def _subschemas(self, nodes: Any, place: str, scope: _Scope) -> list[Schema]:
        if not isinstance(nodes, list):
            raise _invalid("expected a list of schemas", place)
        return [self._subschema(each, f"{place}/{index}", scope) for index, each in enumerate(nodes)]

    def _members(self, keyword: str, members: Any, place: str, scope: _Scope) -> dict[str, Any]:
        if not isinstance(members, dict):
            raise _invalid(f"{keyword} must be an object", place)
        normal: dict[str, Any] = {}
        for name, value in members.items():
            if keyword == "dependentRequired" or (keyword == "dependencies" and isinstance(value, list)):
                normal[name] = _read_names(keyword, value, place)
                continue
            key = _read_pattern(name) if keyword == "patternProperties" else name
            while key in normal:  # two spellings of one pattern
                key = f"(?:{key})"
            normal[key] = self._subschema(value, child_place(f"{place}/{keyword}", name), scope)
        return normal

    def _reference(self, keyword: str, reference: Any, place: str, scope: _Scope) -> str:
        found = self._references.find(reference, scope) if isinstance(reference, str) else None
        if found is None:
            problem = "names nothing in the schema, and the server fetches no schemas; put its target under $defs"
            raise _invalid(f"{keyword} {short_repr(reference, 100)} {problem}", place)
        if keyword != "$ref" and self._references.is_ambiguous(reference):
            raise _invalid(f"{keyword} has several possible targets, which is not supported; use $ref", place)
        if found[1] not in self._numbers:
            self._numbers[found[1]] = len(self._targets)
            self._targets.append(found)
        return f"{DEFINITIONS}{self._numbers[found[1]]}"


def _read_types(value: Any, place: str) -> list[str]:
    types = value if isinstance(value, list) else [value]
    for each in types:
        if each not in TYPE_NAMES:
            raise _invalid("Invalid type: " + short_repr(each).strip("'"), place)
    return list(dict.fromkeys(types))


def _with_numeric_bounds(node: dict[str, Any]) -> dict[str, Any]:
    """In draft 4, `exclusiveMinimum: true` makes `minimum` exclusive."""
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool):
            node = dict(node)
            if node.pop(exclusive) and inclusive in node:
                node[exclusive] = node.pop(inclusive)
    return node


def _read_names(keyword: str, value: Any, place: str) -> list[str]:
    if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        raise _invalid(f"{keyword} needs a list of property names, not {short_repr(value)}", place)
    return list(dict.fromkeys(value))


def _read_value(keyword: str, value: Any, place: str) -> Any:
    """Check the value of a keyword that holds no subschema."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if keyword == "required":
        return _read_names(keyword, value, place)
    if keyword in _COUNTS:
        if is_number and value >= 0 and value % 1 == 0:
            return int(value)
        wanted = "a whole number that is not negative"
    elif keyword == "multipleOf":
        if is_number and value:
            return abs(value)
        wanted = "a positive number"
    elif keyword in BOUNDS:
        wanted = "" if is_number else "a number"
    elif keyword in ("pattern", "format"):
        wanted = "" if isinstance(value, str) else "a string"
    elif keyword == "uniqueItems":
        wanted = "" if isinstance(value, bool) else "a boolean"
    else:
        wanted = "" if keyword == "const" or isinstance(value, list) else "a list"
    if wanted:
        raise _invalid(f"{keyword} must be {wanted}, not {short_repr(value)}", place)
    return value


def _read_pattern(pattern: str) -> str:
    """Respell a pattern in JavaScript's syntax. Leave any other as it is, for llguidance or jsonschema_rs to read."""
    with contextlib.suppress(PatternError):
        return respell(pattern)
    if not takes_pattern(pattern):
        with contextlib.suppress(PatternError):
            return respell(pattern, stray_brackets=True)
    return pattern


def _needs_llguidance(pattern: str) -> bool:
    with contextlib.suppress(PatternError):
        if unrolled_length(parse(pattern)) <= _MAX_UNROLLED_LENGTH:
            return False
    return takes_pattern(pattern)


def _says_nothing(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return value not in ENFORCED_FORMATS
    if keyword in ("uniqueItems", "not"):
        return value is False
    if keyword in ("minLength", "minItems", "minProperties", "required", "allOf", "prefixItems", "properties"):
        return not value
    return False
