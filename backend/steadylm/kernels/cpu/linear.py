"""Matrix products over floating-point weights.

Layout: [panels, steps, a step's elements], so that a panel of 32 output features is read front to back. The last
panel is padded with zeros. Reduction order: the tile's, over all of `in_features` at once.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadylm.kernels.cpu.compiler import Floats, at, compiled
from steadylm.kernels.cpu.team import Team, work_item
from steadylm.kernels.cpu.tile import PANEL, TILE_ROWS, multiply_panel

_BAND_BYTES = 256 * 1024
"""Activations that stay in the L2 cache while every panel passes over them."""
_LEAD_BYTES = 6 * 1024
"""How far prefetching runs ahead of a single pass. Several passes have the time to fetch the whole next panel."""


@compiled
def lead(rows: int, panels: NDArray[Any]) -> int:
    """In elements."""
    return _LEAD_BYTES // panels.itemsize if rows <= TILE_ROWS else int(panels.shape[1] * panels.shape[2])


@compiled
def band_height(rows: int, tallest: int) -> int:
    """Bands are about equal, and of whole tiles."""
    bands = max(-(-rows // tallest), 1)
    return max(-(-rows // (bands * TILE_ROWS)), 1) * TILE_ROWS


@work_item
def _multiply_band_by_panel(item: int, band: int, x: NDArray[Any], panels: NDArray[Any], out: Floats) -> None:
    (num_panels, steps, step), width = panels.shape, out.shape[1]
    first, panel = item // num_panels * band, item % num_panels
    rows, column, ragged = min(band, len(x) - first), panel * PANEL, width < (panel + 1) * PANEL
    sums, offset = (np.empty((rows, PANEL), np.float32), (0, 0)) if ragged else (out, (first, column))
    source, weights, ahead = at(x, (first, 0)), at(panels, (panel, 0, 0)), at(panels, (panel, 0, lead(rows, panels)))
    multiply_panel(rows, source, x.shape[1], weights, step, steps, at(sums, offset), sums.shape[1], False, ahead)
    for row in range(rows if ragged else 0):
        for i in range(width - column):
            out[first + row, column + i] = sums[row, i]


@compiled
def multiply(team: Team, x: NDArray[Any], panels: NDArray[Any], out: Floats) -> None:
    band = band_height(len(x), max(_BAND_BYTES // (x.shape[1] * x.itemsize), 4 * TILE_ROWS))
    _multiply_band_by_panel(team, -(-len(x) // band) * len(panels), (band, x, panels, out))
