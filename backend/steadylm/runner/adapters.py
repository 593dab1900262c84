"""Each batch row's adapter."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steadylm.kernels.interface import Inputs
from steadylm.models.adapters import Adapters
from steadylm.runner.device import Device
from steadylm.scheduling.plan import Admission

_NO_SLOT = -1


class RowAdapters:
    """As with `Rows`, an admission overwrites what its row had. The spare row never has an adapter."""

    def __init__(self, adapters: Adapters, device: Device, num_rows: int) -> None:
        self._adapters, self._device = adapters, device
        self._host_slots = np.full((num_rows, 1), _NO_SLOT)
        self._slots = device.upload(self._host_slots)

    def admit(self, admissions: Iterable[Admission]) -> None:
        for admission in admissions:
            slot = admission.adapter_slot
            self._host_slots[admission.row] = _NO_SLOT if slot is None else slot
            if slot is not None:
                self._adapters.put(slot, admission.request.adapter)
        self._device.upload_into(self._slots, self._host_slots)  # in place, since graphs read it

    def any_in(self, rows: NDArray[np.int64]) -> bool:
        return bool((self._host_slots[rows] != _NO_SLOT).any())

    def added_to(self, inputs: Inputs, token_rows: Tensor) -> Inputs:
        slots = self._slots[token_rows]
        return replace(inputs, adapter_slots=slots, wanted_adapter_slots=slots[inputs.wanted])
