"""Work that must not hold up a model's execute thread."""

import math
import queue
import threading
import time
import traceback
from collections.abc import Callable

Job = Callable[[], None]


class Worker:
    """One thread with a bounded queue. It is a daemon: any other kind would keep a stub alive after its server."""

    def __init__(self, max_queued: int, max_wait_s: float = math.inf) -> None:
        self._jobs: queue.Queue[Job] = queue.Queue(max_queued)
        self._max_wait_s = max_wait_s
        threading.Thread(target=self._run, daemon=True).start()

    def offer(self, job: Job, if_late: Job = lambda: None) -> bool:
        """False if the queue is full. `if_late` runs in place of a job that has waited too long."""
        deadline_s = time.monotonic() + self._max_wait_s
        try:
            self._jobs.put_nowait(lambda: job() if time.monotonic() <= deadline_s else if_late())
        except queue.Full:
            return False
        return True

    def wait(self, timeout_s: float) -> None:
        """For the jobs that have been offered so far."""
        done = threading.Event()
        if self.offer(done.set, if_late=done.set):
            done.wait(timeout_s)

    def _run(self) -> None:
        while True:
            try:
                self._jobs.get()()  # no name for the job, which would hold its sender until the next one came
            except Exception:
                traceback.print_exc()
