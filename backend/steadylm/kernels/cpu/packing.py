"""Weights into the panels that products take, and rows back out of them. `steps` has each type's layout."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.cpu.arena import Arena
from steadylm.kernels.cpu.compiler import Floats, Ints, at, compiled
from steadylm.kernels.cpu.integers import DEPTHS, GROUP, WEIGHT_OFFSET
from steadylm.kernels.cpu.steps import element
from steadylm.kernels.cpu.team import Team, work_item
from steadylm.kernels.cpu.tile import PANEL
from steadylm.kernels.interface import Matrix

_ROWS_AT_ONCE = 32 * PANEL  # so that no whole float32 copy is ever made
_TYPED = {torch.bfloat16: torch.int32, torch.float16: torch.int16}


def pack(weight: Tensor, arena: Arena) -> Matrix:
    if weight.dtype is torch.bfloat16 and weight.shape[1] % 2:
        weight = weight.float()  # a padded pair would multiply the next row's first value by 0, and that may be NaN
    panels = _panels(weight, 2 if weight.dtype is torch.bfloat16 else 1)
    packed = arena.allocate(panels.shape, weight.dtype).copy_(panels).flatten(2)
    return Matrix(packed.view(_TYPED.get(weight.dtype, weight.dtype)), *weight.shape)


def pack_as_int8(weight: Tensor, arena: Arena) -> Matrix:
    """Each output feature has its own scale, which takes its largest weight to 127."""
    out_features, in_features = weight.shape
    padding = -in_features % GROUP
    shape = (-(-out_features // PANEL), (in_features + padding) // DEPTHS, PANEL, DEPTHS)
    packed = arena.allocate(shape, torch.uint8 if WEIGHT_OFFSET else torch.int8)
    scales = arena.allocate((out_features,), torch.float32)
    pieces = weight.split(_ROWS_AT_ONCE), scales.split(_ROWS_AT_ONCE), packed.split(_ROWS_AT_ONCE // PANEL)
    for rows, own_scales, own_panels in zip(*pieces, strict=True):
        own_scales.copy_(rows.abs().amax(1)).div_(127)
        rounded = (functional.pad(rows, (0, padding)) / own_scales[:, None]).nan_to_num_(0, 0, 0).round_()
        own_panels.copy_(_panels(rounded.add_(WEIGHT_OFFSET).to(packed.dtype), DEPTHS))
    return Matrix(packed.flatten(2), out_features, in_features, scales)


def _panels(weight: Tensor, depths: int) -> Tensor:
    """[panels, steps, 32, the depths of one step]."""
    padded = functional.pad(weight, (0, 0, 0, -len(weight) % PANEL)) if len(weight) % PANEL else weight
    return padded.view(len(padded) // PANEL, PANEL, -1, depths).transpose(1, 2)


@work_item
def _unpack_row(item: int, panels: NDArray[Any], scales: Floats, rows: Ints, out: Floats) -> None:
    row = rows[item]
    panel, scale = at(panels, (row // PANEL, 0, 0)), scales[row] if len(scales) else 1
    for depth in range(out.shape[1]):
        out[item, depth] = element(panel, depth, row % PANEL) * scale


@compiled
def unpack_rows(team: Team, panels: NDArray[Any], scales: Floats, rows: Ints, out: Floats) -> None:
    _unpack_row(team, len(rows), (panels, scales, rows, out))
