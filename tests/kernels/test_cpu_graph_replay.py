"""The CPU's graph replay: it is compiled at start-up, and recording a pass leaves little memory behind."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numba
import psutil
import torch

from steadylm.kernels.cpu import graph_replay, thread_pool
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.cpu.simd import compiled
from steadylm.kernels.interface import ForwardBatch


def test_replay_is_compiled_before_the_first_pass(monkeypatch):
    not_yet_compiled = compiled(thread_pool.replay.py_func)
    monkeypatch.setattr(graph_replay, "replay", not_yet_compiled)
    CpuKernels(1).with_graph_replay(lambda batch: batch.token_ids)
    assert not_yet_compiled.signatures == [(numba.int64[::1], numba.int64[::1])]


def test_recording_collectives_does_not_grow_the_heap_by_each_ones_temporaries():
    """This runs in a new process, because reusing the memory that other tests have freed would hide the growth."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert process.submit(megabytes_added_by_recording, 200).result() < 40


def megabytes_added_by_recording(num_calls):
    """Each call allocates 2 MB of temporaries, as a rank's all-gather might."""
    kernels, ids = CpuKernels(1), torch.zeros(1, dtype=torch.int64)

    def forward(inputs):
        x = torch.ones(256, 1024)
        for _ in range(num_calls):
            x = kernels.call_torch(lambda shard: torch.cat([shard + 1]), x)
        return x

    replaying, before = kernels.with_graph_replay(forward), psutil.Process().memory_info().rss
    assert replaying(ForwardBatch(ids, (), ids))[0, 0] == num_calls + 1
    return (psutil.Process().memory_info().rss - before) / 2**20
