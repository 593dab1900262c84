"""`PoolingParams`: what one input of an embedding model or a reranker asks of the engine.

A pooling sequence generates nothing. Its only output is a `TokenOutput` with `pooled` set and the finish reason `stop`.
If the result is not finite, the reason is `error`. Its prompt may have all of `Capacity.max_seq_len` tokens.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PoolingParams:
    """The frontend has validated these, and has taken their defaults from the model's `PoolingConfig`."""

    dimensions: int | None = None
    """Keep only this many leading features. They are cut before they are normalized."""
    normalize: bool = False
    """Scale the result to a length of 1."""
    sigmoid: bool = False
    """Return the sigmoid of each score instead of the logit."""
    second_segment_start: int | None = None
    """For a pair of texts, the position of the first token whose token type is 1. Only BERT reads token types."""
    num_skipped_tokens: int = 0
    """Leading tokens that are attended to but not pooled, for a model without `PoolingConfig.include_prompt`."""
