import json

import pytest
from tokenizers import Tokenizer

from steadylm.protocol.errors import RequestError
from steadylm.text.structured_output import TokenizerInfo
from steadylm.text.structured_output.grammar import build_grammar
from steadylm.text.structured_output.matcher import GrammarCompiler
from tests.support.grammars import GrammarTester
from tests.support.models import sentencepiece_tokenizer

HOUR = {"type": "object", "properties": {"h": {"type": "integer"}}, "required": ["h"], "additionalProperties": False}
ANY_TEXT = {"type": "any_text"}


def const(value):
    return {"type": "const_string", "value": value}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def sequence(*elements):
    return {"type": "sequence", "elements": elements}


TAGS = [
    tag("<f=wake>", {"type": "json_schema", "json_schema": HOUR}, "</f>"),
    tag("<f=note>", ANY_TEXT, ["</f>", "</n>"]),
]
WAKE, NOTE = '<f=wake>{"h": 7}</f>', "<f=note>a <f= b</n>"


def triggered(**options):
    return {"type": "triggered_tags", "triggers": ["<f="], "tags": TAGS, **options}


def separated(**options):
    return {"type": "tags_with_separator", "separator": ", ", "tags": TAGS, **options}


@pytest.fixture(scope="module")
def tester():
    backend = Tokenizer.from_str(sentencepiece_tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(["<|tool|>", "<|other|>"])
    return GrammarTester(GrammarCompiler(TokenizerInfo(backend.to_str(), backend.get_vocab_size(), (2,))), backend)


def grammar_of(tester, structural_tag):
    return build_grammar(tester.compiler, "structural_tag", json.dumps(structural_tag))


@pytest.mark.parametrize(
    ("element", "good", "bad"),
    [
        (triggered(), ["", "Hi <f", f"a{WAKE}b{NOTE}{WAKE}c"], ["<f=", "<f=other>", '<f=wake>{"h": ""}</f>']),
        (triggered(at_least_one=True), [WAKE, f"{WAKE}b{NOTE}c"], ["", f"a{WAKE}"]),
        (triggered(stop_after_first=True), ["a", f"a{WAKE}"], [f"{WAKE}b", WAKE * 2]),
        (triggered(at_least_one=True, stop_after_first=True), [NOTE], ["", f"{NOTE} "]),
        (triggered(excludes=["no"]), [f"yes{NOTE}"], ["no", f"no{WAKE}"]),
        (tag("[", triggered(), "]"), [f"[a{WAKE}b]", "[]"], ["[a]b]", "[<f=]"]),
        (separated(), ["", f"{WAKE}, {NOTE}"], [WAKE * 2, f"{WAKE}, "]),
        (separated(at_least_one=True, stop_after_first=True), [WAKE], ["", f"{WAKE}, {WAKE}"]),
        (sequence(tag("<think>", ANY_TEXT, "</think>"), triggered()), [f"<think><f=</think>{WAKE}"], [WAKE]),
        (sequence(ANY_TEXT, const("Sum: "), {"type": "regex", "pattern": r"\d+"}), ["Su Sum: 12"], ["Sum: Sum: 1"]),
        (sequence(ANY_TEXT, TAGS[0], const(".")), [f"a<f{WAKE}."], [WAKE, "a."]),
        (
            {"type": "or", "elements": [const("a"), {"type": "grammar", "grammar": 'root ::= "b"+'}]},
            ["a", "bb"],
            ["ab"],
        ),
        (sequence({"type": "optional", "content": const("a")}, const("b")), ["ab", "b"], ["aab"]),
        ({"type": "star", "content": TAGS[0]}, ["", WAKE * 3], ["a"]),
        ({"type": "plus", "content": const("ab")}, ["abab"], [""]),
        ({"type": "repeat", "min": 2, "max": 3, "content": const("a")}, ["aa", "aaa"], ["a", "aaaa"]),
        ({"type": "any_text", "excludes": ["ab"]}, ["", "ba"], ["cab"]),
        ({"type": "qwen_xml_parameter", "json_schema": HOUR}, ["<parameter=h>\n7\n</parameter>"], ['{"h": 7}']),
        (
            tag("<|tool|>", {"type": "json_schema", "json_schema": True}, "</s>"),
            ["<|tool|>[1]"],
            ['<|tool|>"<|other|>"'],
        ),
        (tag("a", ANY_TEXT, "</s>"), ["a", "abc"], ["b"]),
    ],
)
def test_a_format_allows_what_it_describes(tester, element, good, bad):
    grammar = grammar_of(tester, {"type": "structural_tag", "format": element})
    assert [text for text in good + bad if tester.allows(grammar, text)] == good


def test_the_older_form_means_triggered_tags(tester):
    grammar = grammar_of(
        tester, {"structures": [{"begin": "<f=wake>", "schema": HOUR, "end": "</f>"}], "triggers": ["<f"]}
    )
    assert tester.allows(grammar, f"Sure. {WAKE} Done.")
    assert not tester.allows(grammar, "<f=wake>{}</f>")


@pytest.mark.parametrize(
    ("structural_tag", "cause"),
    [
        ({}, "either a format"),
        ({"format": {"type": "token", "token": 5}}, r"'token'.*format\.type"),
        ({"format": const("a") | {"text": "b"}}, "unknown field `text`"),
        ({"format": triggered(triggers=["<g"])}, "exactly one trigger"),
        ({"format": triggered(triggers=["<f=", "<g"])}, "no tag begins with the trigger"),
        ({"format": sequence(ANY_TEXT, {"type": "regex", "pattern": "a"})}, "followed by a fixed string"),
        ({"format": {"type": "json_schema", "json_schema": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
    ],
)
def test_a_refusal_names_the_cause(tester, structural_tag, cause):
    with pytest.raises(RequestError, match=cause):
        grammar_of(tester, structural_tag)
