"""A GPU that torch cannot use is never passed over in silence. The machines are folders, and CUDA's errors staged."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine import dry_run
from steadylm.engine.devices import choose_kernels, cpu_fallback_notice
from steadylm.engine.messages import EngineReady
from steadylm.frontend.engine_client import EngineClient
from steadylm.replicas.launch import warn_of_unreachable_gpu
from steadylm.scheduler.capacity import Capacity
from steadylm.system import host
from steadylm.system.errors import SetupError
from tests.support.server import running_server

PCI = "sys/bus/pci/devices/0000:17:00.0"
WITHOUT_DRIVER = {f"{PCI}/vendor": "0x10de\n", f"{PCI}/class": "0x030200\n"}
CONTAINER_WITHOUT_GPU = WITHOUT_DRIVER | {
    "proc/driver/nvidia/gpus/0000:17:00.0/information": "",
    "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19 2023\n",
}
WORKING = CONTAINER_WITHOUT_GPU | dict.fromkeys(["dev/nvidia0", "dev/nvidia1", "dev/nvidiactl", "dev/nvidia-uvm"], "")
WSL = {"dev/dxg": "", "usr/lib/wsl/lib/libcuda.so.1": ""}
UNEXPECTED = "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before? Error"


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    def pretend(files, cuda_error=None, **variables):
        """With `cuda_error`, torch is a CUDA build that fails to start with it. Otherwise it is a CPU build."""
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(host, "ROOT", tmp_path)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(cuda_error)))
        monkeypatch.setattr(torch.version, "cuda", cuda_error and "13.0")
        for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return pretend


def refusal(**settings):
    with pytest.raises(SetupError) as raised:
        choose_kernels(mock.Mock(Checkpoint), Settings(device="cuda", **settings))
    return str(raised.value)


@pytest.mark.parametrize(
    ("files", "cuda_error", "variables", "reason"),
    [
        (WORKING, None, {}, "built without CUDA; install a CUDA build"),
        (WORKING, None, {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": "GPU-8f27"}, "built without CUDA"),
        (WSL, None, {}, r"GPU\. torch \S+ was built without CUDA"),
        (WITHOUT_DRIVER, "Found no NVIDIA driver on your system.", {}, "kernel driver does not run the GPU; install"),
        (CONTAINER_WITHOUT_GPU, "Found no NVIDIA driver", {"NVIDIA_VISIBLE_DEVICES": "all"}, "--gpus all"),
        (CONTAINER_WITHOUT_GPU, None, {}, "--gpus all.*built without CUDA"),
        (WORKING, "The NVIDIA driver on your system is too old (found version 12020).", {}, "535.104.05 .*CUDA 13.0"),
        (WORKING, "Found no NVIDIA driver on your system.", {}, "libcuda.so.1 cannot be loaded"),
        (WORKING, f"{UNEXPECTED} 802: system not yet initialized", {}, "nvidia-fabricmanager"),
        (WORKING, f"{UNEXPECTED} 804: forward compatibility was attempted", {}, "LD_LIBRARY_PATH"),
        (WORKING, "No CUDA GPUs are available", {"CUDA_VISIBLE_DEVICES": "7"}, "is '7', and CUDA has no such GPU"),
        (WORKING, "CUDA unknown error\nframe #0", {}, "fails to start with 'CUDA unknown error'; check"),
    ],
)
def test_auto_warns_and_cuda_refuses_with_the_same_reason(pretend, files, cuda_error, variables, reason):
    pretend(files, cuda_error, **variables)
    assert re.search(f"serving from the CPU.*{reason}", cpu_fallback_notice(Settings()))
    assert re.search(reason, refusal())
    assert cpu_fallback_notice(Settings(device="cpu")) is None


@pytest.mark.parametrize(
    ("denied", "reason"),
    [
        (["nvidiactl"], "may not open /dev/nvidiactl"),
        (["nvidia0", "nvidia1"], "may not open /dev/nvidia0"),
        (["nvidia0"], "fails to start"),  # that one is another job's
    ],
)
def test_a_device_file_without_permission_is_named(pretend, monkeypatch, denied, reason):
    pretend(WORKING, "No CUDA GPUs are available")
    monkeypatch.setattr(os, "access", lambda file, mode: Path(file).name not in denied)  # root may open any file
    assert reason in cpu_fallback_notice(Settings())


@pytest.mark.parametrize(
    ("files", "variables", "reason"),
    [
        ({}, {}, "shows no NVIDIA GPU"),
        ({"dev/dxg": ""}, {}, "shows no NVIDIA GPU"),
        (WITHOUT_DRIVER | {f"{PCI}/vendor": "0x1002\n"}, {}, "shows no NVIDIA GPU"),
        (WITHOUT_DRIVER | {f"{PCI}/class": "0x060400\n"}, {}, "shows no NVIDIA GPU"),
        (WORKING, {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES is '', which hides"),
        (WORKING, {"CUDA_VISIBLE_DEVICES": "-1"}, "CUDA_VISIBLE_DEVICES is '-1', which hides"),
        (CONTAINER_WITHOUT_GPU, {"NVIDIA_VISIBLE_DEVICES": "void"}, "NVIDIA_VISIBLE_DEVICES is 'void', which hides"),
    ],
)
def test_auto_is_silent_without_a_gpu_or_with_a_hidden_one(pretend, files, variables, reason):
    pretend(files, "No CUDA GPUs are available", **variables)
    assert cpu_fallback_notice(Settings()) is None
    assert reason in refusal()


def test_auto_is_silent_about_a_gpu_that_works_or_is_a_virtual_machines(pretend, tmp_path, monkeypatch):
    pretend(WITHOUT_DRIVER)
    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        assert cpu_fallback_notice(Settings()) is None
    (tmp_path / PCI / "driver").symlink_to("../../drivers/vfio-pci")
    assert cpu_fallback_notice(Settings()) is None


@pytest.mark.parametrize("own_part", ["", "2"])
def test_one_of_several_engines_does_not_quote_its_part_of_the_list_as_the_users(pretend, own_part):
    pretend(WORKING, "No CUDA GPUs are available", CUDA_VISIBLE_DEVICES=own_part)
    assert re.fullmatch(r"dp_size 3 needs 3 GPUs[^']*lower dp_size[^']*", refusal(dp_size=3))


def test_checking_a_checkpoint_and_starting_replicas_warn_too(pretend, tiny_model, capsys):
    pretend(CONTAINER_WITHOUT_GPU)
    assert "--gpus all" in dict(dry_run.check_checkpoint(Settings(model=str(tiny_model))))["Device"]
    for device in ("auto", "cpu"):
        warn_of_unreachable_gpu(Settings(device=device))
    assert capsys.readouterr().err.count("--gpus all") == 1


def test_an_engine_that_replaces_one_on_a_gpu_may_not_take_the_cpu():
    capacity = Capacity(1, 8, 64, 4, 32)
    with mock.patch.multiple(EngineClient, _start=mock.DEFAULT, _write=mock.DEFAULT, close=mock.DEFAULT) as calls:
        engine = EngineClient(Path("model"), Settings())
        engine.receive = lambda timeout_s: [EngineReady(capacity, kv_cache_bytes=1, gpu_bytes=1, pinned_bytes=0)]
        engine.wait_until_ready(print)
        engine.restart(capacity)
    assert [call.args[0].settings.device for call in calls["_write"].mock_calls] == ["auto", "cuda"]


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")
@pytest.mark.parametrize("sizes", [[], pytest.param(["--dp_size=2", "--tp_size=2"], marks=pytest.mark.long)])
def test_the_launcher_shows_the_warning_once_before_the_weights_load(pretend, tiny_model, tmp_path, sizes):
    pretend(WORKING)
    (tmp_path / "sitecustomize.py").write_text(
        f"import pathlib, steadylm.system.host\nsteadylm.system.host.ROOT = pathlib.Path({str(tmp_path)!r})\n"
    )
    with running_server(tiny_model, "--kernels=reference", *sizes, environment={"PYTHONPATH": str(tmp_path)}) as server:
        log = server.log()
    assert re.search("serving from the CPU.*built without CUDA.*Loading the weights.*is ready", log, re.DOTALL)
    assert log.count("serving from the CPU") == 1
