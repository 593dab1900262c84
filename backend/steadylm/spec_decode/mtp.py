"""Drafts with the model's own multi-token prediction (MTP) layer, as in DeepSeek-V3."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.interface import ForwardBatch, ForwardPass
from steadylm.models.mtp import MTPModel
from steadylm.runner.cuda_graphs import GraphedPass
from steadylm.runner.device import upload_together
from steadylm.runner.input_batch import DeviceLayout, HostLayout
from steadylm.runner.proposer import Proposer, RunnerResources
from steadylm.scheduler.output import Admission, IntArray, SchedulerOutput
from steadylm.scheduler.speculation import MTPPlanner

_TOKEN_COST = 0.25
"""An estimate. The layer is cheap, but verifying a token reads experts that the step would not otherwise have read."""


class MTPProposer(Proposer):
    """The MTP layer's KV at position p is computed from the target's hidden state at p and the token at p + 1.

    Hidden states do not outlive their step, so the layer stores its KV in every step, whether or not that step drafts.
    Each batch slot keeps its last hidden state until the next token is known. A newly admitted sequence needs no such
    state, because a block from the prefix cache already holds the layer's KV for its last position.
    """

    def __init__(self, model: MTPModel) -> None:
        super().__init__(MTPPlanner(), _TOKEN_COST)
        self._model = model

    def initialize(self, runner: RunnerResources) -> None:
        self._device, self._input_batch, self._sampler = runner.device, runner.input_batch, runner.sampler
        self._kv_cache = runner.kv_cache.layer_caches[-1]
        kernels, hidden_size, num_slots = runner.kernels, self._model.hidden_size, runner.input_batch.padding_slot + 1
        self._last_states, self._draft_states = kernels.allocate((2, num_slots, hidden_size), kernels.dtype)
        """By batch slot: the target's hidden state at the last token, and the state that the next draft starts from."""
        self._admitted_at = kernels.allocate((num_slots,), torch.int64)
        """By batch slot: how many tokens came from the prefix cache."""
        decode_only = replace(runner.graphs, token_buckets=())
        self._pass = GraphedPass(self._run_layer, hidden_size, kernels, runner.device, runner.capacity, decode_only)

    def admit(self, admissions: tuple[Admission, ...]) -> None:
        pairs = np.array([(admission.batch_slot, admission.cached_tokens) for admission in admissions])
        batch_slots, lengths = self._device.upload(pairs.T)
        self._admitted_at.index_copy_(0, batch_slots, lengths)

    def run_target(self, forward: ForwardPass, batch: ForwardBatch, layout: DeviceLayout) -> Tensor:
        """Runs the target model for the hidden states of all tokens, and stores the MTP layer's KV from them."""
        all_tokens = torch.arange(len(layout.token_batch_slots), device=layout.batch_slots.device)
        states = forward(replace(batch, logits_indices=all_tokens, logits_lora_slots=batch.lora_slots))
        is_first_token = (layout.offsets == 0)[:, None]
        previous = torch.where(is_first_token, self._last_states[layout.token_batch_slots], states.roll(1, 0))
        self._last_states.index_put_((layout.batch_slots,), states[layout.query_starts[1:] - 1])
        shifted = self._shifted_batch(layout, batch.attention_metadata[0].positions)
        self._model.store_mtp_kv(shifted, previous, self._kv_cache)
        return states[batch.logits_indices]

    def propose(self, plan: SchedulerOutput) -> None:
        """Runs one pass for each token of the longest draft. `run_target` then overwrites the KV that they store."""
        entries = list(plan.drafts)
        batch_slots, positions, remaining = plan.batch_slots[entries], plan.starts[entries], plan.draft_counts[entries]
        drafting = self._device.upload(batch_slots)
        self._draft_states.index_copy_(0, drafting, self._last_states[drafting])
        while len(batch_slots):
            layout = HostLayout.of(batch_slots, np.ones_like(batch_slots), positions)
            states = self._pass(layout, int(positions.max()) + 1)
            self._sampler.sample_drafts(self._model.compute_logits(states), batch_slots, positions + 1)
            unfinished = remaining > 1
            batch_slots, positions, remaining = (a[unfinished] for a in (batch_slots, positions + 1, remaining - 1))

    def accept(self, batch_slots: IntArray, hidden_states: Tensor, last_accepted: IntArray) -> None:
        device_slots, indices = upload_together(self._device, batch_slots, last_accepted)
        self._last_states.index_copy_(0, device_slots, hidden_states[indices])

    def _run_layer(self, layout: DeviceLayout) -> Tensor:
        shifted = self._shifted_batch(layout, layout.offsets)
        states = self._model.forward_mtp(shifted, self._draft_states[layout.batch_slots], self._kv_cache)
        self._draft_states.index_put_((layout.batch_slots,), states)
        return states

    def _shifted_batch(self, layout: DeviceLayout, positions: Tensor) -> ForwardBatch:
        """Places each token one position earlier. A token with no hidden state before it goes to the padding slot."""
        has_state = positions > self._admitted_at[layout.token_batch_slots]
        slots = layout.token_batch_slots.masked_fill(~has_state, self._input_batch.padding_slot)
        shifted = layout._replace(batch_slots=slots[layout.query_starts[1:] - 1], token_batch_slots=slots)
        metadata = self._input_batch.attention_metadata(shifted, (positions - 1) * has_state)
        token_ids = self._input_batch.tokens[layout.token_batch_slots, positions].long()
        return ForwardBatch(token_ids, metadata, layout.logits_indices)
