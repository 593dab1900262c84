import copy

import pytest

from steadylm.text.chat_reshaping import with_calls_as_text, with_tools_as_text
from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ToolCallStart, merge_events
from steadylm.text.tool_parsers.formats import TOOL_PARSERS
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.tool_parsers.parsers import create_tool_parser

TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds é", "parameters": {"type": "object"}}},
    {"type": "function", "function": {"name": "now", "description": None, "strict": True}},
]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": "é"}}}


def said(role, content, **rest):
    return {"role": role, "content": content, **rest}


def read(text, tool_format, name):
    parser = create_tool_parser(tool_format, [name])
    return merge_events(parser.feed(text) + parser.finish())


def test_results_that_end_a_turn_are_followed_by_a_request_for_the_answer():
    [turn] = with_calls_as_text([said("tool", "1"), said("tool", "2")], OutputFormat())
    assert turn["content"].endswith("2\n</tool_response>\n\nUse this result to answer the question in your own words.")


def test_tools_follow_the_system_message():
    messages = [said("system", "Be brief."), said("user", "Hi")]
    system, user = with_tools_as_text(messages, TOOLS, OutputFormat("hermes"))
    assert system["content"].startswith("Be brief.\n\n")
    assert '{"name": "add", "description": "Adds é", "parameters": {"type": "object"}}\n' in system["content"]
    assert '{"name": "now"}' in system["content"]
    assert [messages[0], user] == [said("system", "Be brief."), said("user", "Hi")]


def test_without_a_system_message_tools_come_before_the_first_question():
    messages = [said("user", "Hi"), said("assistant", "Hello"), said("user", "Bye")]
    first, *rest = with_tools_as_text(messages, TOOLS, OutputFormat("hermes"))
    assert (first["role"], rest) == ("user", messages[1:])
    assert first["content"].endswith("\n\nHi")
    assert [each["role"] for each in with_tools_as_text(messages[1:2], TOOLS, OutputFormat("hermes"))] == [
        "user",
        "assistant",
    ]
    assert with_tools_as_text(messages, [], OutputFormat("hermes")) == messages


@pytest.mark.parametrize("tool_format", TOOL_PARSERS)
def test_the_example_is_a_call_that_the_parser_reads(tool_format):
    [message] = with_tools_as_text([said("user", "Hi")], TOOLS, OutputFormat(tool_format))
    assert ToolCallStart("function_name") in read(message["content"], tool_format, "function_name")


@pytest.mark.parametrize("tool_format", TOOL_PARSERS)
def test_calls_and_results_become_alternating_turns(tool_format):
    messages = [
        said("user", "Hi", name="Ada"),
        said("assistant", "Wait."),
        said("assistant", "", tool_calls=[CALL, CALL]),
        said("tool", "1", tool_call_id="1"),
        said("tool", "2", tool_call_id="1"),
        said("user", "So?"),
        said("assistant", "Three.", tool_calls=[]),
    ]
    before = copy.deepcopy(messages)
    question, calls, results, answer = with_calls_as_text(messages, OutputFormat(tool_format))
    assert (question, calls.keys(), answer) == (messages[0], {"role", "content"}, said("assistant", "Three."))
    events = [ToolCallStart("add"), ArgumentsDelta('{"a": "é"}')]
    assert read(calls["content"], tool_format, "add") == [ContentDelta("Wait.\n\n"), *events, *events]
    assert results == said(
        "user", "<tool_response>\n1\n</tool_response>\n\n<tool_response>\n2\n</tool_response>\n\nSo?"
    )
    assert messages == before
