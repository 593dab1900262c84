"""A child process that runs the programs that clients send: grammars and chat templates.

Their libraries cannot be interrupted, and such a program can loop, fill the memory or overflow the stack. In the
sandbox, that only ends the child, and the one request is refused.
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
from pathlib import Path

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
_MAX_REMEMBERED = 1024

SandboxJob = Callable[[str], str]


@dataclass(frozen=True)
class _Message:
    text: str
    refused: bool = False


_CODEC = Codec(_Message)


class SandboxLimitError(RequestError):
    """The job exceeded a limit, now or earlier with the same argument."""


class Sandbox:
    """The child starts on first use and calls `prepare(setup)`. That returns the job, which may raise RequestError."""

    def __init__(self, prepare: Callable[[str], SandboxJob], setup: str) -> None:
        self._entry, self._setup = f"{prepare.__module__}:{prepare.__name__}", setup
        self._child: tuple[subprocess.Popen[bytes], Channel[_Message]] | None = None
        self._lock = threading.Lock()
        self._over_limit: LRUCache[bytes, bool] = LRUCache(_MAX_REMEMBERED)
        self._over_limit_lock = threading.Lock()

    def run(self, argument: str, field: str) -> str:
        """Return the job's result. `field` is the input to blame if the job exceeds a limit."""
        digest, answer = hashlib.sha256(argument.encode()).digest(), None
        with self._over_limit_lock:
            was_over_limit = self._over_limit.get(digest)
        if not was_over_limit:
            with self._lock:
                if self._child is None or self._child[0].poll() is not None:
                    self._start(field)
                answer = self._call_child(argument)
        if answer is None:
            with self._over_limit_lock:
                self._over_limit[digest] = True
            raise SandboxLimitError(
                f"{field} is too complex; the limits are {CPU_LIMIT_S} s of processor time,"
                f" {MEMORY_LIMIT_BYTES >> 20} MiB of memory and {_STACK_BYTES >> 20} MiB of stack",
                field=field,
            )
        if answer.refused:
            raise RequestError.from_wire(answer.text)
        return answer.text

    def close(self) -> None:
        if self._child is not None:
            (process, channel), self._child = self._child, None
            process.kill()
            process.wait()
            channel.close()

    def _start(self, field: str) -> None:
        self.close()
        # The child's stderr could quote a client's text, so it stays out of the log.
        self._child = spawn_with_channel(__name__, _CODEC, self._entry, stderr=subprocess.DEVNULL)
        if self._call_child(self._setup) is None:
            problem = "cannot be used, as the process that checks it did not start"
            raise RequestError.invalid(field, problem, ErrorCode.INTERNAL)

    def _call_child(self, text: str) -> _Message | None:
        assert self._child is not None
        with contextlib.suppress(OSError, EOFError):
            self._child[1].send(_Message(text))
            if answers := self._child[1].receive(_REPLY_TIMEOUT_S):
                return answers[0]
        self.close()
        return None


def _serve(prepare: Callable[[str], SandboxJob]) -> None:
    channel = parent_channel(_CODEC)
    job = prepare(channel.receive()[0].text)
    address_space = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE + MEMORY_LIMIT_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel.send(_Message(""))
    while True:  # until the parent is gone
        argument = channel.receive()[0].text
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)  # SIGPROF kills the process
        try:
            answer = _Message(job(argument))
        except RequestError as error:
            answer = _Message(error.to_wire(), refused=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        channel.send(answer)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_serve, args=(pkgutil.resolve_name(sys.argv[2]),))
    thread.start()
    thread.join()
