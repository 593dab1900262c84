"""The kernels that only embedding models and rerankers use, against torch in float64."""

from itertools import accumulate

import pytest
import torch
from torch.nn import functional

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.interface import AttentionMetadata, Heads
from tests.kernels.cuda import cases

BACKENDS = {
    "cpu": lambda: CpuKernels(threads=2),
    "reference": lambda: cases.REFERENCE,
    "triton": cases.kernels,
    "triton-float16": lambda: cases.kernels(torch.float16),
}


@pytest.fixture(params=BACKENDS)
def kernels(request):
    return BACKENDS[request.param]()


def normal(kernels, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(kernels.device, kernels.dtype)


def attend(kernels, sequences, heads):
    lengths = list(map(len, sequences))
    starts, none = torch.tensor([0, *accumulate(lengths)], device=kernels.device), torch.empty(0, dtype=torch.int64)
    metadata = AttentionMetadata(none, none, starts, none, none, max(lengths))
    return kernels.attend_bidirectional(torch.cat(sequences), metadata, heads, 0.2).split(lengths)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of the NaNs
@pytest.mark.parametrize("head_size", [5, 32, 72])
def test_a_token_attends_to_all_of_its_own_sequence_and_to_nothing_else(kernels, head_size):
    heads = Heads(2, 2, head_size)
    lengths = [1, 3, 16, 33, 530, 256] if isinstance(kernels, CpuKernels) else [1, 3, 66]
    sequences = list(normal(kernels, sum(lengths), 6 * head_size).split(lengths))
    sequences[1][:] = torch.nan
    for index, (qkv, out) in enumerate(zip(sequences, attend(kernels, sequences, heads), strict=True)):
        queries, keys, values = qkv.double().view(len(qkv), 3, 2, head_size).permute(1, 2, 0, 3)
        expected = ((queries @ keys.mT * 0.2).softmax(-1) @ values).transpose(0, 1).flatten(1)
        cases.assert_close(out, expected.float(), kernels.dtype)
        if kernels.platform.batch_invariant and index != 1:
            cases.assert_same_bits(attend(kernels, [qkv], heads)[0], out)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("maximum", [False, True])
def test_pooling_in_chunks_equals_pooling_at_once(kernels, maximum):
    x = normal(kernels, 12, 150)
    x[3, 7] = torch.nan

    def pool(*steps):
        totals = torch.full((3, 150), -torch.inf if maximum else 0.0, device=kernels.device)
        for row_starts, batch_slots in steps:
            indices = (torch.tensor(each, device=kernels.device) for each in (row_starts, batch_slots))
            kernels.pool_rows(x, *indices, totals, maximum)
        return totals

    at_once = pool(([0, 9, 9, 12], [2, 1, 0]))
    expected = torch.stack([rows.float().amax(0) if maximum else rows.float().sum(0) for rows in (x[9:], x[:9])])
    cases.assert_close(at_once[::2], expected, torch.float32)
    assert (at_once[1] == (-torch.inf if maximum else 0)).all()
    if kernels.platform.batch_invariant:
        cases.assert_same_bits(pool(([0, 4], [2]), ([4, 9, 10], [2, 0]), ([10, 12], [0])), at_once)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("activation", "function"), [("gelu_erf", functional.gelu), ("relu", torch.relu), ("tanh", torch.tanh)]
)
def test_activations(kernels, activation, function):
    extremes = torch.tensor([torch.nan, 0, 1e-20, 100, -100, 3e4, -3e4])
    x = torch.cat([torch.linspace(-9, 9, 2000), extremes]).to(kernels.device, kernels.dtype)[None]
    tolerance = 1e-6 if kernels.dtype == torch.float32 else 1e-3
    out = kernels.activate(x, activation, False).double()
    torch.testing.assert_close(out, function(x.double()), atol=tolerance, rtol=tolerance, equal_nan=True)
