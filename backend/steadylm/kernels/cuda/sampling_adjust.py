"""Biases, penalties and grammar masks, applied to logits in place.

Layout: that of `Adjustments`; a program takes one tile of one entry's logits. Nothing is reduced, and each operation
is rounded by itself as IEEE 754 says, so the result is the reference's to the bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.card import Card
from steadylm.kernels.cuda.sampling_rows import LogitsTile, row_of, whole_rows
from steadylm.kernels.interface import Adjustments

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_FALLBACK = LogitsTile(2048, warps=8)


@triton.jit(do_not_specialize_on_alignment=["logits", "entries", "rows", "biases", "counts", "penalties", "masks"])
def _adjust(
    logits: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    biases: tl.tensor,
    counts: tl.tensor,
    penalties: tl.tensor,
    masks: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    entry, row = tl.load(entries + tl.program_id(0)), tl.load(rows + tl.program_id(0)).to(tl.int64)
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = tokens < VOCABULARY
    targets = row_of(logits, entry, VOCABULARY) + tokens
    bias = tl.load(row_of(biases, row, VOCABULARY) + tokens, mask=inside, other=0.0)
    count = tl.load(row_of(counts, row, VOCABULARY) + tokens, mask=inside, other=0)
    bits = tl.load(masks + row * ((VOCABULARY + 7) // 8) + (tokens >> 3), mask=inside, other=0).to(tl.int32)
    penalties += row * 3
    repetition, presence, frequency = tl.load(penalties), tl.load(penalties + 1), tl.load(penalties + 2)

    x = tl.load(targets, mask=inside, other=0.0) + bias
    penalised = tl.where(x > 0, tl.div_rn(x, tl.broadcast_to(repetition, [TILE])), x * repetition)
    penalised = tl.where(penalised > _LARGEST, _LARGEST, tl.where(penalised < -_LARGEST, -_LARGEST, penalised))
    x = tl.where((count > 0) & (tl.abs(x) <= _LARGEST), penalised, x)
    x = tl.where(count > 1, x - ((count >> 1).to(tl.float32) * frequency + presence), x)
    tl.store(targets, tl.where(((bits >> (tokens & 7)) & 1) == 1, x, float("-inf")), mask=inside)


def _tiles() -> list[LogitsTile]:
    return [LogitsTile(size, size // (32 * per_thread)) for size in (1024, 2048, 4096) for per_thread in (4, 8, 16)]


def adjust(logits: Tensor, entries: Tensor, rows: Tensor, adjustments: Adjustments, card: Card) -> None:
    if len(entries):
        bias, counts, penalties, masks = adjustments
        vocabulary = logits.shape[1]
        tile = card.tiles.choose("adjust_logits", str(vocabulary), None, _FALLBACK, _tiles)
        _adjust[len(entries), triton.cdiv(vocabulary, tile.logits)](
            whole_rows(logits),
            entries.contiguous(),
            rows.contiguous(),
            whole_rows(bias),
            whole_rows(counts),
            penalties.contiguous(),
            masks.contiguous(),
            VOCABULARY=vocabulary,
            TILE=tile.logits,
            num_warps=tile.warps,
            enable_fp_fusion=False,
        )
