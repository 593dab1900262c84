"""Biases, penalties and grammar masks, applied to logits in place.

Layout: that of `Adjustments`. Nothing is reduced, and each operation is rounded to float32 by itself, so the result
is the reference's to the bit.
"""

import numpy as np
from numpy.typing import NDArray

from steadylm.kernels.cpu.compiler import Floats, Ints, at, compiled
from steadylm.kernels.cpu.team import Team, work_item

Tables = tuple[Floats, NDArray[np.int32], Floats, NDArray[np.uint8]]
"""The arrays of an `Adjustments`."""

_LARGEST, _FORBIDDEN = np.finfo(np.float32).max, np.float32(-np.inf)


@work_item
def _adjust(item: int, logits: Floats, entries: Ints, rows: Ints, tables: Tables) -> None:
    biases, all_counts, penalties, masks = tables
    row, values = rows[item], at(logits, (entries[item], 0))
    bias, counts, mask = at(biases, (row, 0)), at(all_counts, (row, 0)), at(masks, (row, 0))
    repetition, presence, frequency = penalties[row, 0], penalties[row, 1], penalties[row, 2]
    for token in range(logits.shape[1]):
        value, count = values[token] + bias[token], counts[token]
        if count > 0 and np.isfinite(value):
            value = min(value / repetition, _LARGEST) if value > 0 else max(value * repetition, -_LARGEST)
        if count > 1:
            value -= np.float32(count >> 1) * frequency + presence
        values[token] = value if mask[token >> 3] >> (token & 7) & 1 else _FORBIDDEN


@compiled
def adjust(team: Team, logits: Floats, entries: Ints, rows: Ints, tables: Tables) -> None:
    _adjust(team, len(entries), (logits, entries, rows, tables))
