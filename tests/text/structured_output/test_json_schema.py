"""What `prepare_schema` enforces, judged by llguidance's masks and by the `jsonschema` package."""

import copy
import enum
import itertools
import json
import random
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from perf.accuracy.json_schemas.walks import Walker, is_valid
from steadylm.text.structured_output.json_schema.check import find_mismatch
from steadylm.text.structured_output.json_schema.native import compile_error
from steadylm.text.structured_output.json_schema.prepare import is_plain, prepare_schema
from steadylm.text.structured_output.matcher import GrammarMatcher

BYTES = LLTokenizer("byte")
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, STRING, OBJECT, ARRAY = ({"type": name} for name in ("integer", "string", "object", "array"))
SET = ARRAY | {"items": INTEGER, "uniqueItems": True}
# The shapes of zod's pattern for an e-mail address, and of pydantic's for a decimal with a limit on its digits.
EMAIL = r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}$|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"


class Color(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def schema_of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def having(**properties):
    return OBJECT | {"properties": properties}


def matcher_of(prepared):
    matcher = LLMatcher(BYTES, f"start: %json {json.dumps(prepared.enforced)}", log_level=0)
    assert matcher.get_error() == ""
    return matcher


def allows(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def assert_separates(prepared, schema, good, bad):
    matcher = matcher_of(prepared)
    for values, expected in ((good, True), (bad, False)):
        for text in map(json.dumps, values):
            assert allows(matcher, text) == expected, text
            assert expected or find_mismatch(schema, text), text


@pytest.mark.parametrize(
    "schema",
    [
        {},
        having(b=STRING | {"pattern": r"^\d+$", "format": "date"}, a={"$ref": "#"}) | {"x-vendor": {"not": 1}},
        {"oneOf": [STRING, INTEGER], "$defs": {"unused": SET}},
        DRAFT_7 | {"$ref": "#/definitions/a", "maximum": 3, "definitions": {"a": INTEGER}},
        STRING | {"required": True},
        having(a=STRING | {"$id": "#/properties/a"}, b={"$id": "b"}) | {"$id": "app://s/a"},
        DRAFT_7 | having(a=STRING | {"$id": "#"}),
    ],
)
def test_a_schema_that_llguidance_takes_is_passed_on_as_it_is(schema):
    prepared = prepare_schema(schema, strict=True)
    assert json.dumps(prepared.enforced) == json.dumps(schema | {"x-guidance": LAYOUT})
    assert prepared.unenforced == ()


@pytest.mark.parametrize(
    "idle",
    [
        {"uniqueItems": False},
        {"uniqueItems": True, "maxItems": 1},
        {"propertyNames": STRING},
        {"propertyNames": {"description": "a name"}},
        {"not": False},
        {"not": {"not": {}}},
        {"if": {"multipleOf": 3}},
        {"then": False, "else": False},
        {"if": {"multipleOf": 3}, "then": {"title": "a"}},
        {"minContains": 2},
        {"contains": INTEGER, "minContains": 0},
        {"dependencies": {"a": [], "b": {}}},
        {"unevaluatedProperties": True, "unevaluatedItems": {}},
        {"additionalProperties": True, "unevaluatedProperties": False},
        {"properties": {"a": {}, "b": {}}, "minProperties": 0, "uniqueItems": False},
        STRING | {"uniqueItems": True, "contains": False, "propertyNames": False},
        STRING | {"allOf": [{"uniqueItems": True}]},
        {"enum": ["x"], "uniqueItems": True},
        {"$defs": {"unused": {"$ref": "elsewhere.json"}}},
        {"$schema": "https://example.invalid/dialect"},
        {"$dynamicAnchor": "a", "deprecated": True, "format": "color", "nullable": True},
    ],
)
def test_a_keyword_that_constrains_nothing_is_accepted_when_strict(idle):
    prepared = prepare_schema(idle, strict=True)
    assert prepared.unenforced == ()
    assert allows(matcher_of(prepared), '"x"')


BASE = having(child={"$ref": "#/$defs/derived"})
DERIVED = {"allOf": [{"$ref": "#/$defs/base"}, having(n=INTEGER) | {"required": ["n"]}]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"pattern": "^(?!0)[0-9]{3}$"}, ["100"], ["010", "1000"]),
        (STRING | {"format": "email", "pattern": EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a@c"]),
        (STRING | {"pattern": EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
        (STRING | {"pattern": DECIMAL}, ["-123.45", "0", ".5"], ["", "-.", "1234", "1.234"]),
        (STRING | {"pattern": r"^(?=.*[a-z])(?=.*\d).{4,}$"}, ["ab1c"], ["abcd", "1234", "a1"]),
        (STRING | {"pattern": r"\bcat\b"}, ["a cat."], ["cats"]),
        (STRING | {"pattern": "^{a}$"}, ["{a}"], ["a"]),
        (schema_of(dict[Color, int]), [{"red": 1, "blue": 2}], [{"pink": 1}, {"red": ""}]),
        (schema_of(dict[uuid.UUID, int]), [{str(uuid.UUID(int=5)): 1}], [{"a": 1}]),
        (schema_of(dict[pydantic.constr(pattern="^a", max_length=2), int]), [{"ab": 1}], [{"abc": 1}, {"ab": ""}]),
        (schema_of(set[Color]), [[], ["blue", "red"]], [["red", "red"], ["pink"]]),
        (schema_of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), [{"kind": "dog"}], [{"kind": "eel"}]),
        (
            having(B=STRING) | {"propertyNames": {"pattern": "^[a-z]+$"}, "additionalProperties": INTEGER},
            [{"a": 1}],
            [{"B": ""}, {"A": 1}, {"a": ""}],
        ),
        ({"propertyNames": {"not": {"const": "a"}}}, [{"ab": 1}, 1], [{"a": 1}]),
        ({"propertyNames": False}, [{}], [{"a": 1}]),
        ({"oneOf": [OBJECT | {"required": ["a"]}, OBJECT | {"required": ["b"]}]}, [{"a": 1}], [{}, {"a": 1, "b": 1}]),
        ({"oneOf": [{"const": 1}, {"const": 2}, {"const": True}]}, [1, 2, True], [3]),
        ({"oneOf": [INTEGER | {"minimum": 0}, INTEGER | {"maximum": 5}]}, [-1, 6], [0, 5]),
        ({"not": {"enum": ["a", 1, None, True]}}, ["b", "", 2, 1.5, False, []], ["a", 1, None, True]),
        ({"not": {"const": None, "enum": [1]}}, [None, 1], []),
        ({"not": {"required": ["a", "b"]}}, [{"a": 1}], [{"a": 1, "b": 1}, 1]),
        ({"enum": ["aa", "ab"], "pattern": r"(.)\1"}, ["aa"], ["ab"]),
        (
            having(kind=STRING) | {"if": having(kind={"const": "a"}), "then": {"required": ["n"]}},
            [{"kind": "b"}, {"kind": "a", "n": 1}],
            [{"kind": "a"}, {}],
        ),
        (DRAFT_7 | having(a={}, b={}) | {"dependencies": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
        ({"dependentSchemas": {"a": having(a=STRING)}}, [{"a": ""}, {}, 1], [{"a": 1}]),
        ({"allOf": [having(a=INTEGER)], "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
        ({"prefixItems": [INTEGER], "unevaluatedItems": False}, [[1]], [[1, 1]]),
        (having(a=INTEGER) | {"minProperties": 1}, [{"a": 1}, {"b": 1}], [{}]),
        (
            {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 1}}},
            [{"a": 0}, {"ab": 1}, {"b": ""}],
            [{"ab": 0}, {"ab": ""}],
        ),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(10**17), 5], [2**63]),
        ({"type": "number", "maximum": 1.7e308, "minimum": 0}, [1.5], [-1]),
        (having(a=STRING | {"$id": ""}), [{"a": ""}], ["", {"a": 1}]),
        (having(a=STRING | {"$id": "#"}), [{"a": ""}], ["", {"a": 1}]),
        (having(a=STRING | {"$id": "urn:a"}) | {"$id": "urn:a"}, [{"a": ""}], ["", {"a": 1}]),
        (having(a=STRING) | {"$id": "#/properties/a"}, [{"a": ""}], ["", {"a": 1}]),
        (ARRAY | {"minItems": 1.0}, [[1]], [[]]),
        ({"$ref": "#/$defs/base", "$defs": {"base": BASE, "derived": DERIVED}}, [{"child": {"n": 1}}], [{"child": {}}]),
        (having(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": INTEGER | {"minimum": 2, "maximum": 1}}}, [{}], [{"a": 1}]),
    ],
)
def test_a_keyword_with_an_equivalent_is_enforced_when_strict(schema, good, bad):
    original = copy.deepcopy(schema)
    prepared = prepare_schema(schema, strict=True)
    assert prepared.unenforced == ()
    assert_separates(prepared, schema, good, bad)
    assert schema == original


@pytest.mark.parametrize(
    ("inner", "keyword", "reported", "forbidden"),
    [
        (SET, "uniqueItems", [1, 1], [""]),
        (ARRAY | {"contains": STRING}, "contains", [1], []),
        (STRING | {"pattern": r"^(.)\1$", "maxLength": 2}, "pattern", "ab", "aaa"),
        (STRING | {"pattern": r"^[ab]+(?<!b)$"}, "pattern", "ab", "c"),
        (OBJECT | {"$ref": "https://json-schema.org/draft/2020-12/schema"}, "$ref", {"items": {"type": 5}}, 1),
        (INTEGER | {"not": {"multipleOf": 2}}, "not", 2, ""),
        (INTEGER | {"if": {"multipleOf": 2}, "then": {"minimum": 10}, "else": {"maximum": 5}}, "if", 2, 7),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1, ""),
        (INTEGER | {"multipleOf": 2**40, "minimum": 0}, "multipleOf", 1, -1),
        (INTEGER | {"minimum": 10**20}, "minimum", 1, ""),
        (having(a={}, b={}) | {"maxProperties": 1}, "maxProperties", {"a": 1, "b": 1}, 1),
        (OBJECT | {"propertyNames": {"format": "date"}}, "propertyNames", {"a": 1}, 1),
        (
            {"anyOf": [having(a=INTEGER), having(b=INTEGER)], "unevaluatedProperties": False},
            "unevaluatedProperties",
            {"a": 1, "b": ""},
            {"c": 1},
        ),
    ],
)
def test_any_other_keyword_is_named_and_the_rest_is_enforced(inner, keyword, reported, forbidden):
    schema = having(x=inner)
    with pytest.raises(
        ValueError, match=f"^{re.escape(keyword)} at '#/properties/x' cannot be enforced.*turn strict off"
    ):
        prepare_schema(schema, strict=True)
    prepared = prepare_schema(schema, strict=False)
    assert prepared.unenforced == (f"{keyword} at '#/properties/x'",)
    assert_separates(prepared, schema, [{"x": reported}], [{"x": forbidden}])
    assert find_mismatch(schema, json.dumps({"x": reported}))


@pytest.mark.parametrize("beside", [{}, {"propertyNames": STRING}], ids=["as given", "rewritten"])
@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\[[^]]+\]$", "[ab]", "[a]]"),
        ("^[[:alpha:]]+$", "ab", "a1"),
        ("^[a-z&&[^b]]$", "a", "b"),
        ("^a{2}{2}$", "aaaa", "aa"),
        ("^a{1, 2}$", "aa", "aaa"),
        (r"(?i)^a\a$", "A\a", "A"),
        ("^.{0,65535}$", 'a"\t\x7f', "a\n"),
        (r"^[\p{L} ]{1,5000}$", "a b", "1"),
        ("^[^]$", "]", "ab"),
    ],
)
def test_the_grammar_and_the_check_read_a_pattern_alike(beside, pattern, good, bad):
    schema = {"pattern": pattern} | beside
    assert_separates(prepare_schema(schema, strict=True), schema, [good], [bad])
    assert find_mismatch(schema, json.dumps(good)) is None
    assert find_mismatch(schema, json.dumps(bad)) == "pattern is not met at the top level"


