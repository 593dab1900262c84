"""Matrix products over packed weights.

Layout: [panels, in_features, one step of `tile`], so that a panel of 32 output features is read front to back.
The last panel is padded with zeros. Reduction order: the tile's, over all of `in_features` at once.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.cpu.arena import Arena
from steadylm.kernels.cpu.compiler import Floats, at, compiled
from steadylm.kernels.cpu.team import Team, work_item
from steadylm.kernels.cpu.tile import PANEL, TILE_ROWS, multiply_panel
from steadylm.kernels.cpu.vectors import LANES

_BAND_BYTES = 256 * 1024
"""Activations that stay in the L2 cache while every panel passes over them."""


def pack(weight: Tensor, arena: Arena) -> Tensor:
    if len(weight) % PANEL:
        weight = functional.pad(weight, (0, 0, 0, -len(weight) % PANEL))
    panels = weight.view(-1, PANEL, weight.shape[1]).transpose(1, 2)
    packed = arena.allocate(panels.shape, weight.dtype)
    if weight.dtype is torch.bfloat16:
        packed.unflatten(2, (LANES, 2)).copy_(panels.unflatten(2, (2, LANES)).transpose(2, 3))
        return packed.view(torch.int32)
    packed.copy_(panels)
    return packed.view(torch.int16) if weight.dtype is torch.float16 else packed


def unpack_rows(packed: Tensor, rows: Tensor) -> Tensor:
    """Rows of the matrix that was packed, as float32."""
    panel, column = rows // PANEL, rows % PANEL
    if packed.dtype is torch.int32:
        packed, column = packed.view(torch.bfloat16), column % LANES * 2 + column // LANES
    elif packed.dtype is torch.int16:
        packed = packed.view(torch.float16)
    return packed[panel, :, column].float().contiguous()


@work_item
def _multiply_band_by_panel(item: int, band: int, x: Floats, panels: NDArray[Any], out: Floats) -> None:
    rows, depth = x.shape
    num_panels, _, step = panels.shape
    row, panel = item // num_panels * band, item % num_panels
    source, weights, target = at(x, (row, 0)), at(panels, (panel, 0, 0)), at(out, (row, panel * PANEL))
    multiply_panel(min(band, rows - row), source, depth, weights, step, depth, target, out.shape[1], False)


@compiled
def multiply(team: Team, x: Floats, panels: NDArray[Any], out: Floats) -> None:
    rows, depth = x.shape
    band = max(_BAND_BYTES // (4 * depth * TILE_ROWS), 4) * TILE_ROWS
    _multiply_band_by_panel(team, -(-rows // band) * len(panels), (band, x, panels, out))
