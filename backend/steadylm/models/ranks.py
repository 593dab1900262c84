"""A rank's place among those that a model is spread over, and its share of each dimension."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steadylm.kernels import collectives
from steadylm.kernels.interface import Heads, Kernels


class Share(NamedTuple):
    """Some runs of a dimension's `total` indices. They may repeat."""

    total: int
    runs: tuple[range, ...]

    @classmethod
    def of(cls, dimension: "int | Share") -> "Share":
        return dimension if isinstance(dimension, Share) else cls(dimension, (range(dimension),))

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def is_whole(self) -> bool:
        return self.runs == (range(self.total),)

    def taken_from(self, whole: Tensor, dimension: int = 0) -> Tensor:
        return torch.cat([whole.narrow(dimension, run.start, len(run)) for run in self.runs], dimension)

    def times(self, features: int) -> "Share":
        """From heads, say, to their features."""
        return Share(self.total * features, tuple(range(r.start * features, r.stop * features) for r in self.runs))


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    size: int = 1
    in_order: bool = True
    """Whether sums must not depend on the batch."""
    ep_size: int = 1
    """Experts are dealt out to this many groups of ranks, and each expert is cut among its group."""
    attention_dp: bool = False
    """Whether a rank has every head of its own sequences, instead of its own heads of every sequence."""

    def share(self, total: int, unit: int = 1) -> Share:
        """Whole units, as evenly as they go. The first rank's is the largest, and later ones' may be empty."""
        units, more = divmod(-(-total // unit), self.size)
        start, stop = (min((index * units + min(index, more)) * unit, total) for index in (self.index, self.index + 1))
        return Share(total, (range(start, stop),))

    def heads(self, heads: Heads) -> tuple[Share, Share]:
        """Of the query heads and of the KV heads.

        A KV head is on every rank that has one of its query heads. It is there more than once where that takes it to
        give each the same number of them, so all ranks have as many.
        """
        queries, group = (ALONE if self.attention_dp else self).share(heads.query), heads.query // heads.kv
        return queries, Share(heads.kv, _runs(q // group for q in queries.runs[0][:: math.gcd(group, queries.size)]))

    def experts(self, count: int) -> "tuple[Share, Ranks]":
        """Our experts, and our place among the ranks that have the same."""
        place, group = divmod(self.index, self.ep_size)
        return Ranks(group, self.ep_size).share(count), Ranks(place, self.size // self.ep_size)

    def summed(self, kernels: Kernels, part: Tensor) -> Tensor:
        """Every rank gets the same bits."""
        if self.size == 1 or not len(part):
            return part
        return kernels.through_torch(collectives.summed_in_order if self.in_order else collectives.summed, part)

    def gathered(self, part: Tensor) -> Tensor:
        """Returns every rank's part, stacked in rank order."""
        return collectives.gathered(part)

    def from_first(self, values: Tensor) -> Tensor:
        return values if self.size == 1 else collectives.from_first(values)

    def least(self, kernels: Kernels, number: int) -> int:
        return number if self.size == 1 else collectives.least(number, kernels.device)

    def pooled_memory(self, kernels: Kernels, free_bytes: int) -> int:
        """What all can use together, in equal parts, from what each sees. On a CPU they see the same memory."""
        return self.least(kernels, free_bytes) * (self.size if kernels.device.type == "cuda" else 1)


ALONE = Ranks()


def _runs(indices: Iterable[int]) -> tuple[range, ...]:
    runs: list[range] = []
    for index in indices:
        start = runs.pop().start if runs and runs[-1].stop == index else index
        runs.append(range(start, index + 1))
    return tuple(runs)
