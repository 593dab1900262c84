"""Structured output through a real server: vLLM's fields, composed grammars, and schemas checked afterwards."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from steadylm.gateway.response_format import describes_whole_output
from tests.support.openai import HELLO, call_gateway, openai_client
from tests.support.triton import generate

ASK = {"model": "any", "messages": HELLO, "temperature": 0}
# Both items must be 1, so no output can be valid, and only the check after the grammar can tell.
TWINS = {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 1}, "minItems": 2, "maxItems": 2}
UNIQUE_TWINS = TWINS | {"uniqueItems": True}


def having(name, schema):
    return {"type": "object", "properties": {name: schema}, "required": [name], "additionalProperties": False}


def schema_format(schema, **options):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **options}}


def alarm(hour, strict=False):
    return [{"type": "function", "function": {"name": "alarm", "parameters": having("hour", hour), "strict": strict}}]


@pytest.fixture
def ask(thinker):
    def ask(opening="", extra_body=None, **fields):
        """The choice, which must be the same streamed and whole."""
        template = f"<turn>{opening}"  # a variable's text could not become a token
        fields = (
            ASK
            | fields
            | {"extra_body": {"chat_template": "{{ messages[0].content }}" + template} | (extra_body or {})}
        )
        (whole,) = client.chat.completions.create(**fields).choices
        deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**fields, stream=True)]
        assert "".join(delta.content or "" for delta in deltas) == (whole.message.content or "")
        assert "".join(call.function.arguments for delta in deltas for call in delta.tool_calls or ()) == "".join(
            call.function.arguments for call in whole.message.tool_calls or ()
        )
        return whole

    with openai_client(thinker) as client:
        yield ask


def summary(choice):
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning_content", None), choice.message.content, calls, choice.stop_reason


@pytest.mark.parametrize(("opening", "thoughts"), [("", "Hm; seven?"), ("<think>", "Hm; seven?"), ("</think>", None)])
def test_a_model_thinks_before_it_answers_in_a_format(ask, opening, thoughts):
    choice = ask(opening, response_format=schema_format(having("ok", {"const": True})))
    assert summary(choice) == (thoughts, '{"ok": true}', [], None)


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "alarm"}}])
def test_a_model_thinks_before_a_forced_call(ask, tool_choice):
    choice = ask(tools=alarm({"const": 9}), tool_choice=tool_choice, parallel_tool_calls=False)
    assert summary(choice) == ("Hm; seven?", None, [("alarm", {"hour": 9})], None)


def test_a_request_with_a_format_can_still_get_a_call(ask):
    choice = ask(tools=alarm({"type": "integer"}), response_format=schema_format(having("ok", {"const": True})))
    assert summary(choice) == ("Hm; seven?", None, [("alarm", {"hour": 7})], None)
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize(("strict", "hour"), [(False, 7), (True, 9)])
def test_only_a_strict_tools_arguments_are_held_to_its_schema(ask, strict, hour):
    choice = ask(tools=alarm({"const": 9}, strict), parallel_tool_calls=False)
    assert summary(choice) == ("Hm; seven?", None, [("alarm", {"hour": hour})], None)


@pytest.mark.parametrize(("budget", "thoughts"), [(0, None), (2, "Hm; "), (50, "Hm; seven?")])
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_thinking_budget_cuts_the_thoughts_short(ask, opening, budget, thoughts):
    choice = ask(opening, {"thinking_token_budget": budget}, tools=alarm({"type": "integer"}))
    assert summary(choice) == (thoughts, None, [("alarm", {"hour": 7})], None)


def test_a_structural_tag_can_describe_the_calls(ask):
    call = having("name", {"const": "alarm"})
    call["properties"]["arguments"], call["required"] = having("hour", {"const": 9}), ["name", "arguments"]
    tags = [{"begin": "<tool_call>", "content": {"type": "json_schema", "json_schema": call}, "end": "</tool_call>"}]
    triggered = {"type": "triggered_tags", "triggers": ["<tool_call>"], "tags": tags, "stop_after_first": True}
    choice = ask(tools=alarm({}), response_format={"type": "structural_tag", "format": triggered})
    assert summary(choice) == ("Hm; seven?", None, [("alarm", {"hour": 9})], None)


def test_a_format_with_a_place_for_the_thoughts_applies_from_the_first_token(ask):
    own = {"type": "ebnf", "ebnf": 'start: <think> "So" </think> "yes"'}
    assert summary(ask(response_format=own)) == (None, "<think>So</think>yes", [], None)
    with pytest.raises(openai.BadRequestError, match="cannot go with tools"):
        ask(response_format=own, tools=alarm({}))


@pytest.mark.parametrize(
    ("spec", "is_whole"),
    [
        (("regex", r"<think>.*<\/think>yes"), True),
        (("ebnf_grammar", "start: <|python_tag|> /.+/"), True),
        (("ebnf_grammar", 'root ::= "<b>" [^<>]+ "</b>" # no <i> here'), False),
        (("ebnf_grammar", "start: /<b>.*/"), False),
        (("json_schema", '{"description": "</think>"}'), False),
    ],
)
def test_which_formats_describe_the_whole_output(spec, is_whole):
    assert describes_whole_output(spec, "think") == is_whole


def test_a_mismatch_is_reported_by_every_api(ask, thinker):
    choice = ask(response_format=schema_format(UNIQUE_TWINS))
    assert (choice.message.content, choice.finish_reason) == ("[1, 1]", "stop")
    assert choice.stop_reason.startswith("schema_mismatch: ")
    assert "unique" in choice.stop_reason

    choice = ask(tools=alarm(UNIQUE_TWINS), tool_choice="required", parallel_tool_calls=False)
    assert (choice.finish_reason, choice.stop_reason[:16]) == ("tool_calls", "schema_mismatch:")

    guide = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(UNIQUE_TWINS)}
    assert "schema_mismatch: " in generate(thinker, text_input="Hi", **guide)["stop_reason"]

    text = {"format": {"type": "json_schema", "name": "answer", "schema": UNIQUE_TWINS}}
    response = call_gateway(thinker, "/v1/responses", {"input": "Hi", "temperature": 0, "text": text})
    assert "schema_mismatch: " in response.text
    output_config = {"format": {"type": "json_schema", "schema": UNIQUE_TWINS | {"x-guidance": {"lenient": True}}}}
    response = call_gateway(thinker, "/v1/messages", ASK | {"max_tokens": 50, "output_config": output_config})
    assert "schema_mismatch: " in response.text


def test_each_sample_is_checked_and_a_valid_one_reports_nothing(tiny_client):
    schema = UNIQUE_TWINS | {"items": {"type": "integer", "minimum": 1, "maximum": 2}}
    fields = ASK | {"temperature": 100, "seed": 1, "n": 16, "response_format": schema_format(schema)}
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda _: tiny_client.chat.completions.create(**fields).choices, range(3)))
    assert answers[0] == answers[1] == answers[2]
    verdicts = {(len(set(json.loads(each.message.content))), bool(each.stop_reason)) for each in answers[0]}
    assert verdicts == {(1, True), (2, False)}


def test_an_output_that_is_cut_short_is_not_checked(tiny_client):
    fields = ASK | {"response_format": schema_format(UNIQUE_TWINS)}
    for cut, reasons in (({"max_tokens": 2}, ("length", None)), ({"stop": ","}, ("stop", ","))):
        (choice,) = tiny_client.chat.completions.create(**fields, **cut).choices
        assert (choice.finish_reason, choice.stop_reason) == reasons


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": schema_format(UNIQUE_TWINS, strict=True)}, "response_format"),
        ({"tools": alarm(UNIQUE_TWINS, strict=True)}, "tools"),
        ({"tools": alarm(UNIQUE_TWINS, strict=True), "tool_choice": "required"}, "tools"),
    ],
)
def test_strict_refuses_a_keyword_that_cannot_be_enforced(ask, fields, param):
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
        ask(**fields)
    assert refusal.value.param == param


ONLY_A = json.dumps({"format": {"type": "const_string", "value": "[1, 1]"}})


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": TWINS},
        {"guided_json": json.dumps(TWINS), "response_format": {"type": "json_object"}},
        {"guided_regex": r"\[1, 1\]", "guided_decoding_backend": "xgrammar"},
        {"guided_choice": ["[1, 1]"], "response_format": {"type": "text"}},
        {"guided_grammar": 'root ::= "[1, 1]"'},
        {"structural_tag": ONLY_A},
        {"structured_outputs": {"json": TWINS, "disable_any_whitespace": True, "regex": None}},
        {"structured_outputs": {"regex": r"\[1, 1\]"}},
        {"structured_outputs": {"choice": ["[1, 1]"]}},
        {"structured_outputs": {"grammar": 'root ::= "[1, 1]"'}},
        {"structured_outputs": {"structural_tag": ONLY_A}},
    ],
)
def test_vllms_fields_constrain_chats_and_completions(tiny_client, fields):
    assert tiny_client.chat.completions.create(**ASK, extra_body=fields).choices[0].message.content == "[1, 1]"
    assert tiny_client.completions.create(model="any", prompt="Hi", extra_body=fields).choices[0].text == "[1, 1]"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_regex": "("}, "guided_regex is not a usable regex"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json is not a usable json_schema"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex cannot go with guided_choice"),
        ({"structured_outputs": {"whitespace_pattern": " *"}}, "whitespace_pattern cannot be honoured"),
        ({"structured_outputs": {"schema": {}}}, "structured_outputs.schema is not a known field"),
    ],
)
def test_a_refusal_names_vllms_field(tiny_client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        tiny_client.chat.completions.create(**ASK, extra_body=fields)
