"""The `steadylm` command, run as an operator runs it."""

import contextlib
import json
import math
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.error
from pathlib import Path

import psutil

from steadylm.checkpoint.checkpoint import read_headers
from steadylm.launcher.ports import choose_ports
from steadylm.launcher.triton_process import limit_repeats, waits_for_a_child
from steadylm.launcher.tritonserver import find_tritonserver
from steadylm.serving.repository import write_repository
from tests.support.server import Server, free_ports, running_server
from tests.support.triton import Stream, generate
from tests.support.waiting import wait_until

STEADYLM = [sys.executable, "-m", "steadylm"]


def port_flags():
    return [f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), free_ports(3), strict=True)]


def refusal(*arguments, **environment):
    """Runs the command and returns its last line. The command must fail, and without a traceback."""
    result = subprocess.run(
        [*STEADYLM, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def shared_memory_of(server):
    paths = {Path(region.path) for process in server.processes() for region in process.memory_maps()}
    return {path for path in paths if path.is_relative_to("/dev/shm")}


def test_it_shows_progress_and_a_request_that_works_and_no_cuda_noise(server):
    log = server.log()
    assert re.search("Loading the weights.*Compiling.*KV cache.*steadylm is ready", log, re.DOTALL)
    assert not re.search("cuda|nvml|dcgm|pinned", log, re.IGNORECASE)
    request = re.search(r"curl .*\\\n.*", log)[0]
    assert '"text_output":" Paris"' in subprocess.run(request, shell=True, capture_output=True, text=True).stdout


def test_a_process_that_is_stuck_waiting_for_its_child_is_told_from_a_working_triton(server):
    with subprocess.Popen(["bash", "-c", "cat; true"], stdin=subprocess.PIPE) as stuck:
        wait_until(lambda: waits_for_a_child(stuck.pid, "bash"))
        assert not waits_for_a_child(stuck.pid, "tritonserver")
    (triton,) = (process for process in server.processes() if process.name() == "tritonserver")
    assert Path(triton.exe()).name == "tritonserver"
    assert not waits_for_a_child(triton.pid, "tritonserver")


def test_all_ports_are_on_loopback(server):
    listening = [c for process in server.processes() for c in process.net_connections() if c.status == "LISTEN"]
    addresses = {c.laddr for c in listening}  # the launcher and the gateway hold one socket between them
    assert [address.ip.removeprefix("::ffff:") for address in addresses] == ["127.0.0.1"] * 4


def test_ctrl_c_ends_the_streams_and_leaves_nothing_behind(tiny_model, tmp_path):
    repository = tmp_path / "Tom's models"  # a path that Triton alone hangs on
    write_repository(repository, {"model": str(tiny_model)})
    assert "link to it from a path without spaces" in refusal("tritonserver", "--model-repository", repository)
    with running_server("--model-repository", repository, "--max_batch_size=1") as server:
        processes, ours = server.processes(), shared_memory_of(server)
        stream = Stream(server, input_ids=[5], num_return_sequences=128, ignore_eos=True, acknowledge=True)
        next(stream)
        server.process.send_signal(signal.SIGINT)
        assert next(stream)["finish_reason"][-1] == b"cancelled"
        assert server.process.wait(30) == 0
    assert len(processes) == 13  # four of them are the models' orphan killers
    assert not any(map(is_running, processes))
    assert ours
    assert not any(map(Path.exists, ours))


def test_a_wrong_model_gets_one_sentence(tmp_path):
    assert "is not a folder and could not be fetched" in refusal("serve", "no/model", *port_flags(), HF_HUB_OFFLINE="1")
    assert "is not a folder" in refusal("serve", tmp_path / "missing", *port_flags())
    assert "config.json cannot be read" in refusal("serve", tmp_path, *port_flags())


def test_a_model_alone_means_serve_but_a_misspelt_command_does_not(tmp_path):
    assert "config.json cannot be read" in refusal(tmp_path, *port_flags())
    for word, advice in {"serv": "mean serve?", "status": "mean top?", "logs": "run `steadylm serve logs`"}.items():
        assert advice in subprocess.run([*STEADYLM, word], capture_output=True, text=True).stderr
    assert "could not be fetched" in refusal("gpt0", *port_flags(), HF_HUB_OFFLINE="1")


def test_a_busy_port_gets_one_sentence(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        line = refusal("serve", tiny_model, *port_flags(), f"--grpc-port={port}")
    cause = "cannot be opened on 127.0.0.1 (address already in use)"
    assert line == f"steadylm: Port {port} {cause}; choose another with --grpc-port."


def test_too_little_memory_gets_one_sentence(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "huge")
    config, header, end = json.loads((folder / "config.json").read_text()), {}, 0
    for name, stored in read_headers([folder / "model.safetensors"]).items():
        shape = [10**10 if size == config["intermediate_size"] else size for size in stored.shape]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 10**10}))
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)  # sparse
    assert re.match(r"steadylm: The model needs 7,920,\d+ MB of memory and", refusal("serve", folder, *port_flags()))


