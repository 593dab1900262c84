"""A server of a hybrid model keeps its answers across a restart, and no snapshot outlives its weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.architectures import write_checkpoint
from tests.support.hybrids import QWEN3_5
from tests.support.openai import call_gateway
from tests.support.server import running_server
from tests.support.updates import FLAGS, PROMPT, answer, live_requests, update_weights, write_trained
from tests.support.waiting import wait_until


def cached_tokens(server, prompt):
    response = call_gateway(server, "/v1/completions", {"model": "base", "prompt": prompt, "max_tokens": 1})
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.long
def test_turns_a_restart_and_new_weights(tmp_path):
    first = write_checkpoint(tmp_path / "first", **QWEN3_5)
    second = write_trained(tmp_path / "second", first, seed=1)
    with running_server(first, *FLAGS, f"--weights-update-dir={tmp_path}") as server, ThreadPoolExecutor() as pool:
        assert "MB for each batch slot" in server.log()
        expected = answer(server, max_tokens=400)
        assert cached_tokens(server, PROMPT + expected[0]) >= len(PROMPT) + 400 - 16

        interrupted = pool.submit(answer, server, max_tokens=400)
        wait_until(lambda: interrupted.done() or any(each["output_tokens"] for each in live_requests(server)))
        server.find_process("steadylm.engine.process").kill()
        assert interrupted.result() == expected

        update_weights(server, second)
        assert cached_tokens(server, PROMPT) == 0
        assert answer(server, max_tokens=400) != expected
        update_weights(server, first)
        assert answer(server, max_tokens=400) == expected
