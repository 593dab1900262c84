"""The interpreter's reversed grids and poisoned outputs (see `interpreting`) catch the faults that they are for."""

import pytest
import torch
import triton
import triton.language as tl

from steadylm.kernels.interface import Heads, MoERouting
from tests.kernels.cuda.cases import ON_CARD, Pool, assert_same_bits, kernels, normal
from tests.kernels.cuda.interpreting import BAD_INTEGER, program_order

pytestmark = [
    pytest.mark.skipif(ON_CARD, reason="a card chooses its own order"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, of the NaNs in the pool's unused slots
]


@triton.jit
def _count_on_from_the_previous_program(out, AXIS: tl.constexpr):
    program = tl.program_id(AXIS)
    tl.store(out + program, tl.load(out + program - 1, mask=program > 0, other=0) + 1)


@triton.jit
def _zero_all_but_the_last(out, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out + index, 0, mask=index < SIZE - 1)


@pytest.mark.parametrize("axis", range(3))
def test_a_kernel_that_depends_on_program_order_goes_wrong(axis):
    def counted():
        out = torch.zeros(4, dtype=torch.int32)
        _count_on_from_the_previous_program[(*[1] * axis, 4)](out, axis)
        return out.tolist()

    with program_order(reverse=False):
        assert counted() == [1, 2, 3, 4]
    assert counted() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("dtype", "poison"),
    [(torch.float32, torch.nan), (torch.float16, torch.nan), (torch.int32, BAD_INTEGER), (torch.uint8, 0xFF)],
    ids=str,
)
def test_an_element_that_a_kernel_leaves_unwritten_is_poison(dtype, poison):
    like = torch.zeros(4, dtype=dtype)
    for out in (torch.empty(4, dtype=dtype), torch.empty_like(like), like.new_empty(4)):
        _zero_all_but_the_last[(1,)](out, 4)
        torch.testing.assert_close(out, torch.tensor([0, 0, 0, poison], dtype=dtype), equal_nan=True)


@pytest.mark.parametrize("deterministic", [True, False])
def test_both_orders_give_the_same_bits(deterministic):
    """Each kernel that works from a shared list or workspace is launched with several programs."""
    backend, pool = kernels(deterministic=deterministic), Pool([260, 3], Heads(2, 1, 16), 32, torch.float32)
    x, weights = normal(40, 48), normal(3, 70, 48, seed=1)

    def results():
        choices, expert_weights = backend.moe_route(normal(40, 3), None, MoERouting(2))
        expert_outputs = backend.grouped_linear(x, backend.pack_group(weights, 3), backend.group_rows(choices, 3))
        attended = pool.attend(backend, [(0, 259, 260), (1, 0, 3)])
        return (
            backend.moe_combine(expert_outputs, expert_weights),
            backend.linear(x, backend.pack(weights[0])),
            attended,
        )

    backwards = results()
    with program_order(reverse=False):
        for forward, backward in zip(results(), backwards, strict=True):
            assert_same_bits(forward, backward)