def test_numpy_2_under_the_embedded_server_gets_one_sentence(tiny_model, tmp_path):
    (tmp_path / "numpy-2.3.0.dist-info").mkdir()
    (tmp_path / "numpy-2.3.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: numpy\nVersion: 2.3.0\n")
    line = refusal("serve", tiny_model, *port_flags(), PYTHONPATH=str(tmp_path))
    assert line == "steadylm: The embedded Triton corrupts tensors under NumPy 2.3.0; run `pip install 'numpy<2'`."


def test_a_default_port_gives_way_to_one_that_was_asked_for(capsys):
    grpc, metrics = free_ports(2)
    assert choose_ports("127.0.0.1", None, grpc, metrics, openai=8000).http > 8002
    assert "--port has 8000, so Triton's --http-port moves to" in capsys.readouterr().err


def test_a_tritonserver_on_the_machine_is_preferred_if_its_python_is_ours(tmp_path, monkeypatch):
    for path in ("bin/tritonserver", "backends/python/triton_python_backend_stub"):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    (tmp_path / path).write_text(f"libpython3.{sys.version_info.minor}.so.1.0")
    assert find_tritonserver().binary == tmp_path / "bin/tritonserver"
    (tmp_path / path).write_text("libpython3.8.so.1.0")
    assert find_tritonserver().embedded


def test_init_writes_a_repository_that_a_plain_tritonserver_loads(tiny_model, tmp_path):
    repository = tmp_path / "repository"
    subprocess.run(
        [*STEADYLM, "init", repository, tiny_model.name, "--max-batch-size=3"], cwd=tiny_model.parent, check=True
    )
    assert "is not an empty folder" in refusal("init", repository)

    flags = port_flags()
    addresses = [f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics")]
    process = subprocess.Popen([*STEADYLM, "tritonserver", f"--model-repository={repository}", *flags, *addresses])
    server = Server(process, Path(os.devnull), *(f"127.0.0.1:{flag.partition('=')[2]}" for flag in flags))

    def metrics():
        assert process.poll() is None
        try:
            return server.metrics()
        except urllib.error.URLError:
            return None

    try:
        assert wait_until(metrics, 120)["nv_trt_llm_request_metrics{max}"] == 3
        assert generate(server, text_input="Hello", max_tokens=2, ignore_eos=True)["finish_reason"] == "length"
        processes = server.processes()
    finally:
        process.kill()
        process.wait()
    wait_until(lambda: not any(map(is_running, processes)))


def test_triton_out_of_descriptors_floods_no_log_and_sigkill_leaves_nothing_behind(tiny_model, tmp_path_factory):
    temporary, limits = tmp_path_factory.mktemp("t"), resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        server = stack.enter_context(running_server(tiny_model, environment={"TMPDIR": str(temporary)}))
        (triton,) = (process for process in server.processes() if process.name() == "tritonserver")
        assert triton.rlimit(resource.RLIMIT_NOFILE)[0] == min(65536, limits[1])

        triton.rlimit(resource.RLIMIT_NOFILE, (128, 128))
        with contextlib.ExitStack() as idle:
            for _ in range(160):
                idle.enter_context(socket.create_connection(server.http.split(":")))
            wait_until(lambda: "The line above has come 50 times" in server.log())
        assert generate(server, text_input="Hello", max_tokens=2, ignore_eos=True)["finish_reason"] == "length"
        assert len(server.log()) < 50_000

        processes, ours = server.processes(), shared_memory_of(server)
        assert ours
        assert any(temporary.iterdir())
        server.process.kill()
        wait_until(lambda: not any(map(is_running, processes)))
        assert [*temporary.iterdir(), *filter(Path.exists, ours)] == []


def test_a_repeated_line_is_hidden_for_a_while_and_no_other_is():
    now_s = 0

    def lines():
        nonlocal now_s
        for number in range(1000):
            yield f"E0101 00:00:00.{number:06} 1 http.cc:1] again\n"
            yield f"request {number}\n"
        now_s = 10
        yield "E0101 00:00:10.000000 1 http.cc:1] again\n"

    log = "".join(limit_repeats(lines(), lambda: now_s))
    assert (log.count("again"), log.count("is hidden"), log.count("request")) == (51, 1, 1000)


def test_damaged_links_in_the_cache_are_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def links():
        return {link: link.readlink() for link in (find_tritonserver().backends / "python").iterdir()}

    before = links()
    garbage, dangling, blocked = before
    garbage.unlink(), garbage.write_text("garbage")
    dangling.unlink(), dangling.symlink_to("nowhere")
    assert links() == before
    blocked.unlink(), blocked.mkdir()
    assert links() == links()  # elsewhere, and in the same place each time
    assert set(links().values()) == set(before.values())
