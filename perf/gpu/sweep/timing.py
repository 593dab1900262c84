"""Times a call as a step would run it, and says whether one tile is faster than another beyond the noise."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

Work = Callable[[], object]
Samples = Sequence[Sequence[float]]
"""Microseconds: several samples for each of a key's calls."""

_CALLS_PER_GRAPH = 4
_REPLAYS = 5
_MIN_GAIN = 0.03
_MAX_LOSS = 0.05
"""On any one call. A tile for every token count must not buy its gain at one count with a large loss at another."""
_SHORTEST_US = 0.1


class Timer(Protocol):
    rounds: int
    """How often to measure the best candidate and the fallback in turn, before the candidate is believed."""

    def samples_us(
        self, work: Work, around: Callable[[], AbstractContextManager[Any]] = ..., enough_us: float = ...
    ) -> list[float]:
        """`around` encloses several calls, as a step does. One sample is taken if it is slower than `enough_us`."""


class GraphTimer:
    """Replays calls from a CUDA graph, so that no launch waits for Python.

    In a step, each layer's weights and KV cache come from memory. So each call follows a read of twice the L2 cache's
    size. Those reads are timed alone, and their time is subtracted.
    """

    rounds = 2

    def __init__(self, device: torch.device) -> None:
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._filler = torch.zeros(2 * cache_bytes // torch.float32.itemsize, device=device)
        self._eviction_us = 0.0
        self._eviction_us = min(min(self.samples_us(lambda: None)) for _ in range(5))

    def samples_us(
        self,
        work: Work,
        around: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
        enough_us: float = math.inf,
    ) -> list[float]:
        self._filler.sum()
        work()  # a graph cannot capture the loading of a kernel
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), around():
            for _ in range(_CALLS_PER_GRAPH):
                self._filler.sum()
                work()
        first = self._replay_us(graph)  # it includes the graph's upload
        if first > enough_us:
            return [first]
        return [self._replay_us(graph) for _ in range(_REPLAYS)]

    def _replay_us(self, graph: torch.cuda.CUDAGraph) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(2):  # the GPU is busy with these while the host queues the rest
            self._filler.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return max(1000 * float(start.elapsed_time(end)) / _CALLS_PER_GRAPH - self._eviction_us, _SHORTEST_US)


class HostTimer:
    """For the interpreter, whose times mean nothing."""

    rounds = 1

    def samples_us(
        self,
        work: Work,
        around: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
        enough_us: float = math.inf,
    ) -> list[float]:
        began_at_s = time.perf_counter()
        with around():
            work()
        return [1e6 * (time.perf_counter() - began_at_s)]


def relative_time(candidate: Samples, fallback: Samples) -> float:
    """The geometric mean over the calls, so that a decode step counts as much as a long prefill."""
    ratios = [statistics.median(own) / statistics.median(other) for own, other in zip(candidate, fallback, strict=True)]
    return statistics.geometric_mean(ratios) if max(ratios) <= 1 + _MAX_LOSS else math.inf


def wins(candidate: Samples, fallback: Samples) -> bool:
    """The median must gain `_MIN_GAIN`, and the candidate's upper quartile must be below the fallback's lower one."""
    slow = [[sorted(samples)[len(samples) * 3 // 4]] for samples in candidate]
    fast = [[sorted(samples)[len(samples) // 4]] for samples in fallback]
    apart = statistics.geometric_mean(own / other for (own,), (other,) in zip(slow, fast, strict=True)) < 1
    return apart and relative_time(candidate, fallback) <= 1 - _MIN_GAIN
