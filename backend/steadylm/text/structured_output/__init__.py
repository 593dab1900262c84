"""Structured output. `llm` validates a client's schema, regex or grammar, and the engine masks each token with it.

- `validator.py` and `output_checker.py` run in `llm`. They import no llguidance, and work through sandboxes.
- `grammar.py` builds a grammar. `json_schema/`, `guides.py` and `structural_tag.py` translate each type of guide.
- `turn_grammar.py` puts reasoning, calls and an answer together, with `call_grammar.py` and `argument_grammar.py`.
- `matcher.py` computes a grammar's masks in the engine.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokenizerInfo:
    """What llguidance, and a beam search with stop strings, need to know about the model's tokens."""

    tokenizer_json: str
    num_tokens: int
    """The tokenizer's vocabulary size or the model's, whichever is larger."""
    eos_token_ids: tuple[int, ...]
    token_bytes: tuple[bytes, ...] = ()
