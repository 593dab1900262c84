"""How each model family writes tool calls and reasoning. `syntax.py` explains the terms."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from steadylm.text.tool_parsers.syntax import (
    CallSyntax,
    JsonArguments,
    JsonCalls,
    LiteralArguments,
    Maybe,
    ReasoningFormat,
    Slot,
    TaggedArguments,
    ToolFormat,
)


class ToolCall(NamedTuple):
    name: str
    arguments: Any


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


_NAME, _JSON, _ARRAY = Slot.NAME, JsonArguments(), JsonCalls(in_array=True)
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
PYTHON_ARGUMENTS = LiteralArguments("=", ", ", ")", quotes=('"""', "'''", "'", '"'), is_python=True)


def _format(*syntaxes: CallSyntax) -> ToolFormat:
    return ToolFormat(syntaxes)


def _deepseek(words: str) -> str:
    return f"<{_BAR}{words}{_BAR}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


_DEEPSEEK_V3 = CallSyntax(
    begin=(_deepseek("tool calls begin"),),
    head=(_deepseek("tool call begin"), "function", _deepseek("tool sep"), _NAME, Maybe("\n```json\n", ("```",))),
    body=_JSON,
    tail=("\n```", _deepseek("tool call end")),
    separator="\n",
    end=(_deepseek("tool calls end"),),
)
_DEEPSEEK_V31 = replace(
    _DEEPSEEK_V3,
    head=(_deepseek("tool call begin"), _NAME, Maybe(_deepseek("tool sep")), Maybe("", ("```json", "```"))),
    tail=(Maybe("", ("```",)), _deepseek("tool call end")),
    separator="",
)


def _invoke(section: str, prefix: str = "", value_begin: str = ">", string_begin: str = "") -> CallSyntax:
    """`<invoke name="add">` with a `<parameter name="a">` for each argument. `prefix` starts both tags' names."""
    return CallSyntax(
        begin=(f"<{prefix}{section}>\n",),
        head=(f'<{prefix}invoke name="', _NAME, '">\n'),
        body=TaggedArguments(f'<{prefix}parameter name="', '"', f"</{prefix}parameter>\n", value_begin, string_begin),
        tail=(f"</{prefix}invoke>\n",),
        end=(f"</{prefix}{section}>",),
    )


def _dsml(section: str) -> CallSyntax:
    return _invoke(section, f"{_BAR}DSML{_BAR}", ' string="false">', ' string="true">')


def _function_xml(tag: str, padding: str) -> ToolFormat:
    """`<function=add>` with a `<parameter=a>` for each argument. Models sometimes leave out the opening `tag`."""
    unclosed_ends = ("\n<parameter=", "\n</function>")
    syntax = CallSyntax(
        head=(f"<{tag}>\n", "<function=", _NAME, ">\n"),
        body=TaggedArguments("<parameter=", ">", "</parameter>\n", padding=padding, unclosed_ends=unclosed_ends),
        tail=("</function>\n", f"</{tag}>"),
        separator="\n",
    )
    return _format(syntax, replace(syntax, head=syntax.head[1:]))


def _gemma(begin: str, end: str, quote: str) -> CallSyntax:
    arguments = LiteralArguments(":", ",", "}", quotes=(quote,), is_python=False)
    return CallSyntax((begin, "call:", _NAME, "{"), arguments, (end,))


def _python_list(begin: tuple[str, ...] = (), end: tuple[str, ...] = ()) -> CallSyntax:
    return CallSyntax((_NAME, "("), PYTHON_ARGUMENTS, begin=(*begin, "["), separator=", ", end=("]", *end))


# Harmony's recipient stands after the channel when gpt-oss writes it, and before the channel in its chat template.
_CHANNEL = ("<|channel|>", Maybe("commentary", ("analysis",)))
_RECIPIENT = (" to=functions.", _NAME)
_MESSAGE = (Maybe(" <|constrain|>json", (" <|constrain|>",)), Maybe("", (" json", " code")), "<|message|>")
_HARMONY = CallSyntax((*_CHANNEL, *_RECIPIENT, *_MESSAGE), _JSON, ("<|call|>",), separator="<|start|>assistant")

_COHERE_CALLS = JsonCalls("tool_name", "parameters", in_array=True)

