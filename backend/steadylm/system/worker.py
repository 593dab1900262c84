"""A background thread for work that must not block its caller, such as a Triton model's execute thread."""

import math
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

BackgroundJob = Callable[[], None]
_Result = TypeVar("_Result")


def run_in_thread(job: Callable[[], _Result]) -> Future[_Result]:
    """Like `ThreadPoolExecutor.submit`, but on a daemon thread."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            result = job()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    threading.Thread(target=run, daemon=True).start()
    return future


class BackgroundWorker:
    """One thread with a bounded queue. It is a daemon, or Triton's Python process would outlive the server."""

    def __init__(self, max_queued: int, max_wait_s: float = math.inf, max_bytes: float = math.inf) -> None:
        """A `max_queued` of 0 is for a caller that bounds its jobs itself. A lone job may exceed `max_bytes`."""
        self._jobs: queue.Queue[BackgroundJob] = queue.Queue(max_queued)
        self._max_wait_s, self._max_bytes = max_wait_s, max_bytes
        self._held_bytes, self._lock = 0, threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def try_submit(self, job: BackgroundJob, on_timeout: BackgroundJob = lambda: None, size_bytes: int = 0) -> bool:
        """Return False if the queue is full. If the job waits longer than `max_wait_s`, `on_timeout` runs instead.

        `size_bytes` is the memory that the job holds until it has run.
        """
        deadline_s = time.monotonic() + self._max_wait_s

        def run() -> None:
            try:
                (job if time.monotonic() <= deadline_s else on_timeout)()
            finally:
                with self._lock:
                    self._held_bytes -= size_bytes

        with self._lock:
            if size_bytes and self._held_bytes and self._held_bytes + size_bytes > self._max_bytes:
                return False
            try:
                self._jobs.put_nowait(run)
            except queue.Full:
                return False
            self._held_bytes += size_bytes
        return True

    def wait(self, timeout_s: float) -> None:
        """Wait for the jobs submitted so far."""
        done = threading.Event()
        if self.try_submit(done.set, on_timeout=done.set):
            done.wait(timeout_s)

    def _run(self) -> None:
        while True:
            try:
                self._jobs.get()()  # a variable would keep the job's response sender alive until the next job
            except Exception:
                traceback.print_exc()
