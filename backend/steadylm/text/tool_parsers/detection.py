"""Finds out how a model writes its tool calls and its reasoning.

The chat template renders a probe, and the format that reads it back is the model's. Only if the template writes no
call, or no thoughts, do markers in its source or in the vocabulary decide.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from steadylm.config.settings import Settings
from steadylm.system.errors import short_repr
from steadylm.text.template_probes import TOOL_NAME, TemplateProbe
from steadylm.text.tool_parsers.formats import REASONING_PARSERS, TOOL_PARSERS, ToolCall
from steadylm.text.tool_parsers.probe_reading import generated_part, is_turn_header, read_call, reads_reasoning
from steadylm.text.tool_parsers.writer import write_calls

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
_FIRST_TOOL_FORMATS = ("hermes", "llama3", "mistral", "deepseek")


@dataclass(frozen=True)
class OutputFormat:
    tool_format: str = "hermes"
    has_reasoning: bool = False
    notices: tuple[str, ...] = ()
    """What the operator should be told at the start."""
    reasoning_format: str = "think"
    syntax_index: int = 0
    """Which of the tool format's syntaxes the chat template writes."""
    special_tokens: tuple[str, ...] | None = None
    """The special tokens that occur in the formats' markers. None if the vocabulary is not known."""

    @property
    def reasoning_markers(self) -> tuple[str, str]:
        reasoning = REASONING_PARSERS[self.reasoning_format]
        return reasoning.begin, reasoning.end

    @property
    def basic_tool_format(self) -> str:
        """For `ServerInfo.tool_format`: a name that gateways of every release know."""
        return self.tool_format if self.tool_format in _FIRST_TOOL_FORMATS else "hermes"

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        return write_calls(TOOL_PARSERS[self.tool_format].syntaxes[self.syntax_index], calls)

    def kept_special_tokens(self, may_call: bool) -> list[str]:
        """The tokens that the parser must see, although they are special."""
        markers = [
            *(TOOL_PARSERS[self.tool_format].markers if may_call else ()),
            *(REASONING_PARSERS[self.reasoning_format].markers if self.has_reasoning else ()),
        ]
        if self.special_tokens is None:  # the server passes over the strings that are no special token
            return list(dict.fromkeys(marker.strip() for marker in markers))
        return _tokens_in(markers, self.special_tokens)

    def to_json(self) -> str:
        """For `ServerInfo.output_format`."""
        return json.dumps(
            {
                "tool_format": self.tool_format,
                "reasoning_format": self.reasoning_format if self.has_reasoning else None,
                "special_tokens": self.special_tokens,
            }
        )

    @classmethod
    def from_json(cls, text: str, tool_format: str, has_reasoning: bool) -> "OutputFormat":
        """The other arguments are what every server gives.

        They apply if an older server gives no `text`, or if a newer one names a format that this release lacks.
        """
        fields = json.loads(text or "{}")
        reasoning_format, tokens = fields.get("reasoning_format"), fields.get("special_tokens")
        if fields.get("tool_format") not in TOOL_PARSERS or reasoning_format not in (None, *REASONING_PARSERS):
            return cls(tool_format, has_reasoning)
        return cls(
            fields["tool_format"],
            has_reasoning=reasoning_format is not None,
            reasoning_format=reasoning_format or "think",
            special_tokens=None if tokens is None else tuple(tokens),
        )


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
        special_tokens=tuple(token for token in _tokens_in(markers, special) if token != end_token),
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


def _tokens_in(markers: Sequence[str], tokens: Sequence[str]) -> list[str]:
    """A marker can hold several tokens, or plain text as well: `<|channel|>analysis<|message|>`."""
    return [token for token in tokens if any(token in marker for marker in markers)]
