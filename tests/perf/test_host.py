"""What a step of a 32-layer model launches, counted against the stub by the benchmark of the host."""

import json
import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def costs():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return json.loads(
        subprocess.check_output(
            [sys.executable, "-m", "perf.engine.host_overhead", "--steps=2", "--json"], env=environment
        )
    )


def test_every_step_is_one_graph_and_compiles_nothing(costs):
    assert {name.split(",")[0] for name in costs} == {"decode", "mixed", "verifying"}
    assert {(cost["graphs"], cost["compiles"]) for cost in costs.values()} == {(1, 0)}


def test_a_step_has_at_most_20_other_launches_unless_it_admits_requests_with_penalties(costs):
    many = {name: cost["other_launches"] for name, cost in costs.items() if cost["other_launches"] > 20}
    assert many == {"mixed, penalties": 26}
