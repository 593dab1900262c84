"""Pooling: the running sum or maximum of each sequence's hidden states.

Layout: hidden states are [rows, features], and the totals are float32 [batch slots, features]. A program takes a run of
one sequence's features.

Reduction order: one row at a time, rising, onto the total so far. So it does not matter how a prompt was chunked.
"""

import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.language import ceil_div

_COLUMNS = 128


@triton.jit(do_not_specialize_on_alignment=["row_starts", "batch_slots"])
def _pool_rows(
    x: tl.tensor,
    row_starts: tl.tensor,
    batch_slots: tl.tensor,
    totals: tl.tensor,
    MAXIMUM: tl.constexpr,
    FEATURES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, feature = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    target, live = totals + tl.load(batch_slots + sequence) * FEATURES + feature, feature < FEATURES
    total = tl.load(target, live, 0.0)
    for row in range(tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)):
        value = tl.load(x + row * FEATURES + feature, live, 0.0).to(tl.float32)
        total = tl.maximum(total, value, propagate_nan=tl.PropagateNan.ALL) if MAXIMUM else total + value
    tl.store(target, total, live)


def pool_rows(x: Tensor, row_starts: Tensor, batch_slots: Tensor, totals: Tensor, maximum: bool) -> None:
    features = x.shape[1]
    _pool_rows[len(batch_slots), ceil_div(features, _COLUMNS)](
        x, row_starts, batch_slots, totals, maximum, features, _COLUMNS, num_warps=4
    )
