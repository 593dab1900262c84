"""Tensor parallelism (TP), expert parallelism (EP) and DP attention: a rank's shards, and its collectives."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels import collectives
from steadylm.kernels.interface import Heads, Kernels

SHARD_UNIT = 16
"""Features are sharded in multiples of this. Whole SIMD vectors keep the kernels on their fast paths."""


class Shard(NamedTuple):
    """The indices that a rank holds of a dimension of size `total`. A replicated index appears in several ranges."""

    total: int
    ranges: tuple[range, ...]
    single_rank_ranges: tuple[range, ...] | None = None
    """What a single rank would hold instead, if that is not the whole dimension in its stored order.

    int4's input scales depend on a matrix's rows and their order, so `Linear` measures them on a single rank's matrix.
    """

    @classmethod
    def of(cls, dimension: "int | Shard") -> "Shard":
        """A plain size stands for the whole dimension."""
        return dimension if isinstance(dimension, Shard) else cls(dimension, (range(dimension),))

    @classmethod
    def of_sizes(cls, sizes: Sequence[int], rank: int) -> "Shard":
        """Returns one rank's shard of a dimension that is cut into runs of these sizes, in rank order."""
        start = sum(sizes[:rank])
        return cls(sum(sizes), (range(start, start + sizes[rank]),))

    @classmethod
    def derive(cls, function: Callable[..., "Shard"], *sources: "Shard") -> "Shard":
        """Returns `function(*sources)`, and records what it would give on a single rank."""
        unsharded = function(*(source.unsharded for source in sources))
        return function(*sources)._replace(single_rank_ranges=None if unsharded.is_whole else unsharded.ranges)

    @classmethod
    def concat(cls, parts: Sequence["Shard"], blocks: int = 1) -> "Shard":
        """Returns the shard of a dimension that fuses several, as `in_proj` does. It lists `parts` one after another.

        The stored dimension may be interleaved: it is `blocks` blocks, and each has an equal slice of every part.
        """
        return cls.derive(partial(_concat, blocks), *parts)

    @property
    def unsharded(self) -> "Shard":
        """What a single rank holds of this dimension."""
        return Shard(self.total, self.single_rank_ranges or (range(self.total),))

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

    def or_stand_in(self) -> "Shard":
        """Replaces an empty shard with a few features, whose results nobody uses.

        So the kernels never see an empty matrix, and every rank reads and checks the same tensors.
        """
        return self if self.size else Shard(self.total, (range(min(SHARD_UNIT, self.total)),))

    def scaled(self, factor: int) -> "Shard":
        """For example, `heads.scaled(head_size)` is the shard of those heads' features."""
        return Shard.derive(partial(_scaled, factor), self)


