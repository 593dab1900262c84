"""Work that must not hold up a model's execute thread."""

import queue
import threading
import traceback
from collections.abc import Callable

import triton_python_backend_utils as pb_utils


class Worker:
    """One thread with a bounded queue. It is a daemon: any other kind would keep a stub alive after its server."""

    def __init__(self, max_queued: int) -> None:
        self._jobs: queue.Queue[Callable[[], None]] = queue.Queue(max_queued)
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return self._jobs.unfinished_tasks > 0

    def offer(self, job: Callable[[], None]) -> bool:
        """False if the queue is full."""
        try:
            self._jobs.put_nowait(job)
        except queue.Full:
            return False
        return True

    def _run(self) -> None:
        while True:
            try:
                self._jobs.get()()  # no name for the job, which would hold its sender until the next one came
            except Exception:
                pb_utils.Logger.log_error(traceback.format_exc())
            self._jobs.task_done()
