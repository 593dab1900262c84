"""Structured output. `llm` validates a client's schema, regex or grammar, and the engine masks each token with it.

`grammar.py` builds a grammar, `matcher.py` computes its masks, and `output_check.py` validates what a grammar cannot
enforce. `validator.py` runs the first and the last in a sandbox. It does not import llguidance, so the rest of the
server loads without it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokenizerInfo:
    """What llguidance needs to know about the model's tokens."""

    tokenizer_json: str
    num_tokens: int
    """The tokenizer's vocabulary size or the model's, whichever is larger."""
    eos_token_ids: tuple[int, ...]
