import pytest
import torch

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.interface import Heads
from tests.kernels.cuda import cases
from tests.kernels.test_encoder_kernels import BACKENDS, attend, normal


@pytest.mark.parametrize("backend", BACKENDS)
def test_ranges_of_patches_add_up_to_bidirectional_attention(backend):
    kernels, heads = BACKENDS[backend](), Heads(2, 2, 20)
    cuts = [0, 1, 300, 530] if isinstance(kernels, CpuKernels) else [0, 1, 20, 70]
    qkv = normal(kernels, cuts[-1], 6 * heads.size)
    parts = torch.cat([kernels.attend_patches(qkv, rows, heads, 0.2) for rows in map(range, cuts, cuts[1:])])
    (whole,) = attend(kernels, [qkv], heads)
    if kernels.platform.batch_invariant:
        cases.assert_same_bits(parts, whole)
    else:
        cases.assert_close(parts, whole.float(), kernels.dtype)
