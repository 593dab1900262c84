"""Activations as pairs of 16-bit values: integers for 8-bit weights, or bfloat16 for a processor's bfloat16 unit.

Layout: [tokens, features], integers padded with a zero to whole pairs. Each row of integers has its own scale, from
its own values alone. Reduction order, for its sum of magnitudes: lane by lane along the row, then across the lanes.
"""

import numpy as np
from numpy.typing import NDArray

from steadylm.kernels.cpu.compiler import Floats, at, compiled
from steadylm.kernels.cpu.rows import num_items, rows_of
from steadylm.kernels.cpu.team import Team, work_item
from steadylm.kernels.cpu.vectors import LANES, if_greater, load, max_lanes, splat, sum_lanes

Pairs = NDArray[np.int32]

_LARGEST = 32767
_LARGEST_SUM = 2**24
"""Of a row's magnitudes. Times 127, it leaves an int32 room for the rounding of 200,000 features."""
_SMALLEST_SCALE = 1e-30  # whose inverse is finite


@work_item
def _quantise(item: int, x: Floats, out: NDArray[np.int16], scales: Floats) -> None:
    size = x.shape[1]
    for row in rows_of(item, len(x)):
        values, integers, peaks, total = at(x, (row, 0)), at(out, (row, 0)), splat(0.0), splat(0.0)
        for i in range(0, size, LANES):
            value = load(values, i, size, 0.0)
            magnitude = if_greater(value, splat(0.0), value, splat(0.0) - value)
            peaks, total = if_greater(magnitude, peaks, magnitude, peaks), total + magnitude
        scale = np.float32(max(max_lanes(peaks) / _LARGEST, sum_lanes(total) / _LARGEST_SUM, _SMALLEST_SCALE))
        scales[row], inverse = np.nan, np.float32(1) / scale
        integers[out.shape[1] - 1] = 0
        if np.isfinite(sum_lanes(total)):
            scales[row] = scale
            for i in range(size):
                integers[i] = np.int32(np.rint(values[i] * inverse))


@compiled
def quantise(team: Team, x: Floats, out: Pairs, scales: Floats) -> None:
    """A row that is not finite gets the scale NaN."""
    _quantise(team, num_items(len(x)), (x, out.view(np.int16), scales))


@work_item
def _round(item: int, x: NDArray[np.uint32], out: NDArray[np.uint16]) -> None:
    for row in rows_of(item, len(x)):
        values, rounded = at(x, (row, 0)), at(out, (row, 0))
        for i in range(x.shape[1]):
            bits = values[i]
            nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to even
            rounded[i] = 0x7FC0 if bits & 0x7FFFFFFF > 0x7F800000 else nearest


@compiled
def round_to_bfloat16(team: Team, x: Floats, out: Pairs) -> None:
    _round(team, num_items(len(x)), (x.view(np.uint32), out.view(np.uint16)))
