"""Runs tasks in worker processes. A worker is replaced after a failure, because a CUDA fault spoils its process."""

import contextlib
import dataclasses
import gc
import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from perf.gpu.job import Job, Skipped
from perf.gpu.report import Outcome, Report, Section
from perf.gpu.stages import WHOLE_CARD_GB, Task, fits_beside
from steadylm.system.process import die_with_parent

_POLL_S = 0.25
_LEAST_USEFUL_S = 5
_TRACEBACK_CHARACTERS = 3000
_PATIENCE_WITHOUT_A_CARD = 10
"""The limits are set for a card, and a busy CPU may need this many times as long."""


class Worker:
    """A process that leads a process group, so that whatever it has started ends with it."""

    def __init__(self) -> None:
        self._pool = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_lead_a_group)
        self._pid = self._pool.submit(os.getpid).result()

    def finds_gpu(self) -> bool:
        return self._pool.submit(_finds_gpu).result()

    def start(self, task: Task, job: Job) -> "futures.Future[Outcome]":
        return self._pool.submit(run_task, task, job)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        self._pool.shutdown()


class _Running(NamedTuple):
    task: Task
    job: Job
    section: Section
    worker: Worker
    result: "futures.Future[Outcome]"
    began_at_s: float


class Workers:
    def __init__(self, most_tasks: int) -> None:
        self._most_tasks = most_tasks
        self._idle: list[Worker] = []
        self._running: list[_Running] = []

    def finds_gpu(self) -> bool:
        self._idle.append(Worker())
        return self._idle[-1].finds_gpu()

    def run(self, tasks: Sequence[Task], job: Job, report: Report, limit_s: float) -> None:
        """Starts the tasks in order as room comes free, and returns within `limit_s`."""
        patience = _PATIENCE_WITHOUT_A_CARD if job.toy or job.dry_run else 1
        deadline_s = time.monotonic() + patience * limit_s
        waiting = deque((task, report.add_section(task)) for task in tasks if task.in_toy_run or not job.toy)
        while waiting or self._running:
            while waiting and fits_beside(waiting[0][0], [each.task for each in self._running], self._most_tasks):
                task, section = waiting.popleft()
                task_limit_s = min(patience * task.limit_s, deadline_s - time.monotonic())
                if task_limit_s > _LEAST_USEFUL_S:
                    self._start(task, section, dataclasses.replace(job, limit_s=task_limit_s, section=section.path))
                else:
                    section.end(Outcome("FAILED", f"There was no time left for it; run it with --part {task.part}."), 0)
            self._close_idle()  # each holds a CUDA context, which no task's claim includes
            futures.wait([each.result for each in self._running], _POLL_S, futures.FIRST_COMPLETED)
            self._running = [each for each in self._running if not self._has_ended(each)]
            report.update()

    def close(self) -> None:
        self._idle += [each.worker for each in self._running]
        self._running = []
        self._close_idle()

    def _start(self, task: Task, section: Section, job: Job) -> None:
        worker = self._idle.pop() if self._idle else Worker()
        if task.gpu_gb == WHOLE_CARD_GB:  # it measures the free memory
            self._close_idle()
        self._running.append(_Running(task, job, section, worker, worker.start(task, job), time.monotonic()))

    def _has_ended(self, running: _Running) -> bool:
        took_s = time.monotonic() - running.began_at_s
        if running.result.done():
            try:
                outcome = running.result.result()
            except BrokenProcessPool:
                outcome = Outcome("FAILED", "Its process died.")
        elif took_s > running.job.limit_s:
            outcome = Outcome("FAILED", f"It was stopped after {took_s:.0f} s.")
        else:
            return False
        if outcome.verdict == "FAILED" or running.task.handles_faults:
            running.worker.close()
        else:
            self._idle.append(running.worker)
        running.section.end(outcome, took_s)
        return True

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()


def run_task(task: Task, job: Job) -> Outcome:
    """Runs in the worker, which alone imports torch."""
    try:
        with job.sharing_the_gpu():
            import torch

            from perf.gpu.stand_ins import stand_in_for_a_card

            stand_in_for_a_card(job.toy, job.dry_run)
            torch.set_grad_enabled(False)
            pkgutil.resolve_name(task.function)(job, **task.arguments)
            gc.collect()
            if torch.cuda.is_available() and not task.handles_faults:
                torch.cuda.synchronize()  # a fault in the last launches is this task's, and not the next one's
                torch.cuda.empty_cache()
    except Skipped as reason:
        return Outcome("skipped", str(reason))
    except Exception:
        return Outcome("FAILED", f"```\n{traceback.format_exc()[-_TRACEBACK_CHARACTERS:]}```")
    return Outcome("FAILED" if job.failures else "passed")


def _lead_a_group() -> None:
    os.setsid()
    die_with_parent()


def _finds_gpu() -> bool:
    import torch

    return torch.cuda.is_available()
