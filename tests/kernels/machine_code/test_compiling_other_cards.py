"""The kernels compile for the generations before and after Hopper too."""

import pytest

from tests.kernels.machine_code.compilers import INSTALLED
from tests.kernels.machine_code.variant_checks import VariantChecks

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


class TestAmpere(VariantChecks):
    matrix_name, compiler = "sm_80", INSTALLED


class TestBlackwell(VariantChecks):
    matrix_name, compiler = "sm_100", INSTALLED