def test_equivalents_stop_before_they_multiply_too_far():
    schema = OBJECT | {"dependentRequired": {f"a{index}": [f"b{index}"] for index in range(40)}}
    prepared = prepare_schema(schema, strict=False)
    assert prepared.unenforced == ("dependentRequired at '#'",)
    assert_separates(prepared, schema, [{"a39": 1}], [{"a0": 1}])


def test_recursive_schemas_that_cannot_be_intersected_are_weakened():
    trees = {name: having(child={"$ref": f"#/$defs/{name}"}, **{name: INTEGER}) for name in "ab"}
    schema = {"allOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": trees}
    prepared = prepare_schema(schema, strict=False)
    assert prepared.unenforced == ("$ref at '#/allOf/1'",)
    assert_separates(prepared, schema, [{"child": {"a": 1}}], [{"child": {"a": ""}}])


def test_properties_keep_their_order_when_a_schema_is_rewritten():
    schema = {"allOf": [having(z=INTEGER)], "properties": {"b": SET, "a": INTEGER}, "additionalProperties": INTEGER}
    matcher = matcher_of(prepare_schema(schema, strict=False))
    assert allows(matcher, '{"z": 1, "b": [], "a": 1}')
    assert not allows(matcher, '{"b": [], "z": 1}')


def test_lenient_in_the_schema_overrides_strict():
    with pytest.raises(ValueError, match="uniqueItems"):
        prepare_schema(SET | {"x-guidance": {"lenient": False}}, strict=False)
    schema = {"not": {"const": 1}, "items": SET, "propertyNames": STRING}
    prepared = prepare_schema(schema | {"x-guidance": {"lenient": True}}, strict=True)
    assert prepared.enforced == schema | {"x-guidance": LAYOUT | {"lenient": True}}
    assert find_mismatch(prepared.enforced, "1") == "not is not met at the top level"
    assert find_mismatch(prepared.enforced, "[[1, 1]]") == "uniqueItems is not met at '/0'"


