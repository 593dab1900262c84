"""The whole of `test_compiling.py`'s matrix, under the oldest supported compiler."""

import pytest

from tests.kernels.machine_code.compilers import OLDEST
from tests.kernels.machine_code.variant_checks import HopperChecks

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


class TestHopper(HopperChecks):
    compiler = OLDEST
