"""What the file system says about this machine's NVIDIA GPUs. It needs neither CUDA nor torch."""

import contextlib
import os
import re
from pathlib import Path

ROOT = Path("/")
"""Tests point this at a pretended machine."""

_VENDOR_ID = "0x10de"
_DISPLAY_CLASS = "0x03"  # VGA and 3D controllers, as opposed to NVIDIA's bridges and audio devices


def has_gpu() -> bool:
    """Whether the machine has one, be it usable or not. A container also sees those that only its host has."""
    return bool(_device_files() or _is_in_wsl() or _is_known_to_driver() or _is_on_pci_bus())


def hiding_variable() -> str | None:
    """The environment variable with which the user has hidden all GPUs on purpose, if any."""
    # CUDA reads the list up to the first entry that names no device: "", -1, none, or Slurm's NoDevFiles.
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return "CUDA_VISIBLE_DEVICES"
    # NVIDIA's container runtime also sets "void" in a container to which it has given GPUs.
    if os.environ.get("NVIDIA_VISIBLE_DEVICES") in ("", "none", "void") and not (_device_files() or _is_in_wsl()):
        return "NVIDIA_VISIBLE_DEVICES"
    return None


def access_obstacle() -> str | None:
    """A sentence on why no program here can reach the machine's GPU, with the remedy. None if nothing shows."""
    if not has_gpu() or _is_in_wsl():
        return None
    gpus = _device_files()
    if not gpus and _is_known_to_driver():
        return (
            "There is no /dev/nvidia0 or other GPU device file; give the container a GPU (`docker run --gpus all`, or"
            " a limit of nvidia.com/gpu), or outside a container run `nvidia-smi` as root to create the files."
        )
    if not gpus:
        return "NVIDIA's kernel driver does not run the GPU; install or load it, and check with `nvidia-smi`."
    shared = [file for name in ("nvidiactl", "nvidia-uvm") if (file := ROOT / "dev" / name).exists()]
    denied = [file for file in shared if not _may_open(file)]
    if not any(map(_may_open, gpus)):  # a job scheduler denies only the GPUs of other jobs
        denied.append(gpus[0])
    if denied:
        return (
            f"This process may not open /dev/{denied[0].name}; add the user to that file's group,"
            " or ask the job scheduler for a GPU."
        )
    return None


def driver_version() -> str | None:
    """Such as 580.65.06."""
    match = re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", _read(ROOT / "proc/driver/nvidia/version"))
    return match[0] if match else None


def _device_files() -> list[Path]:
    return sorted(ROOT.glob("dev/nvidia[0-9]*"))


def _is_in_wsl() -> bool:
    """WSL has one device file for GPUs of any vendor, and mounts libcuda from Windows if one is NVIDIA's."""
    libraries = ("usr/lib/wsl/lib/libcuda.so*", "usr/lib/wsl/drivers/*/libcuda.so*")
    return (ROOT / "dev/dxg").exists() and any(any(ROOT.glob(pattern)) for pattern in libraries)


def _is_known_to_driver() -> bool:
    return any(ROOT.glob("proc/driver/nvidia/gpus/*"))


def _is_on_pci_bus() -> bool:
    """A GPU that is bound to vfio-pci belongs to a virtual machine, and does not count."""
    return any(
        _read(device / "vendor").startswith(_VENDOR_ID)
        and _read(device / "class").startswith(_DISPLAY_CLASS)
        and (device / "driver").resolve().name != "vfio-pci"
        for device in ROOT.glob("sys/bus/pci/devices/*")
    )


def _may_open(file: Path) -> bool:
    return os.access(file, os.R_OK | os.W_OK)


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(errors="replace")
    return ""
