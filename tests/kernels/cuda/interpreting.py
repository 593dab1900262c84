"""Makes Triton's interpreter less forgiving, in two ways in which a GPU is.

The interpreter runs a grid's programs one at a time in rising order, and fresh host memory is often zero or still holds
the previous call's correct result. A GPU promises neither.
"""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import InterpreterBuilder

BAD_INTEGER = -77
"""Not a count, an index or a sentinel such as -1."""
_LARGEST_POISONED = 2**24
"""In elements. The tests of far offsets allocate gigabytes, which must not become resident."""
_ALLOCATIONS = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_set_grid_idx = InterpreterBuilder.set_grid_idx


@contextlib.contextmanager
def program_order(reverse):
    """With `reverse`, each grid runs from its last program to its first, along every axis."""

    def set_mirrored(builder, *index):
        _set_grid_idx(builder, *(size - 1 - each for size, each in zip(builder.grid_dim, index, strict=True)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpreterBuilder, "set_grid_idx", set_mirrored if reverse else _set_grid_idx)
        yield


class PoisonedAllocations(TorchFunctionMode):
    """Fills uninitialised tensors, so that an element that a kernel leaves unwritten cannot pass for a result."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in _ALLOCATIONS and result.is_cpu and 0 < result.numel() <= _LARGEST_POISONED:
            result.fill_(_poison(result.dtype))
        return result


def _poison(dtype):
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return BAD_INTEGER if dtype.is_signed else 0xFF  # a byte may hold E4M3, where this is NaN
