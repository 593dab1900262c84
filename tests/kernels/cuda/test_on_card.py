"""Every test that needs a GPU runs against the stub of one, so that its mistakes show before a GPU's time is spent."""

import re

from perf.gpu.checks.kernel_tests import EXCLUDED
from tests.support.on_stub import ROOT, pytest_on_stub

_KERNELS = ROOT / "tests/kernels"


def _check_passes(*arguments):
    process = pytest_on_stub(*arguments)
    assert process.returncode == 0, process.stdout
    assert "ERROR" not in process.stdout


def test_the_kernels_tests_run_as_gpu_check_runs_them():
    """The tests that the interpreter can run are included: with a GPU, they too take other paths and move tensors."""
    ignored = (f"--ignore={ROOT / path}" for path in EXCLUDED)
    _check_passes(_KERNELS, f"--confcutdir={_KERNELS}", *ignored, "-k", "on_card or cuda or gpu or triton")


def test_no_on_card_test_lies_where_gpu_check_would_miss_it():
    marks = re.compile(r"mark\.on_card|on_card\(|skipif\(\s*not [\w.]*(ON_CARD|cuda\.is_available)")
    marked = {path for path in (ROOT / "tests").rglob("test_*.py") if marks.search(path.read_text())}
    assert marked
    assert {path for path in marked if _KERNELS not in path.parents} == set()
