import pytest

from steadylm.text.chat_template import renders_tool_calls, renders_tools
from steadylm.text.tool_parsers.formats import detect_tool_format
from steadylm.text.tool_parsers.parsers import detect_reasoning


@pytest.mark.parametrize(
    ("template", "tool_format"),
    [
        ("{{ '<tool_call>' }}", "hermes"),
        ("<|start_header_id|>ipython <tool_call>", "hermes"),
        ("{{ '<|python_tag|>' }}", "llama3"),
        ("<|start_header_id|>ipython", "llama3"),
        ("<|start_header_id|>user", "hermes"),
        ("{{ '[TOOL_CALLS] [' }}", "mistral"),
        ("{{ '<｜tool▁call▁begin｜>' }}", "deepseek"),
        ("", "hermes"),
    ],
)
def test_the_format_is_known_by_its_markers(template, tool_format):
    assert detect_tool_format(template) == tool_format


def test_either_tag_shows_a_thinking_model():
    assert detect_reasoning("{{ '<think>\\n' }}")
    assert detect_reasoning("{{ text.split('</think>')[-1] }}")
    assert not detect_reasoning("Think first.")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{%- if tools -%}", True),
        ("It's {{ '}}' + \"\\\"\" + tools|tojson }}", True),
        ("{# don't #}{% for tool in\n tools %}", True),
        ("You have no tools. {{ 'Nor tools here' }} {# {{ tools }} #}", False),
        ("{{ message.tools }} {{ message['tools'] }} {{ builtin_tools }}", False),
    ],
)
def test_only_the_variable_shows_tools(template, expected):
    assert renders_tools(template) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}", True),
        ("{% for k, v in m['tool_calls'][0].function.arguments | items %}{% endfor %}", True),
        ("{% for call in m['tool_calls'] %}{{ ':' + call['function']['arguments'] }}{% endfor %}", False),
        ("{{ tools | tojson }} {# tool_calls #}", False),
    ],
)
def test_calls_are_shown_only_if_parsed_arguments_can_be_written(template, expected):
    assert renders_tool_calls(template) == expected
