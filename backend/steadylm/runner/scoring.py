"""Log-probabilities of given tokens, and of the likeliest ones. They are the model's own, whatever the sampling."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from steadylm.core.results import Alternative, Score
from steadylm.kernels.interface import Kernels
from steadylm.runner.device import Device

ROWS_AT_ONCE = 64
"""A row of logits is as long as the vocabulary, so a whole prompt's would take gigabytes."""


class Scoring:
    """Scores on their way from the device. Each of `pieces` is some rows' logits and their tokens."""

    def __init__(self, kernels: Kernels, device: Device, pieces: Iterable[tuple[Tensor, Tensor]], num_top: int) -> None:
        self._downloads = []
        for logits, token_ids in pieces:
            columns = torch.cat([token_ids[:, None], _likeliest(logits, num_top)], 1) if num_top else token_ids[:, None]
            self._downloads.append((device.download(columns), device.download(kernels.log_probs(logits, columns))))

    def wait(self) -> Iterator[Score]:
        for columns, log_probs in self._downloads:
            for ids, values in zip(columns.wait(), log_probs.wait(), strict=True):
                yield Score(ids[0], values[0], tuple(map(Alternative, ids[1:], values[1:])) if len(ids) > 1 else ())


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """The lower id wins a tie. torch breaks ties by the batch's shape, so the id is made part of the key."""
    bits = logits.view(torch.int32)
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # these sort as their floats do
    keys = (ordered.long() << 32).sub_(torch.arange(logits.shape[1], device=logits.device))
    return keys.topk(count).indices
