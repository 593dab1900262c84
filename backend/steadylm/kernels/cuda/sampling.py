"""The kernels that work on logits: sampling without a sort, logprobs, and bias, penalties and token masks.

Layout: [rows, vocabulary]. For sampling and logprobs, one program takes a row, a tile at a time. A greedy row is read
once and a random one twice. Top-k and top-p each add a search for the lowest logit to keep, which narrows at least
eightfold with each pass.

Reduction order: a tree within each tile, then over the tiles. A search sums lane by lane along the row, then across the
lanes. A vocabulary has one tile size, whatever the number of rows. The kernels ignore a tensor's alignment, because
Triton would otherwise compile a variant for it that might sum in another order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.language import ceil_div, padded
from steadylm.kernels.interface import LogitsAdjustments, SamplingMetadata
from steadylm.kernels.platform import GpuInfo
from steadylm.protocol.outputs import NO_TOKEN

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_LOG2_E = tl.constexpr(1.4426950408889634)
_WAYS = tl.constexpr(8)
_HALVINGS = tl.constexpr(48.0)
"""A search drops weights below 2**-48. A whole vocabulary of them comes to less than one step of a uniform."""


class LogitsTile(NamedTuple):
    logits: int
    """Those of one row that a program holds at a time."""
    warps: int


@triton.jit
def _row_start(table: tl.tensor, row: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    start = table + row.to(tl.int64) * VOCABULARY
    if VOCABULARY % 4 == 0:
        start = tl.multiple_of(start, 16)
    return start


def _check_rows(table: Tensor) -> Tensor:
    """Checks that the table is aligned as `_row_start` assumes, as any run of a new tensor's rows is."""
    if not table.is_contiguous() or table.itemsize != 4 or (table.shape[1] % 4 == 0 and table.data_ptr() % 16):
        raise ValueError(f"Expected whole, aligned rows of 4-byte elements, got {table.dtype} by {table.stride()}.")
    return table


@triton.jit
def _load(logits: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.load(logits + tokens, mask=tokens < VOCABULARY, other=-_INFINITY)


@triton.jit
def _argmax(
    logits: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit, NaN counting as infinite, and the first token that has it."""
    peak, token = tl.full([], -_INFINITY, tl.float32), tl.full([], 0, tl.int32)
    for tile in range(TILES):
        x = _load(logits, tile * TILE + tl.arange(0, TILE), VOCABULARY)
        best, index = tl.max(tl.where(x == x, x, _INFINITY), 0, return_indices=True)
        token = tl.where(best > peak, tile * TILE + index, token)
        peak = tl.maximum(peak, best)
    return peak, token


@triton.jit
def _measure_pivots(
    logits: tl.tensor,
    pivots: tl.tensor,
    low: tl.tensor,
    beyond: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    WEIGHTED: tl.constexpr,
    VOCABULARY: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One pass: the mass from each pivot up, the least logit from `low` up, and the largest below `beyond`."""
    masses = tl.zeros([_WAYS, STEP], tl.float32)
    least, most = tl.full([1, STEP], _INFINITY, tl.float32), tl.full([1, STEP], -_INFINITY, tl.float32)
    for start in range(0, VOCABULARY, STEP):
        # Loaded with both axes, since adding one afterwards would move the logits through shared memory.
        x = _load(logits, start + tl.arange(0, STEP)[None, :], VOCABULARY)
        least = tl.where(x >= low, tl.minimum(least, x), least)
        most = tl.where(x < beyond, tl.maximum(most, x), most)
        weights = tl.exp2((x - peak) * scale) if WEIGHTED else 1.0
        masses = tl.where(x >= pivots[:, None], masses + weights, masses)
    return tl.sum(masses, 1), tl.min(tl.min(least, 1), 0), tl.max(tl.max(most, 1), 0)


@triton.jit
def _cutoff(
    logits: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    amount: tl.tensor,
    WEIGHTED: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A bound that keeps the fewest of the logits from `low` up that make `amount`: a count, or a share of weight.

    The last logit to keep is at least `low`, at most `high` and below `beyond`. A pass measures the mass from each
    pivot up, and draws the bounds in to the logits that lie between them, so that one value left ends the search.
    """
    high, beyond = peak, tl.full([], _INFINITY, tl.float32)
    total = tl.full([], 0, tl.float32)
    while low < high:
        pivots = low + (high - low) * (tl.arange(0, _WAYS).to(tl.float32) * (1 / _WAYS))
        masses, least, most = _measure_pivots(logits, pivots, low, beyond, peak, scale, WEIGHTED, VOCABULARY, TILE // 4)
        total = tl.maximum(total, tl.max(masses, 0))  # that of the first pass's first pivot
        needed = amount * total if WEIGHTED else amount
        low = tl.max(tl.where(masses >= needed, tl.maximum(pivots, least), least), 0)
        beyond = tl.min(tl.where(masses < needed, pivots, beyond), 0)
        exact = tl.max((masses == needed).to(tl.int32), 0) > 0
        high = tl.where(exact, low, tl.minimum(beyond, most))
    return low


@triton.jit
def _kept_weights(x: tl.tensor, peak: tl.tensor, scale: tl.tensor, cutoff: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    weights = tl.exp2((x - peak) * scale)
    return tl.where((x >= cutoff) & (weights >= min_p), weights, 0.0)


@triton.jit
def _pick(weights: tl.tensor, point: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The first index whose running sum passes `point`, or the last if rounding leaves none. Never a weight of 0.

    A parallel scan rounds each of its sums differently, so it can rise even where the weight is 0.
    """
    indices = tl.arange(0, SIZE)
    last = tl.max(tl.where(weights > 0, indices, 0), 0)
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > point), indices, last), 0)


