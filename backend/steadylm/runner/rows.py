"""Each batch row's tokens, length and block tables, on the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.kernels.interface import Batch, Inputs, Kernels
from steadylm.runner.device import Device
from steadylm.runner.step_layout import DeviceLayout, HostLayout, Ints
from steadylm.runner.transfers import upload_together
from steadylm.scheduling.capacity import Capacity
from steadylm.scheduling.plan import StepPlan


class Rows:
    """A row's state is never cleared: the next admission overwrites it, so there is nothing to forget to release.

    One more row than the scheduler knows of pads batches. It stays at position 0 of one more block than that knows of.
    """

    def __init__(self, kernels: Kernels, device: Device, capacity: Capacity) -> None:
        self._device, self._block_size = device, capacity.block_size
        self.spare_row, count = capacity.max_batch_size, capacity.max_batch_size + 1
        self.tokens = kernels.allocate((count, capacity.max_seq_len), torch.int32)
        self.lengths = kernels.allocate((count,), torch.int64)
        """The tokens whose keys and values are stored, once the steps launched so far have run."""
        shape = len(capacity.windows), count, capacity.blocks_for(capacity.max_seq_len)
        self._block_tables = kernels.allocate(shape, torch.int64)
        """An entry that a window has passed still names its block, which by then may be anyone's."""
        self._block_tables[:, self.spare_row].fill_(capacity.num_blocks)
        self._tables = self._block_tables.unbind()
        self._pending_lengths: dict[int, int] = {}

    def set_lengths(self, rows: Ints, lengths: Ints) -> None:
        """Takes effect with the next `update`. A verifying step counts all of its draft tokens until then."""
        self._pending_lengths.update(zip(rows.tolist(), lengths.tolist(), strict=True))

    def update(self, plan: StepPlan) -> None:
        """Write what the plan changes, with one upload and one launch a table, however many rows it concerns."""
        lengths = self._pending_lengths | {admission.row: admission.cached_tokens for admission in plan.admissions}
        self._pending_lengths = {}
        writes = []  # each a table, indices into it as if it were flat, and values
        if lengths:
            writes.append((self.lengths, np.array(list(lengths)), np.array(list(lengths.values()))))
        if len(plan.new_blocks):
            *entries, blocks = plan.new_blocks.T
            writes.append((self._block_tables, np.ravel_multi_index(entries, self._block_tables.shape), blocks))
        if runs := _new_tokens(plan):
            rows, starts, token_ids = zip(*runs, strict=True)
            layout = HostLayout.of(np.array(rows), np.array(list(map(len, token_ids))), np.array(starts))
            indices = layout.token_rows * self.tokens.shape[1] + layout.offsets
            writes.append((self.tokens, indices, np.concatenate(token_ids, dtype=np.int32)))
        if writes:
            uploaded = upload_together(self._device, *(array for _, *arrays in writes for array in arrays))
            for (table, _, _), places, values in zip(writes, uploaded[0::2], uploaded[1::2], strict=True):
                table.view(-1).index_copy_(0, places, values)

    def advance(self, layout: DeviceLayout) -> Inputs:
        """The inputs of a pass whose tokens follow their rows' cached ones. The rows' lengths then include them."""
        positions = self.lengths[layout.token_rows] + layout.offsets
        self.lengths.index_add_(0, layout.rows, layout.query_starts.diff())
        self.lengths[self.spare_row].zero_()
        return self.inputs(layout, positions)

    def inputs(self, layout: DeviceLayout, positions: Tensor) -> Inputs:
        return Inputs(self.tokens[layout.token_rows, positions].long(), self.batches(layout, positions), layout.wanted)

    def batches(self, layout: DeviceLayout, positions: Tensor) -> tuple[Batch, ...]:
        """One for each block table."""
        size = self._block_size
        indices, offsets = positions // size, positions % size
        return tuple(
            Batch(
                positions,
                table[layout.token_rows, indices] * size + offsets,
                layout.query_starts,
                layout.rows,
                table,
                layout.max_length,
                padded=layout.padded,
            )
            for table in self._tables
        )


def _new_tokens(plan: StepPlan) -> list[tuple[int, int, NDArray[np.int32] | tuple[int, ...]]]:
    """Runs of token ids that come from the host, each after its row and its first position."""
    prompts = [(admission.row, 0, admission.tokens) for admission in plan.admissions]
    if not plan.drafts:
        return [*prompts]
    rows, ends = plan.rows.tolist(), plan.ends.tolist()
    drafts = [(rows[entry], ends[entry], draft.token_ids) for entry, draft in plan.drafts.items() if draft.token_ids]
    return [*prompts, *drafts]
