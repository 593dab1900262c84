"""Running tests against the stub of a GPU (perf/gpu/stub/pytest_plugin.py), which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def pytest_on_stub(*arguments):
    """Runs pytest against the GPU stub. Returns the finished process, with stderr merged into `stdout`."""
    options = ["-p", "perf.gpu.stub.pytest_plugin", "-p", "no:cacheprovider", "-q", "--tb=short"]
    changes = {"TRITON_INTERPRET": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the other plugins take seconds to load
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | changes,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
