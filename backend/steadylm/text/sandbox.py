"""A child process that runs what clients send to be interpreted: grammars, chat templates and image files.

Their libraries cannot be interrupted, and such an input can make one loop, fill the memory or overflow the stack.
In the sandbox, that only ends the child, and the one request is refused.
"""

import contextlib
import hashlib
import mmap
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.system.ipc import Channel, Codec
from steadylm.system.process import parent_channel, spawn_with_channel

CPU_LIMIT_S = 1
"""For one job. This is CPU time and not wall time, so that the server's load does not decide what is refused."""
MEMORY_LIMIT_BYTES = 512 * 2**20
MAX_QUEUE_WAIT_S = 30
"""How long a request may wait for its turn in a sandbox."""
_STACK_BYTES = 4 * 2**20  # half the usual size, so that a program that passes here cannot overflow the engine's stack
_REPLY_TIMEOUT_S = 60
_EXIT_TIMEOUT_S = 5
_ATTEMPTS = 2
_MAX_REMEMBERED = 1024

Argument = TypeVar("Argument", str, bytes)
SandboxJob = Callable[[Argument], str]


class SandboxLimits(NamedTuple):
    cpu_s: int = CPU_LIMIT_S
    memory_bytes: int = MEMORY_LIMIT_BYTES


_DEFAULT_LIMITS = SandboxLimits()


@dataclass(frozen=True)
class _Message:
    content: str | bytes
    refused: bool = False


_CODEC = Codec(_Message)


class _Death(Enum):
    OUT_OF_TIME = auto()
    CRASHED = auto()
    """How a job ends that fills the memory or the stack."""
    FROM_OUTSIDE = auto()
    """Killed or frozen, as by an operator or by Linux when the machine's memory runs out."""


_DEATH_BY_STATUS = {
    -signal.SIGPROF: _Death.OUT_OF_TIME,
    # The status is 0 after an exception such as MemoryError, which ends only the job's thread.
    **dict.fromkeys((0, -signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS), _Death.CRASHED),
}


class SandboxUnavailableError(RequestError):
    """The job has no result, through no fault of its argument."""


class SandboxLimitError(RequestError):
    """The job exceeded a limit, now or earlier with the same argument."""


class Sandbox(Generic[Argument]):
    """The child starts on first use and calls `prepare(setup)`. That returns the job, which may raise RequestError."""

    def __init__(
        self, prepare: Callable[[str], SandboxJob[Argument]], setup: str, limits: SandboxLimits = _DEFAULT_LIMITS
    ) -> None:
        self._entry, self._setup, self._limits = f"{prepare.__module__}:{prepare.__name__}", setup, limits
        self._child: tuple[subprocess.Popen[bytes], Channel[_Message]] | None = None
        self._lock = threading.Lock()
        self._over_limit: LRUCache[bytes, bool] = LRUCache(_MAX_REMEMBERED)
        self._over_limit_lock = threading.Lock()

    def run(self, argument: Argument, field: str) -> str:
        """Return the job's result. `field` is the input to blame if the job exceeds a limit."""
        digest, answer = hashlib.sha256(argument.encode() if isinstance(argument, str) else argument).digest(), None
        with self._over_limit_lock:
            was_over_limit = self._over_limit.get(digest)
        if not was_over_limit:
            with self._lock:
                answer = self._run_job(argument, field)
        if answer is None:
            with self._over_limit_lock:
                self._over_limit[digest] = True
            raise SandboxLimitError(
                f"{field} is too complex; the limits are {self._limits.cpu_s} s of processor time,"
                f" {self._limits.memory_bytes >> 20} MiB of memory and {_STACK_BYTES >> 20} MiB of stack",
                field=field,
            )
        assert isinstance(answer.content, str)
        if answer.refused:
            raise RequestError.from_wire(answer.content)
        return answer.content

    def close(self) -> None:
        if self._child is not None:
            (process, channel), self._child = self._child, None
            process.kill()
            process.wait()
            channel.close()

    def _run_job(self, argument: Argument, field: str) -> _Message | None:
        """Return None if the job exceeds a limit.

        Only our timer proves that at once. Any other death may have come from outside, so a new child tries again.
        """
        deaths = []
        for _ in range(_ATTEMPTS):
            is_running = self._child is not None and self._child[0].poll() is None
            outcome = self._call_child(argument) if is_running or self._start() else _Death.FROM_OUTSIDE
            if isinstance(outcome, _Message):
                return outcome
            if outcome is _Death.OUT_OF_TIME:
                return None
            deaths.append(outcome)
        if _Death.FROM_OUTSIDE in deaths:
            problem = "could not be checked, as the process that checks it was killed or did not answer; try again"
            raise SandboxUnavailableError(f"{field} {problem}", ErrorCode.UNAVAILABLE)
        return None

    def _start(self) -> bool:
        self.close()
        # The child's stderr could quote a client's text, so it stays out of the log.
        arguments = (self._entry, *map(str, self._limits))
        self._child = spawn_with_channel(
            __name__, _CODEC, *arguments, send_timeout_s=_REPLY_TIMEOUT_S, stderr=subprocess.DEVNULL
        )
        return isinstance(self._call_child(self._setup), _Message)

    def _call_child(self, content: str | bytes) -> _Message | _Death:
        assert self._child is not None
        (process, channel), death = self._child, _Death.FROM_OUTSIDE
        try:
            channel.send(_Message(content))
            if answers := channel.receive(_REPLY_TIMEOUT_S):
                return answers[0]
        except EOFError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                death = _DEATH_BY_STATUS.get(process.wait(_EXIT_TIMEOUT_S), death)
        except OSError:  # it was dead or frozen before it had the job
            pass
        self.close()
        return death


def _serve(prepare: Callable[[Any], SandboxJob[Any]], limits: SandboxLimits) -> None:
    channel = parent_channel(_CODEC)
    job = prepare(channel.receive()[0].content)
    address_space = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE + limits.memory_bytes
    resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel.send(_Message(""))
    while True:  # until the parent is gone
        argument = channel.receive()[0].content
        signal.setitimer(signal.ITIMER_PROF, limits.cpu_s)  # SIGPROF kills the process
        try:
            answer = _Message(job(argument))
        except RequestError as error:
            answer = _Message(error.to_wire(), refused=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        channel.send(answer)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it
    threading.stack_size(_STACK_BYTES)
    job_limits = SandboxLimits(*map(int, sys.argv[3:]))
    thread = threading.Thread(target=_serve, args=(pkgutil.resolve_name(sys.argv[2]), job_limits))
    thread.start()
    thread.join()
