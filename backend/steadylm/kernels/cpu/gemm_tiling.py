"""Divides a matmul into tasks. A task multiplies one block of rows by one panel of one matrix.

Layout: the matrices of a group have their panels end to end. A grouped matmul gathers its rows in order of their
matrices, so that each row block uses only one matrix. It then scatters the results back.

Reduction order: the tasks do not affect it, because none divides the k axis.
"""

import numpy as np

from steadylm.kernels.cpu.microkernels import PANEL, TILE_ROWS
from steadylm.kernels.cpu.simd import LANES, Floats, Ints, Pointer, at, compiled, load, store
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item

SortedRows = tuple[Ints, ...]
"""Three arrays: `order`, the rows sorted by matrix; `starts`, each matrix's first index in `order`; and `first_blocks`.

Rows that select no matrix come last in `order`. The other two arrays end with a total.
"""
UNSORTED: SortedRows = (np.empty(0, np.int64),) * 3
"""For a matmul with a single matrix."""

_MAX_GROUPED_BLOCK_ROWS = 48


@work_item
def _sort_rows(_item: int, choices: Ints, sorted_rows: SortedRows) -> None:
    """A stable counting sort."""
    order, starts, first_blocks = sorted_rows
    count = len(starts) - 1
    cursors = np.zeros(count + 1, np.int64)
    for choice in choices.flat:
        cursors[choice if 0 <= choice < count else count] += 1
    start = blocks = 0
    for matrix in range(count + 1):
        rows = cursors[matrix]
        cursors[matrix], starts[matrix], first_blocks[matrix] = start, start, blocks
        start, blocks = start + rows, blocks + -(-rows // _MAX_GROUPED_BLOCK_ROWS)
    for row, choice in enumerate(choices.flat):
        matrix_id = choice if 0 <= choice < count else count
        order[cursors[matrix_id]] = row
        cursors[matrix_id] += 1


@compiled
def sort_rows(pool: ThreadPool, choices: Ints, sorted_rows: SortedRows) -> None:
    _sort_rows(pool, 1, (choices, sorted_rows))


@work_item
def _gather_rows(item: int, x: Floats, sorted_rows: SortedRows, gathered: Floats, out: Floats) -> None:
    order, starts, _ = sorted_rows
    for index in rows_of(item, len(order)):
        if index < starts[-1]:
            source, target = at(x, (order[index] // (len(order) // len(x)), 0)), at(gathered, (index, 0))
            for i in range(x.shape[1]):
                target[i] = source[i]
        else:
            target = at(out, (order[index], 0))
            for i in range(out.shape[1]):
                target[i] = 0


@compiled
def gather_rows(pool: ThreadPool, x: Floats, sorted_rows: SortedRows, gathered: Floats, out: Floats) -> None:
    """Copies the rows into sorted order. A row that selects no matrix gets its zeros in `out` instead."""
    _gather_rows(pool, num_items(len(out)), (x, sorted_rows, gathered, out))


@work_item
def _scale_inputs(item: int, x: Floats, starts: Ints, input_scales: Floats, out: Floats) -> None:
    for row in rows_of(item, len(x)):
        matrix = np.searchsorted(starts[1:-1], row, side="right")
        source, scales, target = at(x, (row, 0)), at(input_scales, (matrix, 0)), at(out, (row, 0))
        for i in range(x.shape[1]):
            target[i] = source[i] * scales[i]


@compiled
def scale_inputs(pool: ThreadPool, x: Floats, sorted_rows: SortedRows, input_scales: Floats, out: Floats) -> None:
    """Multiplies each sorted row by the input scales of its matrix."""
    _scale_inputs(pool, num_items(len(x)), (x, sorted_rows[1], input_scales, out))


@compiled
def row_block_size(rows: int, max_rows: int) -> int:
    """Returns a size that makes the row blocks about equal, and whole numbers of register tiles."""
    blocks = max(-(-rows // max_rows), 1)
    return max(-(-rows // (blocks * TILE_ROWS)), 1) * TILE_ROWS


@compiled
def max_tasks(sorted_rows: SortedRows, block_rows: int, shape: tuple[int, int]) -> int:
    """Bounds the tasks for a result of this shape. A replayed job keeps its count, so the choices cannot affect it."""
    (rows, width), count = shape, len(sorted_rows[1]) - 1
    blocks = -(-rows // block_rows) if count < 0 else min(rows, count + rows // _MAX_GROUPED_BLOCK_ROWS)
    return blocks * -(-width // PANEL)


@compiled
def locate_task(
    item: int, sorted_rows: SortedRows, block_rows: int, shape: tuple[int, int]
) -> tuple[int, int, int, int]:
    """Returns an item's first row, row count, panel and first column.

    Spare items get no rows, and are spread evenly.
    """
    (_, starts, first_blocks), panels = sorted_rows, -(-shape[1] // PANEL)
    if not len(starts):
        first, panel = item // panels * block_rows, item % panels
        return first, min(block_rows, shape[0] - first), panel, panel * PANEL
    items, tasks = max_tasks(sorted_rows, block_rows, shape), first_blocks[-1] * panels
    index = item * tasks // items
    if (item + 1) * tasks // items == index:
        return 0, 0, 0, 0
    block, panel = divmod(index, panels)
    matrix, upper = 0, len(starts) - 1
    while upper - matrix > 1:
        middle = (matrix + upper) // 2
        matrix, upper = (middle, upper) if first_blocks[middle] <= block else (matrix, middle)
    rows, blocks = starts[upper] - starts[matrix], first_blocks[upper] - first_blocks[matrix]
    first, end = (block - first_blocks[matrix]) * rows // blocks, (block - first_blocks[matrix] + 1) * rows // blocks
    return starts[matrix] + first, end - first, matrix * panels + panel, panel * PANEL


@compiled
def locate_result(order: Ints, row: int, column: int, out: Floats) -> Pointer:
    """Returns where in `out` a sorted row's results belong, from `column` on."""
    return at(out, (order[row] if len(order) else row, column))


@compiled
def scatter_rows(sums: Floats, order: Ints, first: int, column: int, out: Floats) -> None:
    """Copies a task's results, [rows, 32], to their rows of `out`."""
    count = min(PANEL, out.shape[1] - column)
    for row in range(len(sums)):
        target = locate_result(order, first + row, column, out)
        for i in range(0, count, LANES):
            store(target, i, count, load(at(sums, (row, i)), 0, LANES, 0.0))
