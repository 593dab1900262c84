"""steadylm under a plain tritonserver, with Triton's own model control and namespaces."""

import contextlib
import dataclasses
import re
import shutil
import signal
import subprocess
import sys
import urllib.request

import pytest

from steadylm.serving.repository import write_repository
from tests.support.openai import call_gateway, send_without_reading
from tests.support.server import free_ports, running_tritonserver
from tests.support.triton import Stream
from tests.support.updates import answer, fingerprint, live_requests, load_adapter, model_names, update_weights
from tests.support.waiting import wait_until

SETTINGS = {"served_model_name": "base", "kv_cache_max_tokens": "8192", "max_batch_size": "4"}


@contextlib.contextmanager
def with_gateway(triton):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "steadylm", "gateway", "--triton-url", triton.grpc, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield dataclasses.replace(triton, gateway=f"127.0.0.1:{port}")
        finally:
            process.send_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def repository(files, tmp_path_factory):
    folder, allowed = tmp_path_factory.mktemp("repository"), str(files.allowed)
    adapter = shutil.copytree(files.adapters[0], files.allowed / "configured")
    updates = {"lora": f"configured={adapter}", "lora_update_dir": allowed, "weights_update_dir": allowed}
    model = shutil.copytree(files.weights[0], files.allowed / "deleted-later")
    write_repository(folder, SETTINGS | updates | {"model": str(model), "stall_timeout_s": "300"})
    return folder


@pytest.fixture(scope="module")
def server(repository, files):
    flags = (f"--model-repository={repository}", "--model-control-mode=explicit", "--load-model=*")
    with running_tritonserver(*flags) as triton, with_gateway(triton) as server:
        shutil.rmtree(files.allowed / "deleted-later")  # a reload must do without it
        yield server


def reload_llm(server, repository):
    (repository / "llm/1/model.py").touch()  # otherwise Triton sees no change, and does nothing
    urllib.request.urlopen(f"http://{server.http}/v2/repository/models/llm/load", b"{}").close()


def test_streams_stay_visible_and_can_be_stopped_after_a_reload(server, repository):
    """Each request is known by its number of samples. The old engine is frozen, so none can end by itself."""

    def live_ids():
        return {request["samples"]: request["id"] for request in live_requests(server)}

    def start(samples):
        body = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "stream": True, "n": samples}
        return stack.enter_context(send_without_reading(server, "/v1/completions", body))

    (old_engine,) = server.ranks()
    old_engine.suspend()
    with contextlib.ExitStack() as stack:
        first, _, last = start(1), start(2), start(3)
        fields = {"input_ids": [5], "max_tokens": 2000, "stream": True}
        stopped = Stream(server, num_return_sequences=4, ticket="mine", **fields)
        wait_until(lambda: len(live_ids()) == 4)
        reload_llm(server, repository)
        answer(server)  # from the new engine
        assert live_ids().keys() == {1, 2, 3, 4}

        first.close()
        wait_until(lambda: live_ids().keys() == {2, 3, 4})
        assert call_gateway(server, f"/requests/{live_ids()[2]}/cancel", {}).json() == {"cancelled": True}
        list(Stream(server, "llm", {"enable_empty_final_response": True}, stop=True, ticket="mine"))
        assert list(stopped)[-1]["finish_reason"].item() == b"cancelled"
        assert live_ids().keys() == {3}
        last.close()
        wait_until(lambda: not live_ids())
    wait_until(lambda: not old_engine.is_running(), 120)


@pytest.mark.long
def test_a_reload_keeps_the_updates_and_reads_the_configured_adapters_again(server, repository, files):
    update_weights(server, files.weights[1], weights_version="v2")
    load_adapter(server, "loaded", files.adapters[1])
    base, loaded = answer(server), answer(server, "loaded")
    fingerprints = [fingerprint(server, name) for name in ("base", "loaded", "loaded")]
    shutil.copytree(files.adapters[1], files.allowed / "configured", dirs_exist_ok=True)
    reload_llm(server, repository)
    assert model_names(server) == ["base", "configured", "loaded"]
    assert [answer(server, name) for name in model_names(server)] == [base, loaded, loaded]
    assert [fingerprint(server, name) for name in model_names(server)] == fingerprints
    assert call_gateway(server, "/status").json()["weights_version"] == "v2"


@pytest.mark.long
def test_two_repositories_in_namespaces_have_separate_metrics(tiny_model, tmp_path):
    repositories = {tmp_path / "first": "3", tmp_path / "second": "5"}
    for folder, max_batch_size in repositories.items():
        write_repository(folder, SETTINGS | {"model": str(tiny_model), "max_batch_size": max_batch_size})
        for model in ("ensemble", "tokenizer", "detokenizer", "unary"):
            shutil.rmtree(folder / model)

    def batch_sizes():
        with urllib.request.urlopen(f"http://{server.metrics_address}/metrics") as response:
            series = r'nv_trt_llm_request_metrics{model="llm",namespace="(.*)",request_type="max",version="1"} (\d+)'
            return dict(re.findall(series, response.read().decode()))

    flags = [f"--model-repository={folder}" for folder in repositories]
    with running_tritonserver(*flags, "--model-namespacing=true") as server:
        wait_until(lambda: batch_sizes() == {str(folder): size for folder, size in repositories.items()})
