import os

import pytest

from steadylm.config.settings import Settings
from steadylm.frontend.engine_client import plan_placements


@pytest.mark.parametrize(
    ("cores", "visible", "expected"),
    [
        ({0, 1, 2, 3, 8}, None, [([0, 1], "0"), ([2, 3, 8], "1")]),
        ({5}, "GPU-a,GPU-b,GPU-c", [([5], "GPU-a"), ([5], "GPU-b")]),
        ({0, 1}, "3", [([0], "3"), ([1], "")]),
    ],
)
def test_engines_divide_the_cores_and_the_visible_gpus(monkeypatch, cores, visible, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cores)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert list(plan_placements(Settings(dp_size=2))) == expected
