"""A structured output grammar, as the engine receives it."""

from dataclasses import dataclass

SCHEMA_MISMATCH = "schema_mismatch"
"""How `stop_reason` starts if a finished output breaks a part of its schema that the grammar did not enforce."""


@dataclass(frozen=True)
class ReasoningMarkers:
    """Where the reasoning in one output starts and ends."""

    begin: str
    ends: tuple[str, ...]
    """The first is the usual one. Any others start a tool call."""
    is_open: bool
    """Whether the prompt has already written `begin`."""
    repeats: bool
    """Whether `begin` also counts later in the output, and not only at its start."""


@dataclass(frozen=True)
class ThinkingBudget:
    """A limit on the tokens of reasoning. Once it is reached, the mask allows only the marker that ends reasoning."""

    max_tokens: int
    markers: ReasoningMarkers
    closing_ids: tuple[int, ...]
    """Item n is the token to force when the output ends with the first n bytes of that marker."""


@dataclass(frozen=True)
class Grammar:
    """It is known to compile, and to match some text."""

    lark: str
    has_schema: bool = False
    """A JSON schema has many alternatives at one position, so its parser gets a higher limit."""
    marker_ids: tuple[int, ...] | None = None
    """The special tokens that count as their text, such as `<tool_call>`. The grammar allows no other.

    With None, no special token matches any text, and `lark` may name such tokens instead.
    """
    thinking_budget: ThinkingBudget | None = None
    needs_check: bool = False
    """Whether a finished output has to be validated against schemas, which a grammar never enforces exactly."""
