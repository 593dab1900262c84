"""Drafts with a smaller model that has the same tokenizer."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from steadylm.models.interface import Model
from steadylm.runner.cuda_graphs import GraphedPass
from steadylm.runner.input_batch import DeviceLayout, HostLayout
from steadylm.runner.kv_cache import PagedKVCache
from steadylm.runner.memory_plan import count_active_weights
from steadylm.runner.proposer import Proposer, RunnerResources
from steadylm.runner.recurrent_state import state_bytes
from steadylm.scheduler.kv_cache.spec import FULL_ATTENTION
from steadylm.scheduler.output import SchedulerOutput
from steadylm.scheduler.speculation import DraftModelPlanner

_VERIFICATION_COST = 0.05
"""The cost of a draft token beyond the draft model's own pass.

It is small, as a step's first tokens are nearly free.
"""
_MAX_TOKEN_COST = 0.6
"""At this cost a new sequence still tries one draft, so even a large draft model gets its chance."""


class DraftModelProposer(Proposer):
    """The draft model has its own KV tensors, but shares the target's tokens and its first block table.

    Its KV is never offloaded to the CPU. It recomputes the blocks that the target restores from there.
    """

    def __init__(self, model: Model, target: Model) -> None:
        cost = _VERIFICATION_COST + count_active_weights(model) / count_active_weights(target)
        planner = DraftModelPlanner(model.context_length, is_recurrent=bool(state_bytes(model.kv_cache_specs)))
        super().__init__(planner, min(cost, _MAX_TOKEN_COST))
        self._model = model

    def initialize(self, runner: RunnerResources) -> None:
        model, kernels, device = self._model, runner.kernels, runner.device
        self._input_batch, self._sampler = runner.input_batch, runner.sampler
        assert runner.capacity.groups[0] == FULL_ATTENTION
        capacity = replace(runner.capacity, num_cpu_blocks=0, groups=(FULL_ATTENTION,), snapshot_blocks=0)
        kv_cache = PagedKVCache(kernels, device, capacity, model.kv_cache_specs, runner.kv_dtype)
        runner.kv_prefaulter.add(kv_cache.storage)
        self._forward = model.bind_kv_cache(kv_cache.layer_caches)
        self._pass = GraphedPass(self._run_model, model.hidden_size, kernels, device, capacity, runner.graphs)

    def propose(self, plan: SchedulerOutput) -> None:
        """Runs one pass for each token of the longest draft. The first pass also computes each draft's `prefill`."""
        work = [(plan.batch_slots[entry], d.prefill.start, len(d.prefill), d.size) for entry, d in plan.drafts.items()]
        batch_slots, starts, counts, remaining = np.array(work, np.int64).T
        while len(batch_slots):
            layout, ends, sampled = HostLayout.of(batch_slots, counts, starts), starts + counts, remaining > 0
            hidden_states = self._pass(layout._replace(logits_indices=layout.logits_indices[sampled]), int(ends.max()))
            if sampled.any():
                logits = self._model.compute_logits(hidden_states)
                self._sampler.sample_drafts(logits, batch_slots[sampled], ends[sampled])
            batch_slots, starts, remaining = (each[remaining > 1] for each in (batch_slots, ends, remaining - 1))
            counts = np.ones_like(batch_slots)

    def _run_model(self, layout: DeviceLayout) -> Tensor:
        batch = self._input_batch.forward_batch(layout, layout.offsets)
        # The target's vocabulary may be padded further than the draft model's.
        token_ids = batch.token_ids.clamp(max=self._model.vocab_size - 1)
        return self._forward(replace(batch, token_ids=token_ids))
