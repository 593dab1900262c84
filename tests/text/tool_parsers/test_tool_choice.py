import copy
import json
from typing import Literal

import jsonschema
import llguidance
import pydantic
import pytest

from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.protocol.errors import RequestError
from steadylm.text.tool_parsers.tool_choice import MAX_PARALLEL_CALLS, ToolDefinition, build_tool_choice_schema


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def having(schema, **rest):
    """Parameters with the one property `a`."""
    return {"properties": {"a": schema}, **rest}


def call(name, arguments):
    return {"name": name, "arguments": arguments}


def refusal(schema):
    return llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_json_schema(schema))


@pytest.fixture(scope="module")
def matches():
    tokenizer = llguidance.LLTokenizer(str(open_checkpoint(DEFAULT_MODEL, weights=False).folder / "tokenizer.json"))

    def matches(schema, value):
        matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_json_schema(schema), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.tokenize_str(json.dumps(value))) and matcher.is_accepting()

    return matches


@pytest.fixture
def allows(matches):
    def allows(schema, value):
        valid = jsonschema.Draft202012Validator(schema).is_valid(value)
        assert matches(schema, value) == valid
        return valid

    return allows


NUMBER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        ({}, {}, {"a": 1}),
        ({"type": "object", "properties": {}}, {}, {"a": 1}),
        ({"type": "object"}, {"a": 1}, []),
        (having(NUMBER), {"a": 1}, 1),
        (having(NUMBER), {}, {"a": 1, "b": 1}),
        (having(NUMBER, additionalProperties=True), {"a": 1, "b": 1}, {"a": ""}),
        (having(NUMBER, required=["b"]), {"a": 1, "b": 1}, {"a": 1}),
        (having(NUMBER, allOf=[{"properties": {"b": STRING}}]), {"a": 1, "b": ""}, {"a": 1, "b": 1}),
        (having({"$ref": "#/$defs/x"}) | {"$defs": {"x": NUMBER}}, {"a": 1}, {"a": ""}),
        (having({"$ref": "#/definitions/x"}, definitions={"x": NUMBER}) | DRAFT_7, {"a": 1}, {"a": ""}),
        ({"$ref": "#/definitions/x", "definitions": {"x": having(NUMBER)}} | DRAFT_7, {"a": 1}, {"a": ""}),
        (having({"$ref": "#x"}) | {"$defs": {"y": {"$anchor": "x"} | NUMBER}}, {"a": 1}, {"a": ""}),
        (having({"$ref": "#"}), {"a": {"a": {}}}, {"a": {"a": 1}}),
        (having({"$ref": "Node"}) | {"$id": "Node"}, {"a": {"a": {}}}, {"a": {"a": 1}}),
        (having({"const": {"$ref": "#"}}), {"a": {"$ref": "#"}}, {"a": {}}),
        (Tree.model_json_schema(), {"children": [{"children": []}]}, {"children": [{}]}),
        (Owner.model_json_schema(), {"pet": {"kind": "dog"}}, {"pet": {"kind": "eel"}}),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_parameters_mean_the_same_named_and_nested(allows, parameters, good, bad, strict):
    tools = [ToolDefinition("other", having(STRING), strict), ToolDefinition("f", copy.deepcopy(parameters), strict)]
    named, required = (
        build_tool_choice_schema(tools, "f", parallel=False),
        build_tool_choice_schema(tools, None, parallel=False),
    )
    assert (allows(named, good), allows(named, bad)) == (True, False)
    assert (allows(required, [call("f", good)]), allows(required, [call("f", bad)])) == (True, False)
    assert tools[1].parameters == parameters


@pytest.mark.parametrize("identity", [{}, {"$id": "Shared"}])
def test_two_tools_may_define_the_same_name(allows, identity):
    def tool(name, schema):
        return ToolDefinition(name, having({"$ref": "#/$defs/x"}) | {"$defs": {"x": schema}} | identity, False)

    schema = build_tool_choice_schema([tool("f", NUMBER), tool("g", STRING)], None, parallel=True)
    assert allows(schema, [call("f", {"a": 1}), call("g", {"a": ""})])
    assert not allows(schema, [call("f", {"a": ""})])
    assert not allows(schema, [call("g", {"a": 1})])


@pytest.mark.parametrize(("parallel", "most"), [(False, 1), (True, MAX_PARALLEL_CALLS)])
def test_the_number_of_calls_is_bounded(allows, parallel, most):
    schema = build_tool_choice_schema([ToolDefinition("f", {}, False)], None, parallel)
    assert [allows(schema, [call("f", {})] * count) for count in (0, 1, most, most + 1)] == [False, True, True, False]


def test_a_known_name_comes_first(matches):
    schema = build_tool_choice_schema([ToolDefinition("f", {}, False)], None, parallel=False)
    assert not matches(schema, [{"arguments": {}, "name": "f"}])
    assert not matches(schema, [call("g", {})])


@pytest.mark.parametrize("name", ["f", None])
def test_a_keyword_that_cannot_be_enforced_is_refused_only_for_a_strict_tool(name):
    parameters = having({"type": "array", "uniqueItems": True})
    assert not refusal(build_tool_choice_schema([ToolDefinition("f", parameters, False)], name, parallel=True))
    assert "uniqueItems" in refusal(
        build_tool_choice_schema([ToolDefinition("f", parameters, True)], name, parallel=True)
    )


@pytest.mark.parametrize("parameters", [{"properties": 5}, having(NUMBER, required=[[]]), having({"$ref": "#/x"}), 5])
@pytest.mark.parametrize("name", ["f", None])
def test_malformed_parameters_are_left_for_llguidance_to_refuse(parameters, name):
    assert refusal(build_tool_choice_schema([ToolDefinition("f", parameters, False)], name, parallel=True))


@pytest.mark.parametrize(("tools", "name"), [([], None), ([ToolDefinition("f", {}, False)], "g")])
def test_the_chosen_tool_must_be_there(tools, name):
    with pytest.raises(RequestError, match="tool_choice"):
        build_tool_choice_schema(tools, name, parallel=True)


def test_one_strict_tool_makes_strict_all_that_may_be_called():
    tools = [ToolDefinition("f", having({"type": "array", "uniqueItems": True}), False), ToolDefinition("g", {}, True)]
    assert "uniqueItems" in refusal(build_tool_choice_schema(tools, None, parallel=True))
    assert not refusal(build_tool_choice_schema(tools, "f", parallel=True))
