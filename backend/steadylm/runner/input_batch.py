"""The persistent batch: each batch slot's tokens, length, block tables and LoRA slot, kept on the device.

A step uploads only what has changed, and a layout that says which tokens to compute. The model's `ForwardBatch` is then
built on the device, so that building it can be part of a CUDA graph.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.interface import AttentionMetadata, ForwardBatch, Kernels
from steadylm.models.lora import LoRAManager
from steadylm.models.tensor_parallel import TPGroup
from steadylm.runner.device import Device, upload_together
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import Admission, IntArray, SchedulerOutput


class HostLayout(NamedTuple):
    """The tokens that a forward pass computes, as index arrays. The sequences' tokens are concatenated."""

    batch_slots: IntArray
    """[sequences]: each sequence's batch slot."""
    query_starts: IntArray
    """[sequences + 1]: the index of each sequence's first token, then the number of tokens (`cu_seqlens_q`)."""
    token_batch_slots: IntArray
    """[tokens]: each token's batch slot."""
    offsets: IntArray
    """[tokens]: each token's position, relative to its slot's length. In a drafting pass it is the absolute position.
    """
    logits_indices: IntArray
    """The tokens whose final hidden states the pass returns."""

    @classmethod
    def of(cls, batch_slots: IntArray, counts: IntArray, first_offsets: IntArray | int = 0) -> "HostLayout":
        """Lays out `counts[i]` tokens of `batch_slots[i]`, and asks for the logits of each sequence's last token."""
        query_starts = np.zeros(len(batch_slots) + 1, np.int64)
        counts.cumsum(out=query_starts[1:])
        offsets = np.arange(query_starts[-1]) + (first_offsets - query_starts[:-1]).repeat(counts)
        return cls(batch_slots, query_starts, batch_slots.repeat(counts), offsets, query_starts[1:] - 1)


class DeviceLayout(NamedTuple):
    """A `HostLayout` on the device, plus two values that `AttentionMetadata` needs and only the host knows."""

    batch_slots: Tensor
    query_starts: Tensor
    token_batch_slots: Tensor
    offsets: Tensor
    logits_indices: Tensor
    max_length: int
    padded: bool = False


