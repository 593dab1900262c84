"""Short forms of the hang-up benchmark. They check what happens, and not how fast."""

import math
from collections import Counter

import psutil
import pytest

from perf.load.raw_stream import Outcome
from perf.reliability.hang_ups.__main__ import judge
from perf.reliability.hang_ups.crowd import Route
from perf.reliability.hang_ups.measure import Recovery, measure
from perf.reliability.hang_ups.throttle import stopped_half_the_time
from perf.reliability.prober import Probes
from tests.support.server import running_server
from tests.support.waiting import wait_until

STREAMS = 500


@pytest.fixture(scope="module")
def roomy_server(tiny_model):
    with running_server(tiny_model, "--kv_cache_max_tokens=16384") as server:
        yield server


@pytest.mark.parametrize("route", Route)
def test_a_crowd_that_hangs_up_leaves_nothing_behind(roomy_server, route):
    finished = "steadylm_requests_ended_total{length}"
    before = roomy_server.metrics()[finished]
    recovery = measure(roomy_server, route, STREAMS)
    assert recovery.live_at_hang_up + recovery.ended_early.total() >= STREAMS
    assert max(recovery.free_s, recovery.served_s) < math.inf
    assert recovery.ended_early[Outcome.FAILED] == 0
    assert {probes.failures for probes in recovery.probes} == {0}
    # The server is free because it stopped the crowd's requests, and not because it finished them.
    assert roomy_server.metrics()[finished] - before < STREAMS / 10


def test_the_throttle_stops_a_server_and_leaves_it_running(roomy_server):
    engine = roomy_server.find_process("steadylm.engine.process")
    with stopped_half_the_time(roomy_server):
        wait_until(lambda: engine.status() == psutil.STATUS_STOPPED)
    assert psutil.STATUS_STOPPED not in [process.status() for process in roomy_server.processes()]


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, []),
        ({"free_s": 5.1}, ["everything"]),
        ({"served_s": math.inf}, ["a"]),
        ({"ended_early": Counter({Outcome.REFUSED: 1})}, ["9"]),
        ({"started_afterwards": 4}, ["4"]),
        ({"probes": [Probes("/health", 9, 0, 0.6)]}, ["/health:"]),
        ({"probes": [Probes("/health", 9, 1, 0.1)]}, ["/health:"]),
    ],
)
def test_the_verdict_notices_each_missed_target(changes, failed):
    recovery = Recovery(**vars(Recovery(2, 9, Counter(), 1, 1, 0, 0, 1, [Probes("/health", 9, 0, 0.1)])) | changes)
    assert [check.text.split()[0] for check in judge(recovery, 5) if not check.passed] == failed
