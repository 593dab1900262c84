"""The memory, cores, cache folder and GPUs that this process can use. Reads only files, so needs no CUDA or torch."""

import contextlib
import ctypes
import math
import mmap
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
"""Where GPUs are looked for. Tests point this at a fake file system."""
_NVIDIA_VENDOR_ID = "0x10de"
_MADV_POPULATE_WRITE = 23
_DISPLAY_CLASS = "0x03"  # VGA and 3D controllers, as opposed to NVIDIA's bridges and audio devices


def release_freed_memory() -> None:
    """Return freed heap memory to the OS. glibc otherwise keeps it, such as the copies made in packing weights."""
    ctypes.CDLL(None).malloc_trim(0)


def make_resident(address: int, size: int) -> bool:
    """Fault pages in as a write would, but write nothing. Returns False if Linux refuses, as it does before 5.14."""
    in_page = address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address - in_page), ctypes.c_size_t(in_page + size)
    return not ctypes.CDLL(None).madvise(start, length, _MADV_POPULATE_WRITE)


def available_memory_bytes(root: Path = Path("/")) -> int:
    """Bytes that can be allocated without swapping or hitting a cgroup limit. Inactive page cache counts as free."""
    available = _read_statistic(root / "proc/meminfo", "MemAvailable:") * 1024
    for group in _cgroup_folders(root, "memory"):
        for limit_file, usage_file, cache_key in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            if (limit := _read_number(group / limit_file)) is not None:
                used = (_read_number(group / usage_file) or 0) - _read_statistic(group / "memory.stat", cache_key)
                available = min(available, limit - used)
    return max(available, 0)


def allowed_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _cgroup_folders(root, "cpu"):
        quota = _read_number(group / "cpu.max") or _read_number(group / "cpu.cfs_quota_us")
        period = _read_number(group / "cpu.max", 1) or _read_number(group / "cpu.cfs_period_us")
        if quota and period:
            cores = min(cores, math.ceil(quota / period))
    return cores


def cpu_model_name(root: Path = Path("/")) -> str:
    """An Arm processor has no name, only the numbers of its maker and of its design."""
    names = re.findall(r"^(?:model name|CPU implementer|CPU part)\s*: (.+)", _read(root / "proc/cpuinfo"), re.MULTILINE)
    return " ".join(dict.fromkeys(names)) or os.uname().machine


def resident_bytes(pid: int) -> int:
    """The process's resident memory, or 0 if it has exited."""
    return (_read_number(Path(f"/proc/{pid}/statm"), 1) or 0) * mmap.PAGESIZE


def cache_folder(*parts: str) -> Path:
    """A folder under ~/.cache/steadylm, or a temporary folder if that is not writable."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "steadylm", *parts)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.path.isdir(folder) and os.access(folder, os.W_OK) else temporary_cache_folder(*parts)


def temporary_cache_folder(*parts: str) -> Path:
    """The same folder each time, so that a restarted engine finds its kernels. It is a new one if that is unsafe."""
    root = Path(tempfile.gettempdir(), f"steadylm-cache-{os.getuid()}")
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, exist_ok=True)
        status = root.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:  # which also rules out a link
            root.joinpath(*parts).mkdir(parents=True, exist_ok=True)
            return root.joinpath(*parts)
    return Path(tempfile.mkdtemp(prefix="steadylm-"))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, for cgroup v1 and v2. Any of them can set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _read_number(path: Path, index: int = 0) -> int | None:
    """Return None for a missing file, and for `max` and `-1`, which mean no limit."""
    words = _read(path).split()
    return int(words[index]) if len(words) > index and words[index].isdigit() else None


def _read_statistic(path: Path, key: str) -> int:
    words = _read(path).split()
    return int(words[words.index(key) + 1]) if key in words else 0


def has_nvidia_gpu() -> bool:
    """Whether the machine has an NVIDIA GPU, usable or not. In a container, the host's GPUs count too."""
    return bool(_gpu_device_files() or _is_in_wsl() or _is_known_to_driver() or _is_on_pci_bus())


def gpu_hiding_variable() -> str | None:
    """The environment variable with which the user has hidden all GPUs on purpose, if any."""
    # CUDA reads the list up to the first entry that names no device: "", -1, none, or Slurm's NoDevFiles.
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return "CUDA_VISIBLE_DEVICES"
    # NVIDIA's container runtime also sets "void" in a container to which it has given GPUs.
    if os.environ.get("NVIDIA_VISIBLE_DEVICES") in ("", "none", "void") and not (_gpu_device_files() or _is_in_wsl()):
        return "NVIDIA_VISIBLE_DEVICES"
    return None


def gpu_access_problem() -> str | None:
    """Explain why no program here can reach the machine's GPU, and how to fix that. None if no cause is visible."""
    if not has_nvidia_gpu() or _is_in_wsl():
        return None
    gpus = _gpu_device_files()
    if not gpus and _is_known_to_driver():
        return (
            "There is no /dev/nvidia0 or other GPU device file; give the container a GPU (`docker run --gpus all`, or"
            " a limit of nvidia.com/gpu), or outside a container run `nvidia-smi` as root to create the files."
        )
    if not gpus:
        return "NVIDIA's kernel driver does not run the GPU; install or load it, and check with `nvidia-smi`."
    shared = [file for name in ("nvidiactl", "nvidia-uvm") if (file := ROOT / "dev" / name).exists()]
    denied = [file for file in shared if not _can_open(file)]
    if not any(map(_can_open, gpus)):  # a job scheduler denies only the GPUs of other jobs
        denied.append(gpus[0])
    if denied:
        return (
            f"This process may not open /dev/{denied[0].name}; add the user to that file's group,"
            " or ask the job scheduler for a GPU."
        )
    return None


def nvidia_driver_version() -> str | None:
    """For example, 580.65.06."""
    match = re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", _read(ROOT / "proc/driver/nvidia/version"))
    return match[0] if match else None


def _gpu_device_files() -> list[Path]:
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
        _read(device / "vendor").startswith(_NVIDIA_VENDOR_ID)
        and _read(device / "class").startswith(_DISPLAY_CLASS)
        and (device / "driver").resolve().name != "vfio-pci"
        for device in ROOT.glob("sys/bus/pci/devices/*")
    )


def _can_open(file: Path) -> bool:
    return os.access(file, os.R_OK | os.W_OK)
