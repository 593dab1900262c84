"""What the other models tell `llm` past Triton's queues, and what `llm` makes of it."""

import queue
import subprocess
import sys
import uuid
from collections import Counter

import pytest
from tritonclient.utils import InferenceServerException

from steadylm.config.settings import Settings
from steadylm.serving.sideband import SidebandReceiver, SidebandSender
from tests.support.openai import call_gateway
from tests.support.triton import infer, post
from tests.support.waiting import wait_until


def test_every_stop_of_a_burst_arrives():
    address, reports = f"\0steadylm-test-{uuid.uuid4().hex}", queue.Queue()
    SidebandReceiver(address, reports.put)
    sender = SidebandSender("detokenizer", address)
    reports.get(timeout=30)
    tickets, received = [f"{number:0128}" for number in range(5000)], []
    for ticket in tickets:
        sender.stop(ticket)
    while len(received) < len(tickets):
        received += reports.get(timeout=30).stops
    assert received == tickets


def test_two_tritons_with_one_pid_have_different_addresses():
    """Each runs in a pid namespace of its own, as in two containers of one pod, and both exist at the same time."""
    namespace = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no namespaces")
    model = "import os, steadylm.serving.sideband as s; print(os.getppid(), s.sideband_address(s.Path()), flush=True)"
    command = [*namespace, "sh", "-c", '"$@"; true', "sh", sys.executable, "-c", f"{model}; input()"]
    tritons = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    (first_pid, first), (second_pid, second) = (triton.stdout.readline().split() for triton in tritons)
    for triton in tritons:
        triton.communicate(b"\n")
    assert first_pid == second_pid
    assert first != second


def test_health_fails_while_the_tokenizer_is_frozen(tiny_server):
    tokenizer = tiny_server.find_process("/tokenizer/")
    tokenizer.suspend()
    try:
        wait_until(lambda: "the tokenizer model does not answer" in call_gateway(tiny_server, "/health").text)
        wait_until(lambda: tiny_server.metrics()["steadylm_ready"] == 0)
    finally:
        tokenizer.resume()
    wait_until(lambda: call_gateway(tiny_server, "/health").status == 200)


def refusals(server):
    series = server.metrics().items()
    return Counter({name.split("{")[1][:-1]: value for name, value in series if "requests_refused_total" in name})


def test_a_refusal_is_counted_once_wherever_it_is_made(tiny_server):
    def settle():
        """Each reporter sends one more refusal of another reason. Once those are counted, all earlier ones are."""
        before = refusals(tiny_server)["request_too_large"]
        too_large = "a" * (Settings.max_prompt_bytes + 1)
        call_gateway(tiny_server, "/v1/completions", {"prompt": too_large})
        post(tiny_server, "ensemble/generate", {"text_input": too_large})
        wait_until(lambda: refusals(tiny_server)["request_too_large"] >= before + 2)
        return refusals(tiny_server)

    before = settle()
    long = [5] * 2000
    assert call_gateway(tiny_server, "/nowhere").status == 404
    assert call_gateway(tiny_server, "/v1/completions", {"prompt": long}).status == 400  # by llm
    assert post(tiny_server, "ensemble/generate", {"input_ids": long})[0] == 400  # by llm
    assert post(tiny_server, "ensemble/generate", {"text_input": ""})[0] == 400  # by tokenizer
    with pytest.raises(InferenceServerException):
        infer(tiny_server, input_ids=long)  # by llm, through unary
    counted = settle() - before
    del counted["request_too_large"]
    assert counted == {"not_found": 1, "context_length_exceeded": 3, "invalid_input": 1}
