"""Translates a schema, regex or choice into an llguidance grammar, and computes the tokens that a grammar allows."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from numpy.typing import NDArray

from steadylm.protocol.errors import RequestError
from steadylm.system.errors import short_repr
from steadylm.text.structured_output import TokenizerInfo

_MAX_COMPILED = 64
FROM_SCHEMA = "// from a JSON schema"
"""The last line of a grammar that was made from a JSON schema."""
# Masks are computed in the step loop, so their work is bounded. The bounds are counts and not times, so that load does
# not decide what fails. A row is one position of the Earley parser. An ambiguous grammar's rows grow with the output,
# at cubic cost. A schema needs larger rows, to hold all its alternatives.
_MAX_ITEMS_PER_MASK = 10_000
_MAX_ITEMS_PER_ROW, _MAX_ITEMS_PER_SCHEMA_ROW = 200, 2000
_MAX_GRAMMAR_BYTES = 2**20
# If whitespace were free, a model could emit it forever. A schema's own `x-guidance` overrides this layout.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With forcing, llguidance allows only the canonical tokenization of a fixed text. That may not spell the text, because
# the tokenizer can normalize it or take a part of it for an added token.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_ERROR_NOISE = re.compile(r"NoExtensionBias|<non-verbose/>|^at .* compile JSON schema: |\s+1 \| start: %json (?s:.*)")
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LITERAL_KEYWORDS = ("const", "enum")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


class GrammarMatcher:
    """A grammar's state partway through one output. It depends only on that output, so it can be rebuilt."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: Sequence[int], output_ids: Sequence[int]) -> None:
        self._matcher, self._eos_token_ids = matcher, list(eos_token_ids)
        self.num_consumed = 0
        self.consume(output_ids)

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def consume(self, token_ids: Sequence[int]) -> None:
        if token_ids:
            self._matcher.consume_tokens(list(token_ids))
            self.num_consumed += len(token_ids)

    def allowed_tokens(self) -> tuple[NDArray[np.bool_], bool]:
        """Return a mask of the tokens that may come next, without EOS, and whether the output may end here."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        allowed[self._eos_token_ids] = False
        return (np.zeros_like(allowed), False) if self.error else (allowed, self._matcher.is_accepting())


class GrammarCompiler:
    def __init__(self, tokenizer_info: TokenizerInfo, max_compiled: int = _MAX_COMPILED) -> None:
        """The constructor holds the GIL for up to seconds. Compiling a grammar releases it."""
        self._eos_token_ids = tokenizer_info.eos_token_ids
        tokenizer = LLTokenizer(
            tokenizer_info.tokenizer_json, tokenizer_info.num_tokens, list(tokenizer_info.eos_token_ids)
        )
        self._compiled = functools.lru_cache(max_compiled)(
            lambda grammar: LLMatcher(tokenizer, grammar, log_level=0, limits=_limits(grammar))
        )

    def create_matcher(self, grammar: str, output_ids: Sequence[int] = ()) -> GrammarMatcher:
        """This never raises. The matcher of a bad grammar has an `error`, and allows no token."""
        return GrammarMatcher(self._compiled(grammar).deep_copy(), self._eos_token_ids, output_ids)


def _limits(grammar: str) -> LLParserLimits:
    per_row = _MAX_ITEMS_PER_SCHEMA_ROW if grammar.endswith(FROM_SCHEMA) else _MAX_ITEMS_PER_ROW
    return LLParserLimits(max_items_in_row=per_row, step_max_items=_MAX_ITEMS_PER_MASK, verbose_errors=False)


def build_grammar(compiler: GrammarCompiler, kind: str, text: str) -> str:
    """Return a grammar that compiles and matches some text, or raise RequestError. This runs in the sandbox."""
    try:
        grammar = "\n".join([_to_lark(kind, text.removeprefix("\ufeff")), _NO_FORCING])
    except (ValueError, RecursionError) as error:
        raise _unusable(kind, str(error)) from None
    if kind in ("json", "json_schema"):
        grammar += f"\n{FROM_SCHEMA}"
    if len(grammar) > _MAX_GRAMMAR_BYTES:
        raise _unusable(kind, f"it grows to {len(grammar)} bytes, and the limit is {_MAX_GRAMMAR_BYTES}")
    matcher = compiler.create_matcher(grammar)
    allowed, may_end = (None, False) if matcher.error else matcher.allowed_tokens()
    if allowed is None or not (may_end or allowed.any()):
        raise _unusable(kind, _ERROR_NOISE.sub("", matcher.error).strip() or "no text matches it")
    return grammar


def _to_lark(kind: str, text: str) -> str:
    match kind:
        case "json" | "json_schema":
            if not isinstance(schema := json.loads(text) if kind == "json_schema" else {"type": "object"}, dict):
                raise ValueError("a schema must be a JSON object")
            grammars = LLMatcher.grammar_from_json_schema(json.dumps(_drop_unknown_formats(schema)), _JSON_LAYOUT)
            return f"start: %json {json.dumps(_first_grammar(grammars)['json_schema'])}"
        case "regex":
            return str(_first_grammar(grammar_from("regex", text))["lark_grammar"])
        case "choice":
            choices = json.loads(text)
            if not (isinstance(choices, list) and choices and all(isinstance(each, str) for each in choices)):
                raise ValueError("it must be a JSON list of at least one string")
            # As a single terminal, any number of choices costs the parser one item.
            return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"
        case _:
            return grammar_from("ebnf", text)  # GBNF or Lark


def _first_grammar(grammars: str) -> Any:
    return json.loads(grammars)["grammars"][0]


def _drop_unknown_formats(schema: Any) -> Any:
    """llguidance refuses a `format` that it cannot enforce. In JSON Schema, a format is only an annotation."""
    if isinstance(schema, list):
        return list(map(_drop_unknown_formats, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _LITERAL_KEYWORDS:
            kept[keyword] = value
        elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            kept[keyword] = {name: _drop_unknown_formats(each) for name, each in value.items()}
        elif keyword != "format" or not isinstance(value, str) or value in _ENFORCED_FORMATS:
            kept[keyword] = _drop_unknown_formats(value)
    return kept


def _unusable(kind: str, cause: str) -> RequestError:
    problem = f"is not a usable {kind}: {short_repr(' '.join(cause.split()), 300)}"
    return RequestError.invalid("guided_decoding_guide", problem)
