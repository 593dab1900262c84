"""What changes a request's logits before a draw: logit bias, penalties, and masks of allowed tokens."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.core.request import SequenceRequest
from steadylm.kernels.interface import Adjustments, Kernels
from steadylm.runner.device import Device
from steadylm.runner.masks import NEVER, Mask
from steadylm.runner.rows import Rows
from steadylm.runner.step_layout import HostLayout, Ints
from steadylm.runner.transfers import CachedUpload, upload_together
from steadylm.scheduling.plan import Admission

_ONE_OUTPUT = 2
"""What one occurrence in the output adds to `Adjustments.counts`."""


class LogitAdjuster:
    """The tables are on the device, by batch row. An entry is one row of a step's logits."""

    def __init__(self, kernels: Kernels, device: Device, rows: Rows, vocab_size: int) -> None:
        self._kernels, self._device, self._rows, self._vocab_size = kernels, device, rows, vocab_size
        count = rows.spare_row
        self._tables = Adjustments(
            bias=kernels.allocate((count, vocab_size), torch.float32),
            counts=kernels.allocate((count, vocab_size), torch.int32),
            penalties=kernels.allocate((count, 3), torch.float32),
            masks=kernels.allocate((count, -(-vocab_size // 8)), torch.uint8),
        )
        self._adjusts, self._follows_tokens = np.zeros(count, bool), np.zeros(count, bool)
        self._remask_at = np.full(count, NEVER)
        """The length at which a row's mask on the device may be out of date."""
        self._masks: dict[int, Mask] = {}  # by row, for those that adjust
        self._adjusted = CachedUpload(device)

    def admit(self, admissions: tuple[Admission, ...]) -> None:
        adjusting = []
        for admission in admissions:
            row = admission.row
            self._masks.pop(row, None)
            self._adjusts[row], self._follows_tokens[row], self._remask_at[row] = False, False, NEVER
            if _adjusts(admission.request):
                adjusting.append(admission)
                self._masks[row] = mask = Mask(admission, self._vocab_size)
                self._adjusts[row], self._follows_tokens[row], self._remask_at[row] = True, mask.follows_tokens, 0
        if adjusting:
            self._reset_tables(adjusting)

    def adjust(self, logits: Tensor, rows: Ints, lengths: Ints, depths: Ints | None) -> None:
        """In place. An entry's depth is how many draft tokens precede it, which its penalties have to count too."""
        adjusts = self._adjusts[rows]
        if not adjusts.any():
            return
        if depths is None:
            depths = np.zeros_like(rows)
        first, later = np.flatnonzero(adjusts & (depths == 0)), np.flatnonzero(adjusts & (depths > 0))
        self._update_masks(rows[first], lengths[first])
        entries, entry_rows, _, _ = self._upload_entries(first, rows[first])
        self._kernels.adjust(logits, entries, entry_rows, self._tables)
        if len(later):
            self._adjust_after_drafts(logits, later, rows[later], lengths[later], depths[later])

    def count_drawn(self, rows: Ints, token_ids: Tensor) -> None:
        """Count the tokens that the first `len(rows)` entries have drawn."""
        if len(adjusted := np.flatnonzero(self._adjusts[rows])):
            entries, _, row_starts, increments = self._upload_entries(adjusted, rows[adjusted])
            self._tables.counts.view(-1).index_add_(0, row_starts + token_ids[entries], increments)

    def count_accepted(self, rows: Ints, token_ids: Ints) -> None:
        """Count tokens that were drawn after draft tokens, now that the host knows which of those stand."""
        if (adjusts := self._adjusts[rows]).any():
            indices = rows[adjusts] * self._vocab_size + token_ids[adjusts].clip(min=0)
            self._tables.counts.view(-1).index_add_(0, *upload_together(self._device, indices, _increments(indices)))

    def masks_that_follow_tokens(self, rows: Ints) -> list[tuple[int, Mask]]:
        """By entry. Each has to be told of its entry's token."""
        return [(entry, self._masks[rows[entry]]) for entry in np.flatnonzero(self._follows_tokens[rows]).tolist()]

    def _upload_entries(self, entries: Ints, rows: Ints) -> list[Tensor]:
        return self._adjusted.of(entries, rows, rows * self._vocab_size, _increments(rows))

    def _reset_tables(self, admissions: list[Admission]) -> None:
        bias_indices, bias_values, prompt_indices, output_indices, strengths = [], [], [], [], []
        for admission in admissions:
            sampling, row_start = admission.request.sampling, admission.row * self._vocab_size
            prompt, output = np.split(
                admission.tokens.astype(np.int64) + row_start, [len(admission.request.prompt_ids)]
            )
            prompt_indices.append(prompt)
            output_indices.append(output)
            bias_indices.append(np.array(sampling.logit_bias_ids, np.int64) + row_start)
            bias_values.append(np.array(sampling.logit_bias_values, np.float32))
            strengths.append((sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty))
        outputs = np.concatenate(output_indices)
        rows, penalties, biased, biases, in_prompt, in_output, increments = upload_together(
            self._device,
            np.array([admission.row for admission in admissions]),
            np.array(strengths, np.float32),
            np.concatenate(bias_indices),
            np.concatenate(bias_values),
            np.concatenate(prompt_indices),
            outputs,
            _increments(outputs),
        )
        tables = self._tables
        tables.penalties.index_copy_(0, rows, penalties.view(-1, 3))
        tables.bias.index_fill_(0, rows, 0)
        if len(biased):
            tables.bias.view(-1).index_copy_(0, biased, biases)
        tables.counts.index_fill_(0, rows, 0).view(-1).index_fill_(0, in_prompt, 1)
        if len(in_output):
            tables.counts.view(-1).index_add_(0, in_output, increments)

    def _update_masks(self, rows: Ints, lengths: Ints) -> None:
        if (stale := lengths >= self._remask_at[rows]).any():
            rows, lengths = rows[stale], lengths[stale]
            masks = [(self._masks[row], length) for row, length in zip(rows.tolist(), lengths.tolist(), strict=True)]
            bits = np.stack([mask.bits(length) for mask, length in masks])
            device_rows, device_bits = upload_together(self._device, rows, bits)
            self._tables.masks.index_copy_(0, device_rows, device_bits.view(bits.shape))
            self._remask_at[rows] = [mask.holds_until(length) for mask, length in masks]

    def _adjust_after_drafts(self, logits: Tensor, entries: Ints, rows: Ints, lengths: Ints, depths: Ints) -> None:
        """Each entry gets a copy of its row's tables, in which the draft tokens before it are counted."""
        assert (lengths < self._remask_at[rows]).all(), "a mask changes within a draft"
        copies = np.arange(len(entries))
        drafts = HostLayout.of(rows, depths, lengths - depths)
        device_entries, device_rows, device_copies, draft_rows, positions, copy_starts, increments = upload_together(
            self._device,
            *(entries, rows, copies, drafts.token_rows, drafts.offsets),
            copies.repeat(depths) * self._vocab_size,
            _increments(drafts.offsets),
        )
        tables = Adjustments(*(table[device_rows] for table in self._tables))
        tables.counts.view(-1).index_add_(0, copy_starts + self._rows.tokens[draft_rows, positions], increments)
        self._kernels.adjust(logits, device_entries, device_copies, tables)


def _increments(like: Ints) -> NDArray[np.int32]:
    return np.full(len(like), _ONE_OUTPUT, np.int32)


def _adjusts(request: SequenceRequest) -> bool:
    s = request.sampling
    penalised = s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty
    return bool(
        penalised or s.logit_bias_ids or request.bad_words or request.grammar or (s.min_tokens and s.stop_token_ids)
    )
