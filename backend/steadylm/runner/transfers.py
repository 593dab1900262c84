"""Several small arrays in one transfer to the device. Each transfer costs the host about as much as a launch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.runner.device import Device

_ALIGNMENT = 16
"""Triton compiles another variant of a kernel for a pointer that is not a multiple of this."""
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("uint8", "int32", "int64", "float32")}


def pack(arrays: Sequence[NDArray[Any]]) -> bytes:
    """The arrays end to end, each padded to the alignment."""
    return b"".join(array.tobytes() + bytes(-array.nbytes % _ALIGNMENT) for array in arrays)


def unpack(buffer: Tensor, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
    """Flat views of a byte tensor that holds `pack(arrays)`, one for each array."""
    typed = {dtype: buffer.view(_DTYPES[dtype]) for dtype in {array.dtype for array in arrays}}
    views, start = [], 0
    for array in arrays:
        views.append(typed[array.dtype].narrow(0, start // array.itemsize, array.size))
        start += array.nbytes + -array.nbytes % _ALIGNMENT
    return views


def upload_together(device: Device, *arrays: NDArray[Any]) -> list[Tensor]:
    return unpack(device.upload(np.frombuffer(pack(arrays), np.uint8)), arrays)


class CachedUpload:
    """Arrays that are often the same from one step to the next, and are uploaded only when they have changed."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._contents: list[bytes] = []
        self._tensors: list[Tensor] = []

    def of(self, *arrays: NDArray[Any]) -> list[Tensor]:
        if (contents := [array.tobytes() for array in arrays]) != self._contents:
            self._contents, self._tensors = contents, upload_together(self._device, *arrays)
        return self._tensors
