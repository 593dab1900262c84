"""Two embedding models with an operator's ensemble over both: failures that overlap each other, or a drain."""

import json
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.named_models import engine_of, stub_of
from tests.support.observing import run_cli
from tests.support.offline import write_tiny_bert
from tests.support.openai import call_gateway
from tests.support.server import running_server
from tests.support.waiting import wait_until

NAMES = ("ant", "bee")
OUTPUT = 'output { name: "NAME" data_type: TYPE_FP32 dims: [-1] }'
STEP = """step {
  model_name: "NAME" model_version: -1
  input_map { key: "text_input" value: "text" } output_map { key: "embedding" value: "NAME" }
}"""
ENSEMBLE = f"""platform: "ensemble" max_batch_size: 1
input {{ name: "text" data_type: TYPE_STRING dims: [1] }}
{" ".join(OUTPUT.replace("NAME", name) for name in NAMES)}
ensemble_scheduling {{ {" ".join(STEP.replace("NAME", name) for name in NAMES)} }}
"""


def ask_ensemble(server):
    with urllib.request.urlopen(f"http://{server.http}/v2/models/both/generate", b'{"text": "Hi"}', 60) as response:
        return json.load(response)


def wait_for_restarts(server, count):
    wait_until(lambda: server.log().count("is serving again") == count or "go on" in server.log(), timeout_s=200)
    assert "go on" not in server.log(), server.log()


def hold_request(server, pool, name):
    engine = engine_of(server, name)
    engine.suspend()
    answer = pool.submit(call_gateway, server, "/v1/embeddings", {"model": name, "input": "Hi"})
    wait_until(lambda: call_gateway(server, f"/status?model={name}").json()["requests"])
    return engine, answer


@pytest.mark.long
def test_failures_spare_the_other_model_and_the_operators_ensemble(tmp_path):
    repository = tmp_path / "repository"
    write_tiny_bert(tmp_path / "bert", is_reranker=False)
    for name in NAMES:
        run_cli("init", repository, tmp_path / "bert", f"--name={name}", "--pooling_type=mean")
    (repository / "both/1").mkdir(parents=True)
    (repository / "both/config.pbtxt").write_text(ENSEMBLE)
    flags = ("--model-repository", repository, "--drain_timeout_s=120")
    with running_server(*flags, environment={"PYTHONDONTWRITEBYTECODE": ""}) as server, ThreadPoolExecutor() as pool:
        expected, healthy = ask_ensemble(server), stub_of(server, "bee")
        stub_of(server, "ant").suspend()  # Triton refuses a call to a process that does not answer its health check
        assert json.loads(run_cli("top", f"--url={server.http}", "--json", "--model=bee"))["model"] == "bee"
        stub_of(server, "ant").kill()
        wait_for_restarts(server, 1)
        assert ask_ensemble(server) == expected
        assert stub_of(server, "bee") == healthy

        for name in NAMES:
            stub_of(server, name).kill()
        wait_for_restarts(server, 3)
        assert ask_ensemble(server) == expected

        (_, lost), (bee_engine, kept) = (hold_request(server, pool, name) for name in NAMES)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Stopping" in server.log())
        stub_of(server, "ant").kill()
        assert lost.result(60).status == 503
        bee_engine.resume()
        assert kept.result(60).status == 200
        assert server.process.wait(60) == 0
