"""The tile sweep at real sizes, with a stub in place of the GPU. `sweep_on_stub.py` has the checks."""

import os
import subprocess
import sys

import pytest


@pytest.mark.long
@pytest.mark.parametrize(
    "check", ["compilers_fill_the_cache_and_name_each_flaw", "every_model_is_swept_and_an_engine_uses_the_table"]
)
def test_against_the_stub(check, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-m", "tests.perf.gpu.sweep_on_stub", check, tmp_path], env=environment, check=True)
