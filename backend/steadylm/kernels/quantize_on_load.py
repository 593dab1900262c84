"""Quantizes weights as they load, for `--quantization`. No calibration data is needed.

int4 takes two steps:

1. Each input gets a scale. A model's largest activations meet unusually small weights, which four bits would round to
   0. So such inputs' weights are enlarged, and their activations are shrunk to match. AWQ does this from measured
   activations. Here, as in SINQ, the weights' own sizes stand in for those.
2. Each group of 64 inputs gets the scale and zero point with the least squared error, among 16 candidates.

This file does both in torch, on any device. `cpu/quantize.py` does them many times faster on a CPU.

The results do not depend on the processor or its threads, because each step is one IEEE operation and each sum has a
fixed order. They do not depend on a rank's shard of the outputs either. Only int4's input scales look beyond one
output, and they are measured on the whole matrix.

Reduction order: a block's squares by ascending output, a candidate's sums by ascending input, and the means in
`choose_input_scales` by ascending index.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.integer_formats import INT4, INT8
from steadylm.kernels.weights import QuantizedWeight, Weight, dequantize, select_outputs

GROUP_SIZE = 64
STEP_COUNTS = tuple(14 + index / 4 for index in range(16))
"""Each candidate divides a group's range into this many steps. With more than 15, the ends are clipped."""
BLOCK_ROWS = 64
"""The weights' sizes are measured in blocks of this many outputs, because a fused matrix's parts differ."""
INT4_ITEMSIZE = 0.5 + 3 / GROUP_SIZE
"""The bytes of one weight: its code, and its share of a float16 scale and of a zero point."""

_INT4_CHUNK_ELEMENTS, _INT8_CHUNK_ELEMENTS = 2**23, 2**19
"""These bound the float32 copies. int4 is sized for a GPU, and int8 for a CPU's cache."""
_MEASURED_ELEMENTS = 2**25
"""About how much of a matrix `in_whole_blocks` yields at a time."""
_FLOAT16_MAX = torch.finfo(torch.float16).max


