"""A capture on the CPU has the limits of a CUDA graph."""

import numpy as np
import pytest
import torch

from steadylm.runner.cpu_graph import CaptureError
from steadylm.runner.device import Device
from tests.kernels.cuda import cases


def test_a_replay_follows_its_tensors_and_runs_no_python():
    x, total, calls = torch.ones(4), torch.zeros(2), []

    def run():
        calls.append(None)
        total.add_(x[1:3])
        return (x * len(calls)).view(2, 2).T

    replay = Device().capture(run)
    x.copy_(torch.arange(4))
    total.zero_()
    assert [replay().tolist(), replay().tolist()] == [[[0, 4], [2, 6]]] * 2
    assert (len(calls), total.tolist()) == (2, [2, 4])


@pytest.mark.skipif(cases.ON_CARD, reason="the kernels are not interpreted")
def test_a_replay_launches_interpreted_kernels_with_the_captured_numbers():
    kernels, x, weight, eps = cases.kernels(), torch.zeros(2, 8), torch.ones(8), [3.0]
    replay = Device().capture(lambda: kernels.add_rms_norm(x, kernels.new_residual(x), weight, eps[0]))
    x.fill_(1)
    eps[0] = 0.0
    assert replay().tolist() == [[0.5] * 8] * 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x * int(x.max()),
        lambda x: x if x.any() else -x,
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x * len(x.tolist()),
        lambda x: x + torch.tensor([1.0, 2.0]),
        lambda x: x + Device().upload(np.ones(2, np.float32)),
    ],
    ids=["item", "branch", "nonzero", "mask", "tolist", "constant", "upload"],
)
def test_traffic_with_the_host_fails_the_capture(mistake):
    x = torch.ones(2)
    with pytest.raises(CaptureError, match="between the host and the device"):
        Device().capture(lambda: mistake(x))


def test_a_graph_does_not_keep_its_inputs_alive():
    inputs = [torch.ones(2)]
    replay = Device().capture(lambda: inputs[0][:1] + 1)
    assert replay().tolist() == [2]
    inputs.clear()
    with pytest.raises(CaptureError, match="has been freed"):
        replay()
