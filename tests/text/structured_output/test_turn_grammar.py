"""The grammar of an assistant's turn, against the parser that reads it back, in every format."""

import itertools
import json
import random
import re
import string

import jsonschema
import msgspec
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models

from steadylm.protocol.errors import RequestError
from steadylm.text.structured_output import TokenizerInfo
from steadylm.text.structured_output.grammar import build_grammar
from steadylm.text.structured_output.matcher import GrammarCompiler
from steadylm.text.structured_output.output_mismatch import find_output_mismatch
from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart, merge_events
from steadylm.text.tool_parsers.formats import REASONING_PARSERS, TOOL_PARSERS, ToolCall
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.tool_parsers.parsers import create_answer_parser, create_forced_parser, create_tool_parser
from steadylm.text.tool_parsers.tool_choice import ToolDefinition
from steadylm.text.tool_parsers.turn import TURN_GUIDE_TYPE, ReasoningState, Turn
from steadylm.text.tool_parsers.writer import write_calls
from tests.support.grammars import GrammarTester
from tests.support.models import sentencepiece_tokenizer

BOOKING = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "minLength": 2, "maxLength": 9},
        "code": {"type": "string", "pattern": "^[A-C]{2}[0-9]$"},
        "berths": {"type": "integer", "minimum": 1, "maximum": 40},
        "deck": {"anyOf": [{"enum": ["upper", "lower"]}, {"type": "null"}]},
        "crew": {"type": "array", "items": {"$ref": "#/$defs/Sailor"}, "minItems": 1, "maxItems": 2},
        "paid": {"type": "boolean"},
    },
    "required": ["port", "berths", "crew"],
    "$defs": {
        "Sailor": {
            "type": "object",
            "properties": {"name": {"type": "string", "maxLength": 5}, "cook": {"type": "boolean"}},
            "required": ["name"],
            "additionalProperties": False,
        }
    },
}
BOOKED = {"port": "Oslo", "code": "AB1", "berths": 7, "deck": None, "crew": [{"name": "Åsa", "cook": True}]}
TOOLS = (
    ToolDefinition("book", BOOKING, True),
    ToolDefinition("book_all", {}, True),
    ToolDefinition("find", {}, False),
)
VERDICT = {"properties": {"nice": {"type": "boolean"}}, "required": ["nice"], "additionalProperties": False}
ANSWER = ("json_schema", json.dumps(VERDICT | {"type": "object"}))
SYNTAXES = [
    pytest.param(name, syntax, id=f"{name}-{index}")
    for name, tool_format in TOOL_PARSERS.items()
    for index, syntax in enumerate(tool_format.syntaxes)
]
OPEN, OPTIONAL, CLOSED = ReasoningState.OPEN, ReasoningState.OPTIONAL, ReasoningState.CLOSED


@pytest.fixture(scope="module")
def tester():
    backend = Tokenizer.from_str(sentencepiece_tokenizer().backend_tokenizer.to_str())
    backend.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>", "<tool_call>")])
    special = ["</tool_call>", "[TOOL_CALLS]", "<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|other|>"]
    backend.add_special_tokens([*special, "<|call|>"])
    eos = (backend.token_to_id("</s>"), backend.token_to_id("<|call|>"))
    return GrammarTester(GrammarCompiler(TokenizerInfo(backend.to_str(), backend.get_vocab_size(), eos)), backend)


def output_format(tool_format="hermes", reasoning=None):
    reasoning = reasoning or ("harmony" if tool_format == "harmony" else None)
    return OutputFormat(tool_format, reasoning is not None, reasoning_format=reasoning or "think")


def compose(tester, turn, formats=None, state=OPTIONAL):
    formats = formats or output_format()
    guide = msgspec.json.encode(turn).decode()
    return build_grammar(tester.compiler, TURN_GUIDE_TYPE, guide, formats, state if formats.has_reasoning else CLOSED)