def quantize_int8(weight: Tensor) -> QuantizedWeight:
    """Each output feature gets its own scale, which maps its largest magnitude to 127."""
    rows, columns = weight.shape
    codes, scales = weight.new_empty(rows, columns, dtype=torch.int8), weight.new_empty(rows, dtype=torch.float32)
    chunks = (each.split(max(_INT8_CHUNK_ELEMENTS // columns, 1)) for each in (weight, codes, scales))
    for values, chunk_codes, chunk_scales in zip(*chunks, strict=True):
        # A divisor that is a plain number may become a multiplication by its reciprocal.
        chunk_scales.copy_(values.abs().amax(1)).div_(torch.full_like(chunk_scales, 127))
        chunk_codes.copy_((values / chunk_scales[:, None]).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127))
    return QuantizedWeight(INT8, codes.view(torch.uint8), scales.new_ones(rows, 1), columns, scales)


def fits_int4(weight: Tensor) -> bool:
    """Two codes share a byte, so the number of inputs must be even."""
    return weight.numel() > 0 and weight.shape[1] % 2 == 0


def to_int4(weight: Weight, device: torch.device, whole: Iterable[Weight] | None = None) -> Weight:
    """A weight that is quantized already, or that does not fit int4, stays as it is.

    If `weight` has only some outputs of a matrix, `whole` yields the parts that the whole matrix fuses.
    """
    if not isinstance(weight, Tensor) or not fits_int4(weight):
        return weight
    if device.type == "meta":
        return _int4_without_values(*weight.shape)
    weight = weight.to(device)
    squares = torch.cat([_sum_block_squares(rows.to(device)) for rows in in_whole_blocks(whole or [weight])])
    input_scales = choose_input_scales(squares)
    chunks = weight.split(max(_INT4_CHUNK_ELEMENTS // weight.shape[1], 1))
    parts = zip(*(_quantize_groups(chunk / input_scales) for chunk in chunks), strict=True)
    codes, scales, zero_points = (torch.cat(tensors) for tensors in parts)
    return int4_weight(codes, scales, zero_points, input_scales)


def in_whole_blocks(parts: Iterable[Weight]) -> Iterator[Tensor]:
    """Yields the rows of the matrix that fuses `parts`, a few blocks at a time, so that it is never built.

    A block may span several parts. Only the matrix's last block may be short.
    """
    left_over: list[Tensor] = []
    for part in parts:
        step = max(_MEASURED_ELEMENTS // (part.shape[1] * BLOCK_ROWS), 1) * BLOCK_ROWS
        for start in range(0, part.shape[0], step):
            piece = select_outputs(part, slice(start, start + step))
            rows = piece if isinstance(piece, Tensor) else dequantize(piece)
            if left_over:
                rows = torch.cat([left_over.pop(), rows])
            end = len(rows) - len(rows) % BLOCK_ROWS
            if end:
                yield rows[:end]
            if end < len(rows):
                left_over.append(rows[end:])
    yield from left_over


def choose_input_scales(squares: Tensor) -> Tensor:
    """`squares` is [blocks, inputs]: the sum of each block's squared weights.

    An input's weights will be divided by its scale, and its activations multiplied by it. In each block, the input's
    squares are taken relative to the average input's. The scale is the root of their harmonic mean, so it is small if
    the weights are small in any block. No scale exceeds 1, or float16 activations could overflow.

    This is in NumPy, whose `cumsum` has a defined order, and whose `sqrt` is the processor's correctly rounded one.
    """
    blocks, inputs = squares.shape
    totals = np.zeros(inputs, np.float64)
    with np.errstate(all="ignore"):  # a block of zeros gives NaN
        for block in squares.cpu().numpy():
            relative = block.astype(np.float64) / (block.cumsum(dtype=np.float64)[-1] / inputs)
            totals += 1 / (np.where(np.isfinite(relative), relative, 1) + 0.01)
    scales = np.minimum(1 / np.sqrt(totals / blocks), 2) / 2
    return torch.from_numpy(scales.astype(np.float32)).bfloat16().float().to(squares.device)


def int4_weight(codes: Tensor, scales: Tensor, zero_points: Tensor, input_scales: Tensor) -> QuantizedWeight:
    """`codes` are padded to whole groups."""
    codes, ones = codes[:, : len(input_scales) // 2], input_scales.new_ones(len(codes))
    return QuantizedWeight(INT4, codes, scales, GROUP_SIZE, ones, zero_points, input_scales=input_scales)


def _int4_without_values(rows: int, columns: int) -> QuantizedWeight:
    """The tile sweep lists a model's kernels on the meta device, where there are no weights to measure."""
    groups, empty = -(-columns // GROUP_SIZE), partial(torch.empty, device="meta")
    codes, input_scales = empty(rows, groups * GROUP_SIZE // 2, dtype=torch.uint8), empty(columns, dtype=torch.float32)
    scales, zero_points = (empty(rows, groups, dtype=each) for each in (torch.float16, torch.uint8))
    return int4_weight(codes, scales, zero_points, input_scales)


def _multiply_add(totals: Tensor, first: Tensor, second: Tensor) -> None:
    """Adds `first * second` to float32 totals. The product is exact in float64, whether or not torch fuses it."""
    totals.addcmul_(first, second.double())


def _sum_block_squares(rows: Tensor) -> Tensor:
    totals = rows.new_zeros(-(-len(rows) // BLOCK_ROWS), rows.shape[1], dtype=torch.float32)
    for offset in range(min(BLOCK_ROWS, len(rows))):
        values = rows[offset::BLOCK_ROWS].float()
        _multiply_add(totals[: len(values)], values, values)
    return totals


def _quantize_groups(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, scales and zero points. A group that is not finite gets a NaN scale."""
    values = functional.pad(rows, (0, -rows.shape[1] % GROUP_SIZE)).reshape(len(rows), -1, GROUP_SIZE)
    scales, zero_points = _best_candidates(values)
    scales = scales.clamp(max=_FLOAT16_MAX).where(values.isfinite().all(2, keepdim=True), torch.nan).half()
    codes = ((values / scales).round() + zero_points).nan_to_num(0).clamp(0, 15).to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales[:, :, 0], zero_points[:, :, 0].to(torch.uint8)


def _best_candidates(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each group's scale and zero point. `values` is [rows, groups, inputs of a group]."""
    low, high = values.amin(2, keepdim=True).clamp(max=0), values.amax(2, keepdim=True).clamp(min=0)
    inverses = values.new_tensor(STEP_COUNTS) / (high - low).clamp(min=1e-30)
    zero_points = (7.5 - (low + high) * 0.5 * inverses).round().nan_to_num(0).clamp(0, 15)
    lowest, highest = -zero_points, 15 - zero_points
    correlations, squares = torch.zeros_like(inverses), torch.zeros_like(inverses)
    for value in values.split(1, dim=2):
        levels = (value * inverses).round_().clamp_(lowest, highest)
        _multiply_add(correlations, levels, value)
        squares.addcmul_(levels, levels)  # small integers, so this is exact
    scales = correlations / squares.clamp(min=1)  # the least-squares fit
    fits = scales * correlations  # the squared error is the sum of squares less this
    is_best = fits == fits.amax(2, keepdim=True)
    scale = scales.where(is_best, 0).amax(2, keepdim=True)  # a tie goes to the larger scale, and then zero point
    return scale, zero_points.where(is_best & (scales == scale), 0).amax(2, keepdim=True)
