"""The part of each batch that a rank attends to under attention data parallelism."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.interface import Batch, Kernels
from steadylm.models.ranks import Ranks
from steadylm.runner.device import Device
from steadylm.runner.rows import Rows
from steadylm.runner.step_layout import DeviceLayout
from steadylm.scheduling.capacity import Capacity


class OwnRows(Rows):
    """It has every row's tokens. A rank with none of its own in a step attends to the spare row."""

    def __init__(self, kernels: Kernels, device: Device, capacity: Capacity, ranks: Ranks) -> None:
        super().__init__(kernels, device, capacity)
        self._ranks, self._never_waits = ranks, kernels.never_waits

    def batches(self, layout: DeviceLayout, positions: Tensor) -> tuple[Batch, ...]:
        places, own_layout = self._own_part(layout._replace(offsets=positions))
        pairs = zip(super().batches(layout, positions), super().batches(own_layout, own_layout.offsets), strict=True)
        return tuple(replace(batch, own=replace(own, places=places)) for batch, own in pairs)

    def _own_part(self, layout: DeviceLayout) -> tuple[Tensor, DeviceLayout]:
        """Where this rank's tokens are in the whole batch, and their layout. Offsets are positions here."""
        if layout.padded:  # the other ranks' sequences stay, without their tokens
            places, own = self._own_tokens_first(layout, len(layout.token_rows))
            counts = layout.query_starts.diff() * self._is_ours(layout.rows)
            return places, own._replace(query_starts=functional.pad(counts.cumsum(0), (1, 0)))
        if self._never_waits and len(layout.rows) == len(layout.token_rows):
            return self._as_decode(layout, min(len(layout.rows), self.spare_row // self._ranks.size))
        places = self._is_ours(layout.token_rows).nonzero()[:, 0]  # on a GPU, this waits for the step before
        if not len(places):
            return self._as_decode(layout, 1)
        ours = self._is_ours(layout.rows)
        return places, layout._replace(
            rows=layout.rows[ours],
            query_starts=functional.pad(layout.query_starts.diff()[ours].cumsum(0), (1, 0)),
            token_rows=layout.token_rows[places],
            offsets=layout.offsets[places],
        )

    def _is_ours(self, rows: Tensor) -> Tensor:
        return (rows % self._ranks.size == self._ranks.index) & (rows != self.spare_row)

    def _as_decode(self, layout: DeviceLayout, count: int) -> tuple[Tensor, DeviceLayout]:
        """`count` sequences of one token each."""
        places, own = self._own_tokens_first(layout, count)
        return places, own._replace(rows=own.token_rows, query_starts=torch.arange(count + 1, device=places.device))

    def _own_tokens_first(self, layout: DeviceLayout, count: int) -> tuple[Tensor, DeviceLayout]:
        """`count` tokens, whoever's the step's are: this rank's in their order, and then padding."""
        foreign, order = (each[:count] for each in (~self._is_ours(layout.token_rows)).sort(stable=True))
        return order.masked_fill(foreign, len(layout.token_rows)), layout._replace(
            token_rows=layout.token_rows[order].masked_fill(foreign, self.spare_row),
            offsets=layout.offsets[order].masked_fill(foreign, 0),
        )
