"""What the vision towers launch on an H100 compiles to sound machine code."""

import pytest

from perf.gpu.stub.launcher import CARDS
from tests.kernels.machine_code.compilers import INSTALLED, report_of
from tests.kernels.machine_code.variant_checks import MAX_SPILLED_BYTES

FAULTS = ("hazards", "inner_loop_spills", "is_serialized", "fuses")


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_towers_kernels_are_sound_and_compiled_at_start_up():
    report = report_of("compiling_towers", compiler=INSTALLED)
    assert report["late"] == []
    assert {"_matmul", "_attend_bidirectional"} <= {variant["name"] for variant in report["variants"]}
    for variant in report["variants"]:
        assert not any(variant[fault] for fault in FAULTS), variant
        assert variant["spilled_bytes"] <= MAX_SPILLED_BYTES, variant
        assert variant["shared_bytes"] <= CARDS[90].shared_bytes, variant
