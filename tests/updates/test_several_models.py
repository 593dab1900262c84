"""Updates of one model among several, on a server with keys."""

import re

import pytest

from tests.support.openai import call_gateway
from tests.support.server import running_server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "updates.yaml"
    config.write_text(f"lora_update_dir: {files.allowed}\nweights_update_dir: {files.allowed}\n")
    flags = ["--kv_cache_max_tokens=1024"]
    for name in ("left", "right"):
        flags += [f"--named-model={name}={files.weights[0]}", f"--named-config={name}={config}"]
    with running_server(*flags, "--api-key=user-key", "--admin-key=admin-key") as server:
        yield server


def post(server, route, key="admin-key", **body):
    return call_gateway(server, f"/v1/{route}", body, Authorization=f"Bearer {key}")


def logprobs(server, model):
    completion = post(server, "completions", model=model, prompt=[5, 6], max_tokens=4, temperature=0, logprobs=0)
    return completion.json()["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.parametrize("route", ["load_lora_adapter", "unload_lora_adapter", "update_weights"])
def test_an_update_needs_the_admin_key(server, route):
    assert [post(server, route, key).status for key in ("wrong", "user-key")] == [401, 403]


def test_an_update_reaches_only_the_model_that_it_names(server, files):
    before = logprobs(server, "left")
    assert "model is required" in post(server, "update_weights", model_path=str(files.weights[1])).text
    assert post(server, "update_weights", model="right", model_path=str(files.weights[1])).status == 200
    assert logprobs(server, "left") == before != logprobs(server, "right")
    for name, version in (("left", 0), ("right", 1)):
        line = re.compile(rf" request model={name} .* weights_version={version}$", re.MULTILINE)
        wait_until(lambda line=line: line.search(server.log()))

    adapter = {"lora_name": "sql", "lora_path": str(files.adapters[0]), "load_inplace": True}
    assert post(server, "load_lora_adapter", model="right", **adapter).status == 200
    assert call_gateway(server, "/v1/models/sql", Authorization="Bearer user-key").json()["parent"] == "right"
    assert logprobs(server, "sql") != logprobs(server, "right")
    for name in ("sql", "right"):
        refusal = post(server, "load_lora_adapter", model="left", **adapter | {"lora_name": name})
        assert (refusal.status, "names another model" in refusal.text) == (400, True)
    assert [post(server, "unload_lora_adapter", lora_name="sql").status for _ in range(2)] == [200, 404]


def test_a_model_that_is_restarted_alone_keeps_its_update(server, files):
    assert post(server, "update_weights", model="right", model_path=str(files.weights[2])).status == 200
    before = logprobs(server, "right")
    server.find_process("right_llm/1/model.py").kill()
    wait_until(lambda: "The weights are those of the last update" in server.log(), 200)
    wait_until(lambda: post(server, "completions", model="right", prompt=[5], max_tokens=1).status == 200, 200)
    assert logprobs(server, "right") == before
