"""Each family's output, spelled out here, and seeded properties that hold for every format."""

import json
import random

import pytest

from steadylm.config.output_formats import REASONING_FORMAT_NAMES, TOOL_FORMAT_NAMES
from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart, merge_events
from steadylm.text.tool_parsers.formats import REASONING_PARSERS, TOOL_PARSERS, ToolCall
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.tool_parsers.parsers import create_tool_parser
from steadylm.text.tool_parsers.writer import write_calls

TOOLS = {"add": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}, "now": None}
NOW = [ToolCallStart("now"), ArgumentsDelta("{}")]
BOTH = [ToolCallStart("add"), ArgumentsDelta('{"s": "7", "n": 7}'), *NOW]
ARGUMENTS = BOTH[1].text
ARRAY = f'[{{"name": "add", "arguments": {ARGUMENTS}}}, {{"name": "now", "arguments": {{}}}}]'
COHERE = f'[\n  {{"tool_call_id": "0", "tool_name": "add", "parameters": {ARGUMENTS}}},\n  {{"tool_name": "now"}}\n]'


def run(pieces, tool_format, tools=TOOLS, reasoning=None, prompt=""):
    parser = create_tool_parser(tool_format, tools, reasoning, prompt)
    return merge_events([event for piece in pieces for event in parser.feed(piece)] + parser.finish())


def parse(text, *arguments, **options):
    events = run([text], *arguments, **options)
    assert run(text, *arguments, **options) == events  # a character at a time
    return events


def dsml(section):
    return (
        f'<｜DSML｜{section}>\n<｜DSML｜invoke name="add">\n'
        '<｜DSML｜parameter name="s" string="true">7</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="n" string="false">7</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        f'<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜{section}>'
    )


