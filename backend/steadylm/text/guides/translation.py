"""From a guide to a grammar that is known to compile. This runs in a sandbox."""

import json
import re
from typing import Any

from llguidance import LLMatcher, grammar_from

from steadylm.core.errors import RequestError, quoted
from steadylm.text.guides.matching import FROM_SCHEMA, Compiler

_MAX_GRAMMAR_BYTES = 2**20
# With free whitespace, a model can emit it for ever. A schema's own `x-guidance` overrides these.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With forcing, llguidance allows only the tokenizer's own tokens for a fixed text. Those need not spell it: the
# tokenizer may take a part for an added token, or normalize it.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_NOISE = re.compile(r"NoExtensionBias|<non-verbose/>|^at .* compile JSON schema: |\s+1 \| start: %json (?s:.*)")
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_KEYWORDS_OF_DATA = ("const", "enum")
_KEYWORDS_OF_NAMES = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def translate(compiler: Compiler, kind: str, text: str) -> str:
    try:
        grammar = "\n".join([_lark(kind, text.removeprefix("\ufeff")), _NO_FORCING])
    except (ValueError, RecursionError) as error:
        raise _refusal(kind, str(error)) from None
    if kind in ("json", "json_schema"):
        grammar += f"\n{FROM_SCHEMA}"
    if len(grammar) > _MAX_GRAMMAR_BYTES:
        raise _refusal(kind, f"it grows to {len(grammar)} bytes, and the limit is {_MAX_GRAMMAR_BYTES}")
    matcher = compiler.matcher(grammar)
    allowed, may_end = (None, False) if matcher.error else matcher.next_tokens()
    if allowed is None or not (may_end or allowed.any()):
        raise _refusal(kind, _NOISE.sub("", matcher.error).strip() or "no text matches it")
    return grammar


def _lark(kind: str, text: str) -> str:
    match kind:
        case "json" | "json_schema":
            if not isinstance(schema := json.loads(text) if kind == "json_schema" else {"type": "object"}, dict):
                raise ValueError("a schema must be a JSON object")
            laid_out = _only(LLMatcher.grammar_from_json_schema(json.dumps(_enforceable(schema)), _JSON_LAYOUT))
            return f"start: %json {json.dumps(laid_out['json_schema'])}"
        case "regex":
            return str(_only(grammar_from("regex", text))["lark_grammar"])
        case "choice":
            choices = json.loads(text)
            if not (isinstance(choices, list) and choices and all(isinstance(each, str) for each in choices)):
                raise ValueError("it must be a JSON list of at least one string")
            # As one terminal, any number of them is one item to the parser.
            return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"
        case _:
            return grammar_from("ebnf", text)  # GBNF or Lark


def _only(grammars: str) -> Any:
    return json.loads(grammars)["grammars"][0]


def _enforceable(schema: Any) -> Any:
    """Without the formats that llguidance would refuse. To JSON Schema, those are only annotations."""
    if isinstance(schema, list):
        return list(map(_enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _KEYWORDS_OF_DATA:
            kept[keyword] = value
        elif keyword in _KEYWORDS_OF_NAMES and isinstance(value, dict):
            kept[keyword] = {name: _enforceable(each) for name, each in value.items()}
        elif keyword != "format" or not isinstance(value, str) or value in _ENFORCED_FORMATS:
            kept[keyword] = _enforceable(value)
    return kept


def _refusal(kind: str, cause: str) -> RequestError:
    return RequestError(f"guided_decoding_guide is not a usable {kind}: {quoted(' '.join(cause.split()), 300)}")
