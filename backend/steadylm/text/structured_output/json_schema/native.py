"""Asks llguidance what it takes as it is, and what it makes of a pattern. No model's tokenizer is needed."""

import functools
import json
from typing import Any

from llguidance import LLMatcher, LLTokenizer

_BYTE_TOKENIZER = LLTokenizer("byte")  # llguidance would otherwise build one for each question
_MAX_CACHED_PATTERNS = 1024


def compile_error(schema: dict[str, Any]) -> str:
    """Return llguidance's reason for refusing the schema, or "" if it takes it."""
    error = LLMatcher.validate_grammar(_lark(schema), _BYTE_TOKENIZER)
    return error.partition("\n   1 | ")[0].rpartition("failed to compile JSON schema: ")[2]


@functools.lru_cache(_MAX_CACHED_PATTERNS)
def takes_pattern(pattern: str) -> bool:
    return not compile_error(_pattern_schema(pattern))


class PatternMatcher:
    """Matches strings as the grammar does."""

    def __init__(self, pattern: str) -> None:
        self._matcher = LLMatcher(_BYTE_TOKENIZER, _lark(_pattern_schema(pattern)), log_level=0)

    def matches(self, text: str) -> bool:
        # llguidance wants JSON's control characters and DEL escaped, and no others.
        spelled = json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(list(spelled.encode())) and matcher.is_accepting()


def _pattern_schema(pattern: str) -> dict[str, Any]:
    """Without null, llguidance would refuse a pattern that no string matches."""
    return {"type": ["string", "null"], "pattern": pattern}


def _lark(schema: dict[str, Any]) -> str:
    return f"start: %json {json.dumps(schema)}"