def parse(turn, formats, text, prompt_ending=""):
    create = create_answer_parser if turn.answer else create_tool_parser
    reasoning = formats.reasoning_format if formats.has_reasoning else None
    parser = create(formats.tool_format, {each.name: each.parameters for each in turn.tools}, reasoning, prompt_ending)
    return merge_events([event for character in text for event in parser.feed(character)] + parser.finish())


def calls_in(events):
    names = [event.name for event in events if isinstance(event, ToolCallStart)]
    arguments = [json.loads(event.text) for event in events if isinstance(event, ArgumentsDelta)]
    return [ToolCall(*each) for each in zip(names, arguments, strict=True)]


def written(syntax, *calls):
    """As the model writes them. An EOS token ends the output, and is no part of it."""
    return write_calls(syntax, calls).partition("<|call|>")[0].replace("commentary <|constrain|>json", "commentary")


@pytest.mark.parametrize(("name", "syntax"), SYNTAXES)
@pytest.mark.parametrize("answer", [None, ANSWER], ids=["free text", "or an answer"])
def test_a_call_is_allowed_only_if_it_fits_a_strict_tool(tester, name, syntax, answer):
    formats, turn = output_format(name), Turn(answer, TOOLS)
    grammar = compose(tester, turn, formats)
    calls = [ToolCall("book", BOOKED), ToolCall("book_all", {}), ToolCall("find", {"any": [1, {"b": "c"}]})]
    for some in ([each] for each in calls) if name == "harmony" else (calls[:1], calls):
        text = ("" if answer else "Let me see.\n") + written(syntax, *some)
        assert tester.allows(grammar, text), text
        assert tester.allows(grammar, text, byte_by_byte=True)
        assert calls_in(parse(turn, formats, text)) == some
    for wrong in ({"berths": 41}, {"port": "O"}, {"code": "AD1"}, {"deck": "middle"}, {"crew": []}, {"pets": 1}):
        assert not tester.allows(grammar, written(syntax, ToolCall("book", BOOKED | wrong))), wrong
    assert tester.allows(grammar, '{"nice": true}')
    assert tester.allows(grammar, "Call me [later] at {noon}, or import functools.") == (answer is None)


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_whatever_the_grammar_allows_is_read_as_valid_calls_or_as_the_answer(tester, name):
    formats, turn, num_calls = (
        output_format(name, "harmony" if name == "harmony" else "think"),
        Turn(ANSWER, TOOLS[:2]),
        0,
    )
    grammar = compose(tester, turn, formats, CLOSED)
    for seed in range(30):
        text = tester.random_output(grammar, random.Random(seed))
        events = parse(turn, formats, text, REASONING_PARSERS[formats.reasoning_format].end)
        if calls := calls_in(events):
            assert not [event for event in events if isinstance(event, ContentDelta)], text
            for call in calls:
                jsonschema.validate(call.arguments, BOOKING if call.name == "book" else {"const": {}})
        else:
            assert events == [ContentDelta(text.lstrip("\n"))]
            jsonschema.validate(json.loads(text), VERDICT)
        num_calls += len(calls)
    assert num_calls


@pytest.mark.parametrize("name", REASONING_PARSERS)
@pytest.mark.parametrize("state", [OPEN, OPTIONAL])
def test_a_model_thinks_and_then_answers_in_the_format(tester, name, state):
    reasoning, formats, turn = REASONING_PARSERS[name], output_format(reasoning=name), Turn(ANSWER)
    grammar = compose(tester, turn, formats, state)
    thoughts = ("" if state is OPEN else reasoning.begin) + 'Is {"nice": 5} right?' + reasoning.end
    markup = {"harmony": "<|start|>assistant<|channel|>final<|message|>", "cohere": "<|START_RESPONSE|>"}.get(
        name, "\n"
    )
    text = thoughts + markup + '{"nice": false}'
    assert tester.allows(grammar, text)
    assert tester.allows(grammar, text, byte_by_byte=True)
    assert parse(turn, formats, text, reasoning.begin if state is OPEN else "") == [
        ReasoningDelta('Is {"nice": 5} right?'),
        ContentDelta('{"nice": false}'),
    ]
    assert not tester.allows(grammar, thoughts)
    assert not tester.allows(grammar, thoughts + markup + '{"nice": 5}')
    assert tester.allows(grammar, '{"nice": false}') == (state is OPTIONAL)


