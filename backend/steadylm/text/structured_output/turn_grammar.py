"""Composes the grammar of an assistant's turn from its reasoning, its tool calls and the format of its answer."""

from steadylm.text.structured_output.call_grammar import CallGrammar
from steadylm.text.structured_output.lark import ANY_TEXT, LarkBuilder, literal, one_of, optional, repeated, sequence
from steadylm.text.tool_parsers.syntax import ReasoningFormat, ToolFormat
from steadylm.text.tool_parsers.turn import ReasoningState, Turn

_LINE_BREAKS = r"/\n{1,2}/"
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
    """`answer` is the rule for `turn.answer`."""
    reasoning_markers = reasoning.markers if reasoning else ()
    lark.markers.update(reasoning_markers, tool_format.markers if turn.tools else ())
    calls = None
    if turn.tools and (answer or any(tool.strict for tool in turn.tools)):
        calls = CallGrammar(lark, tool_format, turn.tools, turn.parallel, reasoning_markers)
    if answer:
        body = lark.rule(one_of([calls.calls(), answer])) if calls else answer
    else:
        body = _free_text(lark, calls, turn.parallel)
    if reasoning is None or state is ReasoningState.CLOSED:
        return body

    thoughts = lark.lazy_terminal(ANY_TEXT, literal(reasoning.end))
    if answer:
        if reasoning.answer_markup:
            body = lark.rule(repeated(one_of(map(literal, reasoning.answer_markup)), high=_MAX_MARKUP), body)
        thoughts = sequence(thoughts, optional(_LINE_BREAKS))
    after_begin = sequence(thoughts, body)
    if reasoning.ends_at_call and calls:
        after_begin = one_of(
            [after_begin, sequence(calls.text_then_calls(), "" if answer or not turn.parallel else body)]
        )
    elif reasoning.ends_at_call and turn.tools:  # the grammar does not follow these calls, so it cannot tell the end
        return body
    if state is ReasoningState.OPEN:
        return after_begin
    return one_of([sequence(lark.lazy_terminal(literal(reasoning.begin)), after_begin), body])


def _free_text(lark: LarkBuilder, calls: CallGrammar | None, parallel: bool) -> str:
    text = optional(lark.terminal("/(?s:.+)/"))
    if calls is None:
        return text
    if parallel:
        return lark.rule(repeated(calls.text_then_calls()), text)
    return lark.rule(one_of([calls.text_then_calls(), text]))
