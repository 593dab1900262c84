"""A receipt that is made in the hardest conditions verifies in the plainest, and fails after any one change."""

import contextlib
import copy
import http.client
import json
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from steadylm.kernels.cpu.simd import has_feature
from tests.support.observing import get_status
from tests.support.openai import HELLO, send_without_reading
from tests.support.receipts import CHAT, COMPLETIONS, get_receipt, get_verdict, with_fingerprint_of
from tests.support.server import running_server

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"} if has_feature("avx512f") else {}
SETTINGS = ("--kv_cache_max_tokens=8192", "--kv_cache_dtype=fp8")
NUM_TOKENS = 512
TEMPLATE = "Today is {{ strftime_now('%d %B %Y') }}. {{ messages[0].content }}"
BODY = {"messages": HELLO, "chat_template": TEMPLATE, "max_tokens": NUM_TOKENS, "ignore_eos": True, "seed": 1}
EAST, WEST = {"TZ": "EAST-14"}, {"TZ": "WEST+12"}
"""These two never have the same date."""


def stream_across_a_kill(server):
    """Returns the saved stream, or None if it had ended before the engine could be stopped."""
    rank = server.ranks()[0]
    with contextlib.closing(http.client.HTTPConnection(server.gateway, timeout=280)) as connection:
        connection.request(
            "POST", CHAT, json.dumps(BODY | {"stream": True, "return_receipt": True}), {"X-Request-Id": "receipt"}
        )
        response = connection.getresponse()
        start = b"".join(response.readline() for _ in range(20))
        rank.suspend()
        requests = get_status(server)["requests"]
        if not any(each["client_id"] == "receipt" and each["output_tokens"] < NUM_TOKENS - 32 for each in requests):
            rank.resume()
            return None
        rank.kill()
        return (start + response.read()).decode()


@pytest.fixture(scope="module")
def saved(tiny_model):
    drafts = ("--speculative_decoding_type=DraftTarget", f"--speculative_model={tiny_model}")
    drafts += ("--speculative_max_draft_len=3", "--speculative_max_concurrency=8")
    with (
        running_server(
            tiny_model, *SETTINGS, "--tp_size=3", *drafts, "--stream_interval=1", environment=EAST
        ) as server,
        contextlib.ExitStack() as load,
    ):
        for length in (3, 50, 200):
            body = {"prompt": [300] * length, "ignore_eos": True, "max_tokens": 1500}
            load.enter_context(send_without_reading(server, COMPLETIONS, body))
        text = next(filter(None, (stream_across_a_kill(server) for _ in range(5))))
        metrics = server.metrics()
        assert metrics["steadylm_engine_restarts_total"] == 1
        assert metrics["steadylm_draft_tokens_accepted_total"] > 0
        assert len(server.ranks()) == 3
    return text


@pytest.fixture
def receipt(saved):
    return json.loads(saved.split("data: ")[-2])["receipt"]


def assert_fails_even_with_a_matching_fingerprint(server, receipt, part):
    in_fingerprint, in_tokens, *_ = get_verdict(server, receipt)["differences"]
    assert (in_fingerprint["part"], in_tokens["token_index"]) == (part, 0)
    forged = with_fingerprint_of(get_receipt(server, CHAT, BODY | {"max_tokens": 1}), receipt)
    assert get_verdict(server, forged)["differences"][0] == in_tokens


@pytest.mark.long
def test_it_verifies_on_one_rank_with_avx2_on_another_day_but_not_with_one_token_changed(
    saved, receipt, tiny_model, tmp_path
):
    changed = copy.deepcopy(receipt)
    changed["prompts"][0]["samples"][0]["token_ids"][400] ^= 1
    (path := tmp_path / "saved.txt").write_text(saved + json.dumps(changed))
    command = [sys.executable, "-m", "steadylm", "verify", str(path), str(tiny_model), SETTINGS[0]]
    result = subprocess.run(command, env=os.environ | AVX2 | WEST, capture_output=True, text=True, timeout=280)
    print(result.stdout, result.stderr)
    assert f"line 1: verified\n  {NUM_TOKENS} tokens" in result.stdout
    assert "differs\n  token 400 differs" in result.stdout
    assert (result.returncode, "kv_cache_dtype fp8" in result.stderr) == (1, True)


@pytest.mark.long
def test_it_fails_with_one_weight_changed(receipt, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(tiny_model / "model.safetensors")
    weights["model.norm.weight"][0] *= 1.01
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with running_server(folder, *SETTINGS) as server:
        assert_fails_even_with_a_matching_fingerprint(server, receipt, "weights")


@pytest.mark.long
def test_it_fails_with_one_setting_changed(receipt, tiny_server):
    assert_fails_even_with_a_matching_fingerprint(tiny_server, receipt, "kv_cache_dtype")
