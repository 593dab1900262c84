"""Validates finished outputs against their schemas, one at a time, in a sandbox."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from steadylm.protocol.errors import RequestError
from steadylm.protocol.grammar import SCHEMA_MISMATCH
from steadylm.system.worker import BackgroundWorker
from steadylm.text.sandbox import MAX_QUEUE_WAIT_S, Sandbox, SandboxJob
from steadylm.text.tool_parsers.output_format import OutputFormat


class FinishedOutput(NamedTuple):
    kind: str
    guide: str
    text: str
    prompt_ending: str


class _Check(NamedTuple):
    read_output: Callable[[], FinishedOutput]
    result: Future[str | None]
    deadline_s: float


class OutputChecker:
    """A client's pattern can make each check take a second. So owners take turns, and delay mostly themselves.

    The sandbox is not the grammars', so a finished request never waits behind new grammars. The queue needs no limit of
    its own, because each check belongs to a live sequence. Safe to use from several threads.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        self._sandbox = Sandbox(_check_job, msgspec.json.encode(output_format).decode())
        self._worker, self._lock = BackgroundWorker(max_queued=0), threading.Lock()
        self._waiting: dict[Hashable, deque[_Check]] = {}  # by owner, in the order of their turns

    def start(self, owner: Hashable, read_output: Callable[[], FinishedOutput]) -> Future[str | None]:
        """The result is the output's `stop_reason`, or None if the output fits its schemas."""
        check = _Check(read_output, Future(), time.monotonic() + MAX_QUEUE_WAIT_S)
        with self._lock:
            self._waiting.setdefault(owner, deque()).append(check)
        self._worker.try_submit(self._run_next)
        return check.result

    def close(self) -> None:
        self._sandbox.close()

    def _run_next(self) -> None:
        with self._lock:
            owner = next(iter(self._waiting))
            checks = self._waiting.pop(owner)
            check = checks.popleft()
            if checks:
                self._waiting[owner] = checks
        if check.result.set_running_or_notify_cancel():
            mismatch = self._find_mismatch(check)
            check.result.set_result(f"{SCHEMA_MISMATCH}: {mismatch}" if mismatch else None)

    def _find_mismatch(self, check: _Check) -> str:
        if time.monotonic() > check.deadline_s:
            return f"the output could not be checked within {MAX_QUEUE_WAIT_S} s, as too many others were waiting"
        try:
            return self._sandbox.run(json.dumps(check.read_output()), "it")
        except (RequestError, OSError) as error:  # OSError: the sandbox's process could not be started
            return f"the output could not be checked: {error}"


def _check_job(format_json: str) -> SandboxJob[str]:
    from steadylm.text.structured_output.output_mismatch import find_output_mismatch

    output_format = msgspec.json.decode(format_json, type=OutputFormat)

    def job(argument: str) -> str:
        kind, guide, text, prompt_ending = json.loads(argument)
        return find_output_mismatch(kind, guide, text, output_format, prompt_ending) or ""

    return job
