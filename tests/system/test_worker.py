import queue
import threading
import time

from steadylm.system.worker import BackgroundWorker


def test_a_job_is_turned_away_if_the_queue_is_full_and_replaced_if_it_is_late():
    worker, begun, may_end, done = (
        BackgroundWorker(1, max_wait_s=0.5),
        threading.Event(),
        threading.Event(),
        queue.Queue(),
    )

    def offer():
        return worker.try_submit(lambda: done.put("job"), on_timeout=lambda: done.put("late"))

    worker.try_submit(lambda: begun.set() or may_end.wait())
    assert begun.wait(30)
    assert (offer(), offer()) == (True, False)
    time.sleep(0.6)
    may_end.set()
    assert done.get(timeout=30) == "late"
    assert (offer(), done.get(timeout=30)) == (True, "job")
