"""What a grammar needs to know of the model."""

from dataclasses import dataclass

from steadylm.core.wire import Codec


@dataclass(frozen=True)
class Lexicon:
    tokenizer_json: str
    num_tokens: int
    """The tokenizer's or the model's, whichever is more."""
    end_tokens: tuple[int, ...]


CODEC = Codec(Lexicon)
