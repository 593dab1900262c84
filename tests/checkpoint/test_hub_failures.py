"""Downloads from a mock hub on loopback. The hub's client reads its variables once, so it runs in a new process."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "a" * 40
WEIGHTS = "model.safetensors"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
LOADED_BY_TRANSFORMERS = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS}
WANTED = LOADED_BY_TRANSFORMERS | {"chat_template.json", "trainer_state.json", TOOL_TEMPLATE}
FILES = WANTED | {"onnx/config.json", "onnx/chat_template.jinja", "pytorch_model.bin"}

FIND = f"""
from steadylm.checkpoint.hub import find_folder
from steadylm.system.errors import SetupError
try:
    print(find_folder("some/model", ["{WEIGHTS}"], find_folder("some/model").name))
except SetupError as error:
    print(error)
"""
OPEN = """
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.system.errors import SetupError
try:
    print(*open_checkpoint("some/model", weights=True).weight_files())
except SetupError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_CONNECT(self):
        self.send_error(407)


class Hub(ThreadingHTTPServer):
    """Also a proxy that refuses every tunnel. `fault` is a status for all answers, or the start of paths that stall."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache, self.files, self.fault, self.ended = cache, FILES, None, threading.Event()
        self.contents = {}
        self.snapshot = cache / "models--some--model/snapshots" / COMMIT
        self.address = f"127.0.0.1:{self.server_port}"

    def answer(self, path):
        if isinstance(self.fault, int):
            return self.fault, b""
        if self.fault and path.startswith(self.fault):
            self.ended.wait()
        if path == f"/api/models/some/model/tree/{COMMIT}":
            oids = {name: hashlib.sha1(name.encode()).hexdigest() for name in self.files}
            tree = [
                {"type": "file", "path": name, "size": len(self.content(name)), "oid": oid}
                for name, oid in oids.items()
            ]
            return 200, json.dumps(tree).encode()
        if path == "/api/models/some/model/revision/main":
            return 200, json.dumps({"id": "some/model", "sha": COMMIT}).encode()
        name = path.split("/", 5)[-1]
        return (200, self.content(name)) if name in self.files else (404, b"")

    def content(self, name):
        return self.contents.get(name, name.encode())

    def find(self, program=FIND, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"HF_ENDPOINT": f"http://{self.address}", "HF_HUB_CACHE": str(self.cache), "HF_HUB_OFFLINE": "0"}
        environment |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        result = subprocess.run(
            [sys.executable, "-c", program], env=environment | variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        (line,) = result.stdout.splitlines()
        return line

    def fill_cache(self, kept):
        """Leaves the cache with the hub's list of files, but with only some of the files."""
        assert self.find() == str(self.snapshot)
        for name in WANTED - kept:
            (self.snapshot / name).unlink()

    def break_down(self, fault):
        """Returns the variables under which the client meets the fault."""
        if fault == "offline":
            return {"HF_HUB_OFFLINE": "1"}
        if fault == "proxy":
            return {"HF_ENDPOINT": f"https://{self.address}", "HTTPS_PROXY": f"http://{self.address}"}
        self.fault = fault
        return {"HF_HUB_ETAG_TIMEOUT": "1"} if isinstance(fault, str) else {}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path.resolve()) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


def test_every_chat_template_is_downloaded_and_no_other_subfolder(hub):
    assert hub.find() == str(hub.snapshot)
    assert {str(path.relative_to(hub.snapshot)) for path in hub.snapshot.rglob("*") if path.is_file()} == WANTED


@pytest.mark.parametrize("files", [{"a.gguf"}, {"config.json", "Q4_0/a.gguf"}], ids=len)
def test_a_repository_of_gguf_files_is_refused_without_downloading_them(hub, files):
    hub.files = files
    assert "'some/model' is in the GGUF format" in hub.find(OPEN)
    assert not list(hub.cache.rglob("*.gguf"))


def test_autogptqs_weights_are_downloaded_under_its_name_for_them(hub):
    weights = "gptq_model-4bit-128g.safetensors"
    hub.contents = {
        "config.json": b'{"model_type": "llama"}',
        "quantize_config.json": b'{"bits": 4, "group_size": 128}',
        weights: (2).to_bytes(8, "little") + b"{}",
    }
    hub.files = {*hub.contents, "a.gguf"}
    assert hub.find(OPEN) == str(hub.snapshot / weights)


def test_a_cache_that_transformers_loads_does_without_the_hub_and_is_completed_with_it(hub):
    hub.fill_cache(LOADED_BY_TRANSFORMERS)
    for fault in ("offline", "proxy", "/", 503, 401):
        assert hub.find(**hub.break_down(fault)) == str(hub.snapshot), fault
    hub.fault = None
    hub.find()
    assert (hub.snapshot / TOOL_TEMPLATE).exists()


@pytest.mark.parametrize(
    ("absent", "named"),
    [(WEIGHTS, "the weights"), ("generation_config.json",) * 2, ("tokenizer_config.json",) * 2],
)
def test_a_cache_without_a_file_that_decides_answers_is_refused(hub, absent, named):
    hub.fill_cache(WANTED - {absent})
    assert f"the cached copy lacks {named}; HF_HUB_OFFLINE is set" in hub.find(HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("fault", "advice", "cause"),
    [
        ("offline", "unset it", "HF_HUB_OFFLINE"),
        ("proxy", "HTTPS_PROXY", "ProxyError: 407"),
        ("/", "HF_HUB_ETAG_TIMEOUT", "Timeout"),
        (503, "the connection", "503"),
        (401, "HF_TOKEN", "401"),
    ],
)
def test_a_hub_out_of_reach_gets_one_sentence(hub, fault, advice, cause):
    sentence = hub.find(**hub.break_down(fault))
    assert sentence.startswith("The model 'some/model' is not a folder and could not be fetched")
    assert advice in sentence
    assert cause in sentence


def test_a_hub_whose_api_stalls_does_not_hang_the_start(hub):
    hub.files = FILES - {"config.json"}  # as for an adapter, whose commit only the API can give
    assert "Timeout" in hub.find(**hub.break_down("/api/"))


def test_the_subfolders_that_an_embedding_models_modules_name_are_downloaded(hub):
    needed = {"modules.json", "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"}
    modules = [{"type": f"sentence_transformers.models.{path[2:]}", "path": path} for path in ("1_Pooling", "2_Dense")]
    hub.files, hub.contents = (
        FILES | needed | {"2_Dense/pytorch_model.bin"},
        {"modules.json": json.dumps(modules).encode()},
    )
    assert hub.find() == str(hub.snapshot)
    assert {
        str(path.relative_to(hub.snapshot)) for path in hub.snapshot.rglob("*") if path.is_file()
    } == WANTED | needed
