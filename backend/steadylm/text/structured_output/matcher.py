"""Compiles a grammar with llguidance, and computes the tokens that it allows next."""

import functools
import time
from collections.abc import Iterable, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from steadylm.protocol.grammar import Grammar, ThinkingBudget
from steadylm.text.reasoning_counter import ReasoningCounter
from steadylm.text.structured_output import TokenizerInfo

_MAX_COMPILED = 64
# Masks are computed in the step loop, so their work is bounded. The bounds are counts and not times, so that load does
# not decide what fails. A row is one position of the Earley parser. An ambiguous grammar's rows grow with the output,
# at cubic cost. A schema needs larger rows, to hold all its alternatives.
_MAX_ITEMS_PER_MASK = 10_000
_MAX_ITEMS_PER_ROW, _MAX_ITEMS_PER_SCHEMA_ROW = 200, 2000


class _ThinkingLimit:
    def __init__(self, budget: ThinkingBudget, token_bytes: Sequence[bytes]) -> None:
        self._budget, self.counter = budget, ReasoningCounter(budget.markers, token_bytes.__getitem__)

    def forced_token(self) -> int | None:
        """The next token of the marker that ends reasoning, if the budget is spent."""
        if not self.counter.has_reached(self._budget.max_tokens):
            return None
        return self._budget.closing_ids[self.counter.end_marker_progress()]


class GrammarMatcher:
    """A grammar's state partway through one output. It depends only on that output, so it can be rebuilt."""

    def __init__(self, matcher: LLMatcher, banned_ids: NDArray[np.int64], thinking: _ThinkingLimit | None) -> None:
        self._matcher, self._banned_ids, self._thinking = matcher, banned_ids, thinking
        self._bitmask: bytes | None = None
        self.num_consumed = 0
        self.mask_time_s = 0.0
        """A moving average of the time for one mask. It decides when the sequence runs, never what it generates."""

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def consume(self, token_ids: Sequence[int]) -> None:
        if token_ids:
            self._matcher.consume_tokens(list(token_ids))
            self.num_consumed += len(token_ids)
            self._bitmask = None
            if self._thinking:
                self._thinking.counter.add(token_ids, final=False)

    def allowed_tokens(self) -> tuple[NDArray[np.bool_], bool]:
        """Return a mask of the tokens that may come next, without EOS, and whether the output may end here."""
        allowed = np.unpackbits(np.frombuffer(self.bitmask(), np.uint8), bitorder="little").view(np.bool_)
        allowed[self._banned_ids] = False
        if self.error:
            return np.zeros_like(allowed), False
        forced = self._thinking.forced_token() if self._thinking else None
        if forced is not None and allowed[forced]:  # it is not allowed in the middle of a character
            allowed[:] = False
            allowed[forced] = True
            return allowed, False
        return allowed, self._matcher.is_accepting()

    def bitmask(self) -> bytes:
        """llguidance's own mask. It is computed once for each position."""
        if self._bitmask is None:
            began_at_s = time.perf_counter()
            self._bitmask = self._matcher.compute_bitmask()
            elapsed_s = time.perf_counter() - began_at_s
            self.mask_time_s = (elapsed_s + (self.mask_time_s or elapsed_s)) / 2
        return self._bitmask


class GrammarCompiler:
    """It has two views of the vocabulary, for the two meanings of `Grammar.marker_ids`.

    In llguidance's own view, no text matches a special token, nor an added one such as `<think>`. In the other, every
    token but EOS is its text. A grammar of markers then sees just what the output's parser will see, however the model
    spells a marker.
    """

    def __init__(self, tokenizer_info: TokenizerInfo, max_compiled: int = _MAX_COMPILED) -> None:
        """The constructor holds the GIL for up to seconds. Compiling a grammar releases it."""
        self._eos_token_ids = list(tokenizer_info.eos_token_ids)
        self._tokenizer = LLTokenizer(tokenizer_info.tokenizer_json, tokenizer_info.num_tokens, self._eos_token_ids)
        token_ids = range(self._tokenizer.vocab_size)
        self._token_bytes = [self._tokenizer.decode_bytes([token]) for token in token_ids]
        self._special_ids = np.array([*filter(self._tokenizer.is_special_token, token_ids), *self._eos_token_ids])
        plain_text = TokenizerWrapper(_PlainTextVocabulary(self._tokenizer, self._token_bytes))
        self._text_tokenizer = LLTokenizer(plain_text, eos_token=self._eos_token_ids)
        self._compiled = functools.lru_cache(max_compiled)(self._compile)

    @property
    def eos_texts(self) -> list[str]:
        return list(filter(None, (self._token_bytes[token].decode(errors="replace") for token in self._eos_token_ids)))

    def special_ids_in(self, markers: Iterable[str]) -> tuple[int, ...]:
        """The special tokens, other than EOS, whose text occurs in one of the markers."""
        text = "\0".join(markers).encode()
        candidates = (token for token in self._special_ids.tolist() if token not in self._eos_token_ids)
        return tuple(token for token in candidates if self._token_bytes[token] and self._token_bytes[token] in text)

    def spell(self, marker: str) -> tuple[int, ...]:
        """For each byte offset in the marker, the longest token that continues it from there."""
        data = marker.encode()
        pieces = {each: token for token, each in enumerate(self._token_bytes) if each and each in data}
        longest = (max(filter(data[offset:].startswith, pieces), key=len, default=b"") for offset in range(len(data)))
        return tuple(pieces.get(piece, self._eos_token_ids[0]) for piece in longest)

    def create_matcher(self, grammar: Grammar, output_ids: Sequence[int] = ()) -> GrammarMatcher:
        """This never raises. The matcher of a bad grammar has an `error`, and allows no token."""
        if grammar.marker_ids is None:
            banned_ids = np.array(self._eos_token_ids)
        else:
            banned_ids = np.setdiff1d(self._special_ids, grammar.marker_ids)
        compiled = self._compiled(grammar.lark, grammar.has_schema, grammar.marker_ids is not None)
        thinking = _ThinkingLimit(grammar.thinking_budget, self._token_bytes) if grammar.thinking_budget else None
        matcher = GrammarMatcher(compiled.deep_copy(), banned_ids, thinking)
        matcher.consume(output_ids)
        matcher.bitmask()  # now, outside the step loop, which also shows the scheduler what the masks cost
        return matcher

    def _compile(self, lark: str, has_schema: bool, has_markers: bool) -> LLMatcher:
        limits = LLParserLimits(
            max_items_in_row=_MAX_ITEMS_PER_SCHEMA_ROW if has_schema else _MAX_ITEMS_PER_ROW,
            step_max_items=_MAX_ITEMS_PER_MASK,
            verbose_errors=False,
        )
        return LLMatcher(self._text_tokenizer if has_markers else self._tokenizer, lark, log_level=0, limits=limits)


class _PlainTextVocabulary:
    """The same tokens, of which only EOS is special. It has what llguidance's `TokenizerWrapper` reads."""

    def __init__(self, tokenizer: LLTokenizer, token_bytes: list[bytes]) -> None:
        self._tokenizer, self.tokens = tokenizer, token_bytes
        self.eos_token_id, self.bos_token_id, self.special_token_ids = tokenizer.eos_token, None, tokenizer.eos_tokens

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.tokenize_bytes(text)
