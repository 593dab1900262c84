"""The bytes of each token. With these, decoding is plain concatenation, so it can be done incrementally."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from steadylm.protocol.response import TextSpan
from steadylm.system.errors import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: "PreTrainedTokenizerFast", size: int) -> None:
        """`size` is the model's vocabulary size. Tokens beyond the tokenizer's own have no bytes."""
        backend = tokenizer.backend_tokenizer
        steps = {
            step["type"]: step
            for step in _decoder_steps(backend.decoder and json.loads(backend.decoder.__getstate__()))
        }
        if not steps.keys() & {"ByteLevel", "Metaspace", "Replace"}:
            raise SetupError("The model's tokenizer is neither byte-level nor SentencePiece.")
        self.size = size
        self.drops_first_space = (
            "Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )
        """Whether the tokenizer puts a space before the text, which decoding must remove."""

        added = backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: index for index, token in added.items() if index < size}
        self.special_tokens = {token.content: index for index, token in added.items() if index < size and token.special}
        self._pieces = [b""] * size
        for token, index in backend.get_vocab().items():
            if index < size:
                # only with ByteLevel are added tokens literal text. Gemma's spell spaces as SentencePiece does
                raw = index in added and "ByteLevel" in steps
                self._pieces[index] = token.encode() if raw else _token_bytes(token, steps)
        self.special_ids = frozenset(self.special_tokens.values())
        self._plain_pieces = [b"" if index in self.special_ids else piece for index, piece in enumerate(self._pieces)]

    def token_bytes(self, token_id: int, skip_special_tokens: bool = False) -> bytes:
        return (self._plain_pieces if skip_special_tokens else self._pieces)[token_id]

    def join_bytes(self, token_ids: Iterable[int], skip_special_tokens: bool) -> bytes:
        return b"".join(map((self._plain_pieces if skip_special_tokens else self._pieces).__getitem__, token_ids))

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool) -> str:
        """Decode tokens that begin a text."""
        text = self.join_bytes(token_ids, skip_special_tokens).decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text

    def decode_span(self, span: TextSpan) -> str:
        data = self.join_bytes(span.token_ids, span.skip_special_tokens)
        return data[span.start : span.end].decode(errors="replace")


def _decoder_steps(decoder: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if decoder:
        yield decoder
        for step in decoder.get("decoders", ()):
            yield from _decoder_steps(step)


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's byte encoding: a printable byte stands for itself, and the others are numbered from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


def _token_bytes(token: str, steps: dict[str, Any]) -> bytes:
    if "ByteLevel" in steps:
        return bytes(_ALPHABET[char] for char in token) if all(char in _ALPHABET for char in token) else token.encode()
    if "ByteFallback" in steps and (match := _BYTE_TOKEN.fullmatch(token)):
        return bytes.fromhex(match[1])
    return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
