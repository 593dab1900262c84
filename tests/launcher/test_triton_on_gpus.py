"""What tritonserver takes from a machine with GPUs, and which libcuda its processes load."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import msgpack
import pytest

from steadylm.cli import main
from steadylm.config.settings import Settings
from steadylm.launcher import launcher
from steadylm.launcher.ports import TritonPorts
from steadylm.launcher.served_models import ServedModels
from steadylm.launcher.tritonserver import TritonInstallation, cpu_tensor_flags, find_tritonserver
from steadylm.serving.model_group import UNNAMED
from steadylm.serving.repository import write_repository
from tests.support.server import free_ports

NO_PINNED_POOL = "--pinned-memory-pool-byte-size=0"


@pytest.fixture(scope="module")
def taken_by_triton(tmp_path_factory):
    """A function that starts the real tritonserver on four pretended GPUs, and gives what it takes from them."""
    server, folder = find_tritonserver(), tmp_path_factory.mktemp("gpus")
    if not (server.embedded and shutil.which("cc")):
        pytest.skip("needs a C compiler, and the CUDA 12 of the embedded Triton")
    library = folder / "pretended_gpus.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("pretended_gpus.c")], check=True)

    def taken(flags):
        (port,) = free_ports(1)
        only_http = ["--allow-grpc=false", "--allow-metrics=false", "--http-address=127.0.0.1", f"--http-port={port}"]
        command = server.command([f"--model-repository={folder}", *only_http, *flags])
        environment, log = server.environment | {"LD_PRELOAD": str(library)}, ""
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            while "Started HTTPService" not in log and (line := process.stderr.readline()):
                log += line
            process.kill()
        assert "Started HTTPService" in log
        return set(re.findall("pretended: (.*)", log))

    return taken


def test_the_flags_stop_triton_from_taking_contexts_and_pools_as_it_starts(taken_by_triton):
    on_each_gpu = {f"{what} on {gpu}" for what in ("context", "64 MiB") for gpu in range(4)}
    assert taken_by_triton([]) == {"256 MiB pinned", *on_each_gpu}
    assert taken_by_triton(cpu_tensor_flags(find_tritonserver())) == set()


def test_a_users_own_flags_win(taken_by_triton, repository):
    own = [f"--pinned-memory-pool-byte-size={2**20}", f"--cuda-memory-pool-byte-size=2:{2**21}"]
    flags = [flag for flag in passed_on(f"--model-repository={repository}", *own) if "repository" not in flag]
    assert {each for each in taken_by_triton(flags) if "MiB" in each} == {"1 MiB pinned", "2 MiB on 2"}


@pytest.fixture
def repository(tmp_path):
    write_repository(tmp_path / "models", {})
    return tmp_path / "models"


def passed_on(*arguments):
    """The flags that `steadylm tritonserver` gives Triton."""
    with mock.patch.object(os, "execve") as execve, mock.patch.object(main, "raise_limits"):
        main.tritonserver.callback(arguments)
    return execve.call_args.args[1][1:]


def served_with(repository):
    """The command line of the Triton that `steadylm serve` starts."""
    opened = (
        ServedModels.of_repository(repository, lambda: {UNNAMED: Settings()}, may_change=False)
        if repository
        else ServedModels.without_repository({"": Settings()})
    )
    with opened as models, mock.patch.object(launcher, "TritonProcess") as triton:
        launcher.start_triton(find_tritonserver(), models, TritonPorts("127.0.0.1", 1, 2, 3), False, models.configure)
    return triton.call_args.args[0]


def test_triton_keeps_its_pools_wherever_a_users_model_may_load(repository, tmp_path):
    ours = f"--model-repository={repository}"
    assert NO_PINNED_POOL in served_with(None)
    assert NO_PINNED_POOL in served_with(repository)
    assert NO_PINNED_POOL in passed_on(ours)
    assert NO_PINNED_POOL not in passed_on(ours, "--model-control-mode", "explicit")
    assert NO_PINNED_POOL not in passed_on(f"--model-repository={tmp_path / 'missing'}", ours)
    (repository / "resnet/1").mkdir(parents=True)
    assert NO_PINNED_POOL not in served_with(repository)
    assert NO_PINNED_POOL not in passed_on(ours)


def test_a_running_server_has_the_flags_and_its_engine_still_sees_the_gpus(tiny_server):
    (triton,) = (process for process in tiny_server.processes() if process.name() == "tritonserver")
    assert NO_PINNED_POOL in triton.cmdline()
    for process in (triton, *tiny_server.ranks()):
        assert process.environ().get("CUDA_VISIBLE_DEVICES") == os.environ.get("CUDA_VISIBLE_DEVICES")


def test_an_installed_triton_gets_the_newest_flag_only_if_it_knows_it(tmp_path):
    embedded, old = find_tritonserver(), tmp_path / "tritonserver"
    assert "--enable-peer-access=false" in cpu_tensor_flags(TritonInstallation(embedded.binary, None, embedded=False))
    old.write_text("#!/bin/sh\necho Usage: --pinned-memory-pool-byte-size >&2; exit 1\n")
    old.chmod(0o755)
    assert "--enable-peer-access=false" not in cpu_tensor_flags(TritonInstallation(old, None, embedded=False))


def test_pythons_library_folder_lends_libpython_and_no_driver(tmp_path, monkeypatch):
    """The layout is that of NVIDIA's image, where the host's libcuda is mounted beside libpython.

    libz stands for a library that is found through ld.so.conf, as the forward-compatible libcuda also is.
    """
    libdir, compat = tmp_path / "x86_64-linux-gnu", tmp_path / "compat"
    libpython = f"libpython3.{sys.version_info.minor}-pretended.so.1.0"
    for file in (libdir / libpython, libdir / "libcuda.so.1", libdir / "libz.so.1", compat / "libcuda.so.1"):
        file.parent.mkdir(exist_ok=True)
        shutil.copy(msgpack._cmsgpack.__file__, file)  # any shared library will do
    monkeypatch.setitem(sysconfig.get_config_vars(), "LIBDIR", str(libdir))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(compat), prepend=os.pathsep)
    code = "import ctypes, sys; [*map(ctypes.CDLL, sys.argv[1:])]; print(open('/proc/self/maps').read())"
    command = [sys.executable, "-c", code, libpython, "libcuda.so.1", "libz.so.1"]
    environment = TritonInstallation(Path("tritonserver"), None, embedded=False).environment
    maps = subprocess.check_output(command, env=environment, text=True)
    loaded = {word for word in maps.split() if word.startswith(str(tmp_path))}
    assert loaded == {str(libdir / libpython), str(compat / "libcuda.so.1")}
