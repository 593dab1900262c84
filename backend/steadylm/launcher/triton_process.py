"""One run of tritonserver: starts it, receives its models' messages, filters its log, and cleans up after it."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, Queue

from steadylm.launcher.tritonserver import raise_limits
from steadylm.serving import launcher_link
from steadylm.system.errors import SetupError
from steadylm.system.ipc import Channel, peer_credentials
from steadylm.system.process import adopt_orphans, die_with_parent, read_stat
from steadylm.system.scratch import remove_shared_memory, scratch_folder

TICK_S = 0.1
EXIT_TIMEOUT_S = 8
_STUCK_TICKS = 100
_SILENCE_MARGIN_S = 15  # lets `llm` restart a stalled engine before we restart Triton


def _prepare_child() -> None:
    die_with_parent()
    raise_limits()


def waits_for_a_child(pid: int, program: str) -> bool:
    """Whether the process is `program` and is blocked in wait(). A wrapper's shell always is, so it does not count."""
    process = Path(f"/proc/{pid}")
    with contextlib.suppress(OSError):  # a thread has ended, or the kernel does not say
        waits = (wchan.read_text() == "do_wait" for wchan in process.glob("task/*/wchan"))
        return (process / "exe").readlink().name == program and any(waits)
    return False


def _child_pids() -> Iterator[int]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # the process has ended
            _state, parent, *_ = read_stat(stat)
            if int(parent) == os.getpid():
                yield int(stat.parent.name)


class TritonFailure(Exception):
    """tritonserver or one of its models has died or hangs. The message is a sentence."""


class TritonStartupHang(TritonFailure):
    """Triton hung while loading a model. Starting it again is likely to succeed."""


class ModelFailure(TritonFailure):
    """The process of one Python model has died or hangs. Triton itself still runs."""

    def __init__(self, process: "ModelProcess", message: str) -> None:
        super().__init__(message)
        self.model, self.had_loaded, self.started_at_s = process.model, process.has_loaded, process.started_at_s


@dataclass(eq=False)
class ModelProcess:
    """One of steadylm's Python models. While Triton reloads a model, it has two of these."""

    model: str
    pid: int
    channel: Channel[launcher_link.Message]
    configuration: launcher_link.Configure | None = None
    has_loaded: bool = False
    silent_ticks: int | None = None
    """None while no heartbeat is due. Ticks are counted, because seconds also pass while the launcher is suspended."""
    may_exit: bool = False
    """Whether its end is expected, because it is being unloaded or has reported a failure of its own."""
    started_at_s: float = field(default_factory=time.monotonic)

    def send(self, message: launcher_link.Message) -> None:
        with contextlib.suppress(OSError):  # `next_message` will report the failure
            self.channel.send(message)


