"""Packs weights into panels, and unpacks rows for the embedding lookup.

Layout: see `microkernels.py` for floats, `IntegerPanels` for int8 and int4, and `FloatCodePanels` for FP8 and FP4.
Nothing is reduced.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.cpu.integer_microkernels import INT8_ZERO_POINT, PLANES
from steadylm.kernels.cpu.matmul_dequantize import FloatCodePanels
from steadylm.kernels.cpu.matmul_integer import AnyIntegerPanels, Int8Panels, panels_type
from steadylm.kernels.cpu.memory import Arena
from steadylm.kernels.cpu.microkernels import PANEL, panel_element
from steadylm.kernels.cpu.simd import LANES, Floats, Ints, at, compiled
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item
from steadylm.kernels.interface import PackedMatrix
from steadylm.kernels.weights import QuantizedWeight, Weight

_PANELS_AT_ONCE = 32  # bounds the temporary copies
_PLANE_GAP = 41  # rows; planes that lie a power of two apart would compete for the same memory banks
_STORAGE_DTYPES = {torch.bfloat16: torch.int32, torch.float16: torch.int16, torch.float32: torch.float32}


def allocate(like: Weight, count: int, arena: Arena) -> PackedMatrix:
    """Allocates a group of `count` matrices like `like`."""
    out_features, in_features = like.shape
    panels = count * -(-out_features // PANEL)
    if isinstance(like, Tensor):
        # A padded pair would multiply the next row's first value by 0, and that may be NaN.
        dtype = torch.float32 if like.dtype is torch.bfloat16 and in_features % 2 else like.dtype
        steps = in_features // 2 if dtype is torch.bfloat16 else in_features
        return PackedMatrix(arena.allocate((panels, steps, PANEL), _STORAGE_DTYPES[dtype]), out_features, in_features)
    groups, zero_points = like.group_scales.shape[1], None
    if integer_panels := panels_type(like.format, like.group_size, in_features):
        words = -(-in_features // integer_panels.encoding.group_size) * integer_panels.encoding.code_words
        codes = _allocate_planes(panels, words // PLANES, arena)
        zero_points = arena.allocate((panels, groups, LANES), torch.uint8)
    else:
        codes = arena.allocate((panels, like.codes.shape[1], LANES), torch.int16)
    scales = arena.allocate((panels, PANEL), torch.float32)
    group_scales = arena.allocate((panels, groups, PANEL), like.group_scales.dtype)
    matrix = PackedMatrix(codes, out_features, in_features, scales, group_scales, like.group_size)
    input_scales = None if like.input_scales is None else arena.allocate((count, in_features), torch.float32)
    return matrix._replace(format=like.format, zero_points=zero_points, input_scales=input_scales)


def _allocate_planes(panels: int, rows: int, arena: Arena) -> Tensor:
    """Returns `IntegerPanels.codes`. In memory, the plane is the outermost axis."""
    planes = arena.allocate((PLANES, panels * rows + _PLANE_GAP, 4 * PANEL), torch.uint8)
    return planes[:, : panels * rows].view(PLANES, panels, rows, -1).permute(1, 2, 0, 3)


def write(group: PackedMatrix, index: int, weight: Weight) -> None:
    count = -(-group.out_features // PANEL)
    assert 0 <= index < len(group.data) // count
    if isinstance(weight, QuantizedWeight) and weight.input_scales is not None:
        assert group.input_scales is not None
        group.input_scales[index] = weight.input_scales
    for start in range(0, count, _PANELS_AT_ONCE):
        end = min(start + _PANELS_AT_ONCE, count)
        rows, panels = slice(start * PANEL, end * PANEL), slice(index * count + start, index * count + end)
        if isinstance(weight, Tensor):
            dtype = next(dtype for dtype, storage in _STORAGE_DTYPES.items() if storage is group.data.dtype)
            _write_steps(_by_panel(weight[rows]), group.data[panels].view(dtype))
        else:
            _write_quantized(weight, rows, group, panels)


def quantized_panels(matrix: PackedMatrix) -> AnyIntegerPanels | FloatCodePanels:
    """Returns a quantized matrix as the matmuls take it."""
    assert matrix.scales is not None
    assert matrix.group_scales is not None
    is_half = matrix.group_scales.dtype is torch.float16  # numba has no float16
    group_scales = matrix.group_scales.view(torch.int16) if is_half else matrix.group_scales
    arrays = matrix.data.numpy(), matrix.scales.numpy(), group_scales.numpy()
    if not (integer_panels := panels_type(matrix.format, matrix.group_size, matrix.in_features)):
        return FloatCodePanels(*arrays, matrix.group_size)
    assert matrix.zero_points is not None
    return integer_panels(*arrays, matrix.zero_points.numpy(), matrix.group_size)


def _by_panel(rows: Tensor) -> Tensor:
    """Pads the rows to whole panels, and returns them as [panels, 32, columns]."""
    padded = functional.pad(rows, (0, 0, 0, -len(rows) % PANEL)) if len(rows) % PANEL else rows
    return padded.view(-1, PANEL, rows.shape[1])


def _write_steps(values: Tensor, panels: Tensor) -> None:
    """Writes `values` as [panels, k steps, 32, values of k in a step]."""
    panels.unflatten(2, (PANEL, -1)).copy_(values.unflatten(2, (panels.shape[1], -1)).transpose(1, 2))


def _write_quantized(weight: QuantizedWeight, rows: slice, group: PackedMatrix, panels: slice) -> None:
    assert group.scales is not None
    assert group.group_scales is not None
    assert group.group_scales.dtype is weight.group_scales.dtype
    codes = _by_panel(weight.codes[rows])
    group.group_scales[panels] = _by_panel(weight.group_scales[rows]).mT
    group.scales[panels] = _by_panel(weight.row_scales[rows, None])[:, :, 0]
    if group.zero_points is None:
        _write_float_codes(codes, group.data[panels])
        if weight.format.code_type == "e4m3":  # the matmul does not check its codes for NaN
            group.scales[panels][(codes & 0x7F).amax(2) == 0x7F] = torch.nan
    elif weight.zero_points is None:  # int8, whose codes become unsigned
        _write_integer_codes(codes ^ INT8_ZERO_POINT, group.data[panels])
        group.zero_points[panels] = INT8_ZERO_POINT | INT8_ZERO_POINT >> 4  # its top four bits, in each half of a byte
    else:
        _write_integer_codes(codes, group.data[panels])
        low, high = _by_panel(weight.zero_points[rows]).mT.split(LANES, dim=2)
        group.zero_points[panels] = low | high << 4


def _write_float_codes(codes: Tensor, panels: Tensor) -> None:
    for half, half_codes in enumerate(codes.split(LANES, dim=1)):
        panels.view(torch.uint8)[:, :, half::2] = half_codes.mT


def _write_integer_codes(codes: Tensor, panels: Tensor) -> None:
    words = panels.view(torch.int32)
    padded = codes.new_zeros(*codes.shape[:2], 4 * words.shape[1] * PLANES)
    padded[:, :, : codes.shape[2]] = codes
    words.copy_(padded.view(torch.int32).mT.unflatten(1, (-1, PLANES)))


@work_item
def _unpack_row(item: int, panels: NDArray[Any], rows: Ints, out: Floats) -> None:
    panel, column = divmod(rows[item], PANEL)
    for k in range(out.shape[1]):
        out[item, k] = panel_element(at(panels, (panel, 0, 0)), k, column)


@compiled
def unpack_rows(pool: ThreadPool, panels: NDArray[Any], rows: Ints, out: Floats) -> None:
    _unpack_row(pool, len(rows), (panels, rows, out))


@work_item
def _unpack_int8_row(item: int, weights: Int8Panels, rows: Ints, out: Floats) -> None:
    panel, column = divmod(rows[item], PANEL)
    for k in range(out.shape[1]):
        index, plane = divmod(k // 4, PLANES)
        code = at(weights.codes, (panel, index, plane, 4 * column))[k % 4]
        out[item, k] = (np.float32(code) - np.float32(INT8_ZERO_POINT)) * weights.scales[panel, column]


@compiled
def unpack_int8_rows(pool: ThreadPool, weights: Int8Panels, rows: Ints, out: Floats) -> None:
    _unpack_int8_row(pool, len(rows), (weights, rows, out))
