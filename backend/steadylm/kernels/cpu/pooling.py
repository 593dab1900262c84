"""Pooling: the running sum or maximum of each sequence's hidden states.

Layout: hidden states are [rows, features], and the totals are [batch slots, features]. A work item is one sequence.

Reduction order: one row at a time, ascending, onto the total so far. So it does not matter how a prompt was chunked.
"""

from steadylm.kernels.cpu.simd import LANES, Floats, Ints, at, compiled, if_greater, load, store
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item


@work_item
def _pool_rows(item: int, x: Floats, row_starts: Ints, batch_slots: Ints, maximum: bool, totals: Floats) -> None:
    size, target = x.shape[1], at(totals, (batch_slots[item], 0))
    for row in range(row_starts[item], row_starts[item + 1]):
        for i in range(0, size, LANES):
            total, value = load(target, i, size, 0.0), load(at(x, (row, 0)), i, size, 0.0)
            if maximum:  # the last case is a tie, or else a NaN on either side, which must last
                total = if_greater(total, value, total, if_greater(value, total, value, total + (value - value)))
            else:
                total = total + value
            store(target, i, size, total)


@compiled
def pool_rows(pool: ThreadPool, x: Floats, row_starts: Ints, batch_slots: Ints, maximum: bool, totals: Floats) -> None:
    _pool_rows(pool, len(batch_slots), (x, row_starts, batch_slots, maximum, totals))
