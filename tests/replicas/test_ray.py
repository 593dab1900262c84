"""Two replicas on a real Ray, started as a user would. The tests share them, and the last leaves only one."""

import contextlib
import ipaddress
import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.openai import call_gateway, send_without_reading
from tests.support.prompts import random_text
from tests.support.replicas import running_replicas
from tests.support.waiting import wait_until

TEXT = "/v1/completions"
FLAGS = ("--kv_cache_max_tokens=8192", "--threads=1", "--stream_interval=1", "--drain_timeout_s=200")
LONG = {"prompt": "The quick brown fox", "seed": 3, "max_tokens": 1000, "ignore_eos": True, "logprobs": 0}
ACCEPTED, FAILOVERS = "steadylm_requests_accepted_total", "steadylm_failovers_total"


@pytest.fixture(scope="module")
def shared_replicas(tiny_model):
    with running_replicas(tiny_model, *FLAGS, "--replicas=2") as server:
        yield server
        family = server.processes()
    assert server.process.returncode == 0
    wait_until(lambda: not any(map(is_alive, family)))


@pytest.fixture
def replicas(shared_replicas):
    yield shared_replicas
    print(shared_replicas.log())


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def engines_held(server):
    engines = [each for each in server.processes() if is_alive(each) and "steadylm.engine.process" in each.cmdline()]
    for engine in engines:
        engine.suspend()
    try:
        yield
    finally:
        for engine in filter(is_alive, engines):
            engine.resume()


def test_all_listen_on_loopback_and_nothing_reports_usage(replicas):
    processes = list(filter(is_alive, replicas.processes()))
    sockets = [(each.name(), connection) for each in processes for connection in each.net_connections()]
    assert {"gcs_server", "raylet", "tritonserver"} <= {name for name, each in sockets if each.status == "LISTEN"}
    for name, connection in sockets:
        for host, _ in filter(None, (connection.laddr, connection.raddr)):
            assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback, (name, connection)
    assert not any("dashboard.py" in word for each in processes for word in each.cmdline())
    assert replicas.find_process("gcs_server --").environ()["RAY_USAGE_STATS_ENABLED"] == "0"


def test_prompts_spread_and_each_returns_to_its_cache(replicas):
    prompts, before = [f"{number} {random_text(70)}" for number in range(6)], replicas.series(ACCEPTED)
    for prompt in prompts:
        assert call_gateway(replicas, TEXT, {"prompt": prompt, "max_tokens": 1}).status == 200
    assert len(replicas.series(ACCEPTED) - before) == 2
    for prompt in reversed(prompts):
        usage = call_gateway(replicas, TEXT, {"prompt": prompt + " and", "max_tokens": 1}).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > usage["prompt_tokens"] - 40


def test_affinity_yields_to_load_and_hang_ups_stop_the_work(replicas):
    body = LONG | {"prompt": random_text(70)}
    with engines_held(replicas):
        with contextlib.ExitStack() as connections:
            for _ in range(12):
                connections.enter_context(send_without_reading(replicas, TEXT, body))
            wait_until(lambda: replicas.status()["num_requests"] == 12)
            assert min(each["num_requests"] for each in replicas.status()["replicas"].values()) >= 4
        wait_until(lambda: replicas.status()["num_requests"] == 0)


def test_a_stream_outlives_its_replica_which_leaves_nothing_behind(replicas):
    undisturbed = call_gateway(replicas, TEXT, LONG).json()
    body = LONG | {"stream": True, "stream_options": {"include_usage": True}}
    with urllib.request.urlopen(f"http://{replicas.gateway}{TEXT}", json.dumps(body).encode(), 120) as stream:
        first = stream.readline()
        with engines_held(replicas):
            (request,) = replicas.status()["requests"]
            actor = replicas.actor(request["replica"])
            family = actor.children(recursive=True)
            (triton,) = (each for each in family if each.name() == "tritonserver")
            regions = f"{triton.cmdline()[-1].rpartition('=')[2]}*"
            assert list(Path("/dev/shm").glob(regions))
            actor.kill()
            wait_until(lambda: not any(map(is_alive, family)))
        *chunks, last = (json.loads(line[6:]) for line in (first, *stream) if line.startswith(b"data: {"))
    deltas, (whole,) = [chunk["choices"][0] for chunk in chunks], undisturbed["choices"]
    assert "".join(delta["text"] for delta in deltas) == whole["text"]
    assert [each for delta in deltas for each in delta["logprobs"]["token_logprobs"]] == whole["logprobs"][
        "token_logprobs"
    ]
    assert (last["usage"], replicas.series(FAILOVERS).total()) == (undisturbed["usage"], 1)
    assert not list(Path("/dev/shm").glob(regions))


@pytest.mark.long
def test_scaling_down_lets_a_replica_finish_its_requests(replicas, tiny_model):
    wait_until(lambda: len(replicas.status()["replicas"]) == 2, 200)  # Ray replaces the one that was killed
    actors = {name: replicas.actor(name) for name in replicas.status()["replicas"]}
    failovers = replicas.series(FAILOVERS)
    with ThreadPoolExecutor(2) as clients, engines_held(replicas):
        answers = [clients.submit(call_gateway, replicas, TEXT, LONG | {"max_tokens": 20})]
        wait_until(lambda: replicas.status()["requests"])  # so that the router counts it when it places the second
        answers.append(clients.submit(call_gateway, replicas, TEXT, LONG | {"max_tokens": 20}))
        wait_until(lambda: {each["replica"] for each in replicas.status()["requests"]} == set(actors))
        scaling = replicas.deploy(tiny_model, *FLAGS, "--replicas=1")
        wait_until(lambda: len(replicas.status()["replicas"]) == 1, 100)
        time.sleep(3)  # Serve looks every two seconds whether it may end the replica
        assert all(map(is_alive, actors.values()))
    assert scaling.wait(100) == 0
    assert answers[0].result().json()["choices"] == answers[1].result().json()["choices"]
    assert replicas.series(FAILOVERS) == failovers
    wait_until(lambda: [name for name in actors if is_alive(actors[name])] == list(replicas.status()["replicas"]))
