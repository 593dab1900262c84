import os

import pytest

from steadylm.system.host import allowed_cores, available_memory_bytes

CORES = len(os.sched_getaffinity(0))
MACHINES = {
    "no limit": (
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/cpu.max": "max 100000"},
        8192,
        CORES,
    ),
    "cgroup 2, limited by an ancestor": (
        {
            "proc/self/cgroup": "0::/pod/container",
            "sys/fs/cgroup/pod/container/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "5000",
            "sys/fs/cgroup/pod/memory.current": "3000",
            "sys/fs/cgroup/pod/memory.stat": "anon 2000\ninactive_file 500",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        },
        2500,
        1,
    ),
    "cgroup 1, mounted at the container's own group": (
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
        3000,
        1,
    ),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_container_limits_count(tmp_path, machine):
    files, memory, cores = MACHINES[machine]
    for path, text in (files | {"proc/meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB"}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    assert (available_memory_bytes(tmp_path), allowed_cores(tmp_path)) == (memory, cores)
