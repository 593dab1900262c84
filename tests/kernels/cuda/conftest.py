import pytest
import torch


@pytest.fixture(autouse=True)
def memory_given_back():
    """Empties torch's CUDA cache after each test. Processes may share a GPU, and some tests take tens of gigabytes."""
    yield
    torch.cuda.empty_cache()
