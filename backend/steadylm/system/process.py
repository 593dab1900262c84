"""Starting child processes, and leaving none behind."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from steadylm.system.ipc import Channel, Codec, Message

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def spawn(
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    stdout: int | None = None,
    stderr: int | None = None,
    new_session: bool = False,
    before_exec: Callable[[], None] | None = None,
) -> subprocess.Popen[bytes]:
    """Start a child with no standard input. With `new_session`, signals to our process group (Ctrl-C) miss it."""
    return subprocess.Popen(
        command,
        env=env,
        pass_fds=pass_fds,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        start_new_session=new_session,
        preexec_fn=before_exec,
    )


def spawn_module(
    module: str, connection: socket.socket, *args: str, pass_fds: Sequence[int] = (), **options: Any
) -> subprocess.Popen[bytes]:
    """Run `python -m MODULE FD ARGS`, where FD is the child's copy of `connection`. The options are `spawn`'s."""
    fd = connection.fileno()
    # -P keeps the working directory off sys.path, where a user's file could shadow one of our imports.
    return spawn([sys.executable, "-P", "-m", module, str(fd), *args], pass_fds=[fd, *pass_fds], **options)


def spawn_with_channel(
    module: str, codec: Codec[Message], *args: str, send_timeout_s: float | None = None, **options: Any
) -> tuple[subprocess.Popen[bytes], Channel[Message]]:
    """Run a module with a channel to this process. The child opens its end with `parent_channel`."""
    ours, theirs = socket.socketpair()
    ours.settimeout(send_timeout_s)
    with theirs:
        return spawn_module(module, theirs, *args, **options), Channel(ours, codec)


def parent_channel(codec: Codec[Message]) -> Channel[Message]:
    return Channel(socket.socket(fileno=int(sys.argv[1])), codec)


def die_with_parent() -> None:
    """Have Linux kill this process, even if it is stopped, when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_after_parent(grace_s: float) -> subprocess.Popen[bytes]:
    """Kill this process if it outlives its parent by `grace_s`, in which it may clean up and exit by itself.

    A small child process keeps the watch, so that it works while this one is stopped or a hung thread holds the GIL.
    """
    script = os.path.join(os.path.dirname(__file__), "orphan_killer.py")
    return spawn([sys.executable, "-I", "-S", script, str(os.getpid()), str(os.getppid()), str(grace_s)])


def read_stat(path: Path) -> list[str]:
    """Return the fields of a `stat` file in /proc that follow the command's name. The first is the state."""
    return path.read_bytes().rpartition(b")")[2].decode().split()


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, so that this process can wait for them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
