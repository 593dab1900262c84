"""What this process may really use of its machine: memory and cores, container limits included, and a cache."""

import contextlib
import ctypes
import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def release_freed_memory() -> None:
    """glibc keeps what was freed in the middle of its heap, such as the copies made while packing weights."""
    ctypes.CDLL(None).malloc_trim(0)


def available_memory_bytes(root: Path = Path("/")) -> int:
    """What can be allocated without swapping or being killed. Idle page cache counts as available."""
    available = _statistic(root / "proc/meminfo", "MemAvailable:") * 1024
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file, cache_key in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            if (limit := _number(group / limit_file)) is not None:
                used = (_number(group / usage_file) or 0) - _statistic(group / "memory.stat", cache_key)
                available = min(available, limit - used)
    return max(available, 0)


def allowed_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _control_groups(root, "cpu"):
        quota = _number(group / "cpu.max") or _number(group / "cpu.cfs_quota_us")
        period = _number(group / "cpu.max", 1) or _number(group / "cpu.cfs_period_us")
        if quota and period:
            cores = min(cores, math.ceil(quota / period))
    return cores


def resident_bytes(pid: int) -> int:
    """0 for a process that is gone."""
    return (_number(Path(f"/proc/{pid}/statm"), 1) or 0) * mmap.PAGESIZE


def cache_folder(*parts: str) -> Path:
    """A folder that outlasts the process, or a temporary one where the home is read-only."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "steadylm", *parts)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(tempfile.mkdtemp(prefix="steadylm-"))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, in version 1 and 2: any of them can set the limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path, index: int = 0) -> int | None:
    """None for a missing file, and for `max` and `-1`, which mean no limit."""
    words = _text(path).split()
    return int(words[index]) if len(words) > index and words[index].isdigit() else None


def _statistic(path: Path, key: str) -> int:
    words = _text(path).split()
    return int(words[words.index(key) + 1]) if key in words else 0
