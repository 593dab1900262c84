"""Tensor parallelism (TP), expert parallelism (EP) and DP attention: a rank's shards, and its collectives."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steadylm.kernels import collectives
from steadylm.kernels.interface import Heads, Kernels


class Shard(NamedTuple):
    """The indices that a rank holds of a dimension of size `total`. A replicated index appears in several ranges."""

    total: int
    ranges: tuple[range, ...]

    @classmethod
    def of(cls, dimension: "int | Shard") -> "Shard":
        """A plain size stands for the whole dimension."""
        return dimension if isinstance(dimension, Shard) else cls(dimension, (range(dimension),))

    @classmethod
    def concat(cls, parts: Sequence["Shard"], blocks: int = 1) -> "Shard":
        """Returns the shard of a dimension that fuses several, as `in_proj` does. It lists `parts` one after another.

        The stored dimension may be interleaved: it is `blocks` blocks, and each has an equal slice of every part.
        """
        total, offset, ranges = sum(part.total for part in parts), 0, []
        for part in parts:
            width = part.total // blocks
            for piece in _cut_at_multiples(part.ranges, width):
                block, start = divmod(piece.start, width)
                start += block * (total // blocks) + offset
                ranges.append(range(start, start + len(piece)))
            offset += width
        return cls(total, _join_neighbors(ranges))

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges))

    @property
    def start(self) -> int:
        return self.ranges[0].start

    @property
    def is_whole(self) -> bool:
        return self.ranges == (range(self.total),)

    def select(self, whole: Tensor, dim: int = 0) -> Tensor:
        """Returns this shard of a tensor. It is a copy, unless the shard is the whole."""
        return whole if self.is_whole else torch.cat([whole.narrow(dim, r.start, len(r)) for r in self.ranges], dim)

    def scaled(self, factor: int) -> "Shard":
        """For example, `heads.scaled(head_size)` is the shard of those heads' features."""
        return Shard(self.total * factor, tuple(range(r.start * factor, r.stop * factor) for r in self.ranges))


@dataclass(frozen=True)
class TPGroup:
    """The ranks that run one model together, and this process's place among them."""

    rank: int = 0
    size: int = 1
    batch_invariant: bool = True
    """Whether all-reduces sum in rank order, so that their result does not depend on the batch."""
    ep_size: int = 1
    """The experts are divided among this many groups of ranks, and each expert is sharded within its group."""
    attention_dp: bool = False
    """Under DP attention, a rank runs all heads of its own sequences. Under TP, it runs its own heads of all."""

    def shard(self, total: int, unit: int = 1) -> Shard:
        """Divides a dimension evenly, in multiples of `unit`.

        Rank 0's shard is the largest, and others may be empty.
        """
        units, extra = divmod(-(-total // unit), self.size)
        start, stop = (min((rank * units + min(rank, extra)) * unit, total) for rank in (self.rank, self.rank + 1))
        return Shard(total, (range(start, stop),))

    def shard_heads(self, heads: Heads) -> tuple[Shard, Shard]:
        """Returns this rank's query heads and KV heads.

        A KV head is replicated on every rank that has one of its query heads. The kernels need each KV head to serve
        equally many query heads, so it may also repeat within a rank. With 6 query heads, 3 KV heads and 2 ranks,
        rank 0 has query heads 0, 1, 2 and KV heads 0, 0, 1. All ranks end up with the same number of KV heads.
        """
        queries, group_size = (SINGLE_RANK if self.attention_dp else self).shard(heads.query), heads.query // heads.kv
        step = math.gcd(group_size, queries.size)
        kv_heads = (head // group_size for head in queries.ranges[0][::step])
        return queries, Shard(heads.kv, _join_neighbors(range(head, head + 1) for head in kv_heads))

    def shard_experts(self, num_experts: int) -> "tuple[Shard, TPGroup]":
        """Returns this rank's experts, and the TP group of the ranks that hold the same experts."""
        tp_rank, ep_rank = divmod(self.rank, self.ep_size)
        return TPGroup(ep_rank, self.ep_size).shard(num_experts), TPGroup(tp_rank, self.size // self.ep_size)

    def all_reduce(self, kernels: Kernels, x: Tensor) -> Tensor:
        """Sums `x` over the ranks. Every rank gets the same bits."""
        if self.size == 1 or not len(x):
            return x
        reduce = collectives.all_reduce_in_rank_order if self.batch_invariant else collectives.all_reduce
        return kernels.call_torch(reduce, x)

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's `x`, stacked in rank order."""
        return collectives.all_gather(x)

    def broadcast(self, values: Tensor) -> Tensor:
        return values if self.size == 1 else collectives.broadcast(values)

    def all_reduce_min(self, kernels: Kernels, number: int) -> int:
        return number if self.size == 1 else collectives.all_reduce_min(number, kernels.device)

    def pooled_memory(self, kernels: Kernels, free_bytes: int) -> int:
        """Returns the bytes that all ranks can use together, in equal parts. CPU ranks share one memory."""
        return self.all_reduce_min(kernels, free_bytes) * (self.size if kernels.platform.is_gpu else 1)


SINGLE_RANK = TPGroup()


def _join_neighbors(pieces: Iterable[range]) -> tuple[range, ...]:
    ranges: list[range] = []
    for piece in pieces:
        start = ranges.pop().start if ranges and ranges[-1].stop == piece.start else piece.start
        ranges.append(range(start, piece.stop))
    return tuple(ranges)


def _cut_at_multiples(ranges: Iterable[range], width: int) -> Iterator[range]:
    for whole in ranges:
        for edge in range(whole.start - whole.start % width, whole.stop, width):
            yield range(max(edge, whole.start), min(edge + width, whole.stop))
