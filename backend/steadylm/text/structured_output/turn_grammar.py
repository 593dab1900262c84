"""Composes the grammar of an assistant's turn from its reasoning, its tool calls and the format of its answer."""

from steadylm.text.structured_output.call_grammar import CallGrammar
from steadylm.text.structured_output.lark import (
    ANY_TEXT,
    OPTIONAL_NEWLINE,
    LarkBuilder,
    literal,
    one_of,
    optional,
    repeated,
    sequence,
)
from steadylm.text.tool_parsers.syntax import ReasoningFormat, ToolFormat
from steadylm.text.tool_parsers.turn import MAX_LINE_BREAKS, ReasoningState, Turn

_MAX_MARKUP = 2
"""Harmony has the most markers before an answer: `<|start|>assistant`, and then the channel."""


def turn_rule(
    lark: LarkBuilder,
    turn: Turn,
    answer: str | None,
    tool_format: ToolFormat,
    reasoning: ReasoningFormat | None,
    state: ReasoningState,
) -> str:
    """`answer` is the rule for `turn.answer`. `tool_parsers/parsers.py` has to read all that this allows."""
    reasoning_markers = reasoning.markers if reasoning else ()
    lark.markers.update(reasoning_markers, tool_format.markers if turn.tools else ())
    calls = None
    if turn.tools and (answer or any(tool.strict for tool in turn.tools)):
        calls = CallGrammar(lark, tool_format, turn.tools, turn.parallel, reasoning_markers)
    if state is ReasoningState.CLOSED:
        reasoning = None
    if answer:
        return _formatted_turn(lark, answer, calls, reasoning, state)

    text = _free_text(lark, calls, turn.parallel)
    if reasoning is None:
        return text
    if reasoning.ends_at_call and turn.tools and not calls:  # no grammar follows these calls, so none can tell the end
        return text
    return _with_reasoning(
        lark, reasoning, state, calls, text, after_end=text, after_calls=text if turn.parallel else ""
    )


def _formatted_turn(
    lark: LarkBuilder, answer: str, calls: CallGrammar | None, reasoning: ReasoningFormat | None, state: ReasoningState
) -> str:
    markup = one_of(map(literal, reasoning.answer_markup)) if reasoning and reasoning.answer_markup else ""
    if markup:
        answer = sequence(answer, optional(markup))
    body = one_of([calls.calls(), answer]) if calls else answer
    body = lark.rule(repeated(markup, high=_MAX_MARKUP) if markup else "", body)
    # These are lazy, so that they never count toward an answer whose format also allows line breaks.
    line_breaks = repeated(lark.lazy_terminal(literal("\n")), high=MAX_LINE_BREAKS)
    if reasoning:
        body = _with_reasoning(lark, reasoning, state, calls, body, after_end=sequence(line_breaks, body))
    if calls and state is not ReasoningState.OPEN:  # many models start a call on a new line
        return sequence(line_breaks, body)
    return body


def _with_reasoning(
    lark: LarkBuilder,
    reasoning: ReasoningFormat,
    state: ReasoningState,
    calls: CallGrammar | None,
    without_reasoning: str,
    after_end: str,
    after_calls: str = "",
) -> str:
    """`after_end` follows the marker that ends the reasoning. `after_calls` follows calls that end it instead."""
    reasoned = sequence(lark.lazy_terminal(ANY_TEXT, literal(reasoning.end)), after_end)
    if reasoning.ends_at_call and calls:
        reasoned = one_of([sequence(calls.false_starts(), reasoned), sequence(calls.text_then_calls(), after_calls)])
    if state is ReasoningState.OPEN:
        return reasoned
    return one_of(
        [sequence(lark.lazy_terminal(OPTIONAL_NEWLINE, literal(reasoning.begin)), reasoned), without_reasoning]
    )


def _free_text(lark: LarkBuilder, calls: CallGrammar | None, parallel: bool) -> str:
    text = optional(lark.terminal("/(?s:.+)/"))
    if calls is None:
        return text
    text = sequence(calls.false_starts(), text)
    if parallel:
        return lark.rule(repeated(calls.text_then_calls()), text)
    return lark.rule(one_of([calls.text_then_calls(), text]))
