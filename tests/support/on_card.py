"""Skips tests marked `on_card` when there is no GPU.

`tests/kernels/conftest.py` imports this hook too, because gpu-check does not load the top-level conftest.
"""

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("on_card") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
