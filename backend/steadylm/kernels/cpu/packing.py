"""Packs weights into panels, and unpacks rows for the embedding lookup.

Layout: see `microkernels.py` for floats and int8, and `matmul_dequantize.py` for FP8 and NVFP4. Nothing is reduced.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.cpu.matmul import INT8_GROUP, INT8_K_PER_STEP, INT8_OFFSET
from steadylm.kernels.cpu.memory import Arena
from steadylm.kernels.cpu.microkernels import PANEL, panel_element
from steadylm.kernels.cpu.simd import LANES, Floats, Ints, at, compiled
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item
from steadylm.kernels.interface import PackedMatrix
from steadylm.kernels.weights import QuantizedWeight, Weight

_PANELS_AT_ONCE = 32  # bounds the temporary copies
_STORAGE_DTYPES = {torch.bfloat16: torch.int32, torch.float16: torch.int16, torch.float32: torch.float32}


def allocate(like: Weight, count: int, dtype: torch.dtype | None, arena: Arena) -> PackedMatrix:
    """Allocates a group of `count` matrices like `like`. Unquantized weights will be rounded to `dtype`, if given."""
    out_features, in_features = like.shape
    panels = count * -(-out_features // PANEL)
    if isinstance(like, QuantizedWeight):
        codes = arena.allocate((panels, like.codes.shape[1], LANES), torch.int16)
        scales = arena.allocate((panels, PANEL), torch.float32)
        group_scales = arena.allocate((panels, like.group_scales.shape[1], PANEL), like.group_scales.dtype)
        return PackedMatrix(codes, out_features, in_features, scales, group_scales, like.group_size, format=like.format)
    if dtype is torch.int8:
        shape = (panels, -(-in_features // INT8_GROUP) * INT8_GROUP // INT8_K_PER_STEP, PANEL * INT8_K_PER_STEP)
        integers = arena.allocate(shape, torch.uint8 if INT8_OFFSET else torch.int8)
        return PackedMatrix(integers, out_features, in_features, arena.allocate((panels, PANEL), torch.float32))
    dtype = dtype or like.dtype
    if dtype is torch.bfloat16 and in_features % 2:
        dtype = torch.float32  # a padded pair would multiply the next row's first value by 0, and that may be NaN
    steps = in_features // 2 if dtype is torch.bfloat16 else in_features
    return PackedMatrix(arena.allocate((panels, steps, PANEL), _STORAGE_DTYPES[dtype]), out_features, in_features)


def write(group: PackedMatrix, index: int, weight: Weight) -> None:
    count = -(-group.out_features // PANEL)
    assert 0 <= index < len(group.data) // count
    for start in range(0, count, _PANELS_AT_ONCE):
        end = min(start + _PANELS_AT_ONCE, count)
        rows, panels = slice(start * PANEL, end * PANEL), slice(index * count + start, index * count + end)
        if isinstance(weight, QuantizedWeight):
            assert group.scales is not None
            assert group.group_scales is not None
            _write_codes(weight, rows, group.data[panels], group.scales[panels], group.group_scales[panels])
        elif group.scales is not None:
            _write_int8(_by_panel(weight[rows]), group.data[panels], group.scales[panels])
        else:
            dtype = next(dtype for dtype, storage in _STORAGE_DTYPES.items() if storage is group.data.dtype)
            _write_steps(_by_panel(weight[rows]), group.data[panels].view(dtype))


def _by_panel(rows: Tensor) -> Tensor:
    """Pads the rows to whole panels, and returns them as [panels, 32, columns]."""
    padded = functional.pad(rows, (0, 0, 0, -len(rows) % PANEL)) if len(rows) % PANEL else rows
    return padded.view(-1, PANEL, rows.shape[1])


def _write_steps(values: Tensor, panels: Tensor) -> None:
    """Writes `values` as [panels, k steps, 32, values of k in a step]."""
    panels.unflatten(2, (PANEL, -1)).copy_(values.unflatten(2, (panels.shape[1], -1)).transpose(1, 2))


def _write_int8(values: Tensor, panels: Tensor, scales: Tensor) -> None:
    """Each output feature gets its own scale, which maps its largest magnitude to 127."""
    scales.copy_(values.abs().amax(2)).div_(127)
    rounded = (
        (functional.pad(values, (0, -values.shape[2] % INT8_GROUP)) / scales[:, :, None]).nan_to_num_(0, 0, 0).round_()
    )
    _write_steps(rounded.add_(INT8_OFFSET).to(panels.dtype), panels)


def _write_codes(weight: QuantizedWeight, rows: slice, panels: Tensor, scales: Tensor, group_scales: Tensor) -> None:
    codes = _by_panel(weight.codes[rows])
    for half, half_codes in enumerate(codes.split(LANES, dim=1)):
        panels.view(torch.uint8)[:, :, half::2] = half_codes.transpose(1, 2)
    group_scales.copy_(_by_panel(weight.group_scales[rows]).transpose(1, 2))
    scales.copy_(_by_panel(weight.row_scales[rows, None])[:, :, 0])
    if weight.format.code_type == "e4m3":  # the matmul does not check its codes for NaN
        scales[(codes & 0x7F).amax(2) == 0x7F] = torch.nan


@work_item
def _unpack_row(item: int, panels: NDArray[Any], scales: Floats, rows: Ints, out: Floats) -> None:
    row = rows[item]
    panel, scale = at(panels, (row // PANEL, 0, 0)), scales[row] if len(scales) else 1
    for k in range(out.shape[1]):
        out[item, k] = panel_element(panel, k, row % PANEL) * scale


@compiled
def unpack_rows(pool: ThreadPool, panels: NDArray[Any], scales: Floats, rows: Ints, out: Floats) -> None:
    _unpack_row(pool, len(rows), (panels, scales, rows, out))
