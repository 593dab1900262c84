"""`CudaDevice`'s copies, streams and graphs. They lie among the kernels' tests so that gpu-check runs them."""

import numpy as np
import pytest
import torch

from steadylm.runner.device import CudaDevice
from tests.kernels.cuda.cases import DEVICE

pytestmark = pytest.mark.on_card


@pytest.fixture
def device():
    return CudaDevice(DEVICE)


@pytest.fixture
def _never_waiting(device):
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


def _keep_the_gpu_busy():
    """Occupies the GPU for some milliseconds, so that the host runs ahead of the work that it queues next."""
    x = torch.zeros(4096, 4096, device=DEVICE)
    for _ in range(4):
        x = x @ x


@pytest.mark.usefixtures("_never_waiting")
def test_values_may_change_as_soon_as_their_upload_is_queued(device):
    values, target = np.arange(6), torch.zeros(8, dtype=torch.int64, device=DEVICE)
    _keep_the_gpu_busy()
    uploaded = device.upload(values)
    device.upload_into(target[2:], values)
    values[:] = -1
    assert (uploaded.shape, uploaded.dtype, uploaded.is_cuda) == ((6,), torch.int64, True)
    assert device.download(uploaded).wait() == [0, 1, 2, 3, 4, 5]
    assert device.download(target).wait() == [0, 0, 0, 1, 2, 3, 4, 5]


@pytest.mark.usefixtures("_never_waiting")
def test_a_copy_set_aside_follows_earlier_work_and_can_be_waited_for(device):
    host, back = device.allocate_host_memory(16), torch.zeros(16, dtype=torch.uint8, device=DEVICE)
    _keep_the_gpu_busy()
    source = torch.full([16], 9, dtype=torch.uint8, device=DEVICE)
    with device.copy_stream():
        host.copy_(source, non_blocking=True)
        back.copy_(host, non_blocking=True)
        copied = device.record_event()
    device.wait_event(copied)
    assert device.download(back).wait() == [9] * 16
    assert copied.query()


def test_a_replay_reads_its_inputs_anew_and_runs_no_python(device):
    inputs, calls = device.upload(np.arange(3)), []

    def double():
        calls.append(None)
        return inputs * 2

    replay = device.capture(double)
    device.upload_into(inputs, np.array([5, 6, 7]))
    result = replay()
    assert len(calls) == 2
    assert device.download(result).wait() == [10, 12, 14]