@triton.jit(do_not_specialize_on_alignment=["logits", "temperatures", "top_ks", "top_ps", "min_ps", "points", "out"])
def _sample(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    points: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits = _row_start(logits, row, VOCABULARY)
    temperature = tl.load(temperatures + row)
    peak, token = _argmax(logits, VOCABULARY, TILE, TILES)
    usable = tl.abs(peak) < _INFINITY
    if usable & (temperature > 0):
        top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
        scale = _LOG2_E / tl.minimum(tl.maximum(temperature, 1e-36), 1e36)  # neither 0 nor infinite
        floor = tl.maximum(peak - _HALVINGS / scale, _LOWEST)
        cutoff = tl.full([], _LOWEST, tl.float32)
        if (top_k > 0) & (top_k < VOCABULARY):
            cutoff = _cutoff(logits, floor, peak, scale, top_k.to(tl.float32), False, VOCABULARY, TILE)
        if (top_p > 0) & (top_p < 1):
            cutoff = _cutoff(logits, tl.maximum(cutoff, floor), peak, scale, top_p, True, VOCABULARY, TILE)

        tiles, masses = tl.arange(0, PADDED_TILES), tl.zeros([PADDED_TILES], tl.float32)
        for tile in range(TILES):
            x = _load(logits, tile * TILE + tl.arange(0, TILE), VOCABULARY)
            masses = tl.where(tiles == tile, tl.sum(_kept_weights(x, peak, scale, cutoff, min_p), 0), masses)
        point = tl.load(points + row) * tl.sum(masses, 0)
        chosen = _pick(masses, point, PADDED_TILES)
        x = _load(logits, chosen * TILE + tl.arange(0, TILE), VOCABULARY)
        weights = _kept_weights(x, peak, scale, cutoff, min_p)
        token = chosen * TILE + _pick(weights, point - tl.sum(tl.where(tiles < chosen, masses, 0.0), 0), TILE)
    tl.store(out + row, tl.where(usable, token, _NO_TOKEN).to(tl.int64))


@triton.jit(do_not_specialize=["columns"], do_not_specialize_on_alignment=["logits", "token_ids", "out"])
def _logprobs(
    logits: tl.tensor,
    token_ids: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits = _row_start(logits, row, VOCABULARY)
    peak, total = tl.full([], _LOWEST, tl.float32), tl.full([], 0, tl.float32)
    for tile in range(TILES):
        x = _load(logits, tile * TILE + tl.arange(0, TILE), VOCABULARY)
        higher = tl.maximum(peak, tl.max(x, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher), 0)
        peak = higher

    start = row.to(tl.int64) * columns
    end = start + columns
    while start < end:
        places = start + tl.arange(0, 128)
        tokens = tl.load(token_ids + places, mask=places < end, other=0)
        chosen_logits = tl.load(logits + tokens, mask=(tokens >= 0) & (tokens < VOCABULARY), other=-_INFINITY)
        tl.store(out + places, chosen_logits - peak - tl.log(total), mask=places < end)
        start += 128


def _tiles() -> list[LogitsTile]:
    """8 or 16 logits a thread."""
    return [LogitsTile(32 * warps * per_thread, warps) for warps in (8, 16, 32) for per_thread in (8, 16)]


def _tiling(kernel: str, vocabulary: int, gpu: GpuInfo) -> dict[str, int]:
    """The fallback has 16 logits a thread, and many threads, since a row has one program. With 32 warps it spills."""
    size = min(max(padded(vocabulary), 512), 8192)
    tile = gpu.tiles.choose(kernel, str(vocabulary), None, LogitsTile(size, warps=size // 512), _tiles)
    sizes = {"VOCABULARY": vocabulary, "TILE": tile.logits, "TILES": ceil_div(vocabulary, tile.logits)}
    return sizes | {"num_warps": tile.warps, "enable_fp_fusion": False}


def sample(logits: Tensor, metadata: SamplingMetadata, gpu: GpuInfo) -> Tensor:
    rows, vocabulary = logits.shape
    out = torch.empty(rows, dtype=torch.int64, device=logits.device)
    if rows:
        tiling = _tiling("sample", vocabulary, gpu)
        tiles = max(padded(tiling["TILES"]), 32)
        _sample[(rows,)](_check_rows(logits), *map(Tensor.contiguous, metadata), out, PADDED_TILES=tiles, **tiling)
    return out


def logprobs(logits: Tensor, token_ids: Tensor, gpu: GpuInfo) -> Tensor:
    """An id outside the vocabulary, such as NO_TOKEN, reads no memory and has no probability."""
    rows, columns = token_ids.shape
    out = torch.empty(rows, columns, dtype=torch.float32, device=logits.device)
    if rows and columns:
        tiling = _tiling("logprobs", logits.shape[1], gpu)
        _logprobs[(rows,)](_check_rows(logits), token_ids.contiguous(), out, columns, **tiling)
    return out


_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_ADJUST_FALLBACK = LogitsTile(2048, warps=8)


@triton.jit(
    do_not_specialize_on_alignment=["logits", "logit_rows", "batch_slots", "biases", "counts", "penalties", "masks"]
)
def _adjust(
    logits: tl.tensor,
    logit_rows: tl.tensor,
    batch_slots: tl.tensor,
    biases: tl.tensor,
    counts: tl.tensor,
    penalties: tl.tensor,
    masks: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, slot = tl.load(logit_rows + tl.program_id(0)), tl.load(batch_slots + tl.program_id(0)).to(tl.int64)
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = tokens < VOCABULARY
    targets = _row_start(logits, row, VOCABULARY) + tokens
    bias = tl.load(_row_start(biases, slot, VOCABULARY) + tokens, mask=inside, other=0.0)
    count = tl.load(_row_start(counts, slot, VOCABULARY) + tokens, mask=inside, other=0)
    bits = tl.load(masks + slot * ((VOCABULARY + 7) // 8) + (tokens >> 3), mask=inside, other=0).to(tl.int32)
    penalties += slot * 3
    repetition, presence, frequency = tl.load(penalties), tl.load(penalties + 1), tl.load(penalties + 2)

    x = tl.load(targets, mask=inside, other=0.0) + bias
    penalized = tl.where(x > 0, tl.div_rn(x, tl.broadcast_to(repetition, [TILE])), x * repetition)
    penalized = tl.where(penalized > _LARGEST, _LARGEST, tl.where(penalized < -_LARGEST, -_LARGEST, penalized))
    x = tl.where((count > 0) & (tl.abs(x) <= _LARGEST), penalized, x)
    x = tl.where(count > 1, x - ((count >> 1).to(tl.float32) * frequency + presence), x)
    tl.store(targets, tl.where(((bits >> (tokens & 7)) & 1) == 1, x, float("-inf")), mask=inside)


def _adjust_tiles() -> list[LogitsTile]:
    return [LogitsTile(size, size // (32 * per_thread)) for size in (1024, 2048, 4096) for per_thread in (4, 8, 16)]


def adjust(
    logits: Tensor, logit_rows: Tensor, batch_slots: Tensor, adjustments: LogitsAdjustments, gpu: GpuInfo
) -> None:
    """Applies bias, penalties and masks in place. Each operation is rounded separately, so the bits equal the
    reference's.
    """
    if len(logit_rows):
        bias, counts, penalties, masks = adjustments
        vocabulary = logits.shape[1]
        tile = gpu.tiles.choose("adjust_logits", str(vocabulary), None, _ADJUST_FALLBACK, _adjust_tiles)
        _adjust[len(logit_rows), triton.cdiv(vocabulary, tile.logits)](
            _check_rows(logits),
            logit_rows.contiguous(),
            batch_slots.contiguous(),
            _check_rows(bias),
            _check_rows(counts),
            penalties.contiguous(),
            masks.contiguous(),
            VOCABULARY=vocabulary,
            TILE=tile.logits,
            num_warps=tile.warps,
            enable_fp_fusion=False,
        )
