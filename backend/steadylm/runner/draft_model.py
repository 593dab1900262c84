"""A smaller model that writes drafts into the rows. What it gets wrong costs time, and changes no answer."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.interface import Kernels
from steadylm.models.model import Model
from steadylm.runner.device import Device
from steadylm.runner.graphs import GraphConfig, GraphedPass
from steadylm.runner.pool import KVPool
from steadylm.runner.rows import Rows
from steadylm.runner.sampler import Sampler
from steadylm.runner.step_layout import DeviceLayout, HostLayout
from steadylm.scheduling.capacity import Capacity
from steadylm.scheduling.plan import StepPlan


class DraftModel:
    """It shares the rows' tokens and first table. Its KV never goes to the host: a restored block is read anew."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        device: Device,
        capacity: Capacity,
        kv_dtype: torch.dtype,
        rows: Rows,
        sampler: Sampler,
        graphs: GraphConfig,
    ) -> None:
        self._model, self._rows, self._sampler = model, rows, sampler
        on_device = capacity.of_draft_model()
        self._forward = model.bound_to(KVPool(kernels, device, on_device, model.cache_layers, kv_dtype).places)
        self._pass = GraphedPass(self._run, model.width, kernels, device, capacity, graphs)

    def draft(self, plan: StepPlan) -> None:
        """One pass for each token of the longest draft. The first also reads what the model has yet to see."""
        work = [(plan.rows[entry], d.unread.start, len(d.unread), d.size) for entry, d in plan.drafts.items()]
        rows, starts, counts, missing = np.array(work, np.int64).T
        while len(rows):
            layout, ends, drawing = HostLayout.of(rows, counts, starts), starts + counts, missing > 0
            states = self._pass(layout._replace(wanted=layout.wanted[drawing]), int(ends.max()))
            if drawing.any():
                self._sampler.guess(self._model.head(states), rows[drawing], ends[drawing])
            rows, starts, missing = (each[missing > 1] for each in (rows, ends, missing - 1))
            counts = np.ones_like(rows)

    def _run(self, layout: DeviceLayout) -> Tensor:
        inputs = self._rows.inputs(layout, layout.offsets)
        token_ids = inputs.token_ids.clamp(max=self._model.vocab_size - 1)  # the served model's padding may be longer
        return self._forward(replace(inputs, token_ids=token_ids))
