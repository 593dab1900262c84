"""A child process for programs that clients send: grammars and chat templates.

Their libraries cannot be interrupted, and a hostile program can spin, fill the memory or overflow the stack.
Here that ends the child and refuses the one request.
"""

import contextlib
import hashlib
import mmap
import pkgutil
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from steadylm.core.cache import Cache
from steadylm.core.channel import Channel
from steadylm.core.errors import RequestError, Status
from steadylm.core.wire import Codec

CPU_LIMIT_S = 1
"""For one job. It is not time on the clock, so that load does not decide what is refused."""
MEMORY_LIMIT_BYTES = 512 * 2**20
MAX_QUEUE_WAIT_S = 30
"""For a request that waits for its turn in a sandbox."""
_STACK_BYTES = 4 * 2**20  # half the usual, so that what passes here cannot overflow a stack elsewhere
_WAIT_S = 60
_MAX_REMEMBERED = 1024

Job = Callable[[str], str]


@dataclass(frozen=True)
class _Text:
    text: str
    refused: bool = False


_CODEC = Codec(_Text)


class Overrun(RequestError):
    """A job has passed a limit, or did so before with the same argument."""


class Sandbox:
    """`prepare(setup)` runs in the child and gives the job, which may raise RequestError. It starts when needed."""

    def __init__(self, prepare: Callable[[str], Job], setup: str) -> None:
        self._entry, self._setup = f"{prepare.__module__}:{prepare.__name__}", setup
        self._child: tuple[subprocess.Popen[bytes], Channel[_Text]] | None = None
        self._lock = threading.Lock()
        self._overran: Cache[bool] = Cache(_MAX_REMEMBERED)

    def run(self, argument: str, name: str) -> str:
        """`name` is the input to blame if the job overruns."""
        digest, answer = hashlib.sha256(argument.encode()).digest(), None
        if not self._overran.get(digest):
            with self._lock:
                if self._child is None or self._child[0].poll() is not None:
                    self._start(name)
                answer = self._exchange(argument)
        if answer is None:
            self._overran.put(digest, True)
            raise Overrun(
                f"{name} is too complex; the limits are {CPU_LIMIT_S} s of processor time,"
                f" {MEMORY_LIMIT_BYTES >> 20} MiB of memory and {_STACK_BYTES >> 20} MiB of stack"
            )
        if answer.refused:
            raise RequestError(answer.text)
        return answer.text

    def close(self) -> None:
        if self._child is not None:
            (process, channel), self._child = self._child, None
            process.kill()
            process.wait()
            channel.close()

    def _start(self, name: str) -> None:
        self.close()
        ours, theirs = socket.socketpair()
        with theirs:  # its last words could quote a client's text, so they stay out of the log
            command = [sys.executable, "-P", "-m", __name__, self._entry]
            process = subprocess.Popen(command, stdin=theirs.fileno(), stderr=subprocess.DEVNULL)
        self._child = process, Channel(ours, _CODEC)
        if self._exchange(self._setup) is None:
            raise RequestError(f"{name} cannot be used, as the process that checks it did not start", Status.INTERNAL)

    def _exchange(self, text: str) -> _Text | None:
        assert self._child is not None
        with contextlib.suppress(OSError, EOFError):
            self._child[1].send(_Text(text))
            if answers := self._child[1].receive(_WAIT_S):
                return answers[0]
        self.close()
        return None


def _serve(prepare: Callable[[str], Job]) -> None:
    channel = Channel(socket.socket(fileno=0), _CODEC)
    job = prepare(channel.receive()[0].text)
    address_space = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE + MEMORY_LIMIT_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel.send(_Text(""))
    while True:  # until the parent is gone
        argument = channel.receive()[0].text
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)  # its signal kills
        try:
            answer = _Text(job(argument))
        except RequestError as error:
            answer = _Text(str(error), refused=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        channel.send(answer)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_serve, args=(pkgutil.resolve_name(sys.argv[1]),))
    thread.start()
    thread.join()
