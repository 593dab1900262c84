import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart, merge_events
from steadylm.text.tool_parsers.formats import TOOL_PARSERS, ToolCall
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.tool_parsers.parsers import create_forced_parser, create_plain_parser, create_tool_parser

JSON_FORMATS = ("hermes", "llama3", "mistral", "deepseek")
NAMES = ("add", "now", "function")
ADD, NOW = '{"name": "add", "arguments": {"a": 1}}', '{"name": "now", "arguments": {}}'
ADD_EVENTS, NOW_EVENTS = (
    [ToolCallStart("add"), ArgumentsDelta('{"a": 1}')],
    [ToolCallStart("now"), ArgumentsDelta("{}")],
)
BOTH = ADD_EVENTS + NOW_EVENTS
ALL, END_ALL = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
ONE, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"

PARSERS = {name: lambda name=name: create_tool_parser(name, NAMES) for name in TOOL_PARSERS} | {
    "plain": create_plain_parser,
    "named": lambda: create_forced_parser("add"),
    "required": lambda: create_forced_parser(None),
    "may think": lambda: create_tool_parser("hermes", NAMES, "think"),
    "thinking": lambda: create_tool_parser("hermes", NAMES, "think", "<think>"),
}


def write(kind, calls):
    return OutputFormat(kind).write_calls(calls)


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def run(kind, pieces):
    parser = PARSERS[kind]()
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    assert all(event.name if isinstance(event, ToolCallStart) else event.text for event in events)
    return merge_events(events)


def parse(kind, text):
    events = run(kind, [text])
    assert run(kind, text) == events  # a character at a time
    return events


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("hermes", f"\n{tagged(ADD)}\n{tagged(NOW)}\n"),
        ("hermes", tagged(f"{ADD}\n{NOW}")),
        ("hermes", f"<tool_call>{ADD}<tool_call>{NOW}"),
        ("hermes", tagged(ADD + "}") + tagged(NOW[:-1])),
        ("llama3", '{"name": "add", "parameters": {"a": 1}}\n{"type": "function", "name": "now", "parameters": {}}'),
        ("llama3", f"<|python_tag|>{ADD}; {NOW}"),
        ("llama3", f"[{ADD}, {NOW}]"),
        ("mistral", f'[TOOL_CALLS] [{ADD[:-1]}, "id": "a1b2c3d4e"}}, {NOW}]'),
        ("mistral", f"[TOOL_CALLS][{ADD}][TOOL_CALLS]{NOW}"),
        ("mistral", '[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]now[ARGS]{}'),
        ("mistral", '[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}[TOOL_CALLS]now[CALL_ID]e4d3c2b1a[ARGS]'),
        (
            "deepseek",
            f'{ALL}{ONE}function{SEP}add\n```json\n{{"a": 1}}\n```{END}\n'
            f"{ONE}function{SEP}now\n```json\n{{}}\n```{END}{END_ALL}",
        ),
        ("deepseek", f'{ALL}{ONE}add{SEP}{{"a": 1}}{END}{ONE}now{SEP}{END}{END_ALL}'),
        ("deepseek", f'{ONE}add\n```json\n{{"a": 1}}\n```{END}{ONE}now{SEP}{{}}\n```{END}'),
        ("required", f"[{ADD}, {NOW}]"),
    ],
)
def test_calls_come_without_their_markup(kind, text):
    assert parse(kind, text) == BOTH


@pytest.mark.parametrize("kind", TOOL_PARSERS)
def test_text_around_calls_is_kept(kind):
    add, now = write(kind, [ToolCall("add", {"a": 1})]), write(kind, [ToolCall("now", {})])
    expected = [ContentDelta(" First\n"), *ADD_EVENTS, ContentDelta("\nthen "), *NOW_EVENTS, ContentDelta(" done. ")]
    assert parse(kind, f" First\n{add}\nthen {now} done. ") == expected


@pytest.mark.parametrize("kind", ["hermes", "llama3"])
@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ('{"name":"add","parameters":{"name":"now"}}', '{"name":"now"}'),
        ('{ "arguments" : {"a": [1, {}]} , "name" : "\\u0061dd" }', '{"a": [1, {}]}'),
        (r'{"name": "add", "arguments": "{\"a\": \"\u00e9\\n\"}"}', r'{"a": "é\n"}'),
        (r'{"arguments": "{\"a\": \"\ud83d\ude00\"}", "name": "add"}', r'{"a": "\ud83d\ude00"}'),
        ('{"name": "add"}', "{}"),
        ('{"name": "add", "arguments": null}', "{}"),
        ('{"name": "add", "arguments": ""}', "{}"),
        ('{"name": "add", "arguments": {"a": 1}, "arguments": {"a": 2}}', '{"a": 1}'),
    ],
)
def test_arguments_are_found_however_they_are_written(kind, call, arguments):
    assert parse(kind, tagged(call) if kind == "hermes" else call) == [ToolCallStart("add"), ArgumentsDelta(arguments)]


