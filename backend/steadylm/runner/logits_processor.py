"""Changes a request's logits before sampling: logit bias, penalties, and a mask of allowed tokens.

The masks come from structured output grammars, `allowed_token_ids`, bad words and `min_tokens`. They are computed on
the host.
"""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.kernels.interface import Kernels, LogitsAdjustments
from steadylm.protocol.request import SequenceRequest
from steadylm.runner.device import CachedUpload, Device, upload_together
from steadylm.runner.input_batch import HostLayout, InputBatch
from steadylm.scheduler.output import Admission, IntArray

NEVER = 2**62


class TokenMask:
    """The tokens that one sequence may sample next. A stateful mask depends on the tokens so far."""

    def __init__(self, admission: Admission, vocab_size: int) -> None:
        request = admission.request
        self._matcher, self._vocab_size = admission.matcher, vocab_size
        self._prompt_length, self._stop_token_ids = len(request.prompt_ids), list(request.sampling.stop_token_ids)
        self._min_length = self._prompt_length + request.sampling.min_tokens
        self._listed: NDArray[np.bool_] | None = None  # `allowed_token_ids`
        if request.sampling.allowed_token_ids:
            self._listed = np.zeros(vocab_size, np.bool_)
            self._listed[np.array(request.sampling.allowed_token_ids)] = True
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in request.bad_words:
            self._banned_after[word[:-1]].append(word[-1])
        self._prefix_lengths = {len(prefix) for prefix in self._banned_after}
        self.is_stateful = self._matcher is not None or any(len(word) > 1 for word in request.bad_words)
        self.history: list[int] = admission.settled_tokens.tolist() if self.is_stateful else []
        """The sequence's tokens, kept only by a stateful mask. The sampler appends each new token."""

    def valid_until(self, length: int) -> int:
        """The sequence length at which the mask computed for `length` may be out of date."""
        if self.is_stateful:
            return length + 1
        return self._min_length if length < self._min_length else NEVER

    def bits(self, length: int) -> NDArray[np.uint8]:
        history, ends = self.history, self._stop_token_ids
        assert len(history) == length or not self.is_stateful, "the last token has not arrived"
        if self._matcher is None:
            allowed, accepting = np.ones(self._vocab_size, np.bool_), True
        else:
            self._matcher.consume(history[self._prompt_length + self._matcher.num_consumed :])
            allowed, accepting = self._matcher.allowed_tokens()
            allowed = allowed[: self._vocab_size]
        allowed[ends] = accepting and length >= self._min_length
        if self._listed is not None:
            allowed &= self._listed
        if self._matcher is not None and accepting and not allowed.any():
            allowed[ends] = True  # a grammar that is complete overrules min_tokens and allowed_token_ids
        for count in self._prefix_lengths:
            allowed[self._banned_after.get(tuple(history[len(history) - count :]), [])] = False
        return np.packbits(allowed, bitorder="little")


_OUTPUT_INCREMENT = 2
"""What one occurrence in the output adds to `LogitsAdjustments.counts`."""


