"""A short form of the overload benchmark. It checks what happens, and not how fast."""

import math

import pytest

from perf.load.raw_stream import Outcome
from perf.reliability.overload.__main__ import judge
from perf.reliability.overload.measure import Phase, Run, Sent, measure
from tests.support.server import running_server
from tests.support.waiting import is_idle, wait_until


def test_an_overloaded_server_completes_or_refuses_every_request_and_counts_both(tiny_model):
    with running_server(tiny_model, "--max_batch_size=1", "--max_queued_requests=4", "--max_seq_len=64") as server:
        run = measure(server, concurrency=2, peak_s=1, overload_s=2, factor=5)
        completed, refused, failed = (len(run.overload.ended_as(outcome)) for outcome in Outcome)
        assert (completed > 0, refused > 0, failed) == (True, True, 0)
        assert {each.outcome for each in run.peak_after.sent} == {Outcome.COMPLETED}
        assert run.probes[0].failures == 0
        wait_until(lambda: is_idle(server))
        wait_until(lambda: server.metrics()["steadylm_requests_refused_total{overloaded}"] >= refused)


def phase(completed, refusal_s=0.01, failed=0):
    outcomes = [(Outcome.COMPLETED, 1)] * completed + [(Outcome.REFUSED, refusal_s)] + [(Outcome.FAILED, 1)] * failed
    return Phase([Sent(outcome, 9, 5, 5 + latency_s) for outcome, latency_s in outcomes], 0, 10)


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, []),
        ({"overload": phase(91, failed=1)}, ["9.3"]),
        ({"overload": phase(89)}, ["89"]),
        ({"overload": phase(91, refusal_s=0.6)}, ["refusals"]),
        ({"memory_bytes": list(range(500, 550))}, ["memory"]),
        ({"recovery_s": math.inf}, ["latency"]),
    ],
)
def test_the_verdict_notices_each_missed_target(changes, failed):
    run = Run(**vars(Run(phase(110), phase(91), phase(90), [500] * 50, 0.1, 1, [])) | changes)
    assert [check.text.split()[0] for check in judge(run) if not check.passed] == failed
