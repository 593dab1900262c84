"""Tests that `test_stub.py` runs in a process of their own, under the stub's pytest plugin.

Those named `test_planted_*` hold a mistake, and must fail with the words in their docstrings.
"""

import gc
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from perf.gpu.stub.launcher import LaunchError
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.runner.device import CudaDevice
from steadylm.scheduler.capacity import Capacity

CUDA = torch.device("cuda")
pytestmark = pytest.mark.on_card


@triton.jit(do_not_specialize=["row_stride"])
def _clear(out, row_stride, COLUMNS: tl.constexpr):
    tl.store(out + tl.program_id(0) * row_stride + tl.arange(0, COLUMNS), 0)


def cleared(rows=4, columns=8):
    out = torch.empty(rows, columns, device=CUDA)
    _clear[(rows,)](out, columns, columns)
    return out


def test_planted_host_tensor():
    """was given a tensor on cpu as `out`"""
    _clear[(4,)](torch.empty(4, 8), 8, 8)


def test_planted_unknown_stride():
    """no parameter with `stride` in its name is 16"""
    _clear[(4,)](torch.empty(4, 16, device=CUDA)[:, :8], 8, 8)


def test_planted_grid():
    """CUDA's limits"""
    _clear[1, 2**16](cleared(), 8, 8)


def test_planted_mixed_devices():
    """on both the host and the GPU"""
    cleared() + torch.ones(8)


def test_planted_host_generator():
    """a generator and a tensor on different devices"""
    torch.randn(3, generator=torch.Generator(), device=CUDA)


def test_planted_reference_on_the_host():
    """'device' do not match"""
    torch.testing.assert_close(cleared(), torch.zeros(4, 8))


def test_planted_shape_of_the_reference():
    """'shape' do not match"""
    torch.testing.assert_close(cleared().cpu(), torch.zeros(8, 4))


def test_planted_shapes_that_cannot_be_equal():
    """unequal"""
    assert torch.equal(cleared(), cleared(3)), "unequal"


def test_planted_type_after_a_value():
    """not float16"""
    assert cleared().sum() == 0
    assert cleared().dtype == torch.float16, "not float16"


def test_planted_name_after_a_value():
    """no attribute 'transposed'"""
    assert cleared().tolist() == [[1] * 8] * 4
    cleared().transposed()


def test_planted_read_in_a_graph():
    """while a graph is captured"""
    CudaDevice(CUDA).capture(lambda: cleared()[: int(cleared().sum())])


def test_planted_upload_in_a_graph():
    """A graph may hold only kernels"""
    device = CudaDevice(CUDA)
    device.capture(lambda: device.upload(np.arange(3)))


def test_planted_compile_in_a_graph():
    """was compiled while a graph was captured"""
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        cleared(columns=512)


def test_planted_argument_that_torch_lacks():
    """unexpected keyword argument 'memory_pool'"""
    torch.cuda.graph(torch.cuda.CUDAGraph(), memory_pool=None)


def test_skipped():
    pytest.skip("planted")


def test_a_stride_may_be_passed_and_values_are_passed_over():
    _clear[(4,)](torch.empty(4, 16, device=CUDA)[:, :8], 16, 8)
    assert cleared().tolist() == [[1] * 8] * 4
    torch.testing.assert_close(cleared().cpu(), torch.ones(4, 8))


def test_launches_are_counted_by_kind_and_a_replay_as_one(stub):
    device = stub.device
    replay, variants = device.capture(cleared), len(stub.variants)
    with stub.counting() as launches:
        out = replay()
        out.view(-1)[1:].unsqueeze(0), torch.empty_like(out), out[:0] + 1  # none of these launches anything
        device.upload_into(out, np.zeros((4, 8), np.float32))
        device.download(cleared(0).sum() + cleared(5) + device.upload(np.zeros(8, np.float32)))
    expected = {"graphs": 1, "triton": 1, "torch": 3, "uploads": 2, "downloads": 1}
    _check(launches.totals(), expected)
    _check((launches.triton, launches.torch), ({"_clear": 1}, {"sum": 1, "add": 2}))
    _check((stub.graphs[-1].total, len(stub.variants)), (1, variants))


def test_cuda_device_orders_work_that_is_set_aside():
    device = CudaDevice(CUDA)
    before = device.record_event()
    with device.copy_stream():
        aside = device.record_event()
    beside = device.record_event()
    device.wait_event(aside)
    _check(
        [_follows(aside, before), _follows(beside, aside), _follows(device.record_event(), aside)], [True, False, True]
    )


def test_cuda_device_waits_for_a_download_before_it_reads():
    device = CudaDevice(CUDA)
    before, download = device.record_event(), device.download(cleared())
    _check(
        (download._tensor.is_pinned(), _follows(download._event, before), download._event.awaited), (True, True, False)
    )
    download.wait()
    _check(download._event.awaited, True)


def test_cuda_device_captures_on_a_stream_and_in_a_pool_of_its_own(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph))
    first, second = CudaDevice(CUDA), CudaDevice(CUDA)
    for device in (first, first, second):
        device.capture(cleared)()
    for one, again, other in zip(*(graph.captured_on for graph in graphs), strict=True):
        _check((one is again, one is other), (True, False))


def test_cuda_device_collects_no_garbage_while_it_captures():
    enabled = []
    CudaDevice(CUDA).capture(lambda: enabled.append(gc.isenabled()) or cleared())
    _check([*enabled, gc.isenabled()], [True, False, True])


def test_an_engine_on_cuda_device_never_waits_but_for_its_downloads(stub):
    """The engine has graphs, overlap, sampling, and a pool so small that blocks go to the host cache and come back."""
    config = json.loads(Path("perf/gpu/configs/llama-3.1-8b.json").read_text()) | {
        "num_hidden_layers": 1,
        "vocab_size": 64,
    }
    loaded = stub.load(config, cuda_graph_batch_sizes=(2,), cuda_graph_max_num_tokens=8)
    engine = loaded.build(Capacity(2, 32, 64, 20, 4, 32), CudaDevice(CUDA))
    sampling = SamplingParams(max_tokens=3, seed=0, temperature=0.8, repetition_penalty=1.1, return_log_probs=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with stub.counting() as launches:
            for number, token in enumerate([1, 2, 1]):
                engine.scheduler.add(SequenceRequest(number, 0, 0, (token,) * 57, sampling))
                while engine.has_work:
                    stats = engine.step().stats
        with pytest.raises(LaunchError, match="sync debug mode"):
            cleared().cpu()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    _check((launches.graphs.total() >= 6, stats.total_reused_blocks), (True, 14))


def _follows(later, earlier):
    return later.passed >= earlier.passed


def _check(actual, expected):
    """Unlike an `assert`, the plugin never passes this over."""
    if actual != expected:
        pytest.fail(f"{actual} != {expected}")