class LogitsProcessor:
    """Keeps its tables on the device, indexed by batch slot."""

    def __init__(self, kernels: Kernels, device: Device, input_batch: InputBatch, vocab_size: int) -> None:
        self._kernels, self._device, self._input_batch, self._vocab_size = kernels, device, input_batch, vocab_size
        count = input_batch.padding_slot
        self._tables = LogitsAdjustments(
            bias=kernels.allocate((count, vocab_size), torch.float32),
            counts=kernels.allocate((count, vocab_size), torch.int32),
            penalties=kernels.allocate((count, 3), torch.float32),
            masks=kernels.allocate((count, -(-vocab_size // 8)), torch.uint8),
        )
        self._adjusts, self._is_stateful = np.zeros(count, bool), np.zeros(count, bool)
        self._mask_valid_until = np.full(count, NEVER)
        """The length at which each slot's mask on the device may be out of date."""
        self._masks: dict[int, TokenMask] = {}  # by batch slot, for the sequences that need any adjustment
        self._adjusted = CachedUpload(device)

    def admit(self, admissions: tuple[Admission, ...]) -> None:
        adjusting = []
        for admission in admissions:
            batch_slot = admission.batch_slot
            self._masks.pop(batch_slot, None)
            self._adjusts[batch_slot] = _adjusts(admission.request)
            self._is_stateful[batch_slot], self._mask_valid_until[batch_slot] = False, NEVER
            if self._adjusts[batch_slot]:
                adjusting.append(admission)
                self._masks[batch_slot] = mask = TokenMask(admission, self._vocab_size)
                self._is_stateful[batch_slot], self._mask_valid_until[batch_slot] = mask.is_stateful, 0
        if adjusting:
            self._reset_tables(adjusting)

    def adjust(self, logits: Tensor, batch_slots: IntArray, lengths: IntArray, depths: IntArray | None) -> None:
        """Changes `logits` in place. `depths` is as in `Sampler.sample`; penalties count those draft tokens too."""
        adjusts = self._adjusts[batch_slots]
        if not adjusts.any():
            return
        if depths is None:
            depths = np.zeros_like(batch_slots)
        first, later = np.flatnonzero(adjusts & (depths == 0)), np.flatnonzero(adjusts & (depths > 0))
        self._update_masks(batch_slots[first], lengths[first])
        logit_rows, row_slots, _, _ = self._upload_rows(first, batch_slots[first])
        self._kernels.adjust_logits(logits, logit_rows, row_slots, self._tables)
        if len(later):
            self._adjust_after_drafts(logits, later, batch_slots[later], lengths[later], depths[later])

    def adjust_claimed(self, logits: Tensor, batch_slot: int, position: int, claimed_ids: list[int]) -> None:
        """Adjusts the rows of a replay's consecutive positions. After each, it takes the claimed token as sampled."""
        if not self._adjusts[batch_slot]:
            return
        batch_slots, mask = np.array([batch_slot]), self._masks[batch_slot]
        for row, token in enumerate(claimed_ids):
            self._update_masks(batch_slots, np.array([position + row]))
            logit_rows, row_slots, row_starts, increments = self._upload_rows(np.array([row]), batch_slots)
            self._kernels.adjust_logits(logits, logit_rows, row_slots, self._tables)
            self._tables.counts.view(-1).index_add_(0, row_starts + token, increments)
            if mask.is_stateful:
                mask.history.append(token)

    def count_sampled(self, batch_slots: IntArray, token_ids: Tensor) -> None:
        """Adds the first `len(batch_slots)` sampled tokens to the penalty counts."""
        if len(adjusted := np.flatnonzero(self._adjusts[batch_slots])):
            logit_rows, _, row_starts, increments = self._upload_rows(adjusted, batch_slots[adjusted])
            self._tables.counts.view(-1).index_add_(0, row_starts + token_ids[logit_rows], increments)

    def count_accepted(self, batch_slots: IntArray, token_ids: IntArray) -> None:
        """Adds the tokens that follow accepted draft tokens to the penalty counts."""
        if (adjusts := self._adjusts[batch_slots]).any():
            indices = batch_slots[adjusts] * self._vocab_size + token_ids[adjusts].clip(min=0)
            self._tables.counts.view(-1).index_add_(0, *upload_together(self._device, indices, _increments(indices)))

    def stateful_masks(self, batch_slots: IntArray) -> list[tuple[int, TokenMask]]:
        """Returns (row of the logits, mask) pairs. The caller must append each sampled token to its mask's history."""
        return [(row, self._masks[batch_slots[row]]) for row in np.flatnonzero(self._is_stateful[batch_slots]).tolist()]

    def _upload_rows(self, logit_rows: IntArray, batch_slots: IntArray) -> list[Tensor]:
        return self._adjusted.of(logit_rows, batch_slots, batch_slots * self._vocab_size, _increments(batch_slots))

    def _reset_tables(self, admissions: list[Admission]) -> None:
        bias_indices, bias_values, prompt_indices, output_indices, host_penalties = [], [], [], [], []
        for admission in admissions:
            sampling, row_start = admission.request.sampling, admission.batch_slot * self._vocab_size
            prompt, output = np.split(
                admission.settled_tokens.astype(np.int64) + row_start, [len(admission.request.prompt_ids)]
            )
            prompt_indices.append(prompt)
            output_indices.append(output)
            bias_indices.append(np.array(sampling.logit_bias_ids, np.int64) + row_start)
            bias_values.append(np.array(sampling.logit_bias_values, np.float32))
            host_penalties.append((sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty))
        outputs = np.concatenate(output_indices)
        batch_slots, penalties, biased, biases, in_prompt, in_output, increments = upload_together(
            self._device,
            np.array([admission.batch_slot for admission in admissions]),
            np.array(host_penalties, np.float32),
            np.concatenate(bias_indices),
            np.concatenate(bias_values),
            np.concatenate(prompt_indices),
            outputs,
            _increments(outputs),
        )
        tables = self._tables
        tables.penalties.index_copy_(0, batch_slots, penalties.view(-1, 3))
        tables.bias.index_fill_(0, batch_slots, 0)
        if len(biased):
            tables.bias.view(-1).index_copy_(0, biased, biases)
        tables.counts.index_fill_(0, batch_slots, 0).view(-1).index_fill_(0, in_prompt, 1)
        if len(in_output):
            tables.counts.view(-1).index_add_(0, in_output, increments)

    def _update_masks(self, batch_slots: IntArray, lengths: IntArray) -> None:
        if (stale := lengths >= self._mask_valid_until[batch_slots]).any():
            batch_slots, lengths = batch_slots[stale], lengths[stale]
            masks = [
                (self._masks[batch_slot], length)
                for batch_slot, length in zip(batch_slots.tolist(), lengths.tolist(), strict=True)
            ]
            bits = np.stack([mask.bits(length) for mask, length in masks])
            device_slots, device_bits = upload_together(self._device, batch_slots, bits)
            self._tables.masks.index_copy_(0, device_slots, device_bits.view(bits.shape))
            self._mask_valid_until[batch_slots] = [mask.valid_until(length) for mask, length in masks]

    def _adjust_after_drafts(
        self, logits: Tensor, logit_rows: IntArray, batch_slots: IntArray, lengths: IntArray, depths: IntArray
    ) -> None:
        """Gives each row a copy of its slot's tables, in which the draft tokens before it are counted."""
        assert (lengths < self._mask_valid_until[batch_slots]).all(), "a mask changes within a draft"
        copies = np.arange(len(logit_rows))
        drafts = HostLayout.of(batch_slots, depths, lengths - depths)
        device_rows, device_slots, device_copies, draft_slots, positions, copy_starts, increments = upload_together(
            self._device,
            *(logit_rows, batch_slots, copies, drafts.token_batch_slots, drafts.offsets),
            copies.repeat(depths) * self._vocab_size,
            _increments(drafts.offsets),
        )
        tables = LogitsAdjustments(*(table[device_slots] for table in self._tables))
        tables.counts.view(-1).index_add_(0, copy_starts + self._input_batch.tokens[draft_slots, positions], increments)
        self._kernels.adjust_logits(logits, device_rows, device_copies, tables)


def _increments(like: IntArray) -> NDArray[np.int32]:
    return np.full(len(like), _OUTPUT_INCREMENT, np.int32)


def _adjusts(request: SequenceRequest) -> bool:
    s = request.sampling
    penalized = s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty
    masked = request.grammar or s.allowed_token_ids or request.bad_words or (s.min_tokens and s.stop_token_ids)
    return bool(penalized or s.logit_bias_ids or masked)
