"""A failed allocation ends start-up with its cause and a setting. The GPU's errors are staged, in their real words."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine import builder
from steadylm.frontend.engine_client import EngineClient
from steadylm.kernels.reference import ReferenceKernels
from steadylm.runner.device import Device
from steadylm.runner.model_runner import ModelRunner
from steadylm.runner.out_of_memory import AllocationError, Stage, allocating
from steadylm.scheduler.capacity import Capacity
from steadylm.system.errors import SetupError

ALLOCATOR = torch.OutOfMemoryError(
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.10 GiB of which 1.20 GiB is free."
    " Including non-PyTorch memory, this process has 77.90 GiB memory in use."
)
CUBLAS = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
NCCL = "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed.\n"


def cuda_error(text):
    return torch.AcceleratorError(f"CUDA error: {text}\nCUDA kernel errors might be asynchronously reported")


def load(folder, capacity=None, **settings):
    settings = Settings(device="cpu", kernels="reference", threads=torch.get_num_threads(), **settings)
    builder.load_engine(Checkpoint.open(folder), settings, print, capacity)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ALLOCATOR, r"The GPU ran out of memory .*2.00 GiB.*1.20 GiB is free\)"),
        (CUBLAS, "cuBLAS could not allocate"),
        (RuntimeError(str(CUBLAS).replace("ALLOC_FAILED", "NOT_INITIALIZED")), "cuBLAS could not start"),
        (cuda_error("out of memory"), r"GPU memory or pinned host memory .*\(CUDA error: out of memory\)"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "The GPU ran out of memory"),
        (torch.distributed.DistBackendError(f"{NCCL}Last error:\nCuda failure 2 'out of memory'"), "NCCL could not"),
        (cuda_error("CUDA-capable device(s) is/are busy or unavailable"), "exclusive compute mode"),
        (MemoryError(), r"The host ran out of memory .*\(MemoryError\)"),
    ],
)
def test_each_librarys_failure_is_named_on_one_line(error, expected):
    with pytest.raises(AllocationError, match=expected) as raised, allocating(Stage.WARM_UP):
        raise error
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "error",
    [
        cuda_error("an illegal memory access was encountered"),
        cuda_error("invalid argument"),
        RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx(handle)`"),
        torch.distributed.DistBackendError(f"{NCCL}Last error:\nCuda failure 999 'unknown error'"),
        FileNotFoundError(2, "No such file or directory"),
        SetupError("The model needs 9 MB of memory."),
    ],
)
def test_any_other_error_passes_unchanged(error):
    with pytest.raises(type(error)) as raised, allocating(Stage.KV_POOL):
        raise error
    assert raised.value is error


def test_a_failure_in_graph_capture_is_found_behind_the_error_from_ending_the_capture():
    def capture():
        try:
            raise cuda_error("out of memory")
        finally:
            raise cuda_error("operation failed due to a previous error during capture")

    with pytest.raises(AllocationError, match=r"\(CUDA error: out of memory\)"), allocating(Stage.KV_POOL):
        capture()


@pytest.mark.parametrize(
    ("owner", "method", "error", "expected"),
    [
        (ReferenceKernels, "pack", ALLOCATOR, "loading the weights.*raise tp_size"),
        (ModelRunner, "forward", CUBLAS, "cuBLAS.*warming up.*lower max_num_tokens"),
        (
            Device,
            "allocate_host_memory",
            cuda_error("invalid argument"),
            "pin host memory.*lower kv_cache_config.host_cache",
        ),
    ],
)
def test_each_stage_of_start_up_names_its_own_settings(tiny_model, owner, method, error, expected):
    with mock.patch.object(owner, method, side_effect=error), pytest.raises(SetupError, match=expected):
        load(tiny_model, kv_cache_host_cache_size=2**20, kv_cache_max_tokens=256)


@pytest.mark.parametrize(
    ("blocks", "host_blocks", "setting"), [(2**45, 0, "free_gpu_memory_fraction"), (4, 1, "host_cache_size")]
)
def test_the_hosts_real_refusals_are_recognized(tiny_model, monkeypatch, blocks, host_blocks, setting):
    monkeypatch.setattr(Device, "allocate_host_memory", lambda self, size: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SetupError, match=f"The host ran out of memory.*lower kv_cache_config.{setting}"):
        load(tiny_model, Capacity(1, 8, 64, blocks, 32, host_blocks))


FAILING_ON_RANK_1 = f"""
import torch
from steadylm.runner.model_runner import ModelRunner

def forward(self, plan, working=ModelRunner.forward):
    if torch.distributed.get_rank() == 1:
        raise {CUBLAS!r}
    return working(self, plan)

ModelRunner.forward = forward
"""


def test_another_ranks_failure_reaches_the_engine_client_without_a_traceback(tiny_model, tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text(FAILING_ON_RANK_1)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with (
        contextlib.closing(EngineClient(tiny_model, Settings(device="cpu", kernels="reference", tp_size=2))) as engine,
        pytest.raises(SetupError, match=r"^Rank 1: cuBLAS could not allocate.*lower max_num_tokens"),
    ):
        engine.wait_until_ready(print)
    assert "Traceback" not in capfd.readouterr().err