class TritonProcess:
    def __init__(
        self,
        command: list[str],
        environment: dict[str, str],
        configure: Callable[[str], launcher_link.Configure],
        verbose: bool,
    ) -> None:
        """`configure` is called on a thread for each model that loads, with its name. It may raise SetupError."""
        self._events: Queue[tuple[str, launcher_link.Message] | ModelFailure] = Queue()
        self._models: list[ModelProcess] = []
        self._configure, self._stuck_ticks = configure, 0
        self._scratch = scratch_folder()
        self._listener = socket.create_server(str(self._scratch / "link"), family=socket.AF_UNIX)

        adopt_orphans()  # so that we can reap the Python stubs if Triton dies
        self._process = subprocess.Popen(
            [*command, f"--backend-config=python,shm-region-prefix-name={self._scratch.name}"],
            env=environment | {launcher_link.ADDRESS_VARIABLE: self._listener.getsockname()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C must reach us alone, so that we can drain first
            preexec_fn=_prepare_child,
        )
        self._log = threading.Thread(target=forward_log, args=(self._process.stdout, verbose), daemon=True)
        self._log.start()
        threading.Thread(target=self._accept, daemon=True).start()

    def next_message(self) -> tuple[str, launcher_link.Message | None]:
        """Waits for at most one tick, and returns a model's name and its message. Raises `TritonFailure`."""
        try:
            event = self._events.get(timeout=TICK_S)
        except Empty:
            event = None
        explains_exit = isinstance(event, tuple) and isinstance(event[1], launcher_link.Failed)
        if not explains_exit and self._process.poll() is not None:
            raise TritonFailure(f"tritonserver ended with status {self._process.returncode}; --verbose shows its log.")
        if isinstance(event, ModelFailure):
            raise event
        if event is None:
            self._count_silent_tick()
        return event or ("", None)

    def processes_of(self, models: Collection[str]) -> list[ModelProcess]:
        return [process for process in self._models.copy() if process.model in models]

    def check_startup_hang(self) -> None:
        """Call this at each tick until Triton is ready. Raises `TritonStartupHang`.

        Triton gives up on a loading model whose process misses a one-second health check, as happens on a busy machine.
        Triton then waits forever for that process to end, and logs nothing. Only the kernel's wait channel shows this.
        """
        self._stuck_ticks = self._stuck_ticks + 1 if waits_for_a_child(self._process.pid, "tritonserver") else 0
        if self._stuck_ticks > _STUCK_TICKS:
            raise TritonStartupHang(
                "Triton gave up on a model that was too slow to answer while loading; is the machine busy?"
            )

    def kill_orphans(self) -> None:
        """Ends the engines and sandboxes of models that have died, so that their memory is free for the next ones."""
        while orphans := [pid for pid in _child_pids() if pid != self._process.pid and self._is_left_over(pid)]:
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def terminate(self) -> None:
        time.sleep(3 * TICK_S)  # for the last replies to pass through the detokenizer
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_S)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-self._process.pid, 0)
        self._log.join(1)
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        (self._scratch / "link").unlink(missing_ok=True)
        remove_shared_memory(self._scratch)  # some is left if Triton was killed

    def _is_left_over(self, pid: int) -> bool:
        """A process that has exited has no command line. One that an operator's own model has started is left alone."""
        with contextlib.suppress(OSError):
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            return os.getpgid(pid) == self._process.pid and (not command or b"\0steadylm." in command)
        return False

    def _count_silent_tick(self) -> None:
        for process in self._models.copy():
            if process.configuration and process.silent_ticks is not None:
                process.silent_ticks += 1
                timeout_s = process.configuration.settings.stall_timeout_s + _SILENCE_MARGIN_S
                if process.silent_ticks * TICK_S > timeout_s:
                    process.silent_ticks = None
                    raise ModelFailure(process, f"The {process.model} model has been silent for {timeout_s} s.")

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._listen, args=(self._listener.accept()[0],), daemon=True).start()

    def _listen(self, connection: socket.socket) -> None:
        pid, _, _ = peer_credentials(connection)
        process = ModelProcess("", pid, Channel(connection, launcher_link.CODEC))
        self._models.append(process)
        with contextlib.closing(process.channel), contextlib.suppress(EOFError):
            while True:
                for message in process.channel.receive():
                    self._on_message(process, message)
        self._models.remove(process)
        if not process.may_exit:
            time.sleep(2 * TICK_S)  # give Triton time to log its own explanation
            self._events.put(ModelFailure(process, f"The process of the {process.model} model has died."))

    def _on_message(self, process: ModelProcess, message: launcher_link.Message) -> None:
        match message:
            case launcher_link.Hello(model):
                process.model = model
                try:
                    process.configuration = self._configure(model)
                    process.send(process.configuration)
                except SetupError as error:
                    process.send(launcher_link.Failed(str(error)))
            case launcher_link.Beat():
                process.has_loaded = True
                process.silent_ticks = None if process.may_exit else 0
            case launcher_link.Unloading() | launcher_link.Failed():
                process.may_exit, process.silent_ticks = True, None
                self._events.put((process.model, message))
            case _:
                self._events.put((process.model, message))


_RECORD = re.compile(r"([IWEF])\d{4} [\d:.]+ +\d+ [\w.-]+:\d+\] ?(.*)", re.DOTALL)
_NO_GPU = re.compile(r"cuda|nvml|dcgm|pinned (system )?memory|libnvidia|gpu metrics", re.IGNORECASE)


def filter_log(lines: Iterable[str]) -> Iterable[str]:
    """Keeps warnings, errors, and output that is not Triton's own, such as a traceback from the engine."""
    hiding = False
    for line in lines:
        if record := _RECORD.match(line):
            level, text = record.groups()
            hiding = level == "I" or ("model.py:" not in line and bool(_NO_GPU.search(text)))
            if not hiding:
                yield text
        elif not (hiding and (not line.strip() or line.startswith(("+-", "| ")))) and not _is_noise(line):
            yield line


def _is_noise(line: str) -> bool:
    return line.startswith(("Signal (", "Error: Failed to initialize NVML", "Cleaning up"))


_MAX_REPEATS, _REPEAT_WINDOW_S = 50, 10
_MAX_COUNTED_LINES = 4096


def limit_repeats(lines: Iterable[str], clock: Callable[[], float] = time.monotonic) -> Iterator[str]:
    """Out of file descriptors, for example, Triton logs one line as fast as it can."""
    counts: Counter[int] = Counter()
    window_ends_s = 0.0
    for line in lines:
        if clock() >= window_ends_s or len(counts) >= _MAX_COUNTED_LINES:
            counts.clear()
            window_ends_s = clock() + _REPEAT_WINDOW_S
        key = hash(record[2] if (record := _RECORD.match(line)) else line)  # without the time
        counts[key] += 1
        if counts[key] <= _MAX_REPEATS:
            yield line
        if counts[key] == _MAX_REPEATS:
            yield f"The line above has come {_MAX_REPEATS} times, and is hidden for up to {_REPEAT_WINDOW_S} s.\n"


def forward_log(stream: Iterable[str], verbose: bool) -> None:
    for line in limit_repeats(stream if verbose else filter_log(stream)):
        sys.stderr.write(line)
