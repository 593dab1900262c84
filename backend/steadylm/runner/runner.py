"""Runs step plans on a model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadylm.core.results import PromptScores
from steadylm.kernels.interface import Kernels
from steadylm.models.adapters import Adapters
from steadylm.models.model import Model
from steadylm.models.predicting import PredictingModel
from steadylm.models.ranks import ALONE, Ranks
from steadylm.runner.adapters import RowAdapters
from steadylm.runner.device import Device, Download
from steadylm.runner.draft_model import DraftModel
from steadylm.runner.graphs import NO_GRAPHS, GraphConfig, GraphedPass
from steadylm.runner.own_rows import OwnRows
from steadylm.runner.pool import KVPool
from steadylm.runner.predictor import Predictor
from steadylm.runner.rows import Rows
from steadylm.runner.sampler import Sampler
from steadylm.runner.scoring import ROWS_AT_ONCE, Scoring
from steadylm.runner.step_layout import DeviceLayout, HostLayout, Ints
from steadylm.runner.transfers import upload_together
from steadylm.runner.verifying import draft_positions, parallel_draws, verify_in_parallel, verify_in_turn
from steadylm.scheduling.capacity import Capacity
from steadylm.scheduling.plan import StepPlan, StepResult


class Drafted(NamedTuple):
    """What a step that verifies drafts keeps until its result is known."""

    token_ids: Download
    """The draft tokens, end to end."""
    states: Tensor
    """The hidden states that the step's logits were made from."""


class Forward(NamedTuple):
    logits: Tensor | None = None
    """A row for each sampled entry of the plan, and then one for each draft token. None if there are no such rows."""
    prompt_scores: tuple[tuple[int, int, Scoring], ...] = ()
    """Each after its sequence's id and its first position."""
    drafted: Drafted | None = None