class InputBatch:
    """A slot's state is never cleared. The next admission overwrites it, so there is nothing to release.

    Padding tokens use one extra batch slot and one extra KV cache block, which the scheduler does not know about.
    """

    def __init__(self, kernels: Kernels, device: Device, capacity: Capacity) -> None:
        self._device, self._block_size = device, capacity.block_size
        self.padding_slot, count = capacity.max_batch_size, capacity.max_batch_size + 1
        self.tokens = kernels.allocate((count, capacity.max_seq_len), torch.int32)
        self.lengths = kernels.allocate((count,), torch.int64)
        """How many tokens of each slot will have their KV stored, once the steps launched so far have run."""
        shape = len(capacity.groups), count, capacity.blocks_for(capacity.max_seq_len)
        self._block_tables = kernels.allocate(shape, torch.int64)
        """An entry behind a sliding window keeps its block number, although that block may have been reused."""
        self._block_tables[:, self.padding_slot].fill_(capacity.num_blocks)
        self._tables = self._block_tables.unbind()
        self._pending_lengths: dict[int, int] = {}

    def set_lengths(self, batch_slots: IntArray, lengths: IntArray) -> None:
        """Corrects lengths that counted rejected draft tokens. It takes effect at the next `update`."""
        self._pending_lengths.update(zip(batch_slots.tolist(), lengths.tolist(), strict=True))

    def update(self, plan: SchedulerOutput) -> None:
        """Applies the plan's changes with one upload, and one launch for each table, however many slots change."""
        lengths = self._pending_lengths | {
            admission.batch_slot: admission.cached_tokens for admission in plan.admissions
        }
        self._pending_lengths = {}
        writes = []  # each is (table, flat indices, values)
        if lengths:
            writes.append((self.lengths, np.array(list(lengths)), np.array(list(lengths.values()))))
        if len(plan.new_blocks):
            *entries, blocks = plan.new_blocks.T
            writes.append((self._block_tables, np.ravel_multi_index(entries, self._block_tables.shape), blocks))
        if runs := _new_tokens(plan):
            batch_slots, starts, token_ids = zip(*runs, strict=True)
            layout = HostLayout.of(np.array(batch_slots), np.array(list(map(len, token_ids))), np.array(starts))
            indices = layout.token_batch_slots * self.tokens.shape[1] + layout.offsets
            writes.append((self.tokens, indices, np.concatenate(token_ids, dtype=np.int32)))
        if writes:
            uploaded = upload_together(self._device, *(array for _, *arrays in writes for array in arrays))
            for (table, _, _), flat_indices, values in zip(writes, uploaded[0::2], uploaded[1::2], strict=True):
                table.view(-1).index_copy_(0, flat_indices, values)

    def advance(self, layout: DeviceLayout) -> ForwardBatch:
        """Builds the batch for tokens that follow each slot's cached tokens, and adds them to the slots' lengths."""
        positions = self.lengths[layout.token_batch_slots] + layout.offsets
        self.lengths.index_add_(0, layout.batch_slots, layout.query_starts.diff())
        self.lengths[self.padding_slot].zero_()
        return self.forward_batch(layout, positions)

    def lengths_of(self, batch_slots: Tensor) -> Tensor:
        return self.lengths[batch_slots]

    def store_sampled(self, batch_slots: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
        """Returns the tokens as stored. 0 stands for NO_TOKEN, as a failed sequence may already be in the next step."""
        stored = token_ids.clamp(min=0)
        self.tokens.index_put_((batch_slots, positions), stored.int())
        return stored

    def forward_batch(self, layout: DeviceLayout, positions: Tensor) -> ForwardBatch:
        return ForwardBatch(
            self.tokens[layout.token_batch_slots, positions].long(),
            self.attention_metadata(layout, positions),
            layout.logits_indices,
        )

    def attention_metadata(self, layout: DeviceLayout, positions: Tensor) -> tuple[AttentionMetadata, ...]:
        """Returns the metadata of each KV cache group."""
        size = self._block_size
        indices, offsets = positions // size, positions % size
        return tuple(
            AttentionMetadata(
                positions,
                table[layout.token_batch_slots, indices] * size + offsets,
                layout.query_starts,
                layout.batch_slots,
                table,
                layout.max_length,
                padded=layout.padded,
            )
            for table in self._tables
        )


class NumPyInputBatch(InputBatch):
    """For a CPU that captures no graphs. It does what every step needs with NumPy, and gives the same results.

    A forward pass pushes torch's dispatcher out of the processor's caches, which makes each of its calls slow.
    """

    def __init__(self, kernels: Kernels, device: Device, capacity: Capacity) -> None:
        super().__init__(kernels, device, capacity)
        self._tokens_array, self._lengths_array = self.tokens.numpy(), self.lengths.numpy()
        self._tables_array = self._block_tables.numpy()

    def advance(self, layout: DeviceLayout) -> ForwardBatch:
        token_slots, query_starts = layout.token_batch_slots.numpy(), layout.query_starts.numpy()
        positions = self._lengths_array[token_slots] + layout.offsets.numpy()
        self._lengths_array[layout.batch_slots.numpy()] += query_starts[1:] - query_starts[:-1]
        indices, offsets = np.divmod(positions, self._block_size)
        metadata = tuple(
            AttentionMetadata(
                torch.from_numpy(positions),
                torch.from_numpy(array[token_slots, indices] * self._block_size + offsets),
                layout.query_starts,
                layout.batch_slots,
                table,
                layout.max_length,
            )
            for table, array in zip(self._tables, self._tables_array, strict=True)
        )
        token_ids = self._tokens_array[token_slots, positions].astype(np.int64)
        return ForwardBatch(torch.from_numpy(token_ids), metadata, layout.logits_indices)

    def lengths_of(self, batch_slots: Tensor) -> Tensor:
        return torch.from_numpy(self._lengths_array[batch_slots.numpy()])

    def store_sampled(self, batch_slots: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
        self._tokens_array[batch_slots.numpy(), positions.numpy()] = stored = np.maximum(token_ids.numpy(), 0)
        return torch.from_numpy(stored)


def _new_tokens(plan: SchedulerOutput) -> list[tuple[int, int, NDArray[np.int32] | tuple[int, ...]]]:
    """Returns the prompts and n-gram drafts to upload, each as (batch slot, first position, token ids)."""
    prompts = [(admission.batch_slot, 0, admission.tokens) for admission in plan.admissions]
    if not plan.drafts:
        return [*prompts]
    batch_slots, ends = plan.batch_slots.tolist(), plan.ends.tolist()
    drafts = [
        (batch_slots[entry], ends[entry], draft.token_ids) for entry, draft in plan.drafts.items() if draft.token_ids
    ]
    return [*prompts, *drafts]


class DPAttentionInputBatch(InputBatch):
    """The batch under data-parallel attention. Every rank has all tokens, but attends only to its own sequences.

    Batch slot `i` belongs to rank `i % size`. A rank that has no sequence in a step attends to the padding slot.
    """

    def __init__(self, kernels: Kernels, device: Device, capacity: Capacity, tp_group: TPGroup) -> None:
        super().__init__(kernels, device, capacity)
        self._tp_group, self._avoids_host_sync = tp_group, kernels.platform.avoids_host_sync

    def attention_metadata(self, layout: DeviceLayout, positions: Tensor) -> tuple[AttentionMetadata, ...]:
        indices, local_layout = self._local_layout(layout._replace(offsets=positions))
        pairs = zip(
            super().attention_metadata(layout, positions),
            super().attention_metadata(local_layout, local_layout.offsets),
            strict=True,
        )
        return tuple(replace(batch, local=replace(local, token_indices=indices)) for batch, local in pairs)

    def _local_layout(self, layout: DeviceLayout) -> tuple[Tensor, DeviceLayout]:
        """Returns the indices of this rank's tokens in the whole batch, and their layout. Offsets are absolute here."""
        if layout.padded:  # the other ranks' sequences stay in the layout, with no tokens
            indices, local = self._local_tokens_first(layout, len(layout.token_batch_slots))
            counts = layout.query_starts.diff() * self._is_local(layout.batch_slots)
            return indices, local._replace(query_starts=functional.pad(counts.cumsum(0), (1, 0)))
        if self._avoids_host_sync and len(layout.batch_slots) == len(layout.token_batch_slots):
            return self._as_decode(layout, min(len(layout.batch_slots), self.padding_slot // self._tp_group.size))
        indices = self._is_local(layout.token_batch_slots).nonzero()[:, 0]  # on a GPU, this waits for the step before
        if not len(indices):
            return self._as_decode(layout, 1)
        is_local = self._is_local(layout.batch_slots)
        return indices, layout._replace(
            batch_slots=layout.batch_slots[is_local],
            query_starts=functional.pad(layout.query_starts.diff()[is_local].cumsum(0), (1, 0)),
            token_batch_slots=layout.token_batch_slots[indices],
            offsets=layout.offsets[indices],
        )

    def _is_local(self, batch_slots: Tensor) -> Tensor:
        return (batch_slots % self._tp_group.size == self._tp_group.rank) & (batch_slots != self.padding_slot)

    def _as_decode(self, layout: DeviceLayout, count: int) -> tuple[Tensor, DeviceLayout]:
        """Lays out this rank's tokens as `count` sequences of one token each."""
        indices, local = self._local_tokens_first(layout, count)
        return indices, local._replace(
            batch_slots=local.token_batch_slots, query_starts=torch.arange(count + 1, device=indices.device)
        )

    def _local_tokens_first(self, layout: DeviceLayout, count: int) -> tuple[Tensor, DeviceLayout]:
        """Lays out exactly `count` tokens: this rank's tokens in order, followed by padding."""
        is_remote, order = (each[:count] for each in (~self._is_local(layout.token_batch_slots)).sort(stable=True))
        return order.masked_fill(is_remote, len(layout.token_batch_slots)), layout._replace(
            token_batch_slots=layout.token_batch_slots[order].masked_fill(is_remote, self.padding_slot),
            offsets=layout.offsets[order].masked_fill(is_remote, 0),
        )


_NO_SLOT = -1


class LoRAMapping:
    """The LoRA slot of each batch slot. The padding slot never has an adapter."""

    def __init__(self, lora_manager: LoRAManager, device: Device, num_batch_slots: int) -> None:
        self._lora_manager, self._device = lora_manager, device
        self._host_slots = np.full((num_batch_slots, 1), _NO_SLOT)
        self._slots = device.upload(self._host_slots)

    def admit(self, admissions: Iterable[Admission]) -> None:
        for admission in admissions:
            slot = admission.lora_slot
            self._host_slots[admission.batch_slot] = _NO_SLOT if slot is None else slot
            if slot is not None:
                self._lora_manager.load(slot, admission.request.lora_name)
        self._device.upload_into(self._slots, self._host_slots)  # in place, since graphs read it

    def any_in(self, batch_slots: NDArray[np.int64]) -> bool:
        return bool((self._host_slots[batch_slots] != _NO_SLOT).any())

    def added_to(self, batch: ForwardBatch, token_batch_slots: Tensor) -> ForwardBatch:
        slots = self._slots[token_batch_slots]
        return replace(batch, lora_slots=slots, logits_lora_slots=slots[batch.logits_indices])
