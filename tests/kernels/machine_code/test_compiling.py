"""What real models launch on an H100 compiles to sound machine code. Triton caches it, so a second run is faster."""

import pytest

from tests.kernels.machine_code.compilers import INSTALLED, OLDEST
from tests.kernels.machine_code.variant_checks import HopperChecks, VariantChecks


class TestQuickSubset(VariantChecks):
    """The matmuls and the attention of two quantized models, under the compiler that makes more faults."""

    matrix_name, compiler = "quick", OLDEST


@pytest.mark.long
@pytest.mark.timeout(1800)
class TestHopper(HopperChecks):
    compiler = INSTALLED
