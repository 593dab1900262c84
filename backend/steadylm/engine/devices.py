"""From the settings and the machine to a device and its kernels."""

import os

import torch

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError
from steadylm.core.families import UNSTABLE_IN_FLOAT16
from steadylm.core.host import allowed_cores
from steadylm.core.settings import Settings
from steadylm.engine.unusable_gpu import no_gpu_error
from steadylm.kernels.cuda.options import KernelOptions
from steadylm.kernels.interface import Kernels
from steadylm.kernels.reference import ReferenceKernels

_DTYPES = {"float16": torch.float16, "float32": torch.float32}


def choose_kernels(checkpoint: Checkpoint, settings: Settings) -> Kernels:
    threads = max((settings.threads or allowed_cores()) // settings.tp_size, 1)
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise no_gpu_error(settings)
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    if settings.quantization == "int8" and on_gpu:
        raise SetupError("quantization int8 is for the CPU's own kernels, and there is a GPU; set device to cpu.")
    if settings.kernels == "reference":
        torch.set_num_threads(threads)
        return ReferenceKernels(device)
    if on_gpu or settings.kernels == "triton":
        return _triton_kernels(checkpoint, settings, device)
    from steadylm.kernels.cpu.backend import HAS_BFLOAT16_UNIT, CpuKernels  # a GPU machine may lack numba

    torch.set_num_threads(1)  # what is left to torch is small, and a second pool would fight ours for the cores
    if settings.quantization == "int8":
        return CpuKernels(threads, "int8")
    return CpuKernels(threads, "bfloat16" if settings.dtype == "bfloat16" and HAS_BFLOAT16_UNIT else "float32")


def _triton_kernels(checkpoint: Checkpoint, settings: Settings, device: torch.device) -> Kernels:
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        raise SetupError(
            f"{torch.cuda.get_device_name(device)} is older than the kernels need (compute capability 8.0);"
            " set device to cpu, or kernels to reference."
        )
    try:
        from steadylm.kernels.cuda.backend import CudaKernels
    except ModuleNotFoundError as error:
        raise SetupError(f"The GPU kernels need the package {error.name}; run `pip install triton`.") from None
    torch.set_num_threads(1)
    dtype = gpu_dtype(checkpoint, settings) if device.type == "cuda" else torch.float32
    return CudaKernels(device, dtype, KernelOptions.of(settings))


def gpu_dtype(checkpoint: Checkpoint, settings: Settings) -> torch.dtype:
    """Of the activations, and of the weights that are not quantised."""
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if settings.dtype != "auto" or (stored == "float16" and checkpoint.config["model_type"] in UNSTABLE_IN_FLOAT16):
        return torch.bfloat16
    return _DTYPES.get(str(stored), torch.bfloat16)