TOOL_PARSERS: Mapping[str, ToolFormat] = {
    "hermes": _format(CallSyntax(("<tool_call>\n",), JsonCalls(), ("\n</tool_call>",), separator="\n")),
    "llama3": _format(
        CallSyntax((), JsonCalls(arguments_key="parameters", unmarked=True), separator="\n"),
        CallSyntax(("<|python_tag|>",), JsonCalls(arguments_key="parameters"), separator="\n"),
    ),
    "mistral": ToolFormat(
        (
            CallSyntax(("[TOOL_CALLS]",), _ARRAY),
            CallSyntax(("[TOOL_CALLS]", _NAME, Maybe("[ARGS]")), _JSON),
            CallSyntax(("[TOOL_CALLS]", _NAME, "[CALL_ID]", Slot.ID, Maybe("[ARGS]")), _JSON),
        ),
        call_id="{random:.9}",
    ),
    "deepseek": _format(_DEEPSEEK_V3, _DEEPSEEK_V31),
    "deepseek_v32": _format(_dsml("function_calls")),
    "deepseek_v4": _format(_dsml("tool_calls")),
    "qwen3_xml": _function_xml("tool_call", padding="\n"),
    "seed_oss": _function_xml("seed:tool_call", padding=""),
    "glm": _format(
        CallSyntax(
            ("<tool_call>", _NAME),
            TaggedArguments("<arg_key>", "</arg_key>", "</arg_value>", value_begin="<arg_value>"),
            ("</tool_call>",),
        )
    ),
    "minimax_m2": _format(_invoke("minimax:tool_call")),
    "kimi_k2": ToolFormat(
        (
            CallSyntax(
                begin=("<|tool_calls_section_begin|>",),
                head=(
                    "<|tool_call_begin|>",
                    Maybe("functions."),
                    _NAME,
                    ":",
                    Slot.INDEX,
                    "<|tool_call_argument_begin|>",
                ),
                body=_JSON,
                tail=("<|tool_call_end|>",),
                end=("<|tool_calls_section_end|>",),
            ),
        ),
        call_id="functions.{name}:{index}",
    ),
    "harmony": _format(_HARMONY, replace(_HARMONY, head=(*_RECIPIENT, *_CHANNEL, *_MESSAGE))),
    "gemma4": _format(_gemma("<|tool_call>", "<tool_call|>", '<|"|>')),
    "functiongemma": _format(_gemma("<start_function_call>", "<end_function_call>", "<escape>")),
    "pythonic": _format(
        _python_list(), _python_list(("<|python_start|>",), ("<|python_end|>",)), _python_list(("<|python_tag|>",))
    ),
    "lfm2": _format(
        _python_list(("<|tool_call_start|>",), ("<|tool_call_end|>",)),
        CallSyntax(("<|tool_call_start|>",), _ARRAY, ("<|tool_call_end|>",)),
    ),
    "function_tag": _format(CallSyntax(("<function=", _NAME, ">"), _JSON, ("</function>",))),
    "granite": _format(CallSyntax(("<|tool_call|>",), _ARRAY)),
    "cohere": _format(
        CallSyntax(("<|START_ACTION|>",), replace(_COHERE_CALLS, index_key="tool_call_id"), ("<|END_ACTION|>",))
    ),
    "command_r": _format(CallSyntax(("Action:\n", Maybe("```json\n", ("```",))), _COHERE_CALLS, ("\n```",))),
    "apertus": _format(CallSyntax(("<|tools_prefix|>",), replace(_ARRAY, name_key=None), ("<|tools_suffix|>",))),
    "apriel": _format(CallSyntax(("<tool_calls>",), _ARRAY, ("</tool_calls>",))),
    "gigachat3": _format(
        CallSyntax(("<|function_call|>",), JsonCalls()),
        CallSyntax(("<|message_sep|>\n\nfunction call<|role_sep|>\n",), JsonCalls()),
    ),
    "firefunction": _format(CallSyntax(("functools",), _ARRAY)),
}
"""The format for each value of the setting `tool_parser`."""

REASONING_PARSERS: Mapping[str, ReasoningFormat] = {
    "think": ReasoningFormat("<think>", "</think>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "harmony": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        answer_markup=(
            "<|start|>assistant",
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|>",
        ),
        repeats=True,
    ),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", repeats=True),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    "cohere": ReasoningFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        answer_markup=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    "apertus": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>", ends_at_call=True),
    "apriel": ReasoningFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ("[END FINAL RESPONSE]",)),
}
"""The format for each value of the setting `reasoning_parser`, besides `none`."""
