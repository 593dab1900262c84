"""How the gateway applies a server's output format and a request's `tool_choice`. These need no server."""

import json
from types import SimpleNamespace

import pytest

from steadylm.gateway.chat import ChatHandler, ChatRequest
from steadylm.gateway.conversation import AssistantTurn, Conversation, Function
from steadylm.gateway.errors import ApiError
from steadylm.protocol.response import ServerInfo
from steadylm.text.tool_parsers.base import ArgumentsDelta, ReasoningDelta, ToolCallStart
from steadylm.text.tool_parsers.output_format import OutputFormat

TIDE = Function(name="tide", parameters={"properties": {"port": {"type": "string"}}})


def server_info(output_format):
    return ServerInfo("model", 100, 1000, "hermes", False, output_format=output_format.to_json())


def conversation(output_format, messages=()):
    return Conversation(list(messages), [TIDE], "auto", None, True, None, server_info(output_format))


def read(output_format, text, stop_reason=None):
    output = SimpleNamespace(text=text, prompt_text="", finish_reason="stop", stop_reason=stop_reason)
    turn = AssistantTurn(conversation(output_format), output)
    return turn.read(output), turn.was_cut_in_call


def test_the_servers_formats_and_the_requests_schema_are_used():
    output_format = OutputFormat("qwen3_xml", True, reasoning_format="mistral")
    text = "[THINK]Hm[/THINK]<tool_call>\n<function=tide>\n<parameter=port>\n7\n</parameter>\n"
    events = [ReasoningDelta("Hm"), ToolCallStart("tide"), ArgumentsDelta('{"port": "7"}')]
    assert read(output_format, text + "</function>", "</tool_call>") == (events, False)
    assert read(output_format, text, "<parameter=day>")[1]


def test_a_call_id_has_the_form_that_the_model_expects():
    earlier = [{"role": "assistant", "tool_calls": [{}, {}]}, {"role": "user"}, {"role": "user", "tool_calls": 5}]
    assert conversation(OutputFormat("kimi_k2"), earlier).new_call_id("tide", 1) == "functions.tide:3"
    assert len(conversation(OutputFormat("mistral")).new_call_id("tide", 0)) == 9
    assert conversation(OutputFormat("glm")).new_call_id("tide", 0).startswith("call_")


def inputs_allowing(mode, name):
    tools = [{"type": "function", "function": {"name": each}} for each in ("tide", "wind")]
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
    body = ChatRequest.model_validate(
        {
            "messages": [{"role": "user", "content": "Hi"}],
            "tools": tools,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        }
    )
    (inputs,) = ChatHandler(body, server_info(OutputFormat())).generate_request().rows
    return inputs


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_the_allowed_tools_are_shown_and_forced(mode):
    inputs = inputs_allowing(mode, "wind")
    assert [tool["function"]["name"] for tool in json.loads(inputs["tools"])] == ["wind"]
    guide = inputs.get("guided_decoding_guide") or ""
    assert ("wind" in guide, "tide" in guide) == (mode == "required", False)


def test_an_allowed_tool_must_be_listed():
    with pytest.raises(ApiError, match="not in tools"):
        inputs_allowing("auto", "rain")


@pytest.mark.parametrize("kind", ["function", "allowed_tools"])
def test_a_tool_choice_needs_the_field_that_its_type_names(kind):
    body = ChatRequest.model_validate({"messages": [], "tool_choice": {"type": kind, "name": "tide"}})
    with pytest.raises(ApiError, match=f"tool_choice.{kind} is required"):
        body.chosen_tools()


@pytest.mark.parametrize(
    ("mode", "spec", "is_marked"),
    [
        ("auto", ("json_schema", "{}"), True),
        ("auto", ("json", ""), True),
        ("auto", ("regex", "a"), False),
        ("auto", None, False),
        ("none", ("json", ""), False),
    ],
)
def test_results_say_when_the_model_must_call_or_answer_in_json(mode, spec, is_marked):
    messages = [{"role": "user", "content": "Tide?"}, {"role": "tool", "content": "High."}]
    inputs = Conversation(messages, [TIDE], mode, None, True, spec, server_info(OutputFormat())).prompt_inputs()
    assert [each.get("answer_in_json", False) for each in json.loads(inputs["messages"])] == [False, is_marked]
