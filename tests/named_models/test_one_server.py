"""Two models on one server: each answers with its own weights, is seen apart, and fails alone."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from steadylm.system.errors import SetupError
from tests.support.named_models import (
    REQUEST,
    complete,
    control_model,
    engine_of,
    ids_from_ensemble,
    ids_from_gateway,
    ids_from_unary,
    stub_of,
    triton_of,
)
from tests.support.observing import run_cli
from tests.support.openai import HELLO, call_gateway, openai_client
from tests.support.server import running_server
from tests.support.waiting import wait_until

LONG = REQUEST | {"max_tokens": 400}


@pytest.fixture(scope="module")
def ant_folder(checkpoints, tmp_path_factory):
    """A copy, because the last test spoils it."""
    return shutil.copytree(checkpoints["ant"], tmp_path_factory.mktemp("copy") / "model")


@pytest.fixture(scope="module")
def two(checkpoints, ant_folder, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    run_cli("init", repository, ant_folder, "--name=ant", "--max_seq_len=500")
    run_cli("init", repository, checkpoints["bee"], "--name=bee", "--max_seq_len=600")
    with running_server("--model-repository", repository, "--kv_cache_max_tokens=1024") as server:
        yield server


@pytest.fixture(autouse=True)
def _show_log(two):
    yield
    print(two.log())


def status_of(server, name):
    return call_gateway(server, f"/status?model={name}").json()


def hold_request(server, pool, name):
    """Freezes a model's engine, so that a request stays in progress. Returns the engine and the request's future."""
    engine = engine_of(server, f"{name}_llm")
    engine.suspend()
    answer = pool.submit(call_gateway, server, "/v1/completions", LONG | {"model": name})
    wait_until(lambda: status_of(server, name)["requests"])
    return engine, answer


@pytest.mark.parametrize("name", ["ant", "bee"])
def test_each_model_answers_with_its_own_weights_on_every_route(two, expected_ids, name):
    assert ids_from_gateway(two, name) == expected_ids[name]
    assert ids_from_ensemble(two, name) == expected_ids[name]
    assert ids_from_unary(two, f"{name}_unary") == expected_ids[name]
    with openai_client(two) as client:
        assert client.chat.completions.create(model=name, messages=HELLO, max_tokens=1).model == name
        assert client.responses.create(model=name, input="Hello", max_output_tokens=16).model == name
    assert (
        call_gateway(two, "/v1/messages", {"model": name, "messages": HELLO, "max_tokens": 1}).json()["model"] == name
    )
    text = complete(two, name).json()["choices"][0]["text"]
    flags = (f"--url=grpc://{two.grpc}", f"--model={name}", "--max-tokens=8", "--ignore-eos")
    assert run_cli("generate", REQUEST["prompt"], *flags) == f"{text}\n"


def test_the_models_are_listed_with_their_own_settings(two):
    cards = call_gateway(two, "/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("ant", 500), ("bee", 600)]
    assert call_gateway(two, "/v1/models/bee").json() == cards[1]
    assert call_gateway(two, "/tokenize", {"model": "bee", "prompt": "a"}).json()["max_model_len"] == 600


def test_a_wrong_or_missing_name_reaches_no_model(two):
    error = complete(two, "beee")
    assert (error.status, error.json()["error"]["code"]) == (404, "model_not_found")
    assert "did you mean" in error.text
    for path in ("/v1/models/gpt-4", "/health?model=gpt-4", "/status?model=gpt-4"):
        assert call_gateway(two, path).status == 404
    for error in (complete(two, None), call_gateway(two, "/trace")):
        assert (error.status, error.json()["error"]["param"]) == (400, "model")
    assert call_gateway(two, "/v1/embeddings", {"model": "ant", "input": "a"}).json()["error"]["code"] == "wrong_task"
    assert call_gateway(two, "/v1/embeddings", {"input": "a"}).status == 404


def test_metrics_and_refusals_are_counted_for_each_model(two):
    def refusals(name):
        return status_of(two, name)["refused"].get("context_length_exceeded", 0)

    assert call_gateway(two, "/v1/completions", {"model": "bee", "prompt": [5] * 700}).status == 400
    wait_until(lambda: refusals("bee") == 1)
    assert refusals("ant") == 0
    ready = re.findall(r'^steadylm_ready\{model="(\w+)".* 1$', call_gateway(two, "/prometheus/metrics").text, re.M)
    assert sorted(ready) == ["ant_llm", "bee_llm"]


@pytest.mark.parametrize("port", ["gateway", "http", "grpc"])
def test_the_commands_show_all_models_or_one_and_cancel_in_any(two, port, tmp_path):
    url = f"--url={getattr(two, port)}"
    assert [each["model"] for each in json.loads(run_cli("top", url, "--json"))["models"]] == ["ant", "bee"]
    assert re.findall(r"^(\w+)  up ", run_cli("top", url), re.M) == ["ant", "bee"]
    assert json.loads(run_cli("top", url, "--json", "--model=bee"))["model"] == "bee"
    with pytest.raises(SetupError, match="cat"):
        run_cli("top", url, "--model=cat")
    with pytest.raises(SetupError, match="several"):
        run_cli("trace", tmp_path / "trace.json", url)
    run_cli("trace", tmp_path / "trace.json", url, "--model=bee")
    assert "traceEvents" in json.loads((tmp_path / "trace.json").read_text())

    with ThreadPoolExecutor() as pool:
        engine, answer = hold_request(two, pool, "bee")
        try:
            assert not status_of(two, "ant")["requests"]
            run_cli("cancel", status_of(two, "bee")["requests"][0]["id"], url)
            assert "operator" in answer.result(60).text
        finally:
            engine.resume()


def test_only_the_launcher_may_load_and_unload_models(two, expected_ids):
    assert control_model(two, "ant", "unload")[0] == 403
    assert ids_from_ensemble(two, "ant") == expected_ids["ant"]


@pytest.mark.parametrize("victim", ["ant_llm", pytest.param("ant_detokenizer", marks=pytest.mark.long)])
def test_a_model_that_loses_a_process_comes_back_while_the_other_goes_on(two, expected_ids, victim):
    triton, undisturbed = triton_of(two), call_gateway(two, "/v1/completions", LONG | {"model": "bee"}).json()
    num_restarts = two.log().count("is serving again")
    with ThreadPoolExecutor() as pool:
        (ant_engine, lost), (bee_engine, kept) = hold_request(two, pool, "ant"), hold_request(two, pool, "bee")
        try:
            stub_of(two, victim).kill()
            assert lost.result(60).status == 503
        finally:
            bee_engine.resume()
        assert kept.result(60).json()["choices"] == undisturbed["choices"]
    while two.log().count("is serving again") == num_restarts:
        assert ids_from_gateway(two, "bee") == expected_ids["bee"]
        assert complete(two, "ant").status in (200, 503)
    assert ids_from_gateway(two, "ant") == ids_from_unary(two, "ant_unary") == expected_ids["ant"]
    assert triton_of(two) == triton
    assert not ant_engine.is_running()


def test_a_model_that_cannot_go_on_leaves_the_other_serving(two, ant_folder, expected_ids):
    (ant_folder / "model.safetensors").unlink()
    engine_of(two, "ant_llm").kill()
    wait_until(lambda: "The other models go on" in two.log(), timeout_s=120)
    assert complete(two, "ant").status == call_gateway(two, "/health?model=ant").status == 503
    assert call_gateway(two, "/health?model=bee").status == call_gateway(two, "/health_generate").status == 200
    wait_until(lambda: "model.safetensors" in call_gateway(two, "/health").json()["models"]["ant"])
    assert call_gateway(two, "/health").json()["models"]["bee"] == "ready"
    assert ids_from_gateway(two, "bee") == expected_ids["bee"]
