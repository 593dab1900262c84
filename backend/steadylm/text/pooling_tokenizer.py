"""Tokenizes the texts and pairs of a pooling model, with the same ids as sentence-transformers.

The texts are tokenized bare, and the special tokens are put around them afterwards. So each request can have its own
truncation, which the tokenizers library keeps as shared state, and a query is tokenized once for all of its documents.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenizers import Tokenizer, normalizers

from steadylm.system.errors import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class SpecialTokens:
    """What a tokenizer puts around its texts. For BERT's pairs, that is `[CLS]` first `[SEP]` second `[SEP]`."""

    prefix: TokenIds = ()
    separator: TokenIds = ()
    suffix: TokenIds = ()
    second_segment_offset: int | None = None
    """How many tokens of the separator still have token type 0. None if the model is given no token types."""

    def __len__(self) -> int:
        return len(self.prefix) + len(self.separator) + len(self.suffix)

    def around(self, first: TokenIds, second: TokenIds = ()) -> TokenIds:
        return self.prefix + first + self.separator + second + self.suffix

    def second_segment_start(self, first: TokenIds) -> int | None:
        """The position of a pair's first token of type 1."""
        if self.second_segment_offset is None:
            return None
        return len(self.prefix) + len(first) + self.second_segment_offset

    def found_in(self, token_ids: TokenIds) -> tuple["SpecialTokens", TokenIds]:
        """Split ids that a client has tokenized into the special tokens that they have, and the text between those."""
        prefix = self.prefix if token_ids[: len(self.prefix)] == self.prefix else ()
        text = token_ids[len(prefix) :]
        suffix = self.suffix if text[len(text) - len(self.suffix) :] == self.suffix else ()
        return SpecialTokens(prefix, (), suffix), text[: len(text) - len(suffix)]


NO_SPECIAL_TOKENS = SpecialTokens()


class PoolingTokenizer:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", do_lower_case: bool, is_for_pairs: bool) -> None:
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        if do_lower_case:  # as a normalizer, so that special tokens in a text keep their case
            own = [self._backend.normalizer] if self._backend.normalizer else []
            self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._special_ids = frozenset(tokenizer.all_special_ids)
        self.truncation_side: str = tokenizer.truncation_side
        self.special_tokens = _probe_special_tokens(
            self._backend, is_for_pairs, has_token_types="token_type_ids" in tokenizer.model_input_names
        )

    def encode(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[TokenIds]:
        """This releases the GIL."""
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens)
        return [tuple(encoding.ids) for encoding in encodings]

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def prompt_length(self, prompt: str) -> int:
        """The tokens that pooling skips if it leaves the prompt out. Leading special tokens count as the prompt's."""
        (token_ids,) = self.encode([prompt], add_special_tokens=True)
        if not prompt or not token_ids:
            return 0
        return len(token_ids) - 1 if token_ids[-1] in self._special_ids else len(token_ids)


def cut(token_ids: TokenIds, length: int, side: str) -> TokenIds:
    """Remove tokens from the `left` or the `right`, until at most `length` are left."""
    return token_ids[:length] if side == "right" else token_ids[max(len(token_ids) - length, 0) :]


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that two texts keep, as with transformers' truncation strategy of this name.

    Only the longer text is cut while it stays the longer. Otherwise each gets half, and the longer the odd token.
    """
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _probe_special_tokens(backend: Tokenizer, is_pair: bool, has_token_types: bool) -> SpecialTokens:
    encoding = backend.encode("a", "a" if is_pair else None)
    ids = tuple(encoding.ids)
    # Some post-processors lose track of which text a token came from, but all of them mark the tokens that they add.
    text_positions = [position for position, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    length = len(backend.encode("a", add_special_tokens=False))
    if not length or len(text_positions) != length * (2 if is_pair else 1):
        raise SetupError("The model's tokenizer does not put a fixed set of special tokens around its texts.")
    prefix, suffix = ids[: text_positions[0]], ids[text_positions[-1] + 1 :]
    if not is_pair:
        return SpecialTokens(prefix, (), suffix)
    first_end, second_start = text_positions[length - 1] + 1, text_positions[length]
    types: list[int] = encoding.type_ids
    if not has_token_types or not any(types):
        return SpecialTokens(prefix, ids[first_end:second_start], suffix)
    boundary = types.count(0)
    if set(types[boundary:]) != {1} or not first_end <= boundary <= second_start:
        raise SetupError(f"The model's tokenizer gives a pair the token types {types}; only 0 and then 1 are served.")
    return SpecialTokens(prefix, ids[first_end:second_start], suffix, boundary - first_end)
