"""Finds out how a model writes its tool calls and its reasoning.

The chat template renders a probe, and the format that reads it back is the model's. Only if the template writes no
call, or no thoughts, do markers in its source or in the vocabulary decide.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from steadylm.config.settings import Settings
from steadylm.system.errors import short_repr
from steadylm.text.template_probes import TOOL_NAME, TemplateProbe
from steadylm.text.tool_parsers.formats import REASONING_PARSERS, TOOL_PARSERS
from steadylm.text.tool_parsers.output_format import OutputFormat, tokens_in
from steadylm.text.tool_parsers.probe_reading import generated_part, is_turn_header, read_call, reads_reasoning

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_Signs = Sequence[tuple[str, ...]]
"""Each entry is a format's name, and then the strings that a template must all contain. The first that fits wins."""

_TOOL_SIGNS: _Signs = (
    ("qwen3_xml", "<tool_call>", "<function=", "<parameter="),
    ("glm", "<tool_call>", "<arg_key>"),
    ("hermes", "<tool_call>"),  # before the others, because fine-tunes keep their base model's markers too
    ("deepseek", TOOL_PARSERS["deepseek"].syntaxes[0].openers[-1]),
    ("mistral", "[TOOL_CALLS]"),
    ("llama3", "<|python_tag|>"),
    ("llama3", "<|start_header_id|>", "ipython"),
    ("kimi_k2", "<|tool_call_begin|>"),
    ("lfm2", "<|tool_call_start|>"),
    ("lfm2", "<|tool_list_start|>"),
    ("granite", "<|tool_call|>", "<|start_of_role|>"),
    ("firefunction", "functools["),
)
_REASONING_SIGNS: _Signs = (
    *((name, reasoning.begin) for name, reasoning in REASONING_PARSERS.items()),
    ("think", "</think>"),
    ("gemma4", "<|channel>", "<channel|>"),
    ("apriel", "[BEGIN FINAL RESPONSE]"),
)
# The templates of LFM2.5 and Magistral can lack the markers that the models write.
_TOOL_TOKENS = {"<|tool_call_start|>": "lfm2"}
_REASONING_TOKENS = {"[THINK]": "mistral"}


def detect_output_format(tokenizer: "PreTrainedTokenizerFast", settings: Settings) -> OutputFormat:
    template = tokenizer.chat_template or ""
    source = "\n".join(template.values()) if isinstance(template, dict) else template
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
    tokens, special = {token.content for token in added}, sorted(token.content for token in added if token.special)
    probe = TemplateProbe.of_model(tokenizer, has_tools=True)

    readers = _call_readers(probe)
    tool_format = settings.tool_parser
    if tool_format == "auto":
        tool_format = readers[0][0] if readers else _by_signs(_TOOL_SIGNS, source, _TOOL_TOKENS, tokens) or "hermes"

    thought_readers = [name for name, reasoning in REASONING_PARSERS.items() if reads_reasoning(probe, reasoning)]
    reasoning_format = next(iter(thought_readers), _by_signs(_REASONING_SIGNS, source, _REASONING_TOKENS, tokens))
    if settings.reasoning_parser in REASONING_PARSERS:
        reasoning_format = settings.reasoning_parser

    # The token that ends an answer ends the generation, so no parser gets to see it.
    end_token = probe.answer_end_token(special)
    notices = list(_call_notices(probe, tool_format, readers, end_token))
    if probe.reasoning_turns and settings.reasoning_parser != "none" and reasoning_format not in thought_readers:
        advice = f" Set reasoning_parser to {thought_readers[0]}." if thought_readers else ""
        notices.append(
            f"The reasoning_parser {reasoning_format or 'none'} does not read reasoning as the chat template writes "
            f"it: {_quoted(probe, probe.reasoning_turns[0])}. Such reasoning stays in the content.{advice}"
        )
    markers = (*TOOL_PARSERS[tool_format].markers, *REASONING_PARSERS[reasoning_format or "think"].markers)
    return OutputFormat(
        tool_format,
        has_reasoning=reasoning_format is not None and settings.reasoning_parser != "none",
        notices=tuple(notices),
        reasoning_format=reasoning_format or "think",
        syntax_index=next((index for name, index in readers if name == tool_format), 0),
        special_tokens=tuple(token for token in tokens_in(markers, special) if token != end_token),
    )


def _call_readers(probe: TemplateProbe) -> list[tuple[str, int]]:
    """Each format's name and syntax's index that reads the template's call. The one that reads the most is first."""
    unread = {
        (name, index): len("".join("".join(left).split()))
        for name, tool_format in TOOL_PARSERS.items()
        for index, syntax in enumerate(tool_format.syntaxes)
        if (left := read_call(probe, [syntax])) is not None
    }
    return sorted(unread, key=unread.__getitem__)


def _call_notices(
    probe: TemplateProbe, tool_format: str, readers: list[tuple[str, int]], end_token: str | None
) -> Iterator[str]:
    if not probe.call_turns:
        return
    advice = 'A tool_choice of "required" or of one function still works.'
    call_opening = generated_part(probe, probe.call_turns[0]).partition(TOOL_NAME)[0]
    if end_token and end_token in call_opening:
        yield (
            f"The chat template starts a tool call with {short_repr(end_token)}, which also ends an answer, so the "
            f"model stops before the call. {advice}"
        )
    left = read_call(probe, TOOL_PARSERS[tool_format].syntaxes)
    if left is None or not is_turn_header(probe, left.before):
        if readers and readers[0][0] != tool_format:
            advice = f"Set tool_parser to {readers[0][0]}."
        unread = "The call" if left is None else "Some markup"
        yield (
            f"The tool_parser {tool_format} does not read a call as the chat template writes it: "
            f"{_quoted(probe, probe.call_turns[0])}. {unread} stays in the content. {advice}"
        )


def _quoted(probe: TemplateProbe, turn: str) -> str:
    return short_repr(generated_part(probe, turn), 200)


def _by_signs(signs: _Signs, source: str, token_signs: Mapping[str, str], tokens: Collection[str]) -> str | None:
    """Name the format whose markers are in the template's source, or else among the vocabulary's added tokens."""
    by_source = (name for name, *strings in signs if all(string in source for string in strings))
    by_token = (name for token, name in token_signs.items() if token in tokens)
    return next(by_source, next(by_token, None))