def test_a_deepseek_tool_may_be_called_function():
    for text in (f"{ONE}function{SEP}{{}}{END}", f"{ONE}function{SEP}function\n```json\n{{}}\n```{END}"):
        assert parse("deepseek", text) == [ToolCallStart("function"), ArgumentsDelta("{}")]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        *(
            (kind, text)
            for kind in ("plain", "may think", *TOOL_PARSERS)
            for text in (" \n", "a < b [1] {c} <", "[TOOL")
        ),
        *((kind, write(kind, [ToolCall("rm", {"a": write(kind, [ToolCall("now", {})])})])) for kind in TOOL_PARSERS),
        ("hermes", "Write <tool_call> and then </tool_call>."),
        ("hermes", tagged("{'name': 'add'}")),
        ("hermes", tagged('{"arguments": {}}')),
        ("hermes", tagged("""{"name": "add", 'arguments': {"a": 1}}""")),
        ("hermes", '<tool_call>{"name": "add", "arguments": '),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("llama3", '{"name": "add", "description": "Adds."}'),
        ("llama3", f'{{"examples": [{ADD}]}}'),
        ("llama3", f'[{{"a": 1}}, {ADD}]'),
        ("llama3", "<|python_tag|>print({1: 2})"),
        ("mistral", '[TOOL_CALLS]rm[ARGS]{"a": "[TOOL_CALLS]now[ARGS]{}"}'),
        ("mistral", "[TOOL_CALLS]add is a tool"),
        ("deepseek", f"{ALL}{ONE}add{SEP}"),
    ],
)
def test_what_is_not_a_call_is_content_with_nothing_lost(kind, text):
    assert parse(kind, text) == [ContentDelta(text)]


@pytest.mark.parametrize(
    ("kind", "bad", "good"),
    [
        ("hermes", tagged('{"name": "rm", "arguments": {') + "\n", tagged(ADD)),
        ("hermes", "<tool_call> ", tagged(ADD)),
        ("llama3", "Open a block with { and go on. ", ADD),
        ("mistral", '[TOOL_CALLS][{"name": "rm", "arguments": {}}', f", {ADD}]"),
        ("mistral", "[TOOL_CALLS]", '[TOOL_CALLS]add[ARGS]{"a": 1}'),
        ("deepseek", f"{ALL}{ONE}rm{SEP}{{}}{END}", f'{ONE}add{SEP}{{"a": 1}}{END}{END_ALL}'),
    ],
)
def test_a_bad_call_does_not_spoil_the_next(kind, bad, good):
    assert parse(kind, bad + good) == [ContentDelta(bad), *ADD_EVENTS]


def test_arguments_left_open_end_at_the_marker_and_are_not_mended():
    text = '<tool_call>{"name": "add", "arguments": {"a": [1</tool_call>' + tagged(NOW)
    assert parse("hermes", text) == [ToolCallStart("add"), ArgumentsDelta('{"a": [1'), *NOW_EVENTS]


@pytest.mark.parametrize("kind", TOOL_PARSERS)
def test_arguments_and_text_stream_as_they_arrive(kind):
    text = "Hello " + write(kind, [ToolCall("add", {"a": "one two"})])
    parser = create_tool_parser(kind, {"add": {"properties": {"a": {"type": "string"}}}})
    assert parser.feed(text[: text.index("two")]) == [
        ContentDelta("Hello "),
        ToolCallStart("add"),
        ArgumentsDelta('{"a": "one '),
    ]
    assert parser.feed("tw") == [ArgumentsDelta("tw")]
    assert parser.finish() == []


def test_only_a_possible_marker_is_held_back():
    parser = PARSERS["may think"]()
    assert [parser.feed(piece) for piece in ("<t", "h", "e> <tool", "s")] == [
        [],
        [],
        [ContentDelta("<the> ")],
        [ContentDelta("<tools")],
    ]
    assert PARSERS["llama3"]().feed('{"city": "Os') == [ContentDelta('{"city": "Os')]


