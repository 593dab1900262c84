"""Collectives over torch.distributed's default group. Every rank must make the same calls in the same order."""

import torch
from torch import Tensor, distributed


def all_gather(shard: Tensor) -> Tensor:
    """Returns [ranks, *shard.shape]."""
    shards = shard.new_empty(distributed.get_world_size(), *shard.shape)
    gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor  # its older name
    gather(shards.flatten(0, 1), shard)
    return shards


def all_reduce(shard: Tensor) -> Tensor:
    """Sums in place. The backend's order depends on the ranks and on the shape, so only a sum of integers is exact."""
    distributed.all_reduce(shard)
    return shard


def broadcast(values: Tensor) -> Tensor:
    """Overwrites `values` with rank 0's."""
    distributed.broadcast(values, 0)
    return values


def all_reduce_min(number: int, device: torch.device) -> int:
    return int(all_gather(torch.tensor([number], device=device)).min())
