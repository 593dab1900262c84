"""The matmul half of the kernel interface: packs weights, and chooses between our kernels and cuBLAS."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.cuda import linear, packing
from steadylm.kernels.cuda.card import Card
from steadylm.kernels.cuda.options import KernelOptions
from steadylm.kernels.groups import check_fits, filled
from steadylm.kernels.interface import Grouping, Matrix
from steadylm.kernels.weights import Weight


class CudaMatmuls:
    def __init__(self, device: torch.device, dtype: torch.dtype, options: KernelOptions, card: Card) -> None:
        if dtype == torch.float32:
            torch.set_float32_matmul_precision("highest")
        self.device, self.dtype, self.options, self.card = device, dtype, options, card

    def pack(self, weight: Weight, exact: bool = False) -> Matrix:
        group = filled(partial(packing.blank, count=1, dtype=self.dtype, device=self.device), self.repack, [weight], 1)
        matrix = packing.member(group, 0)
        if self._multiplies(matrix):
            linear.prepare(matrix, self.dtype, self.card)
        return matrix

    def pack_group(self, weights: Iterable[Weight], count: int, exact: bool = False) -> Matrix:
        blank = partial(packing.blank, count=count, dtype=self.dtype, device=self.device)
        group = filled(blank, self.repack, weights, count)
        linear.prepare_group(group, self.dtype, self.card)
        return group

    def repack(self, group: Matrix, index: int, weight: Weight) -> None:
        check_fits(group, weight)
        packing.write(packing.member(group, index), weight)

    def embed(self, matrix: Matrix, token_ids: Tensor) -> Tensor:
        assert not matrix.group_size
        return functional.embedding(token_ids, matrix.data)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self._multiplies(matrix):
            return linear.multiply(x, matrix, self.dtype, self.card)
        return functional.linear(x, matrix.data)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self._multiplies(matrix):
            return linear.multiply(x, matrix, torch.float32, self.card)
        if not len(x):
            return x.new_empty(0, matrix.out_features, dtype=torch.float32)
        if self.device.type != "cpu" and self.dtype != torch.float32:
            return torch.mm(x, matrix.data.T, out_dtype=torch.float32)
        return functional.linear(x.float(), matrix.data.float())

    def _multiplies(self, matrix: Matrix) -> bool:
        """Whether our kernel does, and not cuBLAS."""
        return self.options.deterministic or matrix.group_size > 0

    def group(self, choices: Tensor, count: int) -> Grouping:
        return linear.sort(choices, count)

    def grouped_linear(self, x: Tensor, group: Matrix, grouping: Grouping) -> Tensor:
        return linear.multiply_groups(x, group, grouping, self.card)