def test_gpt_oss_thinks_and_then_calls_or_answers(tester):
    formats, thoughts = output_format("harmony"), "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    for turn in (Turn(ANSWER, TOOLS), Turn(None, TOOLS)):
        grammar = compose(tester, turn, formats)
        call = thoughts + "<|channel|>commentary to=functions.book_all <|constrain|>json<|message|>{}"
        assert tester.allows(grammar, call)
        assert parse(turn, formats, call) == [ReasoningDelta("Hm."), ToolCallStart("book_all"), ArgumentsDelta("{}")]
        assert not tester.allows(grammar, call.replace("{}", '{"a": 1}'))
        assert tester.allows(grammar, thoughts + '<|channel|>final<|message|>{"nice": true}')


@pytest.mark.parametrize("answer", [None, ANSWER])
def test_a_call_can_end_the_reasoning_where_the_format_says_so(tester, answer):
    formats, turn = output_format("apertus", "apertus"), Turn(answer, TOOLS)
    text = '<|inner_prefix|>Hm.<|tools_prefix|>[{"book_all": {}}]<|tools_suffix|>'
    assert tester.allows(compose(tester, turn, formats), text)
    assert not tester.allows(compose(tester, turn, formats), text.replace("{}", '{"a": 1}'))
    assert parse(turn, formats, text) == [ReasoningDelta("Hm."), ToolCallStart("book_all"), ArgumentsDelta("{}")]


def test_a_call_in_the_thoughts_is_only_a_thought(tester):
    grammar = compose(tester, Turn(None, TOOLS), output_format(reasoning="think"))
    assert tester.allows(grammar, "<think>I could use <tool_call> now.</think>No.")
    assert not tester.allows(grammar, "<think></think>I could use <tool_call> now.")


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (("regex", "(?s).+"), "Any <tool_call> text"),
        (("choice", '["yes", "no"]'), "no"),
        (("ebnf_grammar", 'root ::= "a" [0-9]+'), "a12"),
        (("json", ""), '{"a": "</think><tool_call>{\\"name\\": \\"find\\"}"}'),
    ],
)
def test_every_kind_of_format_can_follow_the_reasoning_and_stays_whole(tester, answer, text):
    formats, turn = output_format(reasoning="think"), Turn(answer, TOOLS)
    assert tester.allows(compose(tester, turn, formats), f"<think>Hm</think>\n\n{text}")
    assert parse(turn, formats, f"<think>Hm</think>\n\n{text}") == [ReasoningDelta("Hm"), ContentDelta(text)]
    assert not tester.allows(compose(tester, turn, formats), "<think>Hm</think>")


@pytest.mark.parametrize(("name", "text"), [("llama3", '[{"name": "Ann"}]'), ("pythonic", "[false]")])
def test_an_answer_may_start_like_an_unmarked_call(tester, name, text):
    for answer, output in ((("json_schema", "{}"), text), (("json", ""), '{"name": "Ann", "nick": "A"}')):
        turn = Turn(answer, TOOLS)
        assert tester.allows(compose(tester, turn, output_format(name)), output)
        assert parse(turn, output_format(name), output) == [ContentDelta(output)]


def test_with_thinking_turned_off_the_grammar_is_the_formats_own(tester):
    grammar = compose(tester, Turn(ANSWER), output_format(reasoning="think"), CLOSED)
    assert grammar == build_grammar(tester.compiler, *ANSWER)


