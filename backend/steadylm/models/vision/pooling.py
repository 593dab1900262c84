"""Average pooling over a grid of patches."""

import itertools

import torch
from torch import Tensor


def average_pool(grid: Tensor, size: int) -> Tensor:
    """Averages each square of `size` patches a side. Takes [rows, columns, features], and returns [squares, features].

    The sum is in float32, and adds a square's patches row by row. Patches outside a whole square are left out.
    """
    rows, columns = grid.shape[0] // size, grid.shape[1] // size
    total = grid.new_zeros(rows, columns, grid.shape[2], dtype=torch.float32)
    for row, column in itertools.product(range(size), repeat=2):
        total += grid[row : rows * size : size, column : columns * size : size]
    return total.mul_(1 / size**2).flatten(0, 1)