@pytest.mark.parametrize("other", [STRING, STRING | {"pattern": "^(?!a)"}])
def test_coerce_one_of_is_honoured_when_strict(other):
    schema = having(a={"oneOf": [INTEGER, {"minimum": 0}]}, b=other) | {"x-guidance": {"coerce_one_of": True}}
    prepared = prepare_schema(schema, strict=True)
    assert allows(matcher_of(prepared), '{"a": 1}')
    assert find_mismatch(schema, '{"a": 1}') == "oneOf is not met at '/a'"


def test_a_schemas_own_layout_survives_a_rewriting():
    assert allows(matcher_of(prepare_schema(SET | {"x-guidance": {"item_separator": ","}}, strict=False)), "[1,2]")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ([], "must be a JSON object"),
        ({"x-guidance": 5}, "x-guidance must be a JSON object"),
        (having(a={"type": "text"}), "Invalid type: text, at '#/properties/a'"),
        (having(a=5), "must be an object or a boolean, not 5"),
        (OBJECT | {"required": "a"}, "required needs a list of property names"),
        ({"minLength": -1}, "minLength must be a whole number"),
        ({"pattern": "("}, "regex"),
        ({"$ref": "#/$defs/a"}, "'#/\\$defs/a' names nothing"),
        (STRING | {"not": STRING}, "Unsatisfiable"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "Unsatisfiable"),
        (OBJECT | {"required": ["a"], "propertyNames": {"const": "b"}}, "Unsatisfiable"),
        ({"$ref": "#/$defs/a", "$defs": {"a": INTEGER | {"minimum": 2, "maximum": 1}}}, "Unsatisfiable"),
    ],
)
def test_an_invalid_or_unsatisfiable_schema_is_refused(schema, cause):
    with pytest.raises(ValueError, match=cause):
        prepare_schema(schema, strict=False)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (OBJECT | {"minProperties": 2}, '{"a": 1, "a": 1}'),
        (having(a=STRING), '{"\\u0061": 1}'),
        (STRING | {"format": "date"}, '"2023-02-29"'),
        (STRING | {"pattern": "^.$"}, '"\\r"'),
        ({"const": 2**53 + 1}, str(2**53)),
    ],
)
def test_the_check_covers_llguidances_own_gaps(schema, text):
    prepared = prepare_schema(schema, strict=True)
    assert (prepared.unenforced, allows(matcher_of(prepared), text)) == ((), True)
    assert find_mismatch(schema, text)