@pytest.mark.parametrize("answer", [None, ANSWER])
@pytest.mark.parametrize("name", ["hermes", "kimi_k2", "granite"])
def test_without_parallel_calls_there_is_only_one(tester, name, answer):
    grammar, call = compose(tester, Turn(answer, TOOLS, parallel=False), output_format(name)), ToolCall("find", {})
    assert tester.allows(grammar, OutputFormat(name).write_calls([call]))
    assert not tester.allows(grammar, OutputFormat(name).write_calls([call, call]))


def test_only_the_formats_special_tokens_are_allowed(tester):
    allowed, _ = tester.compiler.create_matcher(compose(tester, Turn(None, TOOLS))).allowed_tokens()
    assert [allowed[tester.token(text)] for text in ("<tool_call>", "<|other|>", "<s>")] == [True, False, False]


def test_a_strict_tool_is_refused_by_name_for_a_keyword_that_cannot_be_enforced(tester):
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(RequestError, match=r"sets.*uniqueItems"):
        compose(tester, Turn(None, (ToolDefinition("sets", parameters, True),)))


def wide_tester(text):
    """A mask's work grows with the vocabulary. This one has all pairs of characters, and the words of `text`."""
    pairs = map("".join, itertools.product(string.ascii_letters + string.digits + string.punctuation, repeat=2))
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pairs]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(["</s>"])
    backend.add_tokens(re.findall(r"<[^<>=▁]+>|[a-z]+|\{\"", text))
    return GrammarTester(GrammarCompiler(TokenizerInfo(backend.to_str(), backend.get_vocab_size(), (0,))), backend)


@pytest.mark.parametrize(
    "name", ["hermes", "mistral", "qwen3_xml", "llama3", "gemma4", "deepseek", "kimi_k2", "pythonic"]
)
@pytest.mark.parametrize("answer", [None, ANSWER])
def test_the_most_tools_that_a_request_may_have_are_within_the_limits(name, answer):
    tools = [
        ToolDefinition(f"workspace_tool_{n}", {"properties": {f"key_{n}": {"type": "string"}}}, True)
        for n in range(512)
    ]
    text = OutputFormat(name).write_calls([ToolCall("workspace_tool_317", {"key_317": "x"})] * 2)
    tester = wide_tester(text)
    grammar = compose(tester, Turn(answer, tuple(tools)), output_format(name))
    assert tester.allows(grammar, text)
    assert not tester.allows(grammar, text.replace("key_317", "key_318"))


@pytest.mark.parametrize("name", ["qwen3_xml", "glm", "gemma4"])
@pytest.mark.parametrize(
    "bounds", [{"maxLength": 200}, {"minLength": 2, "maxLength": 5000}, {"pattern": "^[^@]{1,500}$"}, {"pattern": "^"}]
)
def test_a_string_without_escapes_can_have_any_bounds(tester, name, bounds):
    tool = ToolDefinition("note", {"properties": {"text": {"type": "string"} | bounds}}, True)
    text = OutputFormat(name).write_calls([ToolCall("note", {"text": "a <b>bold</b> word"})])
    assert tester.allows(compose(tester, Turn(None, (tool,)), output_format(name)), text)


PAID = {"paid": True, "deck": None}
PAY = ToolDefinition("pay", {"properties": {"paid": {"type": "boolean"}, "deck": {"type": "null"}}}, True)


@pytest.mark.parametrize("answer", [None, ANSWER])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>[{"name": "pay", "arguments": ARGUMENTS}]</tool_call>'),
        ("hermes", '\n\n<tool_call>\n{\n  "name": "pay",\n  "arguments": ARGUMENTS\n}\n</tool_call>'),
        ("mistral", '[TOOL_CALLS][{"name": "pay", "arguments": ARGUMENTS, "id": "a1b2c3d4e"}]'),
        (
            "cohere",
            '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "pay", "parameters": ARGUMENTS}\n]'
            "<|END_ACTION|>",
        ),
        (
            "command_r",
            'Action:\n```json\n[\n    {\n        "tool_name": "pay",\n        "parameters": ARGUMENTS\n    }\n]\n```',
        ),
        (
            "seed_oss",
            "<seed:tool_call><function=pay><parameter=paid>True</parameter><parameter=deck>None</parameter></function>"
            "</seed:tool_call>",
        ),
    ],
)
def test_a_model_may_keep_its_habits_in_a_call(tester, name, text, answer):
    formats, turn, text = output_format(name), Turn(answer, (PAY,)), text.replace("ARGUMENTS", json.dumps(PAID))
    grammar = compose(tester, turn, formats)
    assert tester.allows(grammar, text)
    assert calls_in(parse(turn, formats, text)) == [ToolCall("pay", PAID)]
    assert not tester.allows(grammar, text.replace("paid", "owed"))


