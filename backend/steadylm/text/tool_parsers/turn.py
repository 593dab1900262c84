"""What an assistant's turn may consist of. The gateway says so, and a grammar and a parser both follow from it."""

from enum import StrEnum

import msgspec

from steadylm.text.tool_parsers.syntax import ReasoningFormat
from steadylm.text.tool_parsers.tool_choice import ToolDefinition

TURN_GUIDE_TYPE = "assistant_turn"
"""The `guided_decoding_guide_type` whose guide is a `Turn` as JSON."""
PROMPT_TAIL_TOKENS = 16
"""Enough of a prompt's end to hold any marker of reasoning, and a line break."""
MAX_LINE_BREAKS = 2
"""So many line breaks before an answer in a format are no part of it, if reasoning or a call could come first."""


class Turn(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Reasoning, if the model reasons, and then one of these:

    - Without `answer`: any text, with calls to `tools` in between.
    - With `answer`: either text in that format, or nothing but calls to `tools`.
    """

    answer: tuple[str, str] | None = None
    """The type of a guide, and the guide."""
    tools: tuple[ToolDefinition, ...] = ()
    """Calls to them have the model's own syntax. Only a strict tool's arguments are held to its schema."""
    parallel: bool = True
    thinking_budget: int | None = None


class ReasoningState(StrEnum):
    """Where a prompt leaves the model."""

    OPTIONAL = "optional"
    """The model decides whether to reason."""
    OPEN = "open"
    """The prompt ends with the marker that begins reasoning."""
    CLOSED = "closed"
    """The model does not reason, or the prompt has ended the reasoning, as it does when thinking is turned off."""

    @classmethod
    def after(cls, prompt_ending: str, reasoning: ReasoningFormat | None) -> "ReasoningState":
        prompt_ending = prompt_ending.rstrip()
        if reasoning is None or prompt_ending.endswith(reasoning.end):
            return cls.CLOSED
        return cls.OPEN if prompt_ending.endswith(reasoning.begin) else cls.OPTIONAL
