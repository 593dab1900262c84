"""Updates under load, with several ranks and engines, and across restarts."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.openai import call_gateway, send_without_reading
from tests.support.server import running_server
from tests.support.updates import (
    FLAGS,
    answer,
    full_batch,
    live_requests,
    load_adapter,
    model_names,
    post_update,
    update_weights,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

_CLIENTS = 6


@pytest.fixture(scope="module")
def fresh_answers(files):
    """By the numbers of the weights and of the adapter, from servers that were started on them and allow no update."""
    answers, flags = {}, [f"--lora=adapter{number}={path}" for number, path in enumerate(files.adapters)]
    for weights in (0, 1):
        with running_server(files.weights[weights], *FLAGS, *flags) as server:
            answers[weights, None] = answer(server)
            answers |= {(weights, number): answer(server, f"adapter{number}") for number in range(3)}
    assert len(set(map(repr, answers.values()))) == len(answers)
    return answers


def test_twenty_updates_lose_no_request_and_each_answer_is_a_fresh_servers(server, files, fresh_answers):
    """A request that overlaps an update may have the version before it or after it, but nothing in between."""
    folder, is_over = files.allowed / "policy", threading.Event()
    versions = [(0, 0)]  # of the weights and of the adapter; the last may still be on its way
    num_applied, checked = 0, set()

    def keep_asking(model):
        while not is_over.is_set():
            first = num_applied
            got = answer(server, model)
            possible = versions[first:]
            assert got in [
                fresh_answers[weights, adapter if model == "policy" else None] for weights, adapter in possible
            ]
            if len(possible) == 1:
                checked.add((first, model))

    update_weights(server, files.weights[0])
    load_adapter(server, "policy", files.adapters[0])
    with ThreadPoolExecutor(_CLIENTS) as pool, contextlib.ExitStack() as stack:
        stack.callback(is_over.set)
        clients = [pool.submit(keep_asking, model) for model in ("base", "policy") * (_CLIENTS // 2)]
        for number in range(1, 21):
            weights, adapter = versions[-1]
            if number % 2:
                versions.append((1 - weights, adapter))
                update_weights(server, shutil.copytree(files.weights[1 - weights], folder, dirs_exist_ok=True))
            else:
                versions.append((weights, (adapter + 1) % 3))
                shutil.copytree(files.adapters[(adapter + 1) % 3], folder, dirs_exist_ok=True)
                load_adapter(server, "policy", folder, load_inplace=True)
            num_applied = number
            wanted = {(number, "base"), (number, "policy")}
            wait_until(lambda wanted=wanted: wanted <= checked or any(client.done() for client in clients))
        is_over.set()
        for client in clients:
            client.result()
    metrics = server.metrics()
    assert (metrics["steadylm_engine_restarts_total"], metrics["steadylm_requests_ended_total{error}"]) == (0, 0)


def test_updates_outlast_a_restart_of_triton_and_their_copies_end_with_the_server(files, fresh_answers, tmp_path):
    folder = shutil.copytree(files.weights[0], files.allowed / "restarted")
    flags = [*files.flags, f"--lora=kept={files.adapters[0]}", f"--lora=dropped={files.adapters[0]}"]
    with running_server(folder, *flags, environment={"TMPDIR": str(tmp_path)}) as server:
        update_weights(server, shutil.copytree(files.weights[1], folder, dirs_exist_ok=True), weights_version="v2")
        load_adapter(server, "new", shutil.copytree(files.adapters[1], folder / "adapter"))
        post_update(server, "unload_lora_adapter", lora_name="dropped")
        shutil.rmtree(folder)
        server.find_process("--model-repository").kill()
        wait_until(lambda: server.log().count("steadylm is ready") == 2, 200)
        assert model_names(server) == ["base", "kept", "new"]
        assert call_gateway(server, "/status").json()["weights_version"] == "v2"
        assert [answer(server, name) for name in model_names(server)] == [fresh_answers[1, n] for n in (None, 0, 1)]
        assert list(tmp_path.glob("steadylm-updates-*"))
        server.process.kill()
    wait_until(lambda: not list(tmp_path.glob("steadylm-updates-*")))


def test_every_rank_takes_an_update(files, fresh_answers):
    with running_server(files.weights[0], *files.flags, "--tp_size=2") as server:
        ranks = server.ranks()
        load_adapter(server, "policy", files.adapters[1])
        for weights in (1, 0):
            update_weights(server, files.weights[weights])
            for model, adapter in (("base", None), ("policy", 1)):
                assert answer(server, model) == fresh_answers[weights, adapter]
        assert server.ranks() == ranks


def test_all_engines_take_new_weights_or_none_does(files, fresh_answers, tmp_path):
    def answers_of_both_engines(server):
        with ThreadPoolExecutor(16) as pool:
            salts = [f"{number}" for number in range(32)]  # so that no cached prefix draws them to one engine
            return list(pool.map(lambda salt: answer(server, "policy", cache_salt=salt), salts))

    flags = ["--dp_size=2", "--max_engine_restarts=0", f"--trace_dir={tmp_path}"]
    with running_server(files.weights[0], *files.flags, *flags) as server, ThreadPoolExecutor(1) as pool:
        load_adapter(server, "policy", files.adapters[2])
        update_weights(server, files.weights[1])
        assert answers_of_both_engines(server) == [fresh_answers[1, 2]] * 32

        frozen = server.ranks()[0]
        with full_batch(server):
            update = pool.submit(update_weights, server, files.weights[0], 400)
            while True:
                with send_without_reading(server, "/v1/completions", {"prompt": [5], "n": 64, "ignore_eos": True}):
                    if wait_until(lambda: live_requests(server)[1:])[0]["waiting_for"] == "engine":
                        break
                wait_until(lambda: len(live_requests(server)) == 1)
            wait_until(lambda: len(live_requests(server)) == 1)
            frozen.suspend()
        wait_until(lambda: server.metrics()["steadylm_engines"] == 1)  # the other has the new weights, or soon will
        frozen.kill()
        assert "the old ones go on serving. The engine failed while it loaded them" in update.result().text
        wait_until(lambda: server.metrics()["steadylm_engines"] == 2, 200)
        assert answers_of_both_engines(server) == [fresh_answers[1, 2]] * 32