@pytest.mark.parametrize("name", ["qwen3_xml", "glm", "deepseek_v32", "gemma4", "pythonic"])
def test_keys_that_no_strict_schema_lists_need_not_be_identifiers(tester, name):
    counts = {"type": "object", "additionalProperties": {"type": "integer"}}
    turn = Turn(None, (ToolDefinition("count", {"properties": {"by_city": counts}}, True), TOOLS[2]))
    calls = [ToolCall("find", {"-i": 1, "$top": 2, "año": 3}), ToolCall("count", {"by_city": {"São Paulo": 1, "7": 2}})]
    text = OutputFormat(name).write_calls(calls)
    assert tester.allows(compose(tester, turn, output_format(name)), text)
    assert calls_in(parse(turn, output_format(name), text)) == calls


@pytest.mark.parametrize(
    ("name", "start"), [("llama3", 'See {"name": "Ann"} and {"name": '), ("pythonic", "See [1] or [")]
)
@pytest.mark.parametrize("parallel", [False, True])
def test_text_may_start_like_an_unmarked_call_any_number_of_times(tester, name, start, parallel):
    grammar = compose(tester, Turn(None, TOOLS, parallel), output_format(name))
    assert tester.allows(grammar, start)
    assert tester.allows(grammar, start + "no. " + OutputFormat(name).write_calls([ToolCall("book", BOOKED)]))
    assert not tester.allows(grammar, start + "no. " + OutputFormat(name).write_calls([ToolCall("book", {"port": 1})]))


@pytest.mark.parametrize("tools", [(), TOOLS])
def test_reasoning_may_start_on_a_new_line(tester, tools):
    formats, turn, text = output_format(reasoning="think"), Turn(ANSWER, tools), '\n<think>Hm</think>\n{"nice": true}'
    assert tester.allows(compose(tester, turn, formats), text)
    assert parse(turn, formats, text) == [ReasoningDelta("Hm"), ContentDelta('{"nice": true}')]


@pytest.mark.parametrize("tools", [(), TOOLS])
@pytest.mark.parametrize("state", [OPEN, OPTIONAL, CLOSED])
def test_the_answer_fits_a_format_that_allows_line_breaks(tester, tools, state):
    formats, turn = output_format(reasoning="think"), Turn(("regex", "[a\\n]{3}"), tools)
    grammar, prompt_ending = compose(tester, turn, formats, state), {OPEN: "<think>", CLOSED: "</think>"}.get(state, "")
    starts = ("", "Hm</think>", "<think>Hm</think>")
    texts = [start + "\n" * breaks + "a" * letters for start in starts for breaks in range(6) for letters in range(4)]
    answers = {parse(turn, formats, text, prompt_ending)[-1] for text in texts if tester.allows(grammar, text)}
    assert answers == set(map(ContentDelta, ["aaa", "\naa", "\n\na", "\n\n\n"]))


def test_an_answer_may_end_with_the_models_own_marker(tester):
    formats, turn = output_format("cohere", "cohere"), Turn(("regex", "[0-9]+"))
    text = "<|START_RESPONSE|>42<|END_RESPONSE|>"
    assert tester.allows(compose(tester, turn, formats), text)
    assert parse(turn, formats, text) == [ContentDelta("42")]
    assert parse(turn, formats, text + "!") == [ContentDelta("42<|END_RESPONSE|>!")]
    forced = create_forced_parser("add", "cohere")
    assert forced.feed("{}<|END_RESPONSE|>") + forced.finish() == [ToolCallStart("add"), ArgumentsDelta("{}")]


