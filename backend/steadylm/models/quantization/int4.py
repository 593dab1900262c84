"""What the 4-bit integer layouts share. Each packs eight numbers into an int32 word, and has a scale for each group."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steadylm.checkpoint.quantization import IntegerScheme
from steadylm.kernels.integer_formats import INT4
from steadylm.kernels.weights import QuantizedWeight
from steadylm.models.quantization.reader import TensorReader, unit_scales
from steadylm.system.errors import SetupError


class Groups(NamedTuple):
    """One matrix's scales, and the optional tensors that it must have. See `IntegerScheme`."""

    scales: Tensor
    """[out, groups], float16 or float32."""
    size: int
    needs_zero_points: bool
    needs_group_indices: bool

    @property
    def per_row(self) -> int:
        return self.scales.shape[1]


def read_groups(
    tensors: TensorReader, name: str, rows: int, columns: int, schemes: Sequence[IntegerScheme], *, transposed: bool
) -> Groups:
    """Reads the scales in the tensor `name`. A `transposed` tensor is [groups, out].

    The config may list several schemes. This matrix may have any whose number of groups fits the tensor's shape, so
    another tensor is required only if all of those need it.
    """
    if columns % 2:
        raise SetupError(f"The 4-bit matrix {name.rpartition('.')[0]} has {columns} inputs, and needs an even number.")
    sizes = {scheme: min(scheme.group_size or columns, columns) for scheme in schemes}
    counts = {scheme: -(-columns // size) for scheme, size in sizes.items()}
    shapes = [(count, rows) if transposed else (rows, count) for count in counts.values()]
    stored = tensors.read_as(name, ("F16", "BF16", "F32"), list(shapes))
    scales = (stored.T if transposed else stored).contiguous()
    fitting = [scheme for scheme in schemes if counts[scheme] == scales.shape[1]]
    return Groups(
        scales if scales.dtype is torch.float16 else scales.float(),
        min(sizes[scheme] for scheme in fitting),  # if one of them divides the row, it is the smallest
        needs_zero_points=all(scheme.needs_zero_points for scheme in fitting),
        needs_group_indices=scales.shape[1] > 1 and all(scheme.needs_group_indices for scheme in fitting),
    )


def int4_weight(groups: Groups, columns: int, unpack: Callable[[], tuple[Tensor, Tensor]]) -> QuantizedWeight:
    """`unpack` returns the codes and the zero points. A dry run needs only their shapes, and does not call it."""
    scales, rows = groups.scales, len(groups.scales)
    if scales.is_meta:
        codes = torch.empty(rows, columns // 2, dtype=torch.uint8, device="meta")
        zero_points = torch.empty(scales.shape, dtype=torch.uint8, device="meta")
    else:
        codes, zero_points = unpack()
    return QuantizedWeight(INT4, codes, scales, groups.size, unit_scales(rows, scales.device), zero_points.contiguous())


def num_words(count: int) -> int:
    """Returns how many int32 words hold `count` 4-bit numbers."""
    return -(-count // 8)


def as_bytes(words: Tensor) -> Tensor:
    """Returns each row of words as a row of bytes, from a word's lowest bits to its highest."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def as_nibbles(words: Tensor) -> Tensor:
    """Returns each row of words as a row of 4-bit numbers in uint8, from a word's lowest bits to its highest."""
    pairs = as_bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
