from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from steadylm.text.tool_parsers.detection import detect_output_format
from steadylm.text.tool_parsers.formats import REASONING_PARSERS, TOOL_PARSERS, ToolCall
from steadylm.text.tool_parsers.output_format import OutputFormat

JSON = "{{ f.arguments | tojson }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + JSON + "}"
XML = (
    "<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>"
    "{% endfor %}</function></tool_call>"
)
DEEPSEEK_V31 = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"


def template(call="", thoughts=""):
    return (
        "{% for m in messages %}<turn>{{ m.role }}:{% if m.reasoning_content %}" + thoughts + "{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )


def detect(source, special=(), tool_parser="auto", reasoning_parser="auto"):
    backend = Tokenizer(models.BPE())
    backend.add_special_tokens(["<end>", *special])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source)
    return detect_output_format(tokenizer, SimpleNamespace(tool_parser=tool_parser, reasoning_parser=reasoning_parser))


@pytest.mark.parametrize(
    ("call", "tool_format"),
    [
        (f"<tool_call>{OBJECT}</tool_call>", "hermes"),
        (XML, "qwen3_xml"),
        (XML.replace("tool_call", "seed:tool_call"), "seed_oss"),
        (OBJECT + "{# <tool_call> #}", "llama3"),
        (f"<tool_calls>[{OBJECT}]</tool_calls>", "apriel"),
        ("[TOOL_CALLS]{{ f.name + '[ARGS]' + f.arguments }}", "mistral"),  # it needs the arguments as a string
        (" to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + JSON + "<|call|>", "harmony"),
    ],
)
def test_the_format_is_the_one_that_reads_the_templates_call(call, tool_format):
    detected = detect(template(call))
    assert (detected.tool_format, detected.notices) == (tool_format, ())


@pytest.mark.parametrize(
    ("source", "tool_format"),
    [
        ("{{ '<tool_call>' }}", "hermes"),
        ("<|start_header_id|>ipython <tool_call>", "hermes"),
        ("{{ '<|python_tag|>' }}", "llama3"),
        ("<|start_header_id|>ipython", "llama3"),
        ("<|start_header_id|>user", "hermes"),
        ("{{ '[TOOL_CALLS] [' }}", "mistral"),
        ("{{ '<｜tool▁call▁begin｜>' }}", "deepseek"),
        ("{{ raise_exception('<|tool_call_begin|>') }}", "kimi_k2"),
        ("", "hermes"),
        (None, "hermes"),
    ],
)
def test_a_template_that_writes_no_call_is_known_by_its_markers(source, tool_format):
    detected = detect(source)
    assert (detected.tool_format, detected.notices) == (tool_format, ())


def test_either_tag_shows_a_thinking_model():
    assert detect("{{ '<think>\\n' }}").has_reasoning
    assert detect("{{ text.split('</think>')[-1] }}").has_reasoning
    assert not detect("Think first.").has_reasoning
    assert not detect("<think>", reasoning_parser="none").has_reasoning


def test_the_vocabulary_decides_if_the_template_does_not():
    detected = detect(template(), ["[THINK]", "[/THINK]", "<|tool_call_start|>", "<pad>"])
    assert (detected.tool_format, detected.reasoning_markers) == ("lfm2", ("[THINK]", "[/THINK]"))
    assert detected.kept_special_tokens(may_call=False) == ["[/THINK]", "[THINK]"]
    assert detected.kept_special_tokens(may_call=True) == ["<|tool_call_start|>", "[/THINK]", "[THINK]"]


@pytest.mark.parametrize("tool_parser", ["auto", "deepseek"])
def test_calls_are_written_in_the_templates_own_syntax(tool_parser):
    detected = detect(template(DEEPSEEK_V31.format("{{ f.name }}", JSON)), tool_parser=tool_parser)
    assert detected.write_calls([ToolCall("now", {})]) == DEEPSEEK_V31.format("now", "{}")


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        (template(XML), {"tool_parser": "hermes"}, "The call stays in the content. Set tool_parser to qwen3_xml."),
        (template("CALL {{ f.name }} WITH " + JSON), {}, "writes it: 'CALL probe_tool WITH"),
        (template(f"<do>{OBJECT}</do>"), {}, "Some markup stays in the content"),
        (template(f"<end><tool_call>{OBJECT}"), {}, "'<end>', which also ends an answer"),
        (template(thoughts="(({{ m.reasoning_content }}))"), {}, "Such reasoning stays in the content."),
        (
            template(thoughts="[THINK]{{ m.reasoning_content }}[/THINK]"),
            {"reasoning_parser": "think"},
            "Set reasoning_parser to mistral.",
        ),
    ],
)
def test_a_parser_that_cannot_read_the_template_gets_a_notice(source, settings, words):
    assert words in detect(source, **settings).notices[0]


def test_the_gateway_learns_the_format_and_the_tokens_inside_its_markers():
    thoughts = "{# <think> #}<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|>"
    detected = detect(template(thoughts=thoughts), ["<|channel|>", "<|message|>", "<|return|>"], "harmony")
    learned = OutputFormat.from_json(detected.to_json(), detected.basic_tool_format, True)
    assert (detected.basic_tool_format, learned.tool_format, learned.reasoning_format) == ("hermes", *["harmony"] * 2)
    assert learned.kept_special_tokens(may_call=False) == ["<|channel|>", "<|message|>"]


@pytest.mark.parametrize("text", ["", '{"tool_format": "of_a_later_release"}'])
def test_the_gateway_works_with_a_server_of_another_release(text):
    learned = OutputFormat.from_json(text, "mistral", True)
    assert learned == OutputFormat("mistral", True)
    assert {*learned.kept_special_tokens(True)} == {"[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<think>", "</think>"}


def test_every_formats_markers_fit_in_a_request():
    for tool_format in TOOL_PARSERS:
        for reasoning_format in REASONING_PARSERS:
            kept = OutputFormat(tool_format, True, reasoning_format=reasoning_format).kept_special_tokens(True)
            assert len(kept) <= 64
            assert max(len(token.encode()) for token in kept) <= 256