def test_recursive_parameters_work_without_json(tester):
    tree = {"properties": {"children": {"type": "array", "items": {"$ref": "#"}}}, "required": ["children"]}
    for name in ("gemma4", "glm"):
        grammar = compose(tester, Turn(None, (ToolDefinition("plant", tree, True),)), output_format(name))
        for leaf, is_valid in (({"children": []}, True), ({}, False)):
            text = OutputFormat(name).write_calls([ToolCall("plant", {"children": [{"children": [leaf]}]})])
            assert tester.allows(grammar, text) == is_valid


def test_a_call_that_evades_the_grammar_is_reported(tester):
    formats, turn = output_format("llama3"), Turn(None, TOOLS)
    grammar, guide = compose(tester, turn, formats), msgspec.json.encode(turn).decode()
    text = '{"parameters": {"port": "Oslo"}, "name": "book"}'
    assert tester.allows(grammar, text)
    assert grammar.needs_check
    assert "'book'" in find_output_mismatch(TURN_GUIDE_TYPE, guide, text, formats, "")
    assert (
        find_output_mismatch(TURN_GUIDE_TYPE, guide, formats.write_calls([ToolCall("book", BOOKED)]), formats, "")
        is None
    )


def test_only_the_answer_is_checked_against_the_schema():
    schema = json.dumps({"type": "array", "uniqueItems": True})
    guide, formats = msgspec.json.encode(Turn(("json_schema", schema))).decode(), output_format(reasoning="think")
    assert find_output_mismatch(TURN_GUIDE_TYPE, guide, "[1, 1]</think>[1, 2]", formats, "<think>\n") is None
    assert "unique" in find_output_mismatch(TURN_GUIDE_TYPE, guide, "[1, 2]</think>[1, 1]", formats, "<think>\n")
    assert "unique" in find_output_mismatch("json_schema", schema, "[1, 1]", formats, "<think>\n")


@pytest.mark.parametrize("name", REASONING_PARSERS)
@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("state", [OPEN, OPTIONAL])
def test_reasoning_is_closed_when_its_budget_is_spent(tester, name, budget, state):
    reasoning = REASONING_PARSERS[name]
    grammar = compose(tester, Turn(thinking_budget=budget), output_format(reasoning=name), state)
    output = [] if state is OPEN else tester.encode(reasoning.begin)
    for _ in range(budget):
        assert tester.compiler.create_matcher(grammar, output).allowed_tokens()[0].sum() > 100
        output.append(tester.token("<0x61>"))
    thoughts = len(output)
    while (mask := tester.compiler.create_matcher(grammar, output).allowed_tokens())[0].sum() == 1:
        output.append(int(mask[0].argmax()))
    assert tester.decode(output[thoughts:]) == reasoning.end
    assert mask[1]


def test_a_budget_neither_splits_a_character_nor_repeats_half_a_marker(tester):
    grammar = compose(tester, Turn(thinking_budget=2), output_format(reasoning="think"), OPEN)
    for start, ending in (("€".encode()[:2], "</think>"), (b"</", "think>")):
        matcher, output = tester.compiler.create_matcher(grammar, tester.encode_bytes(start)), []
        if start[0] > 127:
            matcher.consume([int(matcher.allowed_tokens()[0].argmax())])
        while (allowed := matcher.allowed_tokens()[0]).sum() == 1:
            output.append(int(allowed.argmax()))
            matcher.consume(output[-1:])
        assert tester.decode(output) == ending


def test_a_budget_leaves_an_answer_without_reasoning_alone(tester):
    grammar = compose(tester, Turn(thinking_budget=1), output_format(reasoning="think"))
    assert tester.allows(grammar, "No need to <think> about that at all.")
