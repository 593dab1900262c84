"""Requests keep the released commit's texts, and on any processor the logprob bits of the arithmetic's version.

`record.py` stored the former, and `record_arithmetic.py` the latter.
"""

import json
from pathlib import Path

import pytest
import requests

from steadylm.gateway.app import create_app
from steadylm.gateway.upstream import TritonUpstream
from tests.released.record_arithmetic import FOLDER
from tests.released.stored_requests import OPENAI_REQUESTS, TRITON_REQUESTS, ask_all, ask_gateway, ask_triton
from tests.support.openai import call_gateway, send_without_reading, serving_app
from tests.support.server import running_server, running_tritonserver
from tests.support.waiting import is_idle, wait_until

RELEASE = Path(__file__).parent / "0a32116"
STORED = json.loads((FOLDER / "answers.json").read_text())


def assert_same(answer, stored, where, tolerance=0.0):
    """Later releases may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_same(answer[key], value, f"{where}: {key}", tolerance)
    elif isinstance(stored, list):
        for index, (item, stored_item) in enumerate(zip(answer, stored, strict=True)):
            assert_same(item, stored_item, f"{where}[{index}]", tolerance)
    elif isinstance(stored, float):
        assert abs(answer - stored) <= tolerance, where
    else:
        assert answer == stored, where


def assert_stored_answers(server, ask, names):
    for name, answer in ask_all(server, ask, names).items():
        assert_same(answer, STORED[name], name)


def test_the_stored_answers_have_the_released_texts_and_nearly_their_logprobs():
    """That commit took RoPE's cosines and sines from torch."""
    assert_same(STORED, json.loads((RELEASE / "answers.json").read_text()), "answers", tolerance=1e-4)


def test_the_committed_repository_gives_the_stored_answers(server):
    assert_stored_answers(server, ask_triton, TRITON_REQUESTS)
    assert_stored_answers(server, ask_gateway, OPENAI_REQUESTS)


def test_the_stored_repository_and_settings_file_give_them_under_serve():
    """The settings add speculation, small steps and a small batch."""
    with running_server("--model-repository", RELEASE / "repository", "--config", RELEASE / "settings.yaml") as server:
        assert_stored_answers(server, ask_triton, TRITON_REQUESTS)
        assert_stored_answers(server, ask_gateway, OPENAI_REQUESTS)
        assert_stored_answers(server, ask_triton, ["repetitive"])  # alone, because a full batch gets no drafts
        assert server.metrics()["steadylm_draft_tokens_accepted_total"] > 0


@pytest.fixture
def plain_tritonserver():
    """Triton alone on the stored repository: no launcher, no gateway and no upgraded copy."""
    with running_tritonserver(f"--model-repository={RELEASE}/repository") as server:
        yield server
        print(server.log())


def test_the_stored_repository_gives_them_under_a_plain_tritonserver(plain_tritonserver):
    assert_stored_answers(plain_tritonserver, ask_triton, TRITON_REQUESTS)

    body = {"text_input": TRITON_REQUESTS["greedy"]["text_input"], "max_tokens": 16}
    url = f"http://{plain_tritonserver.http}/v2/models/tensorrt_llm_bls/generate"
    assert requests.post(url, json=body, timeout=120).json()["text_output"] == STORED["greedy"]["text_output"]

    # Its configs lack the session's tensors, so a gateway has to call the ensemble.
    assert "needs `steadylm upgrade`" in plain_tritonserver.log()
    with serving_app(create_app(lambda: TritonUpstream(plain_tritonserver.grpc))) as gateway:
        assert_stored_answers(gateway, ask_gateway, OPENAI_REQUESTS)
        for name, value in (("allowed_token_ids", [5]), ("return_token_ids", True)):
            refusal = call_gateway(gateway, "/v1/completions", {"prompt": "Hi", name: value})
            assert (refusal.status, name in refusal.text, "steadylm upgrade" in refusal.text) == (503, True, True)
        with send_without_reading(gateway, "/v1/completions", {"prompt": "Hi", "ignore_eos": True, "user": "a"}):
            wait_until(lambda: plain_tritonserver.metrics()["steadylm_requests_live"])
        wait_until(lambda: is_idle(plain_tritonserver))
