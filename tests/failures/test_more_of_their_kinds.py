"""Relatives of the five failures. Those about bad fields, text and the cache are tested beside their code."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from tritonclient.grpc import InferResult, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.support.faults import CANARY, SLOW_TOKEN
from tests.support.raw_grpc import raw_request
from tests.support.server import running_server
from tests.support.triton import (
    WITH_LOGPROBS,
    Stream,
    concatenate,
    get_response,
    infer,
    post,
    text_of,
    tokens_and_logprobs,
)
from tests.support.waiting import is_idle, wait_until

PREEMPTIONS = "steadylm_preemptions_total"


def test_a_27_mb_body_is_refused_before_tokenizing(tiny_server, canary):
    """The body is labelled as a form, as `curl -d` labels it. That type takes the most stack in Triton."""
    with ThreadPoolExecutor(1) as pool:
        refusal = pool.submit(post, tiny_server, "ensemble/generate", {"text_input": "word " * 5_400_000})
        assert tokens_and_logprobs([get_response(tiny_server, **CANARY)]) == canary
        assert tiny_server.metrics()["steadylm_ready"] == 1
    assert refusal.result()[0] == 400
    assert "27000000 bytes; the limit is 2097152" in refusal.result()[1]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-44},
        {"temperature": 100, "top_k": 1},
        {"temperature": 1, "top_p": 1e-44},
        {"temperature": 1, "min_p": 1},
        {"temperature": 0, "top_k": 2**31 - 1, "seed": 2**64 - 1},
        {"logit_bias_ids": list(range(40000, 41024)), "logit_bias_values": [-1e9] * 1024},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_extreme_but_legal_values_give_sensible_text(server, fields):
    assert text_of(get_response(server, text_input="The capital of France is", max_tokens=2, **fields)) == " Paris."


def test_deadlines_swept_around_the_finishing_time_give_exactly_one_ending(tiny_server, canary):
    reasons = set()
    for limit_s in (*np.geomspace(0.002, 2, 40), 60):  # the last is for a machine that is very busy
        options = {"enable_empty_final_response": True}
        responses = list(
            Stream(tiny_server, options=options, stream=True, time_limit_s=limit_s, **CANARY | {"max_tokens": 300})
        )
        (reason,) = filter(None, concatenate(responses, "finish_reason"))
        tokens, _ = tokens_and_logprobs(responses)
        assert (len(tokens) == 300, tokens[:30]) == (reason == b"length", canary[0][: len(tokens)])
        reasons.add(reason)
    assert reasons == {b"timeout", b"length"}


def test_a_cancel_while_queued_after_a_prefix_match_returns_all_references(server):
    prefix = list(range(2000, 2200))
    get_response(server, input_ids=prefix, max_tokens=1)
    hog = Stream(server, input_ids=list(range(3000, 11000)))
    wait_until(lambda: server.metrics()["steadylm_sequences{running}"] == 1)
    queued = Stream(server, input_ids=prefix, ignore_eos=True)
    wait_until(lambda: server.metrics()["steadylm_sequences{queued}"] == 1)
    queued.cancel()
    wait_until(lambda: server.metrics()["steadylm_requests_live"] == 1)
    hog.cancel()
    wait_until(lambda: is_idle(server))
    assert (
        get_response(server, input_ids=prefix, max_tokens=1, return_num_input_tokens=True)["num_cached_tokens"] == 192
    )


def test_a_prompt_within_the_context_but_over_the_pool_is_refused_and_the_next_served(tiny_server, canary):
    with pytest.raises(InferenceServerException, match="input_ids has 1500 tokens; the limit is 1023"):
        get_response(tiny_server, input_ids=[9] * 1500)
    assert tokens_and_logprobs([get_response(tiny_server, **CANARY)]) == canary


@pytest.mark.parametrize("lengths", [[512] * 4, [900, 200]], ids=["twice-the-pool", "90-percent-full"])
def test_prompts_that_do_not_fit_wait_without_a_cycle_of_preemption(tiny_server, lengths):
    before = tiny_server.metrics()[PREEMPTIONS]
    streams = [
        Stream(tiny_server, input_ids=[20 + index] * length, max_tokens=60, ignore_eos=True)
        for index, length in enumerate(lengths)
    ]
    assert concatenate(map(next, streams), "finish_reason") == [b"length"] * len(lengths)
    assert tiny_server.metrics()[PREEMPTIONS] == before


def test_streams_go_on_while_a_very_long_prompt_is_prefilled(server):
    streams = [Stream(server, input_ids=[100 + index], ignore_eos=True, stream=True) for index in range(8)]
    for stream in streams:
        next(stream)
    long = Stream(server, input_ids=list(range(20000, 23000)), max_tokens=1)

    def step_with_prefill():
        metrics, family = server.metrics(), "nv_trt_llm_inflight_batcher_metrics"
        work = metrics[f"{family}{{total_context_tokens}}"], metrics[f"{family}{{generation_requests}}"]
        return work[0] > 8 and work

    chunk, decodes = wait_until(step_with_prefill)
    assert decodes == 8
    assert chunk in range(32, 321, 32)  # the machine's speed decides which
    for stream in (long, *streams):
        stream.cancel()


def test_with_no_max_tokens_and_no_end_token_an_output_ends_at_the_limit(tiny_server):
    response = get_response(tiny_server, input_ids=[9] * 1000, ignore_eos=True, **WITH_LOGPROBS)
    assert (response["finish_reason"].item(), response["sequence_length"].item()) == (b"length", 24)


def test_priority_goes_first_and_a_full_queue_refuses_at_once(faulty_server):
    def start(ticket, samples, **fields):
        slow = {"input_ids": [SLOW_TOKEN], "ignore_eos": True, "acknowledge": True, "num_return_sequences": samples}
        stream = Stream(faulty_server, options={"request_id": "filler"}, ticket=ticket, **slow, **fields)
        next(stream)
        return stream

    running = start("running", 8)
    fillers = [start(f"filler-{index}", 128 - (index == 0)) for index in range(32)]
    urgent = start("urgent", 1, priority=1, max_tokens=1)  # the last place, of 8 + 4,096
    with pytest.raises(InferenceServerException, match=r"\[503\] .*the queue is full \(max_queued_requests is 4096"):
        infer(faulty_server, input_ids=[9])
    post(faulty_server, "llm/generate_stream", {"stop": True, "ticket": "running"})
    assert next(urgent)["finish_reason"].item() == b"length"
    list(Stream(faulty_server, "llm", {"request_id": "filler", "enable_empty_final_response": True}, stop=True))
    assert set(concatenate(map(next, [running, *fillers]), "finish_reason")) == {b"cancelled"}


def test_a_reader_that_pauses_loses_nothing_and_delays_nobody(tiny_server, canary):
    fields = {"input_ids": [9], "max_tokens": 900, "ignore_eos": True, "stream": True, **WITH_LOGPROBS}
    request = raw_request("ensemble", fields)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(tiny_server.grpc, small_window) as channel:
        unread = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))
        results = [InferResult(next(unread).infer_response)]
        assert tokens_and_logprobs([get_response(tiny_server, **CANARY)]) == canary
        wait_until(lambda: is_idle(tiny_server))  # it has given back its batch slot and blocks, still unread
        results += [InferResult(message.infer_response) for message in unread]
    responses = [{name: result.as_numpy(name) for name in ("output_ids", "output_log_probs")} for result in results]
    assert tokens_and_logprobs(responses) == tokens_and_logprobs(Stream(tiny_server, **fields))


def test_cuda_style_caches_give_a_prompt_the_same_bits_cold_warm_and_back_from_the_host(tiny_model, canary):
    """The server has an FP8 KV cache and overlap, as in F2.

    Aborted requests churn a pool that holds little more than one of them.
    """
    flags = ["--kv_cache_max_tokens=256", "--kv_cache_tokens_per_block=8", "--disable_overlap_scheduler=false"]
    with running_server(
        tiny_model, *flags, "--kv_cache_dtype=fp8", "--set=kv_cache_config.host_cache_size=1e7"
    ) as server:

        def ask(start):
            fields = {"input_ids": list(range(start, start + 200)), "max_tokens": 8, "ignore_eos": True}
            response = get_response(server, return_num_input_tokens=True, **fields, **WITH_LOGPROBS)
            return tokens_and_logprobs([response]), response["num_cached_tokens"].item()

        cold = {start: ask(start) for start in range(10, 15)}
        assert {cached for _, cached in cold.values()} == {0}
        for start, (expected, _) in [*cold.items()] * 3:
            aborted = Stream(
                server, input_ids=list(range(start + 1, start + 150)), ignore_eos=True, acknowledge=True, ticket="t"
            )
            next(aborted)
            post(server, "llm/generate_stream", {"stop": True, "ticket": "t"})
            list(aborted)
            assert ask(start) == (expected, 192)
        assert tokens_and_logprobs([get_response(server, **CANARY)])[1] != canary[1]  # so the cache really is narrower
        wait_until(lambda: is_idle(server))
