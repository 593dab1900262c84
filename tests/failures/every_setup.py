"""Each reported set-up meets its own failure's traffic. With up to eight ranks, this is for `scripts/setups`."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.failures import test_five_failures as failures
from tests.failures import test_through_openai as through_openai
from tests.failures.test_ranks import assert_streams_outlive_a_rank
from tests.support.faults import CANARY
from tests.support.openai import openai_client
from tests.support.reported_setups import SETUPS
from tests.support.setups import running_setup
from tests.support.triton import get_response, tokens_and_logprobs


def slots(server):
    """Sends twice as many requests as the batch holds: long and short prompts, with and without a grammar."""
    requests = [
        through_openai.structured_request([10 + index, 9], max_tokens=24)
        if index % 3
        else {"model": "any", "prompt": list(range(6 + index, 400)) * 4, "max_tokens": 12, "seed": 1, "logprobs": 2}
        for index in range(32)
    ]
    with openai_client(server) as client, ThreadPoolExecutor(len(requests)) as pool:

        def ask(fields):
            return through_openai.joined([client.completions.create(**fields)])

        alone, together = list(map(ask, requests[:3])), list(pool.map(ask, requests))
    assert together[:3] == alone
    assert all(re.match("[a-m][0-9]é", text) for index, (text, _) in enumerate(together) if index % 3)
    metrics = server.metrics()
    assert metrics["steadylm_queue_steps_count"] > metrics["steadylm_queue_steps_bucket{8}"], "nobody waited"
    assert metrics["steadylm_draft_tokens_accepted_total"]


def cancels(server):
    failures.assert_cancels_change_no_survivor(server, tokens_and_logprobs([get_response(server, **CANARY)]), 200)


TRAFFIC = {
    "slots": slots,
    "cancels": cancels,
    "serial": failures.test_f3_requests_without_max_tokens_are_scheduled_together,
    "runaway": failures.test_f4_a_runaway_is_ended_unless_it_is_wanted,
    "deadly request": through_openai.test_f5_max_tokens_0_gets_a_400_twice_and_the_server_lives,
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SETUPS)
def test_a_set_up_starts_on_its_own_ranks_and_does_not_fail_as_reported(tmp_path, name):
    with running_setup(name, tmp_path) as server:
        assert len(server.ranks()) == SETUPS[name].ranks
        TRAFFIC[name.partition(",")[0]](server)
        failures.assert_all_accounted_for(server)


def test_streams_end_as_they_would_have_when_a_rank_is_stopped(tmp_path):
    with running_setup("cancels", tmp_path, "--stream_interval=1", "--stall_timeout_s=10") as server:
        assert_streams_outlive_a_rank(server, signal.SIGSTOP, "Rank 2 is stopped")
