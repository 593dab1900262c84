"""A temporary folder that is removed however its process ends, along with the shared memory that is named after it."""

import atexit
import contextlib
import fcntl
import functools
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

_PREFIX = "steadylm-run-"
_SHARED_MEMORY = Path("/dev/shm")
_MIN_ABANDONED_S = 10  # a new folder is unlocked for a moment
_REMOVE_AT_EOF = f'trap "" HUP INT TERM; read -r _; rm -rf -- "$1" {_SHARED_MEMORY}/"$2"*'


@functools.cache
def scratch_folder() -> Path:
    """Returns this process's folder, which only its user can open.

    A shell waits on a pipe from this process, and cleans up when the pipe closes. That covers SIGKILL. If the shell is
    killed too, the folder's lock is free, and the next process that asks for a folder cleans up instead.
    """
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    with contextlib.suppress(OSError):  # where nobody can lock it, nobody takes it for abandoned
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    cleaner = subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE_AT_EOF, "steadylm-cleaner", folder, folder.name],
        env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # a signal to our whole process group must miss it
    )

    @atexit.register
    def clean_up() -> None:
        _remove(folder)
        with cleaner:
            cleaner.kill()

    return folder


def remove_shared_memory(folder: Path) -> None:
    for region in _SHARED_MEMORY.glob(f"{folder.name}*"):
        region.unlink(missing_ok=True)


def _remove(folder: Path) -> None:
    remove_shared_memory(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}????????"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            status = os.fstat(descriptor)
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _MIN_ABANDONED_S:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while its owner lives
                _remove(folder)
