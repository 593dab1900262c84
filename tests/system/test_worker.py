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


def test_the_bytes_of_waiting_and_running_jobs_are_limited():
    worker, may_end = BackgroundWorker(10, max_bytes=100), threading.Event()
    assert worker.try_submit(may_end.wait, size_bytes=60)
    assert [worker.try_submit(int, size_bytes=size) for size in (41, 40, 1, 0)] == [False, True, False, True]
    may_end.set()
    worker.wait(30)
    assert worker.try_submit(int, size_bytes=500)  # it is alone
