"""What a model can do, judged by the source of its chat template."""

import re

from steadylm.text.tools.formats import DeepSeek, Hermes, Llama3, Mistral
from steadylm.text.tools.parsers import END_THINK, THINK

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TAG = re.compile(rf"\{{#.*?#\}}|\{{[{{%]((?>{_STRING}|.)*?)[%}}]\}}", re.DOTALL)


def detect_tool_format(chat_template: str) -> str:
    """Hermes's is also the answer for a model with no format of its own."""
    if Hermes.BEGIN in chat_template:  # first, as fine-tunes keep their base model's other markers
        return "hermes"
    if DeepSeek.BEGIN in chat_template:
        return "deepseek"
    if Mistral.BEGIN in chat_template:
        return "mistral"
    if Llama3.TAG in chat_template or ("<|start_header_id|>" in chat_template and "ipython" in chat_template):
        return "llama3"
    return "hermes"


def detect_reasoning(chat_template: str) -> bool:
    return THINK in chat_template or END_THINK in chat_template


def shows_tools(chat_template: str) -> bool:
    """Whether the template uses the `tools` variable, as opposed to the word or a message's field."""
    return bool(re.search(r"(?<![\w.])tools\b", re.sub(_STRING, "''", _code(chat_template), flags=re.DOTALL)))


def shows_calls(chat_template: str) -> bool:
    """Whether the template can write a message's `tool_calls`, given that their arguments are parsed values.

    DeepSeek's own cannot: they take the arguments for a string, and some skip the calls of a message with content.
    """
    code = _code(chat_template)
    return bool(re.search(r"\btool_calls\b", code) and re.search(r"\b(tojson|items|dictsort)\b", code))


def _code(chat_template: str) -> str:
    """What is within Jinja's tags, without the comments."""
    return "\n".join(_TAG.findall(chat_template))