def random_schema(rng, depth=0):
    def sub():
        return random_schema(rng, depth + 1)

    def subs():
        return [sub() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample("ab", rng.randint(1, 2))

    if depth and rng.random() < 0.08:
        return rng.choice([True, False, {"$ref": "#/$defs/shared"}])
    makers = {
        "type": lambda: rng.choice(["object", "array", "string", "integer", "number", ["null", "string", "object"]]),
        "enum": lambda: rng.sample(["a", "b", "ab", 0, 1, 2.5, None, True], 3),
        "const": lambda: rng.choice(["a", 1, False]),
        "required": names,
        "pattern": lambda: rng.choice(["^a", "^(?!a)", "b", "^[ab]+(?<!b)"]),
        "propertyNames": lambda: rng.choice([{"enum": ["a"]}, {"pattern": "^b"}, {"maxLength": 1}, STRING]),
        "dependentRequired": lambda: {rng.choice("ab"): names()},
        "uniqueItems": lambda: True,
        "multipleOf": lambda: 2,
    }
    bounds = ("minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems", "maxProperties")
    makers |= dict.fromkeys(bounds, lambda: rng.randint(0, 2)) | {"minProperties": lambda: 1}
    keywords = rng.sample(list(makers), rng.randint(0 if depth < 2 else 1, 2))
    if depth < 2:
        nested = dict.fromkeys(("not", "if", "items", "contains", "additionalProperties"), sub)
        nested |= dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), sub)
        nested |= dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), subs)
        nested |= dict.fromkeys(("properties", "dependentSchemas"), lambda: {name: sub() for name in names()})
        nested["patternProperties"] = lambda: {pattern: sub() for pattern in rng.sample(["^a", "b", "^c"], 2)}
        keywords += rng.sample(list(nested), rng.randint(0 if depth else 1, 2))
        makers |= nested | {"then": sub, "else": sub}
        keywords += rng.sample(["then", "else"], rng.randint(1, 2)) if "if" in keywords else []
    rng.shuffle(keywords)
    return {keyword: makers[keyword]() for keyword in keywords}


