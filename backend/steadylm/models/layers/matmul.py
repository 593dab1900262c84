"""A packed matrix, or a group of them, with the gather of activations that a matrix in activation order needs."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from steadylm.kernels.interface import Grouping, Kernels, PackedMatrix
from steadylm.kernels.weights import Weight, split_input_order


class Matmul:
    def __init__(self, kernels: Kernels, weight: Weight, pack: Callable[[Weight], PackedMatrix] | None = None) -> None:
        """`pack` defaults to `kernels.pack`."""
        weight, order = split_input_order(weight)
        self._kernels, self.matrix = kernels, (pack or kernels.pack)(weight)
        self._orders = None if order is None else order[None].to(kernels.device)

    def linear(self, x: Tensor) -> Tensor:
        return self._kernels.linear(self._gather(x), self.matrix)

    def logits(self, x: Tensor) -> Tensor:
        return self._kernels.logits(self._gather(x), self.matrix)

    def _gather(self, x: Tensor) -> Tensor:
        return x if self._orders is None else self._kernels.permute_inputs(x, self._orders)


class GroupedMatmul:
    def __init__(self, kernels: Kernels, weights: Iterable[Weight], count: int) -> None:
        """Takes one weight at a time. Each may have its own order, or none."""
        orders: list[Tensor | None] = []

        def without_order(weight: Weight) -> Weight:
            weight, order = split_input_order(weight)
            orders.append(order)
            return weight

        self._kernels, self._group = kernels, kernels.pack_group(map(without_order, weights), count)
        self._orders = None
        if any(order is not None for order in orders):
            in_place = torch.arange(self._group.in_features, device=kernels.device)
            self._orders = torch.stack([in_place if order is None else order.to(kernels.device) for order in orders])

    def __call__(self, x: Tensor, grouping: Grouping) -> Tensor:
        if self._orders is not None:
            x = self._kernels.permute_inputs(x, self._orders, grouping.choices)
        return self._kernels.grouped_linear(x, self._group, grouping)
