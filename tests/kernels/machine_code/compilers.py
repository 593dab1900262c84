"""Runs a module under one of two Triton compilers. It gets a process of its own, since the tests' Triton interprets."""

import json
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import pytest

INSTALLED = metadata.version("triton")
"""The dev extra in pyproject.toml pins this one."""
OLDEST = "3.6.0"
"""It comes with torch 2.11. `scripts/setup-old-triton` installs it beside the other."""
OLDEST_FOLDER = Path(sys.prefix, f"triton-{OLDEST}")


def report_of(module, *arguments, compiler):
    """The JSON that `python -m tests.kernels.machine_code.MODULE` writes."""
    paths = sys.path
    if compiler != INSTALLED:
        if not OLDEST_FOLDER.is_dir():
            pytest.skip(f"Triton {compiler} is not installed; run scripts/setup-old-triton.")
        paths = [str(OLDEST_FOLDER), *paths]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        command = [sys.executable, "-m", f"tests.kernels.machine_code.{module}", *arguments, "--json", file.name]
        subprocess.run(command, env=environment, check=True)
        report = json.load(file)
    assert report["triton"] == compiler, f"Triton {report['triton']} ran in place of {compiler}."
    return report
