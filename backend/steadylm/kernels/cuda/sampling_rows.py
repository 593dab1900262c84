"""Finding a row of a [rows, vocabulary] table of 4-byte elements.

Left to itself, Triton would compile a kernel again for a slice that is aligned differently, and might sum in another
order there. So the kernels ignore the address, and the vocabulary alone decides how wide their loads are.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class LogitsTile(NamedTuple):
    logits: int
    """Those of one row that a program holds at a time."""
    warps: int


@triton.jit
def row_of(table: tl.tensor, row: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    start = table + row.to(tl.int64) * VOCABULARY
    if VOCABULARY % 4 == 0:
        start = tl.multiple_of(start, 16)
    return start


def whole_rows(table: Tensor) -> Tensor:
    """The table, once it is known to be as `row_of` assumes. Any run of a fresh tensor's rows is."""
    if not table.is_contiguous() or table.itemsize != 4 or (table.shape[1] % 4 == 0 and table.data_ptr() % 16):
        raise ValueError(f"Expected whole, aligned rows of 4-byte elements, got {table.dtype} by {table.stride()}.")
    return table