SCALARS = [None, True, False, -1, 0, 1, 2, 2.5, "", "a", "b", "ab", "cab"]
VALUES = [*SCALARS, [], {}, *([each] for each in SCALARS), [1, 1], ["a", 1], [[], {}]]
VALUES += [{name: each} for name in ("a", "b", "ab", "c") for each in (None, 1, "a", [], {})]
VALUES += [{"a": first, "b": second} for first, second in itertools.product((1, "a"), repeat=2)]


def spellings(value):
    """A grammar fixes the order of an object's keys."""
    orders = map(dict, itertools.permutations(value.items())) if isinstance(value, dict) else [value]
    return list(map(json.dumps, orders))


@pytest.mark.parametrize("seed", range(4))
def test_no_valid_value_is_forbidden_and_every_invalid_output_is_reported(seed):
    rng, walker, num_outputs = random.Random(seed), Walker([bytes([byte]) for byte in range(256)]), 0
    for _ in range(100):
        schema = random_schema(rng) | {"$defs": {"shared": having(a=INTEGER) | {"not": {"required": ["b"]}}}}
        valid = [is_valid(schema, json.dumps(value)) for value in VALUES]
        try:
            prepared = prepare_schema(schema, strict=False)
        except ValueError:
            assert not any(valid), schema
            continue
        matcher = matcher_of(prepared)
        for value, expected in zip(VALUES, valid, strict=True):
            allowed = any(allows(matcher, text) for text in spellings(value))
            assert allowed == expected or (allowed and prepared.unenforced), (schema, value)
            if allowed:
                assert (find_mismatch(schema, json.dumps(value)) is None) == expected, (schema, value)
        for _ in range(2):
            if output := walker.walk(GrammarMatcher(matcher.deep_copy(), [BYTES.eos_token], None), schema, rng):
                assert find_mismatch(schema, output) or is_valid(schema, output), (schema, output)
                num_outputs += 1
    assert num_outputs > 100


def test_llguidance_takes_every_schema_that_it_is_not_asked_about():
    rng = random.Random(0)
    choices = {
        "type": ["string", "integer", "number", "array", "object", "text", [], ["null", "string"], {}],
        "enum": [["a"], [], [1], "a"],
        "format": ["date", "color", 5],
        "items": [STRING, False, [5]],
        "anyOf": [[STRING], [], [False]],
        "properties": [{"a": STRING}, {"a": False}, []],
        "required": [["a"], [[]], True],
        "additionalProperties": [False, 5],
        "$schema": [DRAFT_7["$schema"], "other"],
    } | {end + name: [-1, 0, 2, 0.5, True] for end in ("min", "max") for name in ("imum", "Length", "Items")}
    drawn = ({key: rng.choice(choices[key]) for key in ["type", *rng.sample(list(choices), 2)]} for _ in range(8000))
    plain = list(filter(is_plain, drawn))
    assert len(plain) > 50
    assert [schema for schema in plain if compile_error(schema)] == []
