"""A temporary folder that lasts as long as a given process, however that process ends.

The folder can hold gigabytes, and a killed server cannot remove it. So a small detached process, the janitor, waits and
removes it. The janitor runs this file, and holds a lock on the folder. If it is killed too, as when a container stops,
the next server finds the folder unlocked, and removes it.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_PREFIX = "steadylm-updates-"
_LOCKED_MARK = "locked"
"""This file is made once the folder is locked. Before that, an unlocked folder is new, and not abandoned."""
_POLL_S = 0.25


def create_temporary_folder(owner_pid: int) -> Path:
    """Only this user can open the folder. Raises OSError."""
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / _LOCKED_MARK).touch()
        command = [sys.executable, "-I", "-S", __file__, str(owner_pid), str(folder)]
        nothing = subprocess.DEVNULL
        subprocess.call(command, stdin=nothing, stdout=nothing, stderr=nothing, pass_fds=[lock], start_new_session=True)
    finally:
        os.close(lock)
    return folder


def is_in_temporary_folder(path: Path) -> bool:
    return any(parent.name.startswith(_PREFIX) and (parent / _LOCKED_MARK).exists() for parent in path.parents)


def is_running(pid: int) -> bool:
    try:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state != b"Z"  # a zombie has ended, and waits only for its parent


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # it is in use, or is another user's
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, lock)
            if os.fstat(lock).st_uid == os.getuid() and (folder / _LOCKED_MARK).exists():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


def _run_janitor(owner_pid: int, folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all of a service's processes at once
    if os.fork():
        return
    while is_running(owner_pid):
        time.sleep(_POLL_S)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _run_janitor(int(sys.argv[1]), sys.argv[2])
