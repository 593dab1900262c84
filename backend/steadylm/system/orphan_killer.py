"""Kills its parent once that has outlived its own parent: `python orphan_killer.py PARENT GRANDPARENT GRACE_S`.

It runs as a script, without site-packages, so that it stays small.
"""

import os
import signal
import sys
import time


def _parent_of(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return int(stat.read().rpartition(b")")[2].split()[1])


def _watch(parent: int, grandparent: int, grace_s: float) -> None:
    while os.getppid() == parent and _parent_of(parent) == grandparent:
        time.sleep(0.5)
    deadline_s = time.monotonic() + grace_s
    while os.getppid() == parent:  # so its pid cannot have passed to another process
        if time.monotonic() >= deadline_s:
            os.kill(parent, signal.SIGKILL)
        time.sleep(0.1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group
    try:
        _watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
    except (FileNotFoundError, ProcessLookupError):  # the parent has just exited
        sys.exit(0)
