"""From logits to tokens. A draw depends on the request, the tokens before it and nothing else."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from steadylm.kernels.interface import Draws, Kernels
from steadylm.models.ranks import ALONE, Ranks
from steadylm.runner.device import Device
from steadylm.runner.logit_adjuster import LogitAdjuster
from steadylm.runner.rows import Rows
from steadylm.runner.scoring import ROWS_AT_ONCE, Scoring
from steadylm.runner.step_layout import Ints
from steadylm.runner.transfers import CachedUpload
from steadylm.scheduling.plan import Admission, StepResult

_UNSCORED = -1


class Sampler:
    """An entry is one row of logits. Entries' parameters are uploaded together, and only when the batch has changed."""

    def __init__(self, kernels: Kernels, device: Device, rows: Rows, vocab_size: int, ranks: Ranks = ALONE) -> None:
        """All `ranks` take the tokens of the first, which alone knows the requests' parameters."""
        self._kernels, self._device, self._rows, self._vocab_size = kernels, device, rows, vocab_size
        self._ranks = ranks
        self.adjuster = LogitAdjuster(kernels, device, rows, vocab_size)
        self._floats = np.zeros((3, rows.spare_row), np.float32)  # temperature, top_p and min_p, by batch row
        self._ints = np.zeros((3, rows.spare_row), np.uint64)  # top_k, seed and the sample's index
        self._num_top = np.full(rows.spare_row, _UNSCORED)
        self._parameters, self._scored = CachedUpload(device), CachedUpload(device)

    def admit(self, admissions: tuple[Admission, ...]) -> None:
        for admission in admissions:
            row, sampling = admission.row, admission.request.sampling
            self._floats[:, row] = sampling.temperature, sampling.top_p, sampling.min_p
            self._ints[:, row] = np.array((max(sampling.top_k, 0), sampling.seed, admission.request.sample), np.uint64)
            is_scored = sampling.return_log_probs or sampling.return_token_scores
            self._num_top[row] = sampling.num_top_tokens if is_scored else _UNSCORED
        self.adjuster.admit(admissions)

    def sample(self, logits: Tensor, rows: Ints, lengths: Ints, depths: Ints | None = None) -> Callable[[], StepResult]:
        """Draw a token for each entry, and write it into its batch row. Returns the wait for the result.

        The result of the step before must have been waited for. Logprobs are of the logits before bias, penalties and
        temperature, and 0 where they were not asked for.

        A step that verifies drafts gives `depths`: how many tokens before each entry are drafts that the host has yet
        to check. Entries of depth 0 come first.
        """
        scored = np.flatnonzero(self._num_top[rows] != _UNSCORED)
        num_top = self._num_top[rows[scored]]
        raw_logits = logits[self._scored.of(scored)[0]] if len(scored) else None
        self.adjuster.adjust(logits, rows, lengths, depths)

        # Outside verification the device has the lengths already, so that steady decoding uploads nothing.
        tokens, written = self._draw(logits, rows, None if depths is None else lengths)
        certain = rows if depths is None else rows[depths == 0]
        self.adjuster.count_drawn(certain, written)
        download, masks = self._device.download(tokens), self.adjuster.masks_that_follow_tokens(certain)

        scoring = None
        if raw_logits is not None:
            most_top, scored_tokens = int(num_top.max()), written[self._scored.of(scored)[0]]
            size = ROWS_AT_ONCE if most_top else len(scored)  # only the search for the likeliest takes more memory
            pieces = zip(raw_logits.split(size), scored_tokens.split(size), strict=True)
            scoring = Scoring(self._kernels, self._device, pieces, most_top)

        def wait() -> StepResult:
            token_ids, log_probs, tops = download.wait(), [0.0] * len(rows), {}
            for entry, mask in masks:
                mask.history.append(max(token_ids[entry], 0))
            if scoring:
                for entry, count, score in zip(scored.tolist(), num_top.tolist(), scoring.wait(), strict=True):
                    log_probs[entry], tops[entry] = score.log_prob, score.top[:count]
            return StepResult(token_ids, log_probs, tops)

        return wait

    def guess(self, logits: Tensor, rows: Ints, positions: Ints) -> None:
        """Put draft tokens there. They get the random numbers that the real draws will, so that like logits agree."""
        self._draw(logits[:, : self._vocab_size].contiguous(), rows, positions)  # a draft model's padding may be longer

    def _draw(self, logits: Tensor, host_rows: Ints, host_positions: Ints | None) -> tuple[Tensor, Tensor]:
        """The tokens as drawn, and as written to the rows. Without positions, each goes at its row's end."""
        floats, ints = self._floats[:, host_rows], self._ints[:, host_rows].view(np.int64)
        given = host_rows[:0] if host_positions is None else host_positions
        rows, positions, temperature, top_p, min_p, top_k, seeds, samples = self._parameters.of(
            host_rows, given, *floats, *ints
        )
        if host_positions is None:
            positions = self._rows.lengths[rows]
        uniform = (
            self._kernels.uniforms(seeds, samples, positions) if floats[0].any() else temperature
        )  # all zeros then
        tokens = self._ranks.from_first(self._kernels.sample(logits, Draws(temperature, top_k, top_p, min_p, uniform)))
        written = tokens.clamp(min=0)  # a row that has failed may be in the next step already
        self._rows.tokens.index_put_((rows, positions), written.int())
        return tokens, written
