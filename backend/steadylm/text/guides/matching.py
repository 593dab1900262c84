"""Which tokens a grammar allows next."""

import functools
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from steadylm.text.guides.lexicon import Lexicon

_MAX_COMPILED = 64
FROM_SCHEMA = "// from a JSON schema"
"""The last line of such a grammar."""
# Masks are made on the step loop. These bound the work for each by counts, so that load does not decide what fails.
# An ambiguous grammar's rows grow with the output, and their cost with the cube. A schema's hold its alternatives.
_MAX_ITEMS_PER_MASK = 10_000
_MAX_ITEMS_PER_ROW, _MAX_ITEMS_PER_SCHEMA_ROW = 200, 2000


class Matcher:
    """A grammar, partway through one output. Its state is a function of that output, and so can be rebuilt."""

    def __init__(self, matcher: LLMatcher, end_tokens: Sequence[int], output_ids: Sequence[int]) -> None:
        self._matcher, self._end_tokens = matcher, list(end_tokens)
        self.num_consumed = 0
        self.consume(output_ids)

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def consume(self, token_ids: Sequence[int]) -> None:
        if token_ids:
            self._matcher.consume_tokens(list(token_ids))
            self.num_consumed += len(token_ids)

    def next_tokens(self) -> tuple[NDArray[np.bool_], bool]:
        """For each token, whether the output may go on with it; and whether the output may end here."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        allowed[self._end_tokens] = False
        return (np.zeros_like(allowed), False) if self.error else (allowed, self._matcher.is_accepting())


class Compiler:
    def __init__(self, lexicon: Lexicon, max_compiled: int = _MAX_COMPILED) -> None:
        """This holds the GIL for up to seconds, whereas compiling releases it."""
        self._end_tokens = lexicon.end_tokens
        tokenizer = LLTokenizer(lexicon.tokenizer_json, lexicon.num_tokens, list(lexicon.end_tokens))
        self._compiled = functools.lru_cache(max_compiled)(
            lambda grammar: LLMatcher(tokenizer, grammar, log_level=0, limits=_limits(grammar))
        )

    def matcher(self, grammar: str, output_ids: Sequence[int] = ()) -> Matcher:
        """It never raises: the matcher of a bad grammar has an error, and allows nothing."""
        return Matcher(self._compiled(grammar).deep_copy(), self._end_tokens, output_ids)


def _limits(grammar: str) -> LLParserLimits:
    per_row = _MAX_ITEMS_PER_SCHEMA_ROW if grammar.endswith(FROM_SCHEMA) else _MAX_ITEMS_PER_ROW
    return LLParserLimits(max_items_in_row=per_row, step_max_items=_MAX_ITEMS_PER_MASK, verbose_errors=False)
