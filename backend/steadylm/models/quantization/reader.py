"""What the readers of all layouts share."""

from collections.abc import Callable, Collection
from typing import Protocol

import torch
from torch import Tensor

from steadylm.checkpoint.quantization import QuantConfig
from steadylm.kernels.weights import QuantizedWeight

Shape = tuple[int, ...]

SCALE_DTYPES = ("F32", "BF16", "F16")
SCALAR_SHAPES: list[Shape] = [(), (1,), (1, 1)]


class TensorReader(Protocol):
    """The part of `WeightLoader` that a layout's reader uses. In a dry run, it returns meta tensors."""

    def __contains__(self, name: str) -> bool: ...

    def read_as(self, name: str, dtypes: Collection[str], shapes: list[Shape]) -> Tensor: ...


LayoutReader = Callable[[TensorReader, str, int, int, QuantConfig], QuantizedWeight | None]
"""Takes a module's name, outputs and inputs. Returns its matrix, or None if that is not stored in this layout."""


def row_scales(scales: Tensor, rows: int) -> Tensor:
    """Expands a per-tensor or per-channel scale to [rows]."""
    return scales.float().flatten().expand(rows).contiguous()


def unit_scales(rows: int, device: torch.device) -> Tensor:
    """Returns [rows] ones. Filling a meta tensor would import torch's compiler, so they are made on the CPU."""
    return torch.ones(rows, device="cpu").to(device)
