"""Holds a server to half a core, as a container's CPU limit does, but without needing a cgroup.

The server is pinned to one core, and all its processes are stopped for half of every 100 ms. A busy process on that
core would not do: the kernel shares a core among threads, so a server with five busy threads would get five sixths.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from tests.support.server import Server

_PERIOD_S = 0.1


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Processes that start in this block inherit the first core. Afterwards, the caller has the other cores."""
    first, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [first])
    try:
        yield
    finally:
        os.sched_setaffinity(0, others or [first])


@contextlib.contextmanager
def stopped_half_the_time(server: Server) -> Iterator[None]:
    processes, ending = server.processes(), threading.Event()

    def for_all(action: Callable[[psutil.Process], None]) -> None:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)

    def throttle() -> None:
        while not ending.wait(_PERIOD_S / 2):
            for_all(psutil.Process.suspend)
            time.sleep(_PERIOD_S / 2)
            for_all(psutil.Process.resume)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        ending.set()
        thread.join()
