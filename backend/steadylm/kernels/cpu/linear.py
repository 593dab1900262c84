"""Matrix products over packed weights.

Layout: [panels, steps, a step's elements], so that a panel of 32 output features is read front to back. The last
panel is padded with zeros. Reduction order: the tile's, over all of `in_features` at once.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadylm.kernels.cpu.compiler import Floats, at, compiled
from steadylm.kernels.cpu.team import Team, work_item
from steadylm.kernels.cpu.tile import PANEL, TILE_ROWS, multiply_panel
from steadylm.kernels.cpu.vectors import LANES, load, splat, store

_BAND_BYTES = 256 * 1024
"""Activations that stay in the L2 cache while every panel passes over them."""
_LEAD_BYTES = 6 * 1024
"""How far prefetching runs ahead of a single pass. Several passes have the time to fetch the whole next panel."""


@work_item
def _multiply_band_by_panel(
    item: int, band: int, x: NDArray[Any], row_scales: Floats, panels: NDArray[Any], scales: Floats, out: Floats
) -> None:
    (num_panels, steps, step), width = panels.shape, out.shape[1]
    first, panel = item // num_panels * band, item % num_panels
    rows, column, ragged = min(band, len(x) - first), panel * PANEL, width < (panel + 1) * PANEL
    sums, offset = (np.empty((rows, PANEL), np.float32), (0, 0)) if ragged else (out, (first, column))
    ahead = at(panels, (panel, 0, _LEAD_BYTES // panels.itemsize if rows <= TILE_ROWS else steps * step))
    source, weights = at(x, (first, 0)), at(panels, (panel, 0, 0))
    multiply_panel(rows, source, x.shape[1], weights, step, steps, at(sums, offset), sums.shape[1], False, ahead)
    if ragged or len(scales):
        count = min(PANEL, width - column)
        for row in range(rows):
            for i in range(0, count, LANES):
                total = load(at(sums, (offset[0] + row, offset[1])), i, count, 0.0)
                if len(scales):
                    total = total * load(at(scales, (column,)), i, count, 0.0) * splat(row_scales[first + row])
                store(at(out, (first + row, column)), i, count, total)


@compiled
def multiply(
    team: Team, x: NDArray[Any], row_scales: Floats, panels: NDArray[Any], scales: Floats, out: Floats
) -> None:
    """Only integer products have scales: one for each row of `x`, and one for each output feature."""
    rows, tallest = len(x), max(_BAND_BYTES // (x.shape[1] * x.itemsize), 4 * TILE_ROWS)
    bands = max(-(-rows // tallest), 1)
    band = max(-(-rows // (bands * TILE_ROWS)), 1) * TILE_ROWS
    _multiply_band_by_panel(team, -(-rows // band) * len(panels), (band, x, row_scales, panels, scales, out))
