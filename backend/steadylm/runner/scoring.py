"""Log-probabilities of given tokens, and of the likeliest ones. They are the model's own, whatever the sampling."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from steadylm.core.results import Alternative, Score
from steadylm.kernels.interface import Kernels

_ROWS_AT_ONCE = 64
"""A row of logits is as long as the vocabulary, so a whole prompt's would take gigabytes."""


def score(kernels: Kernels, logits: Tensor, token_ids: Tensor, num_top: int) -> list[Score]:
    """The order of ties depends on `num_top`, so call this with each request's own."""
    columns = torch.cat([token_ids[:, None], logits.topk(num_top).indices], dim=1)
    rows = zip(columns.tolist(), kernels.log_probs(logits, columns).tolist(), strict=True)
    return [Score(ids[0], values[0], tuple(map(Alternative, ids[1:], values[1:]))) for ids, values in rows]


def score_prompt(
    kernels: Kernels, head: Callable[[Tensor], Tensor], hidden: Tensor, next_ids: Tensor, num_top: int
) -> Iterator[Score]:
    """`hidden` is the model's last state at each position, and `next_ids` the token that follows there."""
    for states, token_ids in zip(hidden.split(_ROWS_AT_ONCE), next_ids.split(_ROWS_AT_ONCE), strict=True):
        yield from score(kernels, head(states), token_ids, num_top)
