import pytest
import torch


@pytest.fixture(autouse=True)
def memory_given_back():
    """Several processes may share a card, and some of these tests take tens of gigabytes."""
    yield
    torch.cuda.empty_cache()