class Runner:
    """`forward` and `sample` only launch work. A step's tokens reach the next step without leaving the device."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        device: Device,
        capacity: Capacity,
        kv_dtype: torch.dtype,
        graphs: GraphConfig = NO_GRAPHS,
        draft_model: Model | None = None,
        adapters: Adapters | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self._model, self._kernels, self._device = model, kernels, device
        self.pool = KVPool(kernels, device, capacity, model.cache_layers, kv_dtype)
        self._forward = model.bound_to(self.pool.places)
        self.rows = OwnRows(kernels, device, capacity, ranks) if ranks.attention_dp else Rows(kernels, device, capacity)
        self._sampler = Sampler(kernels, device, self.rows, model.vocab_size, ranks)
        draft_graphs = graphs.for_drafting()
        self._draft_model = draft_model and DraftModel(
            draft_model, kernels, device, capacity, kv_dtype, self.rows, self._sampler, draft_graphs
        )
        self._predictor = None
        if isinstance(model, PredictingModel):
            place = self.pool.places[-1]
            self._predictor = Predictor(model, kernels, device, capacity, place, self.rows, self._sampler, draft_graphs)
        self._scored_positions = np.zeros(capacity.max_batch_size, np.int64)  # at these, the next token gets a score
        self._num_top = np.zeros(capacity.max_batch_size, np.int64)
        self._adapters = RowAdapters(adapters, device, self.rows.spare_row + 1) if adapters else None
        self._passes = {  # a step with no adapter in it spends nothing on them
            each: GraphedPass(partial(self._run, each), model.width, kernels, device, capacity, graphs)
            for each in dict.fromkeys((self._adapters, None))
        }

    def ended_copies(self, wait: bool) -> Iterator[int]:
        return self.pool.ended_copies(wait)

    def forward(self, plan: StepPlan) -> Forward:
        for copy in plan.copies:
            self.pool.start(copy)
        if not len(plan):
            return Forward()
        self.rows.update(plan)
        if plan.admissions:
            self._admit(plan)
        if plan.drafts and (drafter := self._predictor or self._draft_model):
            drafter.draft(plan)

        layout, num_logits = self._lay_out(plan)
        adapters = self._adapters if self._adapters and self._adapters.any_in(plan.rows) else None
        states = self._passes[adapters](layout, int((plan.starts + plan.counts).max()))
        prompt_scores = tuple(self._score_prompts(plan, states[num_logits:])) if len(states) > num_logits else ()
        logits = self._model.head(states[:num_logits]) if num_logits else None
        if not plan.verifies:
            return Forward(logits, prompt_scores)
        rows, positions = upload_together(self._device, *draft_positions(plan)[:2])
        draft_ids = self._device.download(self.rows.tokens[rows, positions].long())  # before draws overwrite them
        return Forward(logits, prompt_scores, Drafted(draft_ids, states))

    def sample(self, plan: StepPlan, forward: Forward) -> Callable[[], StepResult]:
        """Returns the wait for the result. That of the step before must be over, since masks need its tokens."""
        logits, scorings, drafted = forward
        if logits is None:
            wait_for_tokens: Callable[[], StepResult] = partial(StepResult, [], [])
        elif drafted:
            wait_for_tokens = self._verify(plan, logits, drafted)
        else:
            wait_for_tokens = self._sampler.sample(logits, plan.rows[plan.sampled], plan.ends[plan.sampled])

        def wait() -> StepResult:
            scores = tuple(PromptScores(each, position, tuple(scoring.wait())) for each, position, scoring in scorings)
            return wait_for_tokens()._replace(prompt_scores=scores)

        return wait

    def _run(self, adapters: RowAdapters | None, layout: DeviceLayout) -> Tensor:
        """The part of a step that is captured in a graph."""
        inputs = self.rows.advance(layout)
        if adapters:
            inputs = adapters.added_to(inputs, layout.token_rows)
        return self._predictor.follow(self._forward, inputs, layout) if self._predictor else self._forward(inputs)

    def _lay_out(self, plan: StepPlan) -> tuple[HostLayout, int]:
        """Also returns how many of the wanted tokens need logits for a draw. Prompt tokens to score follow those."""
        layout = HostLayout.of(plan.rows, plan.counts)
        positions = plan.starts.repeat(plan.counts) + layout.offsets
        last_tokens = (layout.wanted - plan.draft_counts)[plan.sampled]
        (draft_tokens,) = (positions >= plan.ends.repeat(plan.counts)).nonzero()
        (scored_tokens,) = (positions < self._scored_positions[layout.token_rows]).nonzero()
        wanted = np.concatenate([last_tokens, draft_tokens, scored_tokens])
        return layout._replace(wanted=wanted), len(last_tokens) + len(draft_tokens)

    def _verify(self, plan: StepPlan, logits: Tensor, drafted: Drafted) -> Callable[[], StepResult]:
        rows, ends = plan.rows[plan.sampled], plan.ends[plan.sampled]
        if plan.verifies_in_parallel:
            wait_for_draws = self._sampler.sample(logits, *parallel_draws(plan))
        else:
            wait_for_draws = self._sampler.sample(logits[: len(rows)], rows, ends, np.zeros_like(rows))

        def draw_next(going: Ints, lengths: Ints, accepted: Ints) -> StepResult:
            next_logits = logits[self._device.upload(len(rows) + accepted)]
            return self._sampler.sample(next_logits, going, lengths, np.zeros_like(going))()

        def wait() -> StepResult:
            if plan.verifies_in_parallel:
                result = verify_in_parallel(plan, wait_for_draws(), drafted.token_ids.wait())
            else:
                result = verify_in_turn(plan, wait_for_draws(), drafted.token_ids.wait(), draw_next)
            self._keep_accepted(plan, result, drafted.states)
            return result

        return wait

    def _keep_accepted(self, plan: StepPlan, result: StepResult, states: Tensor) -> None:
        """Bring the rows' state in line with the draft tokens that were accepted."""
        rows, draft_counts = plan.rows[plan.sampled], plan.draft_counts[plan.sampled]
        further = [result.further.get(each, ()) for each in plan.sequence_ids[plan.sampled].tolist()]
        accepted = np.array(list(map(len, further)))
        self.rows.set_lengths(rows, plan.ends[plan.sampled] + accepted)
        if plan.verifies_in_parallel:
            token_ids = np.array([score.token for scores in further for score in scores], np.int64)
            self._sampler.adjuster.count_accepted(rows.repeat(accepted), token_ids)
        if self._predictor:
            last_accepted = len(rows) + draft_counts.cumsum() - draft_counts + accepted - 1
            self._predictor.keep_states(rows, states, np.where(accepted > 0, last_accepted, np.arange(len(rows))))

    def _admit(self, plan: StepPlan) -> None:
        self._sampler.admit(plan.admissions)
        if self._predictor:
            self._predictor.admit(plan.admissions)
        if self._adapters:
            self._adapters.admit(plan.admissions)
        for admission in plan.admissions:
            sampling, prompt_length = admission.request.sampling, len(admission.request.prompt_ids)
            scoring = sampling.return_prompt_scores and len(admission.tokens) == prompt_length
            self._scored_positions[admission.row] = prompt_length - 1 if scoring else 0
            self._num_top[admission.row] = sampling.num_top_tokens

    def _score_prompts(self, plan: StepPlan, states: Tensor) -> Iterator[tuple[int, int, Scoring]]:
        counts = np.minimum(self._scored_positions[plan.rows] - plan.starts, plan.counts)
        for entry in np.flatnonzero(counts > 0):
            row, position, count = int(plan.rows[entry]), int(plan.starts[entry]) + 1, int(counts[entry])
            own, states = states[:count], states[count:]
            token_ids = self.rows.tokens[row, position : position + count].long()
            pieces = zip(map(self._model.head, own.split(ROWS_AT_ONCE)), token_ids.split(ROWS_AT_ONCE), strict=True)
            scoring = Scoring(self._kernels, self._device, pieces, int(self._num_top[row]))
            yield int(plan.sequence_ids[entry]), position, scoring
