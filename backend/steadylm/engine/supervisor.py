"""The parent's handle on the engine process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from steadylm.core.channel import Channel
from steadylm.core.errors import EngineFault, SetupError
from steadylm.core.host import resident_bytes
from steadylm.core.processes import adopt_orphans
from steadylm.core.results import StepReport
from steadylm.core.settings import Settings
from steadylm.engine.protocol import CODEC, Add, Cancel, Forked, Load, LoadFailed, Message, Progress, Ready
from steadylm.scheduling.capacity import Capacity
from steadylm.text.guides.lexicon import Lexicon

_SEND_TIMEOUT_S = 10


class Seat(NamedTuple):
    """An engine's part of the machine."""

    cores: list[int]
    gpus: str
    """As CUDA_VISIBLE_DEVICES lists them."""


class Supervisor:
    """Starts an engine, and replaces it on request."""

    _process: subprocess.Popen[bytes]
    _channel: Channel[Message]
    _other_ranks: tuple[int, ...] = ()
    owes_report: bool
    """Whether the engine has been sent something since its last step."""

    def __init__(self, folder: Path, settings: Settings, seat: Seat | None = None) -> None:
        self._load, self._seat = Load(str(folder), settings, None, None), seat
        self._start()

    def wait_until_ready(self, progress: Callable[[str], None], lexicon: Lexicon | None = None) -> Ready:
        """For the first start, where a failure is the operator's to mend. Only with a lexicon are grammars served."""
        self._load = replace(self._load, lexicon=lexicon)
        self._write(self._load)
        ready = self.wait_for_load(progress)
        # `auto` is decided once. A later engine that finds no GPU must fail, and not serve from the CPU.
        settings = replace(self._load.settings, device="cuda" if ready.gpu_bytes else "cpu")
        self._load = replace(self._load, settings=settings)
        return ready

    def load_like(self, first: "Supervisor", ready: Ready) -> None:
        """With the same capacity as the first engine, and on the same kind of device."""
        self._load = replace(first._load, capacity=ready.capacity)
        self._write(self._load)

    def wait_for_load(self, progress: Callable[[str], None]) -> Ready:
        try:
            while True:
                for message in self.receive(None):
                    if isinstance(message, Progress):
                        progress(message.text)
                    elif isinstance(message, Ready):
                        return message
        except EngineFault as fault:
            raise SetupError(str(fault)) from None

    def send(self, message: Add | Cancel) -> None:
        """If the engine is dead or stuck, `receive` will say so."""
        self.owes_report = True
        self._write(message)

    def fileno(self) -> int:
        return self._channel.fileno()

    def receive(self, timeout_s: float | None) -> list[Message]:
        try:
            messages = self._channel.receive(timeout_s)
        except EOFError:
            raise EngineFault(self._cause_of_death()) from None
        for message in messages:
            if isinstance(message, LoadFailed):
                raise EngineFault(message.text)
            if isinstance(message, Forked):
                self._other_ranks = message.pids
            self.owes_report &= not isinstance(message, StepReport)
        return messages

    def restart(self, capacity: Capacity) -> None:
        self.close()
        self._load = replace(self._load, capacity=capacity)
        self._start()
        self._write(self._load)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()
        for pid in self._other_ranks:  # they die with the engine, and the next one needs their memory
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        self._other_ranks = ()

    def resident_bytes(self) -> int:
        return sum(map(resident_bytes, (self._process.pid, *self._other_ranks)))

    def _start(self) -> None:
        self.owes_report = self._stopped_reading = False
        if self._load.settings.tp_size > 1:
            adopt_orphans()
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "steadylm.engine.process", str(theirs.fileno())]
            variables = self._seat and os.environ | {"CUDA_VISIBLE_DEVICES": self._seat.gpus}
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=variables
            )
            if self._seat:
                with contextlib.suppress(ProcessLookupError):  # `receive` will say why it has died
                    os.sched_setaffinity(self._process.pid, self._seat.cores)
            ours.settimeout(_SEND_TIMEOUT_S)
            self._channel = Channel(ours, CODEC)

    def _write(self, message: Message) -> None:
        try:
            self._channel.send(message)
        except TimeoutError:
            self._stopped_reading = True
            self._process.kill()
        except OSError:
            self._process.kill()

    def _cause_of_death(self) -> str:
        if self._stopped_reading:
            return f"The engine read nothing for {_SEND_TIMEOUT_S} s."
        try:
            status = self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "The engine closed its connection."
        if status == -signal.SIGKILL:
            return "The engine was killed, which is how Linux ends a process when memory runs out."
        cause = f"on {signal.strsignal(-status)}" if status < 0 else f"with status {status}"
        return f"The engine ended {cause}; its last words are in the log."
