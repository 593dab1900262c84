"""Runs step plans on a model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.core.results import PromptScores
from steadylm.kernels.interface import Batch, Kernels
from steadylm.models.llama import Llama
from steadylm.runner.sampler import RowSampler, sample
from steadylm.runner.scoring import score_prompt
from steadylm.scheduling.plan import StepPlan, StepResult
from steadylm.scheduling.scheduler import Capacity


class Forward(NamedTuple):
    logits: Tensor
    """Of the plan's sampled entries."""
    prompt_scores: tuple[PromptScores, ...]


class Runner:
    """Owns the KV tensors and, for each batch row, its tokens, block table and sampler.

    A row's state is never cleared: the next admission overwrites it, so there is nothing to forget to release.
    """

    def __init__(self, model: Llama, kernels: Kernels, capacity: Capacity) -> None:
        self._model, self._kernels, self._capacity = model, kernels, capacity
        self._caches = [
            kernels.new_kv_cache(capacity.num_blocks, capacity.block_size, model.heads) for _ in range(model.num_layers)
        ]
        self._tokens = np.zeros((capacity.max_batch_size, capacity.max_seq_len), np.int32)
        self._block_tables = np.zeros((capacity.max_batch_size, capacity.blocks_for(capacity.max_seq_len)), np.int64)
        self._samplers: dict[int, RowSampler] = {}
        self._scored_positions = np.zeros(capacity.max_batch_size, np.int64)  # at these, the next token gets a score

    def forward(self, plan: StepPlan) -> Forward:
        for admission in plan.admissions:
            self._tokens[admission.row, : len(admission.tokens)] = admission.tokens
            self._samplers[admission.row] = RowSampler(admission.request, self._kernels.device, admission.matcher)
            prompt_length = len(admission.request.prompt_ids)
            scoring = admission.request.sampling.return_prompt_scores and len(admission.tokens) == prompt_length
            self._scored_positions[admission.row] = prompt_length - 1 if scoring else 0
        self._block_tables[plan.new_blocks[:, 0], plan.new_blocks[:, 1]] = plan.new_blocks[:, 2]

        block_size = self._capacity.block_size
        query_starts = np.concatenate([[0], plan.counts.cumsum()])
        rows = plan.rows.repeat(plan.counts)
        positions = np.arange(len(rows)) + (plan.starts - query_starts[:-1]).repeat(plan.counts)
        slots = self._block_tables[rows, positions // block_size] * block_size + positions % block_size
        tables = self._block_tables[plan.rows, : positions.max() // block_size + 1]
        batch = Batch(*map(self._upload, (positions, slots, query_starts, tables)))
        last_tokens = query_starts[1:][plan.sampled] - 1
        wanted = np.concatenate([last_tokens, np.flatnonzero(positions < self._scored_positions[rows])])
        hidden = self._model.forward(
            self._upload(self._tokens[rows, positions]), batch, self._caches, self._upload(wanted)
        )
        prompt_scores = tuple(self._score_prompts(plan, hidden[len(last_tokens) :]))
        return Forward(self._model.head(hidden[: len(last_tokens)]), prompt_scores)

    def sample(self, plan: StepPlan, logits: Tensor) -> StepResult:
        if not plan.sampled.any():
            return StepResult([], [])
        rows, lengths = plan.rows[plan.sampled], (plan.starts + plan.counts)[plan.sampled]
        histories = [self._tokens[row, :length] for row, length in zip(rows, lengths, strict=True)]
        result = sample(self._kernels, logits, [self._samplers[row] for row in rows.tolist()], histories)
        self._tokens[rows, lengths] = np.maximum(result.tokens, 0)  # a failed row may be in the next plan already
        return result

    def _score_prompts(self, plan: StepPlan, hidden: Tensor) -> Iterator[PromptScores]:
        counts = np.minimum(self._scored_positions[plan.rows] - plan.starts, plan.counts)
        for entry in np.flatnonzero(counts > 0):
            row, position, count = int(plan.rows[entry]), int(plan.starts[entry]) + 1, int(counts[entry])
            states, hidden = hidden[:count], hidden[count:]
            token_ids = self._upload(self._tokens[row, position : position + count])
            num_top = self._samplers[row].sampling.num_top_tokens
            scores = score_prompt(self._kernels, self._model.head, states, token_ids, num_top)
            yield PromptScores(int(plan.sequence_ids[entry]), position, tuple(scores))

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values, np.int64)).to(self._kernels.device)
