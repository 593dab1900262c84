"""Which tokens a forward pass computes, as index arrays: made on the host, then uploaded in one piece."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]


class HostLayout(NamedTuple):
    """The sequences' tokens lie end to end."""

    rows: Ints
    """[sequences]: each sequence's batch row."""
    query_starts: Ints
    """[sequences + 1]: each sequence's first token, then the number of tokens."""
    token_rows: Ints
    """[tokens]: each token's batch row."""
    offsets: Ints
    """[tokens]: each token's position, counted from its row's cached length. A drafting pass counts from 0."""
    wanted: Ints
    """The tokens whose final hidden states the pass returns."""

    @classmethod
    def of(cls, rows: Ints, counts: Ints, first_offsets: Ints | int = 0) -> "HostLayout":
        """`counts` tokens of each row, of which the last is wanted."""
        query_starts = np.zeros(len(rows) + 1, np.int64)
        counts.cumsum(out=query_starts[1:])
        offsets = np.arange(query_starts[-1]) + (first_offsets - query_starts[:-1]).repeat(counts)
        return cls(rows, query_starts, rows.repeat(counts), offsets, query_starts[1:] - 1)


class DeviceLayout(NamedTuple):
    """A `HostLayout` on the device, with `max_length` and `padded`, which `Batch` needs and only the host knows."""

    rows: Tensor
    query_starts: Tensor
    token_rows: Tensor
    offsets: Tensor
    wanted: Tensor
    max_length: int
    padded: bool = False
