"""Chooses the device and the kernels. If torch finds no GPU, this file explains why and what to do."""

import os
from typing import cast

import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.model_types import UNSTABLE_IN_FLOAT16
from steadylm.checkpoint.tensor_parallel import describe_gpus_needed
from steadylm.config.settings import Settings
from steadylm.kernels.interface import Kernels
from steadylm.kernels.platform import KernelOptions
from steadylm.kernels.reference import ReferenceKernels
from steadylm.system import host
from steadylm.system.errors import SetupError, short_repr
from steadylm.system.host import allowed_cores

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
        return ReferenceKernels(device, int4=settings.quantization == "int4")
    if on_gpu or settings.kernels == "triton":
        return _triton_kernels(checkpoint, settings, device)
    from steadylm.kernels.cpu.backend import CpuKernels, MatmulPrecision  # a GPU machine may lack numba

    torch.set_num_threads(1)  # what is left to torch is small, and a second pool would fight ours for the cores
    if settings.quantization != "none":
        return CpuKernels(threads, cast(MatmulPrecision, settings.quantization))
    return CpuKernels(threads, "bfloat16" if settings.dtype == "bfloat16" else "float32")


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
    """The dtype of the activations, and of the weights that are not quantized."""
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if settings.dtype != "auto" or (stored == "float16" and checkpoint.config["model_type"] in UNSTABLE_IN_FLOAT16):
        return torch.bfloat16
    return _DTYPES.get(str(stored), torch.bfloat16)


def cpu_fallback_notice(settings: Settings) -> str | None:
    """A warning if `device: auto` will take the CPU although the machine has an NVIDIA GPU that nobody has hidden."""
    if (
        settings.device != "auto"
        or torch.cuda.is_available()
        or host.gpu_hiding_variable()
        or not host.has_nvidia_gpu()
    ):
        return None
    return (
        f"Warning: serving from the CPU, because torch cannot use this machine's NVIDIA GPU. {_reasons(settings)}"
        " Set device to cpu if the CPU is what you want."
    )


def no_gpu_error(settings: Settings) -> SetupError:
    """The refusal of `device: cuda` when torch finds no GPU."""
    if settings.dp_size > 1:
        return SetupError(
            f"{describe_gpus_needed(settings)}, and torch finds none for this engine. {_reasons(settings)}"
        )
    return SetupError(
        f"device is cuda, but torch finds no GPU. {_reasons(settings)} To use the CPU, set device to cpu."
    )


def _reasons(settings: Settings) -> str:
    """Lists every visible obstacle, so that the user does not have to find them one start at a time."""
    reasons = [reason for reason in (_visibility_obstacle(settings), _build_obstacle()) if reason]
    return " ".join(reasons) or _initialization_obstacle(settings)


def _visibility_obstacle(settings: Settings) -> str | None:
    if variable := host.gpu_hiding_variable():
        if settings.dp_size > 1:  # each engine has been given its own part of the user's list
            return f"{variable} leaves it none; list more GPUs there, or lower dp_size."
        return f"{variable} is {short_repr(os.environ[variable])}, which hides every GPU; list the GPUs to use there."
    return host.gpu_access_problem() if host.has_nvidia_gpu() else "This machine shows no NVIDIA GPU."


def _build_obstacle() -> str | None:
    if torch.version.cuda:
        return None
    version = torch.__version__.partition("+")[0]
    return (
        f"torch {torch.__version__} was built without CUDA; install a CUDA build, such as PyPI's, with"
        f" `pip uninstall torch && pip install torch=={version}`."
    )


def _initialization_obstacle(settings: Settings) -> str:
    """`torch.cuda.is_available` swallows CUDA's error, and `torch.cuda.init` raises it."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return _explain(str(error), settings)
    return "CUDA started only at the second try; start the server again."


def _explain(error: str, settings: Settings) -> str:
    """Matches the messages of torch's c10/cuda/CUDAFunctions.cpp, which reports other errors by their CUDA number."""
    if "driver on your system is too old" in error:
        driver = " ".join(filter(None, ("The NVIDIA driver", host.nvidia_driver_version())))
        return (
            f"{driver} is too old for this torch's CUDA {torch.version.cuda}; update the driver,"
            " or install a torch built for an older CUDA."
        )
    if "Found no NVIDIA driver" in error:
        return (
            "The driver's libcuda.so.1 cannot be loaded; install the driver's compute libraries,"
            " or in a container add `compute` to NVIDIA_DRIVER_CAPABILITIES."
        )
    if "Error 802" in error:
        return "The GPUs' NVSwitch fabric is not ready (CUDA error 802); start nvidia-fabricmanager."
    if "Error 803" in error or "Error 804" in error:
        return (
            "The libcuda.so.1 that was loaded does not suit the kernel driver (CUDA error 803 or 804); reboot if the"
            " driver was just updated, or else take the other libcuda off LD_LIBRARY_PATH."
        )
    if "No CUDA GPUs are available" in error:
        if settings.dp_size > 1:
            return "CUDA lacks the GPU that this engine was given; lower dp_size, or check CUDA_VISIBLE_DEVICES."
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            return (
                f"CUDA_VISIBLE_DEVICES is {short_repr(visible)}, and CUDA has no such GPU; `nvidia-smi -L` lists them."
            )
    first_line = error.strip().partition("\n")[0]
    return f"CUDA fails to start with {short_repr(first_line, 300)}; check the driver with `nvidia-smi`."
