"""Requests outlive the engine, and health follows progress."""

import signal
import time

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from steadylm_client import Client, ClientError
from tests.support.faults import CANARY, CRASH_TOKEN, NAN_TOKEN, OUT_OF_MEMORY_TOKEN, SLOW_TOKEN
from tests.support.server import running_server
from tests.support.setups import running_setup
from tests.support.triton import WITH_LOGPROBS, Stream, generate, get_response, infer, text_of, tokens_and_logprobs
from tests.support.waiting import wait_until

ENGINE, RESTARTS = "steadylm.engine.process", "steadylm_engine_restarts_total"
SLOW = {"input_ids": [SLOW_TOKEN, 9], "max_tokens": 150, "ignore_eos": True, "stream": True, **WITH_LOGPROBS}


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_the_client_reports_a_stream_that_fails_after_acceptance_as_internal(faulty_server, scheme):
    url = f"{scheme}://{getattr(faulty_server, scheme)}"
    with Client(url) as client, pytest.raises(ClientError, match=r"^INTERNAL: no token could be chosen"):
        next(client.stream([7, NAN_TOKEN]))


def test_nan_logits_fail_that_request_only_and_spoil_no_shared_block(faulty_server, canary):
    prefix, fields = list(range(100, 110)), {"max_tokens": 5, "ignore_eos": True, **WITH_LOGPROBS}
    before = faulty_server.metrics()[RESTARTS]
    neighbour = Stream(faulty_server, **CANARY)
    with pytest.raises(InferenceServerException, match="INTERNAL: no token could be chosen"):
        get_response(faulty_server, input_ids=[*prefix, NAN_TOKEN], **fields)
    sharer = get_response(faulty_server, input_ids=prefix, return_num_input_tokens=True, **fields)
    assert (sharer["num_cached_tokens"].item(), sharer["finish_reason"].item()) == (8, b"length")
    assert tokens_and_logprobs(neighbour) == canary
    assert faulty_server.metrics()[RESTARTS] == before


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_every_request_goes_on_from_its_last_token_to_the_bit(faulty_server, fault):
    penalised = {"temperature": 1.0, "seed": 3, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
    requests = [SLOW, SLOW | penalised, SLOW | {"stream": False}]
    undisturbed = list(map(list, [Stream(faulty_server, **fields) for fields in requests]))
    before = faulty_server.metrics()[RESTARTS]

    streams = [Stream(faulty_server, **fields) for fields in requests]
    begun = [[next(streams[0])], [next(streams[1])], []]
    faulty_server.find_process(ENGINE).send_signal(fault)
    if fault == signal.SIGSTOP:
        wait_until(lambda: faulty_server.metrics()["steadylm_ready"] == 0)
    disturbed = [first + list(stream) for first, stream in zip(begun, streams, strict=True)]

    assert [(tokens_and_logprobs(r), text_of(*r)) for r in disturbed] == [
        (tokens_and_logprobs(r), text_of(*r)) for r in undisturbed
    ]
    assert (faulty_server.metrics()[RESTARTS], faulty_server.metrics()["steadylm_ready"]) == (before + 1, 1)


def test_requests_survive_a_lack_of_cuda_memory(faulty_server, canary):
    before, neighbour = faulty_server.metrics()[RESTARTS], Stream(faulty_server, **CANARY)
    assert (
        generate(faulty_server, input_ids=[OUT_OF_MEMORY_TOKEN], max_tokens=3, ignore_eos=True)["finish_reason"]
        == "length"
    )
    assert (tokens_and_logprobs(neighbour), faulty_server.metrics()[RESTARTS]) == (canary, before + 1)
    assert "OutOfMemoryError" in faulty_server.log()


def test_a_stall_is_noticed_even_if_every_client_gives_up_first(faulty_server):
    before = faulty_server.metrics()[RESTARTS]
    faulty_server.find_process(ENGINE).suspend()
    assert generate(faulty_server, input_ids=[9], time_limit_s=0.2)["finish_reason"] == "timeout"
    wait_until(lambda: faulty_server.metrics()[RESTARTS] == before + 1)
    assert generate(faulty_server, input_ids=[9], max_tokens=1, ignore_eos=True)["finish_reason"] == "length"


def test_a_request_that_keeps_crashing_the_engine_is_singled_out(faulty_server):
    expected, before = tokens_and_logprobs(Stream(faulty_server, **SLOW)), faulty_server.metrics()[RESTARTS]
    others = [Stream(faulty_server, **SLOW) for _ in range(10)]  # more than the batch holds
    for _ in range(2):
        with pytest.raises(InferenceServerException, match="INTERNAL: this request crashed or stalled the engine"):
            get_response(faulty_server, input_ids=[CRASH_TOKEN], ignore_eos=True, priority=1)
    assert list(map(tokens_and_logprobs, others)) == [expected] * 10
    assert faulty_server.metrics()[RESTARTS] == before + 3  # and none for the retry


@pytest.mark.long
def test_a_beam_search_outlives_the_engine_and_is_singled_out_if_it_is_the_cause(faulty_server):
    search = SLOW | {"beam_width": 3, "max_tokens": 60}
    expected, before = tokens_and_logprobs(Stream(faulty_server, **search)), faulty_server.metrics()[RESTARTS]
    other = Stream(faulty_server, **search)
    first = next(other)
    with pytest.raises(InferenceServerException, match="INTERNAL: this request crashed or stalled the engine"):
        get_response(faulty_server, input_ids=[CRASH_TOKEN, 7], ignore_eos=True, priority=1, beam_width=2)
    assert tokens_and_logprobs([first, *other]) == expected
    assert faulty_server.metrics()[RESTARTS] >= before + 3
    with pytest.raises(InferenceServerException, match="INTERNAL: no token could be chosen"):
        get_response(faulty_server, input_ids=[7, NAN_TOKEN], beam_width=2)


def test_a_dead_stub_is_replaced_and_restarts_are_bounded(tmp_path):
    """The server has F4's set-up, whose two ranks must exit with their engine."""
    with running_setup("runaway", tmp_path, "--max_engine_restarts=0") as server:
        old = set(server.processes()[1:]) - set(map(server.find_process, ("steadylm.gateway", "steadylm-cleaner")))
        server.find_process("detokenizer/1/model.py").kill()
        wait_until(lambda: server.log().count("steadylm is ready") == 2, 120)
        assert "The process of the detokenizer model has died" in server.log()
        assert not any(map(psutil.Process.is_running, old))

        stream = Stream(server, text_input="Once", ignore_eos=True, stream=True)
        next(stream)
        ranks = server.ranks()
        ranks[0].kill()
        with pytest.raises(InferenceServerException, match="the server is down: The engine keeps failing"):
            list(stream)
        assert server.metrics()["steadylm_ready"] == 0
        assert server.process.wait(30) == 1
        assert server.log().splitlines()[-1].startswith("steadylm: The engine keeps failing")
        assert (len(ranks), any(map(psutil.Process.is_running, ranks))) == (2, False)


@pytest.mark.long
def test_a_hung_stub_is_replaced(tiny_model):
    with running_server(tiny_model, "--stall_timeout_s=1") as server:
        server.find_process("llm/1/model.py").suspend()
        time.sleep(3)
        assert time.time() - server.metrics()["steadylm_heartbeat_seconds"] > 2
        wait_until(lambda: server.log().count("steadylm is ready") == 2, 120)
        assert "The llm model has been silent" in server.log()
        assert generate(server, input_ids=[9], max_tokens=1, ignore_eos=True)["finish_reason"] == "length"


def test_sigterm_refuses_new_requests_drains_within_the_deadline_and_exits(real_model):
    with running_server(real_model, "--drain_timeout_s=8") as server:
        fields = {"text_input": "Once", "ignore_eos": True, "stream": True}
        short, endless = Stream(server, max_tokens=40, **fields), Stream(server, **fields)
        next(short), next(endless)
        server.process.terminate()
        wait_until(lambda: server.metrics()["steadylm_ready"] == 0)
        with pytest.raises(InferenceServerException, match=r"\[503\] .*shutting down"):
            infer(server, text_input="Hello")
        assert [list(stream)[-1]["finish_reason"].item() for stream in (short, endless)] == [b"length", b"cancelled"]
        assert server.process.wait(30) == 0
