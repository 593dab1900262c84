"""Keeps a full stderr pipe from blocking the server when nobody reads the log."""

import contextlib
import os
import stat
import sys
import threading
from collections.abc import Iterator
from functools import partial

from steadylm.system.worker import BackgroundWorker

_STDERR = 2
_MAX_QUEUED_LINES, _MAX_LINE_BYTES = 8192, 4096


@contextlib.contextmanager
def nonblocking_stderr() -> Iterator[None]:
    """If stderr is a pipe or a socket, drops lines instead of blocking. This covers child processes too."""
    mode = os.fstat(_STDERR).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        yield
        return
    real, (source, sink), writer = os.dup(_STDERR), os.pipe(), BackgroundWorker(_MAX_QUEUED_LINES)
    os.dup2(sink, _STDERR)
    os.close(sink)
    reader = threading.Thread(target=_forward_lines, args=(source, real, writer), daemon=True)
    reader.start()
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(real, _STDERR)
        reader.join(1)
        writer.wait(timeout_s=1)


def _forward_lines(source: int, target: int, writer: BackgroundWorker) -> None:
    dropped = 0
    with open(source, "rb") as pipe:
        while line := pipe.readline(_MAX_LINE_BYTES):
            notice = b"%d lines were dropped, as the log was not read.\n" % dropped if dropped else b""
            dropped = 0 if writer.try_submit(partial(_write, target, notice + line)) else dropped + 1


def _write(target: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # the reader has gone
        while data:
            data = data[os.write(target, data) :]
