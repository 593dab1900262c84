"""How the served model writes its tool calls and its reasoning. `detection.py` finds that out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from steadylm.text.tool_parsers.formats import REASONING_PARSERS, TOOL_PARSERS, ToolCall
from steadylm.text.tool_parsers.writer import write_calls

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
        return tokens_in(markers, self.special_tokens)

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


def tokens_in(markers: Sequence[str], tokens: Sequence[str]) -> list[str]:
    """A marker can hold several tokens, or plain text as well: `<|channel|>analysis<|message|>`."""
    return [token for token in tokens if any(token in marker for marker in markers)]
