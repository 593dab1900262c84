"""Five ways in which TensorRT-LLM has failed in production. docs/promises.md describes each."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.faults import CANARY
from tests.support.observing import get_status, wait_for_finding
from tests.support.setups import running_setup
from tests.support.triton import WITH_LOGPROBS, Stream, concatenate, generate, get_response, post, tokens_and_logprobs
from tests.support.waiting import is_idle, wait_until

OUTCOMES = ("stop", "length", "repetition", "timeout", "cancelled", "error")


def assert_all_accounted_for(server):
    wait_until(lambda: is_idle(server))
    metrics = server.metrics()
    ended = sum(metrics[f"steadylm_requests_ended_total{{{outcome}}}"] for outcome in OUTCOMES)
    assert metrics["steadylm_requests_accepted_total"] == ended
    assert metrics["steadylm_engine_restarts_total"] == 0


def test_f1_a_full_house_of_mixed_requests_means_waiting(tiny_server, canary):
    def request(index):
        rng = random.Random(index)
        prompt, max_tokens = rng.choices(range(6, 400), k=rng.choice([1, 30, 900])), rng.choice([1, 2, 40])
        fields = {"input_ids": prompt, "max_tokens": max_tokens, "num_return_sequences": rng.choice([1, 3])}
        return (
            get_response(tiny_server, ignore_eos=True, **fields, **WITH_LOGPROBS)["sequence_length"] == max_tokens
        ).all()

    def num_waited():
        metrics = tiny_server.metrics()
        return metrics["steadylm_queue_steps_count"] - metrics["steadylm_queue_steps_bucket{8}"]

    before = num_waited()
    with ThreadPoolExecutor(32) as pool:
        results = pool.map(request, range(150))
        assert tokens_and_logprobs([get_response(tiny_server, **CANARY)]) == canary
        assert all(results)
    assert num_waited() > before
    assert_all_accounted_for(tiny_server)


def test_f2_cancels_leave_nothing_and_change_no_survivor(tiny_server, canary):
    assert_cancels_change_no_survivor(tiny_server, canary, 200)


def assert_cancels_change_no_survivor(server, canary, count):
    def abort(index):
        """Aborts a request at a random moment, and then stops it twice more.

        The requests have empty and repeated ids, and share the canary's prefix.
        """
        rng, ticket = random.Random(index), f"f2-{index}"
        fields = {"text_input": CANARY["text_input"] * rng.randint(1, 20), "ignore_eos": True, "ticket": ticket}
        stream = Stream(
            server,
            options={"request_id": rng.choice(["", "same"])},
            stream=index % 2 == 0,
            acknowledge=True,
            **fields,
        )
        next(stream)
        time.sleep(rng.random() * 0.02)
        stream.cancel()
        for _ in range(2 * (index % 3 > 0)):
            post(server, "llm/generate_stream", {"stop": True, "ticket": ticket})

    with ThreadPoolExecutor(8) as pool:
        aborts = [pool.submit(abort, index) for index in range(count)]
        while not all(each.done() for each in aborts):
            assert tokens_and_logprobs([get_response(server, **CANARY)]) == canary
    assert [each.result() for each in aborts] == [None] * count
    assert_all_accounted_for(server)


def start_three_without_max_tokens(server):
    streams = [Stream(server, input_ids=[100 + index], ignore_eos=True) for index in range(3)]

    def in_engine():
        metrics = server.metrics()
        states = metrics["steadylm_sequences{running}"], metrics["steadylm_sequences{queued}"]
        return sum(states) == 3 and states

    return streams, wait_until(in_engine)


def test_f3_requests_without_max_tokens_are_scheduled_together(server):
    """The pool holds two whole contexts, so reserving for them would keep the third request waiting."""
    streams, states = start_three_without_max_tokens(server)
    assert states == (3, 0)
    wait_until(lambda: server.metrics()["nv_trt_llm_inflight_batcher_metrics{generation_requests}"] == 3)
    for stream in streams:
        stream.cancel()


def test_f3_the_reserving_policy_says_once_why_it_holds_requests_back(tmp_path):
    """The server has F3's own set-up: Gemma 3 on two ranks."""
    flags = ["--capacity_scheduler_policy=GUARANTEED_NO_EVICT", "--kv_cache_max_tokens=4096", "--request_timeout_s=3"]
    with running_setup("serial", tmp_path, *flags) as server:
        streams, states = start_three_without_max_tokens(server)
        assert states == (1, 2)
        assert [each["waiting_for"] for each in get_status(server)["requests"]] == [
            None,
            "reservations",
            "reservations",
        ]
        assert [wait_for_finding(server, "reservations")] == get_status(server)["findings"]
        assert concatenate(map(next, streams), "finish_reason") == [b"timeout"] * 3
        assert server.log().count("GUARANTEED_NO_EVICT is holding back") == 1
        assert "Send max_tokens, or set scheduler_config.capacity_scheduler_policy" in server.log()


def test_f4_a_runaway_is_ended_unless_it_is_wanted(faulty_server):
    def run(**fields):
        runaway = {"input_ids": [9], "logit_bias_ids": [77], "logit_bias_values": [100], "max_tokens": 100_000}
        response = get_response(faulty_server, return_num_output_tokens=True, **runaway, **fields)
        return response["finish_reason"].item(), response["num_output_tokens"].item()

    assert run() == (b"repetition", 1040)
    assert run(min_tokens=1200) == (b"repetition", 1200)
    assert run(detect_loops=False) == run(ignore_eos=True) == (b"length", 2047)


def test_f4_a_deadline_ends_a_request_with_what_it_has(server):
    endless = {"text_input": "Once upon a time", "ignore_eos": True}
    own = generate(server, time_limit_s=1.0, **endless)
    (tritons,) = Stream(server, options={"timeout": 1_000_000}, **endless)
    assert (own["finish_reason"], tritons["finish_reason"].item()) == ("timeout", b"timeout")
    assert own["text_output"][:5] == tritons["text_output"].item().decode()[:5] != ""


def test_f5_max_tokens_0_gets_a_400_any_number_of_times(server):
    request = {"messages": '[{"role": "user", "content": "سلام"}]', "temperature": 0.1, "top_k": 1}
    for _ in range(20):
        status, text = post(server, "ensemble/generate", request | {"max_tokens": 0})
        assert (status, "max_tokens must be at least 1" in text) == (400, True)
    assert generate(server, max_tokens=3, **request)["finish_reason"] == "length"
    assert_all_accounted_for(server)
