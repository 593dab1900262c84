"""On an H100, attention sums in the same layouts for a rank's heads as for all heads."""

import pytest

from tests.kernels.machine_code.compilers import INSTALLED, report_of


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_shards_sums_and_matmuls_have_the_wholes_layouts():
    for whole, shard in report_of("compiling_shards", compiler=INSTALLED)["layouts"].values():
        assert whole["sums"]
        assert whole["dots"]
        assert shard == whole
