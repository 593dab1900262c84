"""Drafts from the model's own multi-token prediction layer. What it gets wrong costs time, and changes no answer."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.interface import ForwardPass, Inputs, Kernels
from steadylm.models.model import Place
from steadylm.models.predicting import PredictingModel
from steadylm.runner.device import Device
from steadylm.runner.graphs import GraphConfig, GraphedPass
from steadylm.runner.rows import Rows
from steadylm.runner.sampler import Sampler
from steadylm.runner.step_layout import DeviceLayout, HostLayout, Ints
from steadylm.runner.transfers import upload_together
from steadylm.scheduling.capacity import Capacity
from steadylm.scheduling.plan import Admission, StepPlan


class Predictor:
    """The layer needs the model's states, which are gone after their step. So it follows every step, drafted or not.

    Each token fills the layer's slot before its own, from the state there. A row keeps its last state for the next
    step. After an admission it has none, and needs none: a cached block has been filled by the token after it.
    """

    def __init__(
        self,
        model: PredictingModel,
        kernels: Kernels,
        device: Device,
        capacity: Capacity,
        place: Place,
        rows: Rows,
        sampler: Sampler,
        graphs: GraphConfig,
    ) -> None:
        self._model, self._device, self._place, self._rows, self._sampler = model, device, place, rows, sampler
        self._last_states, self._draft_states = kernels.allocate((2, rows.spare_row + 1, model.width), kernels.dtype)
        """By row: the model's state at the last token, and the state that the next draft token is predicted from."""
        self._admitted_at = kernels.allocate((rows.spare_row + 1,), torch.int64)
        decode_only = replace(graphs, token_buckets=())
        self._pass = GraphedPass(self._predict, model.width, kernels, device, capacity, decode_only)

    def admit(self, admissions: tuple[Admission, ...]) -> None:
        rows, lengths = self._device.upload(np.array([(each.row, each.cached_tokens) for each in admissions]).T)
        self._admitted_at.index_copy_(0, rows, lengths)

    def follow(self, forward: ForwardPass, inputs: Inputs, layout: DeviceLayout) -> Tensor:
        """Run the model's pass, and the layer's part in it. It takes nothing from the host, so it can be captured."""
        tokens = torch.arange(len(layout.token_rows), device=layout.rows.device)
        states = forward(replace(inputs, wanted=tokens, wanted_adapter_slots=inputs.adapter_slots))
        starts_its_sequence = (layout.offsets == 0)[:, None]
        before = torch.where(starts_its_sequence, self._last_states[layout.token_rows], states.roll(1, 0))
        self._last_states.index_put_((layout.rows,), states[layout.query_starts[1:] - 1])
        self._model.remember(self._shifted(layout, inputs.batches[0].positions), before, self._place)
        return states[inputs.wanted]

    def draft(self, plan: StepPlan) -> None:
        """One pass for each token of the longest draft. The step then overwrites what they store, from true states."""
        entries = list(plan.drafts)
        rows, positions, missing = plan.rows[entries], plan.starts[entries], plan.draft_counts[entries]
        drafting = self._device.upload(rows)
        self._draft_states.index_copy_(0, drafting, self._last_states[drafting])
        while len(rows):
            states = self._pass(HostLayout.of(rows, np.ones_like(rows), positions), int(positions.max()) + 1)
            self._sampler.guess(self._model.head(states), rows, positions + 1)
            rows, positions, missing = (each[missing > 1] for each in (rows, positions + 1, missing - 1))

    def keep_states(self, rows: Ints, states: Tensor, indices: Ints) -> None:
        """After a step with drafts, a row's last state is that of its last accepted token: one of `states`."""
        device_rows, device_indices = upload_together(self._device, rows, indices)
        self._last_states.index_copy_(0, device_rows, states[device_indices])

    def _predict(self, layout: DeviceLayout) -> Tensor:
        states = self._model.predict(
            self._shifted(layout, layout.offsets), self._draft_states[layout.rows], self._place
        )
        self._draft_states.index_put_((layout.rows,), states)
        return states

    def _shifted(self, layout: DeviceLayout, positions: Tensor) -> Inputs:
        """The tokens at `positions`, each one position earlier. One with no state before it goes to the spare row."""
        has_state = positions > self._admitted_at[layout.token_rows]
        owners = layout.token_rows.masked_fill(~has_state, self._rows.spare_row)
        shifted = layout._replace(rows=owners[layout.query_starts[1:] - 1], token_rows=owners)
        batches = self._rows.batches(shifted, (positions - 1) * has_state)
        return Inputs(self._rows.tokens[layout.token_rows, positions].long(), batches, layout.wanted)
