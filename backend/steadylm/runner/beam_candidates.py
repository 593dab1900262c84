"""Finds the best next tokens of the beams in a step.

As in transformers, a beam's logits become logprobs first, and bias, penalties and masks then apply to those. So a
banned token's probability is not shared among the others.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from steadylm.kernels.interface import Kernels
from steadylm.protocol.beam_search import BeamCandidate
from steadylm.runner.device import Device, Download
from steadylm.scheduler.output import IntArray

_CHUNK_ROWS = 32  # top-k needs several times the memory of its rows


class PendingBeamCandidates:
    """Create it before the logits are adjusted, and call `select` afterwards."""

    def __init__(self, kernels: Kernels, device: Device, logits: Tensor, rows: IntArray, counts: IntArray) -> None:
        """Turns those `rows` of `logits` into logprobs, in place. `counts` has each row's number of candidates."""
        self._device, self._logits, self._rows, self._counts = device, logits, rows.tolist(), counts.tolist()
        self._chunks: list[tuple[Tensor, Tensor]] = []  # each is the indices of some rows, and their logprobs
        self._downloads: list[tuple[Download, Download, Download]] = []
        for chunk_rows in device.upload(rows).split(_CHUNK_ROWS):
            values = logits[chunk_rows]
            largest, likeliest = values.max(dim=1, keepdim=True)
            # The kernel does the one sum, because torch's log_softmax may order it by the batch's shape.
            likeliest_logprob = kernels.logprobs(values, likeliest)
            logits[chunk_rows] = values.sub_(largest).add_(likeliest_logprob)
            self._chunks.append((chunk_rows, values))

    def select(self, top_token_ids: Callable[[Tensor, int], Tensor]) -> None:
        count, download = min(max(self._counts), self._logits.shape[1]), self._device.download
        for chunk_rows, logprobs in self._chunks:
            scores = self._logits[chunk_rows]
            ids = top_token_ids(scores, count)
            self._downloads.append(
                (download(ids), download(torch.gather(logprobs, 1, ids)), download(torch.gather(scores, 1, ids)))
            )
        self._chunks = []
        del self._logits

    def wait(self) -> dict[int, tuple[BeamCandidate, ...]]:
        columns = (row for chunk in self._downloads for row in zip(*(each.wait() for each in chunk), strict=True))
        return {
            row: tuple(map(BeamCandidate, ids[:count], logprobs, scores))
            for row, count, (ids, logprobs, scores) in zip(self._rows, self._counts, columns, strict=True)
        }
