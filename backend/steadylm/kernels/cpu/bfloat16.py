"""Activations in bfloat16, for a processor's bfloat16 unit. Layout: [tokens, pairs of features]."""

import numpy as np
from numpy.typing import NDArray

from steadylm.kernels.cpu.compiler import Floats, at, compiled
from steadylm.kernels.cpu.rows import num_items, rows_of
from steadylm.kernels.cpu.team import Team, work_item


@work_item
def _round(item: int, x: NDArray[np.uint32], out: NDArray[np.uint16]) -> None:
    for row in rows_of(item, len(x)):
        values, rounded = at(x, (row, 0)), at(out, (row, 0))
        for i in range(x.shape[1]):
            bits = values[i]
            nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to even
            rounded[i] = 0x7FC0 if bits & 0x7FFFFFFF > 0x7F800000 else nearest


@compiled
def round_to_bfloat16(team: Team, x: Floats, out: NDArray[np.int32]) -> None:
    _round(team, num_items(len(x)), (x.view(np.uint32), out.view(np.uint16)))
