"""The CPU's graph replay is compiled at start-up, although no warm-up step replays."""

import numba

from steadylm.kernels.cpu import graph_replay, thread_pool
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.cpu.simd import compiled


def test_replay_is_compiled_before_the_first_pass(monkeypatch):
    not_yet_compiled = compiled(thread_pool.replay.py_func)
    monkeypatch.setattr(graph_replay, "replay", not_yet_compiled)
    CpuKernels(1).with_graph_replay(lambda batch: batch.token_ids)
    assert not_yet_compiled.signatures == [(numba.int64[::1], numba.int64[::1])]