def test_the_settings_offer_every_format():
    assert tuple(TOOL_PARSERS) == TOOL_FORMAT_NAMES
    assert (*REASONING_PARSERS, "none") == REASONING_FORMAT_NAMES


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (
            "qwen3_xml",
            "<tool_call>\n<function=add>\n<parameter=s>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>\n"
            "</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        ),
        ("qwen3_xml", "<function=add>\n<parameter=s>\n7\n<parameter=n>\n7\n</function><function=now></function>"),
        (
            "seed_oss",
            "<seed:tool_call>\n<function=add>\n<parameter=s>7</parameter>\n<parameter=n>7</parameter>\n</function>\n"
            "</seed:tool_call>\n<seed:tool_call>\n<function=now>\n</function>\n</seed:tool_call>",
        ),
        (
            "glm",
            "<tool_call>add\n<arg_key>s</arg_key>\n<arg_value>7</arg_value>\n<arg_key>n</arg_key><arg_value>7"
            "</arg_value>\n</tool_call>\n<tool_call>now</tool_call>",
        ),
        ("deepseek_v32", dsml("function_calls")),
        ("deepseek_v4", dsml("tool_calls")),
        (
            "minimax_m2",
            '<minimax:tool_call>\n<invoke name="add">\n<parameter name="s">7</parameter>\n<parameter name="n">7'
            '</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
        ),
        (
            "kimi_k2",
            f"<|tool_calls_section_begin|><|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{ARGUMENTS}"
            "<|tool_call_end|><|tool_call_begin|> now:12 <|tool_call_argument_begin|>{}<|tool_call_end|>"
            "<|tool_calls_section_end|>",
        ),
        (
            "harmony",
            f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
            "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
        ),
        ("gemma4", '<|tool_call>call:add{s:<|"|>7<|"|>,n:7}<tool_call|><|tool_call>call:now{}<tool_call|>'),
        (
            "functiongemma",
            "<start_function_call>call:add{s:<escape>7<escape>,n:7}<end_function_call><start_function_call>call:now{}",
        ),
        ("pythonic", "[add(s='7', n=7), now()]"),
        ("pythonic", '<|python_start|>[\n  add(s = "7", n = 7,),\n  now( ),\n]<|python_end|>'),
        ("lfm2", '<|tool_call_start|>[add(s="7", n=7), now()]<|tool_call_end|>'),
        ("lfm2", f"<|tool_call_start|>{ARRAY}<|tool_call_end|>"),
        ("function_tag", f"<function=add>{ARGUMENTS}</function><function=now>{{}}</function>"),
        ("granite", f"<|tool_call|>{ARRAY}"),
        ("cohere", f"<|START_ACTION|>{COHERE}<|END_ACTION|>"),
        ("command_r", f"Action: ```json\n{COHERE}\n```"),
        ("apertus", f'<|tools_prefix|>[{{"add": {ARGUMENTS}}}, {{"now": {{}}}}]'),
        ("apriel", f"<tool_calls>{ARRAY}</tool_calls>"),
        ("gigachat3", f"<|function_call|>{ARRAY[1:-1]}"),
        ("firefunction", f" functools{ARRAY}"),
    ],
)
def test_each_familys_calls_are_read(tool_format, text):
    assert parse(text, tool_format) == BOTH


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " true\n", " true\n"),
        ({"type": "string"}, "a</parameter> b </tool_call>", "a</parameter> b </tool_call>"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "object"}, "{'k': [None, 'it\\'s']}", {"k": [None, "it's"]}),
        ({"type": "array"}, "[1] or [2]", "[1] or [2]"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"$ref": "#/properties/v"}, "7", 7),
        ({"type": [{}], "enum": 3, "anyOf": {}}, "[7]", [7]),
        (True, '"quoted"', '"quoted"'),
    ],
)
def test_an_untyped_value_gets_its_type_from_the_schema(schema, text, value):
    tools = {"add": {"properties": {"v": schema}, "$defs": {"code": {"type": "string"}}}}
    _, arguments = parse(f"<function=add>\n<parameter=v>\n{text}\n</parameter>\n</function>", "qwen3_xml", tools)
    assert arguments.text == json.dumps({"v": value})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"'\x41\u00e9\U0001F600\n\d\''", "Aé😀\n\\d'"),
        ('"""a "b"\nc"""', 'a "b"\nc'),
        ("((1, .5), {'k': None, 2: true},)", [[1, 0.5], {"k": None, "2": True}]),
        ("''", ""),
    ],
)
def test_python_literals_become_json(text, value):
    _, arguments = parse(f"[add(v={text})]", "pythonic")
    assert json.loads(arguments.text) == {"v": value}


@pytest.mark.parametrize("text", ["[add(1, 2)]", "[add](url)", "add(n=1)", "[rm(n=1)]", "[now"])
def test_other_python_is_content(text):
    assert parse(text, "pythonic") == [ContentDelta(text)]


@pytest.mark.parametrize("tool_format", TOOL_PARSERS)
def test_arguments_that_are_cut_short_are_not_valid_json(tool_format):
    text = OutputFormat(tool_format).write_calls([ToolCall("add", {"s": "a", "n": 789})])
    _, arguments = parse(text[: text.index("9")], tool_format)
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments.text)


