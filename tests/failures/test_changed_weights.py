"""After its files have changed on disk, a server gives the same bits, or fails and names the file."""

import contextlib
import os
import shutil
import subprocess
import sys
import urllib.error
from pathlib import Path

import pytest
from tritonclient.http import InferenceServerClient
from tritonclient.utils import InferenceServerException

from steadylm.serving.repository import write_repository
from tests.support.faults import CANARY
from tests.support.models import flip_last_bit, write_tiny_model
from tests.support.server import Server, free_ports, running_server
from tests.support.triton import Stream, get_response, tokens_and_logprobs
from tests.support.waiting import wait_until

ENGINE = "steadylm.engine.process"


def answer(server):
    return tokens_and_logprobs([get_response(server, **CANARY)])


def engines(server):
    return [process for process in server.processes() if ENGINE in process.cmdline()]


def test_a_restarted_engine_takes_the_same_bytes_and_refuses_others(tmp_path):
    folder = write_tiny_model(tmp_path / "model", intermediate_size=2048)  # tensors that are large enough to be mapped
    weights = folder / "model.safetensors"
    original = weights.read_bytes()
    with running_server(folder, "--tp_size=2") as server:
        expected = answer(server)
        weights.write_bytes(bytes(len(original)))
        assert answer(server) == expected
        assert not [each for rank in server.ranks() for each in rank.memory_maps() if each.path == str(weights)]

        weights.write_bytes(original)
        flip_last_bit(folder / "tokenizer.json")  # which an engine does not read
        server.ranks()[1].kill()
        assert answer(server) == expected

        flip_last_bit(weights)
        stream = Stream(server, input_ids=[9], ignore_eos=True, stream=True, max_tokens=2000)
        next(stream)
        server.ranks()[0].kill()
        with pytest.raises(InferenceServerException, match=f"the server is down: {weights} has changed"):
            list(stream)
        assert server.process.wait(30) == 1
        assert server.log().splitlines()[-1].startswith(f"steadylm: {weights} has changed")
        assert server.log().count("Starting another") == 2
        assert "kept causing" not in server.log()


def test_the_other_engines_go_on_and_a_restarted_triton_refuses(tiny_model, tmp_path, canary):
    folder, draft = (shutil.copytree(tiny_model, tmp_path / name) for name in ("model", "draft"))
    flags = ["--dp_size=2", "--speculative_decoding_type=DraftTarget", f"--speculative_model={draft}"]
    with running_server(folder, *flags) as server:
        flip_last_bit(draft / "model.safetensors")
        engines(server)[0].kill()
        wait_until(lambda: "The other engines go on without it" in server.log(), 120)
        assert f"{draft / 'model.safetensors'} has changed" in server.log()
        assert answer(server) == canary

        flip_last_bit(draft / "model.safetensors")
        (folder / "chat_template.jinja").write_text("{{ messages }}")
        server.find_process("detokenizer/1/model.py").kill()
        assert server.process.wait(120) == 1
        assert server.log().splitlines()[-1].startswith(f"steadylm: {folder / 'chat_template.jinja'} has changed")
        assert server.log().count("Starting Triton again") == 1


@contextlib.contextmanager
def plain_triton(repository):
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    flags = [flag for name in ports for flag in (f"--{name}-port={ports[name]}", f"--{name}-address=127.0.0.1")]
    flags += [f"--model-repository={repository}", "--model-control-mode=explicit", "--load-model=*"]
    with subprocess.Popen([sys.executable, "-m", "steadylm", "tritonserver", *flags]) as process:
        server = Server(process, Path(os.devnull), *(f"127.0.0.1:{port}" for port in ports.values()))

        def is_up():
            assert process.poll() is None
            with contextlib.suppress(urllib.error.URLError):
                return server.metrics()

        try:
            wait_until(is_up, 120)
            yield server
        finally:
            process.terminate()


def test_the_models_of_a_plain_tritonserver_share_their_pins(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    write_repository(tmp_path / "repository", {"model": str(folder)})
    with plain_triton(tmp_path / "repository") as server, InferenceServerClient(server.http) as client:
        flip_last_bit(folder / "model.safetensors")
        server.find_process(ENGINE).kill()
        with pytest.raises(InferenceServerException, match=f"{folder / 'model.safetensors'} has changed"):
            answer(server)

        (folder / "chat_template.jinja").write_text("{{ messages }}")
        client.unload_model("tokenizer")
        wait_until(lambda: not client.is_model_ready("tokenizer"))
        with pytest.raises(InferenceServerException, match=f"{folder / 'chat_template.jinja'} has changed"):
            client.load_model("tokenizer")
