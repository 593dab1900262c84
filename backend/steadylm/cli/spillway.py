"""A log that nobody reads must not stop the server."""

import contextlib
import os
import stat
import sys
import threading
from collections.abc import Iterator
from functools import partial

from steadylm.serving.worker import Worker

_STDERR = 2
_MAX_QUEUED_LINES, _MAX_LINE_BYTES = 8192, 4096


@contextlib.contextmanager
def spilling_stderr() -> Iterator[None]:
    """If stderr is a pipe or a socket, writes to it never block within, ours or our children's: lines are dropped."""
    mode = os.fstat(_STDERR).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        yield
        return
    real, (source, sink), writer = os.dup(_STDERR), os.pipe(), Worker(_MAX_QUEUED_LINES)
    os.dup2(sink, _STDERR)
    os.close(sink)
    reader = threading.Thread(target=_pass_on, args=(source, real, writer), daemon=True)
    reader.start()
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(real, _STDERR)
        reader.join(1)
        writer.wait(timeout_s=1)


def _pass_on(source: int, target: int, writer: Worker) -> None:
    dropped = 0
    with open(source, "rb") as pipe:
        while line := pipe.readline(_MAX_LINE_BYTES):
            notice = b"%d lines were dropped, as the log was not read.\n" % dropped if dropped else b""
            dropped = 0 if writer.offer(partial(_write, target, notice + line)) else dropped + 1


def _write(target: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # the reader has gone
        while data:
            data = data[os.write(target, data) :]