@pytest.mark.parametrize(
    ("reasoning", "prompt", "text"),
    [
        ("mistral", "[/INST]", "[THINK]Hm[/THINK]Yes"),
        ("harmony", "", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"),
        ("gemma4", "<|turn>model\n", "<|channel>thought\nHm<channel|>Yes"),
        ("seed_oss", "", "<seed:think>Hm</seed:think>\nYes"),
        ("cohere", "<|START_THINKING|>", "Hm<|END_THINKING|><|START_RESPONSE|>Yes<|END_RESPONSE|>"),
        ("apertus", "", "<|inner_prefix|>Hm<|inner_suffix|>Yes"),
        ("apriel", "Here are my reasoning steps:\n", "Hm[BEGIN FINAL RESPONSE]\nYes[END FINAL RESPONSE]"),
    ],
)
def test_each_familys_reasoning_is_read(reasoning, prompt, text):
    assert parse(text, "hermes", (), reasoning, prompt) == [ReasoningDelta("Hm"), ContentDelta("Yes")]


def test_harmony_may_speak_and_think_again_before_it_calls():
    messages = ("analysis<|message|>A", "commentary<|message|>B", "analysis<|message|>C")
    text = "".join(f"<|channel|>{message}<|end|><|start|>assistant" for message in messages)
    events = parse(text + "<|channel|>commentary to=functions.now<|message|>{}", "harmony", reasoning="harmony")
    assert events == [ReasoningDelta("A"), ContentDelta("B"), ReasoningDelta("C"), *NOW]


def test_apertus_calls_from_within_its_reasoning():
    text = '<|inner_prefix|>Hm<|tools_prefix|>[{"now": {}}]'
    assert parse(text, "apertus", reasoning="apertus") == [ReasoningDelta("Hm"), *NOW]


def random_text(rng, fragments=()):
    return "".join(rng.choices([*"ab7é😀 \n\\\"'<>{}[](),:=", "true", *fragments], k=rng.randrange(6)))


def random_value(rng, depth=2):
    kind = rng.randrange(4 if depth else 2)
    if kind < 2:
        return random_text(rng) if kind else rng.choice([None, True, False, 0, -12, 1.5, 1e-9])
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return items if kind == 2 else dict(zip(("k", "two words"), items, strict=False))


def random_call(rng, name):
    arguments = {key: random_value(rng) for key in rng.sample(["a", "b_2", "c"], rng.randrange(4))}
    types = {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}
    return ToolCall(name, arguments), {"properties": types}


def random_split(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) // 2 + 1)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("tool_format", TOOL_PARSERS)
def test_the_parser_reads_what_the_writer_writes(tool_format):
    rng = random.Random(tool_format)
    for syntax in TOOL_PARSERS[tool_format].syntaxes * 20:
        drawn = [random_call(rng, name) for name in rng.sample(["add", "get-time", "web.find"], rng.randint(1, 3))]
        calls, tools = [call for call, _ in drawn], {call.name: schema for call, schema in drawn}
        events = run(random_split(rng, write_calls(syntax, calls)), tool_format, tools)
        read = [(start.name, json.loads(text.text)) for start, text in zip(events[::2], events[1::2], strict=True)]
        assert json.dumps(read) == json.dumps(calls)  # as text, because True == 1


@pytest.mark.parametrize("tool_format", TOOL_PARSERS)
def test_any_split_of_damaged_output_reads_as_the_whole_does(tool_format):
    rng, described = random.Random(tool_format), TOOL_PARSERS[tool_format]
    for reasoning in [*REASONING_PARSERS, *[None] * 4] * 4:
        markers = REASONING_PARSERS[reasoning].markers if reasoning else ()
        calls = [random_call(rng, rng.choice(["add", "now", "rm"]))[0] for _ in range(2)]
        text = "Hm".join(markers[:2]) + write_calls(rng.choice(described.syntaxes), calls)
        for _ in range(rng.randrange(4)):
            start = rng.randrange(len(text) + 1)
            noise = random_text(rng, (*described.markers, *markers))
            text = text[:start] + noise + text[start + rng.choice([0, 1, 9, len(text)]) :]
        events = run([text], tool_format, reasoning=reasoning)
        assert run(random_split(rng, text), tool_format, reasoning=reasoning) == events
        if not reasoning and ToolCallStart not in map(type, events):
            assert events == merge_events([ContentDelta(text)])


@pytest.mark.parametrize("tool_format", TOOL_PARSERS)
def test_a_long_string_argument_is_not_kept(tool_format):
    text = OutputFormat(tool_format).write_calls([ToolCall("add", {"s": "VALUE"})])
    parser = create_tool_parser(tool_format, TOOLS)
    parser.feed(text.partition("VALUE")[0] + "A ")
    for _ in range(50):
        assert parser.feed("word ") == [ArgumentsDelta("word ")]
    assert len(parser._text + "".join(parser._held)) <= len("word ")