def test_forced_output_is_only_calls():
    assert parse("named", '{"a": 1}') == ADD_EVENTS
    assert parse("named", "") == []
    assert parse("required", f'[{ADD}, {{"name": "no') == ADD_EVENTS


@pytest.mark.parametrize(
    ("kind", "text", "events"),
    [
        ("may think", "\n<think>\na < b\n</think>\n\n  Yes", [ReasoningDelta("a < b\n"), ContentDelta("  Yes")]),
        ("may think", "<think>\n\n</think>\n\nYes", [ContentDelta("Yes")]),
        ("may think", "Use <think>a</think>", [ContentDelta("Use <think>a</think>")]),
        ("may think", "<think>Cut </thi", [ReasoningDelta("Cut </thi")]),
        ("thinking", f"{tagged(NOW)}?</think>\n{tagged(ADD)}", [ReasoningDelta(f"{tagged(NOW)}?"), *ADD_EVENTS]),
        ("thinking", "<think>Again</think>a</think>", [ReasoningDelta("Again"), ContentDelta("a</think>")]),
    ],
)
def test_thoughts_at_the_start_are_reasoning(kind, text, events):
    assert parse(kind, text) == events


def test_a_prompt_is_thinking_only_if_it_leaves_the_tag_open():
    def first_event(prompt_ending):
        return create_tool_parser("hermes", (), "think", prompt_ending).feed("a")[0]

    assert first_event("<｜Assistant｜><think>\n") == ReasoningDelta("a")
    assert first_event("<|im_start|>assistant\n<think>\n\n</think>\n\n") == ContentDelta("a")
    assert first_event("What is <think>?<|im_end|>\n<|im_start|>assistant\n") == ContentDelta("a")


FRAGMENTS = st.sampled_from(
    [
        *("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<think>"),
        *("</think>", ALL, END_ALL, ONE, SEP, END, "```", "```json", '{"name": "add"', '"arguments": ', ADD, "null"),
        *(*NAMES, "\\u00", "\\ud83d", *'{}[]",:;\\ \n<'),
    ]
)
TEXTS = st.lists(FRAGMENTS | st.text(max_size=2), max_size=12).map("".join)
VALUES = st.recursive(TEXTS | st.integers() | st.none(), lambda inner: st.lists(inner, max_size=2), max_leaves=3)
CALLS = st.lists(
    st.builds(ToolCall, st.sampled_from(NAMES), st.fixed_dictionaries({}, optional={"a": VALUES})), max_size=3
)


@settings(max_examples=60)
@given(calls=CALLS.filter(bool))
def test_written_calls_read_back_whatever_their_strings_hold(calls):
    for kind in JSON_FORMATS:
        events = parse(kind, write(kind, calls))
        pairs = zip(events[::2], events[1::2], strict=True)
        assert [(start.name, json.loads(arguments.text)) for start, arguments in pairs] == calls


@settings(max_examples=150)
@given(kind=st.sampled_from(list(TOOL_PARSERS)), noise=TEXTS, place=st.integers(0, 150), size=st.integers(1, 9))
def test_damaged_output_reads_the_same_however_it_is_cut(kind, noise, place, size):
    good = write(kind, [ToolCall("add", {"a": ['"\\']}), ToolCall("now", {})])
    for text in (noise + good[place:], good[:place] + noise + good[place:], good[:place] + noise):
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        for reader in (kind, "plain", "named", "required", "may think", "thinking"):
            events = run(reader, [text])
            assert run(reader, ["", *pieces, ""]) == events
            if reader == kind and not any(isinstance(event, ToolCallStart) for event in events):
                assert events == merge_events([ContentDelta(text)])


@pytest.mark.parametrize(
    ("kind", "start", "unit"),
    [
        ("hermes", '<tool_call>{"name": "add", "arguments": ', "[["),
        ("hermes", '<tool_call>{"arguments": "', "abc\\n"),
        ("llama3", "", "[{"),
        ("mistral", "[TOOL_CALLS]", "name"),
        ("may think", "", "    "),
    ],
)
def test_time_is_linear_and_nesting_is_free(kind, start, unit):
    def cpu_s(count):
        began = time.process_time()
        run(kind, [start, *[unit] * count])
        return time.process_time() - began

    allowed_s = 16 * 4 * cpu_s(400)
    assert any(cpu_s(16 * 400) < allowed_s for _ in range(3))  # a garbage collection can fall in any one try
