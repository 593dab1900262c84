"""Says why torch finds no GPU, and what to do about it."""

import os

import torch

from steadylm.core import nvidia
from steadylm.core.errors import SetupError, quoted
from steadylm.core.ranks import gpus_needed
from steadylm.core.settings import Settings


def cpu_fallback_notice(settings: Settings) -> str | None:
    """A warning if `device: auto` will take the CPU although the machine has an NVIDIA GPU that nobody has hidden."""
    if settings.device != "auto" or torch.cuda.is_available() or nvidia.hiding_variable() or not nvidia.has_gpu():
        return None
    return (
        f"Warning: serving from the CPU, because torch cannot use this machine's NVIDIA GPU. {_reasons(settings)}"
        " Set device to cpu if the CPU is what you want."
    )


def no_gpu_error(settings: Settings) -> SetupError:
    """The refusal of `device: cuda` when torch finds no GPU."""
    if settings.dp_size > 1:
        return SetupError(f"{gpus_needed(settings)}, and torch finds none for this engine. {_reasons(settings)}")
    return SetupError(
        f"device is cuda, but torch finds no GPU. {_reasons(settings)} To use the CPU, set device to cpu."
    )


def _reasons(settings: Settings) -> str:
    """All the obstacles that show, so that the user need not find them one start at a time."""
    reasons = [reason for reason in (_visibility_obstacle(settings), _build_obstacle()) if reason]
    return " ".join(reasons) or _initialization_obstacle(settings)


def _visibility_obstacle(settings: Settings) -> str | None:
    if variable := nvidia.hiding_variable():
        if settings.dp_size > 1:  # each engine has been given its own part of the user's list
            return f"{variable} leaves it none; list more GPUs there, or lower dp_size."
        return f"{variable} is {quoted(os.environ[variable])}, which hides every GPU; list the GPUs to use there."
    return nvidia.access_obstacle() if nvidia.has_gpu() else "This machine shows no NVIDIA GPU."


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
    """The texts are those of torch's c10/cuda/CUDAFunctions.cpp, which gives other errors by CUDA's number."""
    if "driver on your system is too old" in error:
        driver = " ".join(filter(None, ("The NVIDIA driver", nvidia.driver_version())))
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
            return f"CUDA_VISIBLE_DEVICES is {quoted(visible)}, and CUDA has no such GPU; `nvidia-smi -L` lists them."
    first_line = error.strip().partition("\n")[0]
    return f"CUDA fails to start with {quoted(first_line, 300)}; check the driver with `nvidia-smi`."
