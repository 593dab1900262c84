import pytest
import torch

from tests.kernels.cuda.interpreting import PoisonedAllocations, program_order
from tests.support.on_card import pytest_runtest_setup  # noqa: F401


@pytest.fixture(autouse=True)
def unforgiving_interpreter():
    """Without a GPU, the kernels' tests run every grid backwards and start from poisoned outputs.

    The tests of models and engines run the grids forwards, so both orders are covered.
    """
    if torch.cuda.is_available():
        yield
        return
    with program_order(reverse=True), PoisonedAllocations():
        yield
