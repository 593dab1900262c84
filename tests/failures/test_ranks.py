"""F2's set-up on four data-parallel attention ranks. No request is lost when a rank is."""

import signal

import psutil
import pytest

from tests.failures.test_five_failures import assert_cancels_change_no_survivor
from tests.support.faults import CANARY
from tests.support.setups import running_setup
from tests.support.triton import WITH_LOGPROBS, Stream, get_response, tokens_and_logprobs
from tests.support.waiting import wait_until

RESTARTS = "steadylm_engine_restarts_total"
SEEDED = {"max_tokens": 30, "ignore_eos": True, "stream": True, "temperature": 1.0, "seed": 3, **WITH_LOGPROBS}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_setup(
        "cancels, with its workaround", tmp_path_factory.mktemp("cancels"), "--stream_interval=1"
    ) as server:
        yield server


def test_f2_cancels_leave_nothing_on_any_rank(server):
    assert_cancels_change_no_survivor(server, tokens_and_logprobs([get_response(server, **CANARY)]), 40)


def test_the_ranks_listen_and_talk_on_loopback_alone(server):
    connections = [each for rank in server.ranks() for each in rank.net_connections()]
    assert {address.ip for each in connections for address in (each.laddr, each.raddr) if address} == {"127.0.0.1"}


def test_streams_end_as_they_would_have_when_a_rank_is_killed(server):
    assert_streams_outlive_a_rank(server, signal.SIGKILL, "Rank 2 was killed")


def assert_streams_outlive_a_rank(server, fault, cause):
    requests = [SEEDED | {"input_ids": [9 + index]} for index in range(3)]
    undisturbed = list(map(tokens_and_logprobs, [Stream(server, **fields) for fields in requests]))
    before, ranks = server.metrics()[RESTARTS], server.ranks()

    streams = [Stream(server, **fields) for fields in requests]
    first = next(streams[0])
    ranks[2].send_signal(fault)
    assert list(map(tokens_and_logprobs, [[first, *streams[0]], *streams[1:]])) == undisturbed
    assert (server.metrics()[RESTARTS], cause in server.log()) == (before + 1, True)
    assert not any(map(psutil.Process.is_running, ranks))
    assert len(server.ranks()) == 4


def test_nothing_outlives_a_server_that_is_killed_even_if_a_rank_and_the_models_are_stopped(server):
    processes = server.processes()[1:]
    for process in (
        server.ranks()[3],
        server.find_process("/llm/1/model.py"),
        server.find_process("/unary/1/model.py"),
    ):
        process.suspend()
    server.process.kill()
    wait_until(lambda: all(map(has_ended, processes)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
