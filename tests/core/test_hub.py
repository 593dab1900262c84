import io
import sys

import pytest

from steadylm.core.hub import open_checkpoint
from steadylm.core.settings import DEFAULT_MODEL


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_cached_model_opens_without_progress_bars(real_model, monkeypatch, on_terminal):
    class Stderr(io.StringIO):
        def isatty(self):
            return on_terminal

    monkeypatch.setattr(sys, "stderr", Stderr())
    assert open_checkpoint(DEFAULT_MODEL, weights=True).folder == real_model
    assert not sys.stderr.getvalue().strip()
