"""Ranks as threads of the test's own process, for checking layers in many layouts without starting an engine."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from steadylm.models.tensor_parallel import TPGroup


class Exchange:
    """Where the ranks meet. Only one of them computes at a time, so they may use kernels that are not thread-safe."""

    def __init__(self, size):
        self._barrier, self._turn, self._given = threading.Barrier(size), threading.Lock(), [None] * size
        self.log = []
        """The name and the tensor of each collective that rank 0 has called."""

    def share(self, name, rank, tensor):
        """Returns all ranks' tensors, stacked."""
        self._given[rank] = tensor.clone()
        if rank == 0:
            self.log.append((name, self._given[rank]))
        self._turn.release()
        try:
            self._barrier.wait()
            stacked = torch.stack(self._given)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return stacked

    def run(self, job):
        """Returns `job(rank)` for each rank."""

        def in_turn(rank):
            with self._turn, torch.no_grad():
                try:
                    return job(rank)
                except Exception:
                    self._barrier.abort()
                    raise

        with ThreadPoolExecutor(len(self._given)) as threads:
            futures = [threads.submit(in_turn, rank) for rank in range(len(self._given))]
        failed_first = sorted(futures, key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError))
        return [future.result() for future in failed_first]


@dataclass(frozen=True)
class ThreadRank(TPGroup):
    exchange: Exchange | None = None

    def all_gather(self, x):
        return self.exchange.share("all-gather", self.rank, x)

    def all_reduce(self, kernels, x):
        if not len(x):
            return x
        return kernels.call_torch(lambda x: self.exchange.share("all-reduce", self.rank, x).sum(0, dtype=x.dtype), x)
