"""`--dp_size`. The tests share one server, and the last leaves it an engine short."""

import os
import signal

import pytest

from tests.support.openai import call_gateway
from tests.support.server import running_server
from tests.support.triton import WITH_LOGPROBS, Stream, get_response, text_of, tokens_and_logprobs
from tests.support.waiting import is_idle, wait_until

LONG = {"max_tokens": 500, "ignore_eos": True, "stream": True, "temperature": 1.0, **WITH_LOGPROBS}


@pytest.fixture(scope="module")
def pair(tiny_model):
    flags = ["--dp_size=2", "--max_batch_size=8", "--kv_cache_max_tokens=8192", "--max_engine_restarts=1"]
    with running_server(tiny_model, *flags) as server:
        yield server


def engines(server):
    return [each for each in server.processes() if "steadylm.engine.process" in each.cmdline()]


def test_each_engine_has_its_own_cores_and_the_metrics_count_both(pair):
    first, second = (set(engine.cpu_affinity()) for engine in engines(pair))
    assert first | second == os.sched_getaffinity(0)
    assert first.isdisjoint(second) or len(first | second) == 1
    metrics = pair.metrics()
    assert (metrics["steadylm_engines"], metrics["nv_trt_llm_kv_cache_block_metrics{max}"]) == (2, 2 * 8192 / 32)


def test_each_turn_of_a_conversation_finds_its_cache(pair):
    fields, cached = {"max_tokens": 1, "return_num_input_tokens": True}, []
    for length in (65, 129, 193):
        for first in (10, 20, 30):
            prompt = list(range(first, first + length))
            cached.append(get_response(pair, input_ids=prompt, **fields)["num_cached_tokens"].item())
    assert cached == [0] * 3 + [64] * 3 + [128] * 3


def test_an_engine_that_reads_nothing_holds_up_neither_the_other_nor_a_health_check(pair):
    """Its socket fills with large requests. If the server waited for room, it would give up on the engine."""
    frozen = engines(pair)[0]
    large = {"stop_words_list": [[7] * 8000, list(range(1, 8001))], "max_tokens": 2, "acknowledge": True}
    frozen.suspend()
    try:
        streams = [Stream(pair, input_ids=[first], stream=True, **large) for first in range(10, 42)]
        assert all(next(stream) for stream in streams)
        assert call_gateway(pair, "/health").status == 200
        wait_until(lambda: 0 < pair.metrics()["steadylm_requests_live"] < len(streams))
    finally:
        frozen.resume()
    assert all(list(stream)[-1]["finish_reason"][0] for stream in streams)
    assert pair.metrics()["steadylm_engine_restarts_total"] == 0


@pytest.mark.parametrize("loaded", [2, 1], ids=["replaced", "retired"])
def test_streams_of_a_killed_engine_end_as_they_would_have(pair, loaded):
    requests = [LONG | {"input_ids": [7 + seed], "seed": seed} for seed in range(4)]
    undisturbed = list(map(list, [Stream(pair, **fields) for fields in requests]))

    streams, victim = (
        [Stream(pair, **fields) for fields in requests],
        max(engines(pair), key=lambda each: each.create_time()),
    )
    begun = [next(stream) for stream in streams]
    victim.send_signal(signal.SIGKILL)
    disturbed = [[first, *stream] for first, stream in zip(begun, streams, strict=True)]
    assert [(tokens_and_logprobs(r), text_of(*r)) for r in disturbed] == [
        (tokens_and_logprobs(r), text_of(*r)) for r in undisturbed
    ]

    wait_until(lambda: not victim.is_running() and pair.metrics()["steadylm_engines"] == loaded, timeout_s=120)
    assert "Starting another, for 2 live requests" in pair.log()
    assert ("The other engines go on without it" in pair.log()) == (loaded == 1)
    wait_until(lambda: is_idle(pair) and pair.metrics()["steadylm_ready"])
