"""Turns a client's guide into a `Grammar`, or refuses it. This runs in the sandbox."""

import json
import re
from dataclasses import replace

import msgspec

from steadylm.protocol.errors import RequestError
from steadylm.protocol.grammar import Grammar, ThinkingBudget
from steadylm.system.errors import short_repr
from steadylm.text.reasoning_counter import reasoning_markers
from steadylm.text.structured_output.guides import guide_to_lark
from steadylm.text.structured_output.json_schema.prepare import prepare_schema
from steadylm.text.structured_output.lark import LarkBuilder
from steadylm.text.structured_output.matcher import GrammarCompiler
from steadylm.text.structured_output.structural_tag import structural_tag_rule
from steadylm.text.structured_output.turn_grammar import turn_rule
from steadylm.text.tool_parsers.formats import REASONING_PARSERS, TOOL_PARSERS
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.tool_parsers.turn import TURN_GUIDE_TYPE, ReasoningState, Turn

_MAX_GRAMMAR_BYTES = 2**20
# With forcing, llguidance allows only the canonical tokenization of a fixed text. That may not spell the text, because
# the tokenizer can normalize it or take a part of it for an added token.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_ERROR_NOISE = re.compile(r"NoExtensionBias|<non-verbose/>|^at .* compile JSON schema: |\s+\d+ \| \w+: %json (?s:.*)")


def build_grammar(
    compiler: GrammarCompiler,
    kind: str,
    text: str,
    output_format: OutputFormat | None = None,
    state: ReasoningState = ReasoningState.CLOSED,
) -> Grammar:
    """Return a grammar that compiles and matches some text, or raise RequestError.

    Only an assistant's turn depends on `output_format` and `state`.
    """
    name = kind
    try:
        if kind == TURN_GUIDE_TYPE:
            turn = msgspec.json.decode(text, type=Turn)
            name = _name_in_errors(turn)
            grammar = _turn_grammar(compiler, turn, output_format or OutputFormat(), state)
        else:
            grammar = _guide_grammar(compiler, kind, text)
    except (ValueError, RecursionError) as error:
        raise _unusable(name, str(error)) from None
    grammar = replace(grammar, lark=f"{grammar.lark}\n{_NO_FORCING}")
    if len(grammar.lark) > _MAX_GRAMMAR_BYTES:
        raise _unusable(name, f"it grows to {len(grammar.lark)} bytes, and the limit is {_MAX_GRAMMAR_BYTES}")
    matcher = compiler.create_matcher(grammar)
    allowed, may_end = matcher.allowed_tokens()
    if not (may_end or allowed.any()):
        raise _unusable(name, _ERROR_NOISE.sub("", matcher.error).strip() or "no text matches it")
    return grammar


def _guide_grammar(compiler: GrammarCompiler, kind: str, text: str) -> Grammar:
    text = text.removeprefix("\ufeff")
    if kind in ("json", "json_schema"):
        if not isinstance(schema := json.loads(text) if kind == "json_schema" else {"type": "object"}, dict):
            raise ValueError("a schema must be a JSON object")
        enforced = prepare_schema(schema, strict=False).enforced
        # Even with every keyword enforced, llguidance allows a few invalid outputs, such as the date 2023-02-29.
        return Grammar(f"start: %json {json.dumps(enforced)}", has_schema=True, needs_check=kind == "json_schema")
    if kind == "structural_tag":
        lark = LarkBuilder(compiler.eos_texts)
        start = structural_tag_rule(lark, text)
        return Grammar(lark.build(start), lark.has_schema, compiler.special_ids_in(lark.markers))
    return Grammar(guide_to_lark(kind, text))


def _turn_grammar(compiler: GrammarCompiler, turn: Turn, output_format: OutputFormat, state: ReasoningState) -> Grammar:
    answer = _guide_grammar(compiler, *turn.answer) if turn.answer else None
    if answer and not turn.tools and state is ReasoningState.CLOSED:
        return answer
    lark, tool_format = LarkBuilder(compiler.eos_texts), TOOL_PARSERS[output_format.tool_format]
    reasoning = REASONING_PARSERS[output_format.reasoning_format] if output_format.has_reasoning else None
    start = turn_rule(lark, turn, lark.subgrammar(answer.lark) if answer else None, tool_format, reasoning, state)

    budget = None
    if reasoning and turn.thinking_budget is not None:
        markers = replace(reasoning_markers(output_format, state), repeats=reasoning.repeats and not answer)
        budget = ThinkingBudget(turn.thinking_budget, markers, closing_ids=compiler.spell(reasoning.end))
    # The parser accepts more spellings of a call than start one in the grammar, so a model could evade the grammar.
    has_calls_to_check = bool(answer and turn.tools) or any(tool.strict for tool in turn.tools)
    return Grammar(
        lark.build(start),
        has_schema=bool(turn.tools or (answer and answer.has_schema)),
        marker_ids=(*compiler.special_ids_in(lark.markers), *((answer and answer.marker_ids) or ())),
        thinking_budget=budget,
        needs_check=has_calls_to_check or bool(answer and answer.needs_check),
    )


def _name_in_errors(turn: Turn) -> str:
    if turn.answer is None:
        return "list of strict tools"
    return f"{turn.answer[0]} or list of tools" if turn.tools else turn.answer[0]


def _unusable(name: str, cause: str) -> RequestError:
    problem = f"is not a usable {name}: {short_repr(' '.join(cause.split()), 400)}"
    return RequestError.invalid("guided_decoding_guide", problem)
