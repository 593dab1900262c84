"""The `on_card` marker. The kernels' conftest imports it too, since gpu-check loads none above that one."""

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("on_card") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
