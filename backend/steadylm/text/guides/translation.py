"""From a guide to a grammar that is known to compile. This runs in a sandbox."""

import json
import re
from typing import Any

from llguidance import LLMatcher, grammar_from

from steadylm.core.errors import RequestError, quoted
from steadylm.text.guides.matching import Compiler

_MAX_GRAMMAR_BYTES = 2**20
# With free whitespace, a model can emit it for ever. A schema's own `x-guidance` overrides these.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def translate(compiler: Compiler, kind: str, text: str) -> str:
    try:
        grammar = _grammar(kind, text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise _refusal(kind, str(error)) from None
    if len(grammar) > _MAX_GRAMMAR_BYTES:
        raise _refusal(kind, f"it grows to {len(grammar)} bytes, and the limit is {_MAX_GRAMMAR_BYTES}")
    matcher = compiler.matcher(grammar)
    allowed, may_end = (None, False) if matcher.error else matcher.next_tokens()
    if allowed is None or not (may_end or allowed.any()):
        raise _refusal(
            kind, re.sub("NoExtensionBias|<non-verbose/>", "", matcher.error).strip() or "no text matches it"
        )
    return grammar


def _grammar(kind: str, text: str) -> str:
    match kind:
        case "json":
            return LLMatcher.grammar_from_json_schema({"type": "object"}, _JSON_LAYOUT)
        case "json_schema":
            if not isinstance(json.loads(text), dict):
                raise ValueError("a schema must be a JSON object")
            return LLMatcher.grammar_from_json_schema(text, _JSON_LAYOUT)
        case "regex":
            return grammar_from("regex", text)
        case "choice":
            choices = json.loads(text)
            if not (isinstance(choices, list) and choices and all(isinstance(each, str) for each in choices)):
                raise ValueError("it must be a JSON list of at least one string")
            return grammar_from("choice", text)
        case _:
            return grammar_from("ebnf", text)  # GBNF or Lark


def _refusal(kind: str, cause: str) -> RequestError:
    return RequestError(f"guided_decoding_guide is not a usable {kind}: {quoted(' '.join(cause.split()), 300)}")