@dataclass(frozen=True)
class TPGroup:
    """The ranks that run one model together, and this process's place among them."""

    rank: int = 0
    size: int = 1
    tp_invariant: bool = True
    """Whether the ranks give the bits of a single rank. No sum may then cross ranks: see `OutputProjection`."""
    ep_size: int = 1
    """The experts are divided among this many groups of ranks, and each expert is sharded within its group."""
    attention_dp: bool = False
    """Under DP attention, a rank runs all heads of its own sequences. Under TP, it runs its own heads of all."""

    @property
    def attention_group(self) -> "TPGroup":
        """The ranks that divide a mixer's heads. Under DP attention, each rank is a group of its own."""
        return SINGLE_RANK if self.attention_dp else self

    def shard_sizes(self, total: int, unit: int = 1) -> tuple[int, ...]:
        """Divides a dimension evenly, in multiples of `unit`, and returns each rank's size.

        Rank 0's shard is the largest, and others may be empty.
        """
        units, extra = divmod(-(-total // unit), self.size)
        edges = (min((rank * units + min(rank, extra)) * unit, total) for rank in range(self.size + 1))
        return tuple(stop - start for start, stop in itertools.pairwise(edges))

    def shard(self, total: int, unit: int = 1) -> Shard:
        """Returns this rank's shard, of those that `shard_sizes` makes."""
        return Shard.of_sizes(self.shard_sizes(total, unit), self.rank)

    def shard_heads(self, heads: Heads) -> tuple[Shard, Shard]:
        """Returns this rank's query heads and KV heads.

        A KV head is replicated on every rank that has one of its query heads. The kernels need each KV head to serve
        equally many query heads, so it may also repeat within a rank. With 6 query heads, 3 KV heads and 2 ranks,
        rank 0 has query heads 0, 1, 2 and KV heads 0, 0, 1. All ranks end up with the same number of KV heads.
        """
        queries, group_size = self.attention_group.shard(heads.query), heads.query // heads.kv
        step = math.gcd(group_size, queries.size)
        kv_heads = (head // group_size for head in queries.ranges[0][::step])
        return queries, Shard(heads.kv, _join_neighbors(range(head, head + 1) for head in kv_heads))

    def shard_experts(self, num_experts: int) -> "tuple[Shard, TPGroup]":
        """Returns this rank's experts, and the TP group of the ranks that hold the same experts."""
        tp_rank, ep_rank = divmod(self.rank, self.ep_size)
        expert_tp_group = TPGroup(tp_rank, self.size // self.ep_size, self.tp_invariant)
        return TPGroup(ep_rank, self.ep_size).shard(num_experts), expert_tp_group

    def local_outputs(self, total: int) -> Shard:
        """Returns the outputs that this rank computes of a layer's last projection. See `OutputProjection`."""
        return self.shard(total, SHARD_UNIT).or_stand_in() if self.tp_invariant else Shard.of(total)

    def combine_outputs(self, kernels: Kernels, local_output: Tensor, total: int) -> Tensor:
        """Returns the whole result, from each rank's columns if TP-invariant, and otherwise from its partial sum."""
        if self.size == 1:
            return local_output
        if self.tp_invariant:
            return self.all_gather_columns(kernels, local_output, self.shard_sizes(total, SHARD_UNIT))
        return self.all_reduce(kernels, local_output)

    def all_reduce(self, kernels: Kernels, x: Tensor) -> Tensor:
        """Sums `x` over the ranks. Every rank gets the same bits."""
        if self.size == 1 or not len(x):
            return x
        return kernels.call_torch(collectives.all_reduce, x)

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's `x`, stacked in rank order."""
        return collectives.all_gather(x)

    def all_gather_columns(self, kernels: Kernels, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Joins the ranks' columns side by side. Rank `i` gives the first `sizes[i]` columns of its `x`, maybe none."""
        if self.size == 1:
            return x
        if not len(x):
            return x.new_empty(0, sum(sizes))
        return kernels.call_torch(partial(self._all_gather_columns, sizes), x)

    def _all_gather_columns(self, sizes: Sequence[int], x: Tensor) -> Tensor:
        """An all-gather needs equal shapes, so each shard is padded to the widest and cut back afterwards."""
        padding = max(sizes) - x.shape[1]
        shards = self.all_gather(functional.pad(x, (0, padding)) if padding else x)
        return torch.cat([shard[:, :size] for shard, size in zip(shards, sizes, strict=True)], 1)

    def all_reduce_disjoint(self, kernels: Kernels, x: Tensor) -> Tensor:
        """Each element of `x` is given by one rank, and is +0 on all others. Returns the given elements, bit for bit.

        They are summed as integers, because a sum of floats would turn -0 into +0. `x` may be overwritten.
        """
        if self.size == 1 or not len(x):
            return x
        words = torch.uint8 if x.shape[-1] * x.element_size() % 4 else torch.int32  # NCCL has no int16
        return self.all_reduce(kernels, x.view(words)).view(x.dtype)

    def broadcast(self, values: Tensor) -> Tensor:
        return values if self.size == 1 else collectives.broadcast(values)

    def all_reduce_min(self, kernels: Kernels, number: int) -> int:
        return number if self.size == 1 else collectives.all_reduce_min(number, kernels.device)

    def pooled_memory(self, kernels: Kernels, free_bytes: int) -> int:
        """Returns the bytes that all ranks can use together, in equal parts. CPU ranks share one memory."""
        return self.all_reduce_min(kernels, free_bytes) * (self.size if kernels.platform.is_gpu else 1)


SINGLE_RANK = TPGroup()


def _scaled(factor: int, shard: Shard) -> Shard:
    return Shard(shard.total * factor, tuple(range(r.start * factor, r.stop * factor) for r in shard.ranges))


def _concat(blocks: int, *parts: Shard) -> Shard:
    total, offset, ranges = sum(part.total for part in parts), 0, []
    for part in parts:
        width = part.total // blocks
        for piece in _cut_at_multiples(part.ranges, width):
            block, start = divmod(piece.start, width)
            start += block * (total // blocks) + offset
            ranges.append(range(start, start + len(piece)))
        offset += width
    return Shard(total, _join_neighbors(ranges))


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
