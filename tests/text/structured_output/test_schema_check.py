import http.server
import json
import threading

import pytest

from steadylm.text.structured_output.json_schema.check import find_mismatch
from steadylm.text.structured_output.json_schema.prepare import prepare_schema

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
NUMBER, STRING = {"type": "number"}, {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "description"),
    [
        (
            {"properties": {"a/b": {"uniqueItems": True}}},
            '{"a/b": [1, true]}',
            '{"a/b": [1, 1.0]}',
            "uniqueItems is not met at '/a~1b'",
        ),
        ({"items": {"required": ["a"]}}, "[1]", "[1, {}]", "the required property 'a' is missing at '/1'"),
        ({"properties": {"a": False}}, "{}", '{"a": 1}', "the schema allows no such value at '/a'"),
        ({"multipleOf": 0.01}, "0.07", "0.075", "multipleOf is not met at the top level"),
        ({"maximum": 0.3}, "0.3", "0.30000000000000001", "maximum is not met at the top level"),
        ({"pattern": r"^(?!0)\d$"}, '"3"', '"٣"', "pattern is not met at the top level"),
        ({"pattern": r"^(.)\1$"}, '"aa"', '"ab"', "pattern is not met at the top level"),
        ({"format": "hostname"}, '"r3---sn.example"', '"a--.example"', "format is not met at the top level"),
        ({"format": "email"}, '"a@ab--c.example"', '"a@-b.example"', "format is not met at the top level"),
        ({"nativePattern": "a", "type": "string"}, '"b"', "1", "type is not met at the top level"),
        ({"$ref": "https://json-schema.org/draft/2020-12/schema#"}, "{}", "1", "$ref is not met at the top level"),
        (
            {"anyOf": [{"type": "null"}, {"uniqueItems": True}]},
            "[]",
            "[1, 1]",
            "uniqueItems is not met at the top level",
        ),
        ({"anyOf": [NUMBER, STRING]}, "1", "[]", "anyOf is not met at the top level"),
        (
            {"oneOf": [{"properties": {"name": {"const": n}, "x": {"items": {"maximum": n}}}} for n in (1, 2)]},
            '{"name": 2, "x": [2]}',
            '{"name": 2, "x": [2, 3]}',
            "maximum is not met at '/x/1'",
        ),
        ({}, "1", "NaN", "the output is not valid JSON"),
        ({}, "[]", "[", "the output is not valid JSON"),
    ],
)
def test_a_mismatch_names_its_keyword_and_place(schema, good, bad, description):
    assert (find_mismatch(schema, good), find_mismatch(schema, bad)) == (None, description)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"minimum": 1, "exclusiveMinimum": False}, 1, 0),
        ({"items": [NUMBER], "additionalItems": False}, [1], [1, 1]),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"dependencies": {"a": {"required": ["b"]}}}, {"b": 1}, {"a": 1}),
        (DRAFT_7 | {"$ref": "#/definitions/a", "minimum": 5, "definitions": {"a": NUMBER}}, 1, ""),
        ({"$ref": "#/$defs/a", "minimum": 5, "$defs": {"a": NUMBER}}, 5, 1),
        (DRAFT_7 | {"type": "array", "prefixItems": [NUMBER]}, [""], 1),
        (DRAFT_4 | {"items": {"$ref": "#a"}, "definitions": {"x": {"id": "#a"} | NUMBER}}, [1], [""]),
        (
            {"items": {"$ref": "b"}, "$defs": {"x": {"$id": "b", "$ref": "#/$defs/x", "$defs": {"x": NUMBER}}}},
            [1],
            [""],
        ),
        ({"items": {"$ref": "#/any/a%20b~1/0"}, "any": {"a b/": [NUMBER]}}, [1], [""]),
        ({"$id": "app://s/a", "items": {"$ref": "b"}, "$defs": {"x": {"$id": "APP://S/b"} | NUMBER}}, [1], [""]),
        ({"$id": "urn:a", "items": {"$ref": "urn:a#/$defs/x"}, "$defs": {"x": NUMBER}}, [1], [""]),
        ({"$ref": "https://json-schema.org/draft/2019-09/schema"}, STRING, {"items": {"type": 5}}),
        ({"$ref": "https://json-schema.org/draft/2020-12/schema"}, STRING, {"items": {"type": 5}}),
        ({"$dynamicAnchor": "a", "type": "array", "items": {"$dynamicRef": "#a"}}, [[]], [1]),
        ({"$ref": DRAFT_4["$schema"]}, STRING, {"type": 5}),
        ({"$ref": DRAFT_7["$schema"]}, STRING, {"type": 5}),
        ({"$schema": "https://example.invalid/dialect", "title": 5, "required": True} | STRING, "", 1),
        ({"type": "string", "format": "json-pointer"}, "no pointer", 1),
    ],
)
def test_each_draft_is_read_by_its_own_rules(schema, good, bad):
    assert find_mismatch(schema, json.dumps(good)) is None
    assert "could not be checked" not in find_mismatch(schema, json.dumps(bad))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"pattern": "("}, '"a"'),
        ({"$ref": "#/nothing"}, "1"),
        ({"pattern": r"^(a*)*\1b$"}, json.dumps("a" * 50)),
        (STRING, '"\\ud800"'),
        ({}, "[" * 100_000 + "]" * 100_000),
    ],
    ids=["pattern", "reference", "backtracking", "surrogate", "depth"],
)
def test_what_cannot_be_checked_never_passes(schema, text):
    assert find_mismatch(schema, text).startswith("the output could not be checked: ")


@pytest.mark.parametrize("text", ["9" * 5000, "1e" + "9" * 30, "1.5E-0" + "9" * 30], ids=["long", "large", "small"])
def test_any_number_that_a_grammar_allows_can_be_checked(text):
    assert find_mismatch(NUMBER, text) is None
    assert find_mismatch(STRING, text)


def test_a_description_is_short_and_printable():
    description = find_mismatch({"additionalProperties": NUMBER}, json.dumps({"\n\x1b" * 1000: "x" * 1000}))
    assert description.isprintable()
    assert len(description) < 200


def test_no_reference_is_fetched(tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    (file := tmp_path / "any.json").write_text("{}")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            for uri in (f"http://127.0.0.1:{server.server_port}/any.json", file.as_uri()):
                assert "could not be checked" in find_mismatch({"$ref": uri}, "1")
                assert find_mismatch({"$schema": uri}, "1") is None
                with pytest.raises(ValueError, match="fetches no schemas"):
                    prepare_schema({"$ref": uri}, strict=False)
        finally:
            server.shutdown()
    assert requests == []
