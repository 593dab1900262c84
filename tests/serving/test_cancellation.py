"""Cancellation through Triton. Each request here would run for minutes if it were not cancelled."""

import http.client
import json
import queue
import time

import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from tests.support.triton import Stream, concatenate, make_inputs, post
from tests.support.waiting import is_idle, wait_until

ENDLESS = {"input_ids": [100, 200], "ignore_eos": True}
CANCELLED = "steadylm_requests_ended_total{cancelled}"


def wait_for(server, series, value):
    wait_until(lambda: server.metrics()[series] == value)


@pytest.mark.parametrize("model", ["ensemble", "llm"])
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "unstreamed"])
def test_a_cancelled_request_frees_its_batch_slot_and_blocks_within_a_second(server, model, stream):
    before = server.metrics()[CANCELLED]
    request = Stream(server, model, stream=stream, **ENDLESS)
    wait_for(server, "nv_trt_llm_inflight_batcher_metrics{generation_requests}", 1)
    request.cancel()
    wait_until(lambda: is_idle(server), timeout_s=1)
    assert server.metrics()[CANCELLED] == before + 1


def test_a_cancel_ends_a_prefill_and_a_request_queued_behind_it(server):
    first_tokens = server.metrics()["steadylm_time_to_first_token_seconds_count"]
    prefilling = Stream(server, input_ids=list(range(100, 8100)), stream=True)
    wait_for(server, "steadylm_requests_live", 1)
    queued = Stream(server, stream=True, input_ids=[9] * 200, ignore_eos=True)
    wait_for(server, "steadylm_sequences{queued}", 1)
    queued.cancel()
    wait_for(server, "steadylm_requests_live", 1)
    prefilling.cancel()
    wait_until(lambda: is_idle(server))
    assert server.metrics()["steadylm_time_to_first_token_seconds_count"] == first_tokens


def test_hanging_up_on_generate_stream_stops_the_work(server):
    connection = http.client.HTTPConnection(server.http)
    connection.request("POST", "/v2/models/ensemble/generate_stream", json.dumps(ENDLESS | {"stream": True}))
    response = connection.getresponse()
    assert response.readline().startswith(b"data: ")
    response.close()
    connection.close()
    wait_until(lambda: is_idle(server), timeout_s=5)


def test_cancelling_a_unary_request_stops_the_work(server):
    with grpc.InferenceServerClient(server.grpc) as client:
        request = client.async_infer("unary", make_inputs(ENDLESS), lambda result, error: None)
        wait_for(server, "nv_trt_llm_request_metrics{active}", 1)
        request.cancel()
        wait_until(lambda: is_idle(server), timeout_s=5)


def test_tensorrt_llms_stop_request_ends_the_requests_with_its_id(server):
    requests = [Stream(server, "llm", {"request_id": name}, **ENDLESS) for name in ("same", "same", "other")]
    wait_for(server, "steadylm_requests_live", 3)
    dummies = {"input_ids": [0], "input_lengths": 0, "request_output_len": 0}

    def stop(request_id):
        options = {"request_id": request_id, "enable_empty_final_response": True}
        return list(Stream(server, "llm", options, stop=True, **dummies))

    assert stop("unknown") == stop("same") == stop("same") == [{}]
    assert [next(request)["finish_reason"].tolist() for request in requests[:2]] == [[b"cancelled"]] * 2
    with pytest.raises(InferenceServerException, match="stop needs the ticket or the request id"):
        stop("")
    time.sleep(0.1)
    assert server.metrics()["steadylm_requests_live"] == 1
    requests[2].cancel()


def test_a_ticket_names_one_live_request(server):
    request = Stream(server, ticket="mine", acknowledge=True, **ENDLESS)
    assert next(request)["text_output"].tolist() == [b""]
    status, text = post(server, "ensemble/generate", ENDLESS | {"ticket": "mine"})
    assert (status, "ticket 'mine' belongs to a request in progress" in text) == (400, True)
    post(server, "llm/generate_stream", {"stop": True, "ticket": "mine"})
    assert next(request)["finish_reason"].tolist() == [b"cancelled"]


def test_a_stop_reaches_a_request_that_waits_for_its_grammar_however_many_others_come(server):
    with grpc.InferenceServerClient(server.grpc) as client:  # one stream, so that they arrive in this order
        responses = queue.Queue()
        client.start_stream(lambda result, error: responses.put(error or result.as_numpy("finish_reason")))
        for ticket, grammar in (("slow", "(" * 40_000 + ")" * 40_000), ("held", "([a-z]+[0-9]){3000}")):
            fields = {"ticket": ticket, "guided_decoding_guide_type": "regex", "guided_decoding_guide": grammar}
            client.async_stream_infer("llm", make_inputs(fields | {"input_ids": [100]}))
        for ticket in ["other"] * 1100 + ["held"]:
            client.async_stream_infer("llm", make_inputs({"stop": True, "ticket": ticket}))
        assert isinstance(responses.get(timeout=60), InferenceServerException)
        assert responses.get(timeout=60).tolist() == [b"cancelled"]


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "unstreamed"])
def test_a_stop_that_overtakes_its_request_is_remembered_once(server, stream):
    before = server.metrics()["steadylm_requests_accepted_total"]
    fields = ENDLESS | {"ticket": f"early {stream}", "stream": stream, "num_return_sequences": 2, "max_tokens": 2}

    def stop_and_send():
        post(server, "llm/generate_stream", {"stop": True, "ticket": fields["ticket"]})
        return [reason for reason in concatenate(Stream(server, **fields), "finish_reason") if reason]

    assert stop_and_send() == [b"cancelled"] * 2
    assert stop_and_send() == [b"length"] * 2  # this stop is late for the first request, and not early for the second
    wait_for(server, "steadylm_requests_accepted_total", before + 1)


@pytest.mark.parametrize("model", ["ensemble", "unary"])
def test_a_cancel_reaches_llm_without_a_call_that_triton_could_queue_or_refuse(server, model):
    with grpc.InferenceServerClient(server.grpc) as client:

        def num_calls():
            return client.get_inference_statistics("llm").model_stats[0].inference_stats.success.count

        before = num_calls()
        if model == "unary":
            request = client.async_infer(model, make_inputs(ENDLESS), lambda result, error: None)
        else:
            request = Stream(server, model, **ENDLESS)
        wait_for(server, "steadylm_requests_live", 1)
        request.cancel()
        wait_until(lambda: is_idle(server))
        assert num_calls() == before + 1
