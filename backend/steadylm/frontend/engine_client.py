"""Starts the engine processes, and exchanges messages with them."""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from steadylm.config.settings import Settings
from steadylm.engine.messages import (
    CODEC,
    AddSequences,
    CancelSequence,
    CheckUpdate,
    EngineFailed,
    EngineMessage,
    EngineReady,
    LoadEngine,
    LoadProgress,
    WorkersForked,
)
from steadylm.protocol.outputs import EngineOutputs
from steadylm.scheduler.capacity import Capacity
from steadylm.system.errors import EngineFault, SetupError
from steadylm.system.host import allowed_cores, available_memory_bytes, resident_bytes
from steadylm.system.ipc import Channel, Outbox
from steadylm.system.process import adopt_orphans, spawn_with_channel
from steadylm.text.structured_output import TokenizerInfo

_SEND_TIMEOUT_S, _EXIT_TIMEOUT_S = 10, 5


class Placement(NamedTuple):
    """The cores and GPUs that one of several engines may use."""

    cores: list[int]
    gpus: str
    """The value for CUDA_VISIBLE_DEVICES."""


class EngineClient:
    """One engine process. The constructor starts it, and `wait_until_ready` has it load the model."""

    _process: subprocess.Popen[bytes]
    _channel: Channel[EngineMessage]
    _outbox: Outbox[EngineMessage]
    _eof_at_s: float | None
    _worker_pids: tuple[int, ...] = ()
    awaits_outputs: bool
    """Whether the engine has been sent a message since its last outputs, so that silence means a stall."""

    def __init__(self, folder: Path, settings: Settings, placement: Placement | None = None) -> None:
        self._load, self._placement = LoadEngine(str(folder), settings, None, None), placement
        self.folder = str(folder)
        """The weights that the engine has or is loading. After a change, call `reload` or `restart`."""
        self._start()

    def wait_until_ready(
        self, progress: Callable[[str], None], tokenizer_info: TokenizerInfo | None = None
    ) -> EngineReady:
        """Load the model for the first time, or raise SetupError. Structured output needs `tokenizer_info`."""
        self._load = replace(self._load, tokenizer_info=tokenizer_info)
        self._write(self._load)
        ready = self.wait_for_load(progress)
        # `device=auto` is resolved once. A restarted engine that finds no GPU must fail, not fall back to the CPU.
        settings = replace(self._load.settings, device="cuda" if ready.gpu_bytes else "cpu")
        self._load = replace(self._load, settings=settings)
        return ready

    def load_like(self, first: "EngineClient", ready: EngineReady) -> None:
        """Begin loading with the first engine's capacity and kind of device."""
        self._load = replace(first._load, capacity=ready.capacity)
        self._write(self._load)

    def wait_for_load(self, progress: Callable[[str], None]) -> EngineReady:
        try:
            while True:
                for message in self.receive(None):
                    if isinstance(message, LoadProgress):
                        progress(message.text)
                    elif isinstance(message, EngineReady):
                        return message
        except EngineFault as fault:
            raise SetupError(str(fault)) from None

    def send(self, message: AddSequences | CancelSequence | CheckUpdate) -> None:
        """This never blocks or raises. If the engine is dead or stuck, the next `receive` raises EngineFault."""
        self.awaits_outputs = True
        self._write(message)

    @property
    def is_exiting(self) -> bool:
        """The socket has closed, so polling it would always return at once."""
        return self._eof_at_s is not None

    def fileno(self) -> int:
        return self._channel.fileno()

    def receive(self, timeout_s: float | None) -> list[EngineMessage]:
        try:
            messages = self._channel.receive(timeout_s)
        except EOFError:
            if not self._has_exited(timeout_s):
                return []
            raise EngineFault(self._describe_exit()) from None
        for message in messages:
            if isinstance(message, EngineFailed):
                raise EngineFault(message.text, message.is_permanent)
            if isinstance(message, WorkersForked):
                self._worker_pids = message.pids
            if isinstance(message, EngineOutputs):
                self.awaits_outputs = False
        return messages

    def restart(self, capacity: Capacity) -> None:
        self.close()
        self._start()
        self.reload(capacity)

    def reload(self, capacity: Capacity) -> None:
        """Has the process load `folder`, in place of any model that it has. It answers with `EngineReady`."""
        self._load = replace(self._load, folder=self.folder, capacity=capacity)
        self._write(self._load)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._outbox.close()
        for pid in self._worker_pids:  # they die with rank 0; wait, because the next engine needs their memory
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        self._worker_pids = ()

    def resident_bytes(self) -> int:
        return sum(map(resident_bytes, (self._process.pid, *self._worker_pids)))

    def _start(self) -> None:
        self.awaits_outputs = self._stopped_reading = False
        self._eof_at_s = None
        if self._load.settings.tp_size > 1:
            adopt_orphans()
        env = self._placement and os.environ | {"CUDA_VISIBLE_DEVICES": self._placement.gpus}
        self._process, self._channel = spawn_with_channel(
            "steadylm.engine.process", CODEC, send_timeout_s=_SEND_TIMEOUT_S, env=env
        )
        self._outbox = Outbox(self._channel, self._on_send_error)
        if self._placement:
            with contextlib.suppress(ProcessLookupError):  # `receive` will report why it died
                os.sched_setaffinity(self._process.pid, self._placement.cores)

    def _write(self, message: EngineMessage) -> None:
        self._outbox.put(message)

    def _on_send_error(self, error: OSError) -> None:
        self._stopped_reading = isinstance(error, TimeoutError)
        self._process.kill()

    def _has_exited(self, timeout_s: float | None) -> bool:
        """An engine's socket closes before its exit status is known. Freeing a GPU can take seconds in between."""
        self._eof_at_s = self._eof_at_s or time.monotonic()
        left_s = max(self._eof_at_s + _EXIT_TIMEOUT_S - time.monotonic(), 0)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(left_s if timeout_s is None else min(timeout_s, left_s))
        return self._process.returncode is not None or not left_s

    def _describe_exit(self) -> str:
        if self._stopped_reading:
            return f"The engine read nothing for {_SEND_TIMEOUT_S} s."
        if (status := self._process.returncode) is None:
            return "The engine closed its connection."
        if status == -signal.SIGKILL:
            return "The engine was killed, which is how Linux ends a process when memory runs out."
        cause = f"on {signal.strsignal(-status)}" if status < 0 else f"with status {status}"
        return f"The engine ended {cause}; the log has its last output."


class EnginePool:
    """The `dp_size` engines of a server, each with a whole model on its own GPUs or cores.

    All get the first engine's capacity, so that an answer does not depend on which engine produces it.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.engines = [
            EngineClient(folder, _per_engine_settings(settings), each) for each in plan_placements(settings)
        ]

    def wait_until_ready(self, progress: Callable[[str], None], tokenizer_info: TokenizerInfo | None) -> EngineReady:
        """Load the first engine, which finds the capacity, and then the others in parallel. Return that capacity."""
        first, *others = self.engines
        try:
            ready = first.wait_until_ready(progress, tokenizer_info)
            for engine in others:
                engine.load_like(first, ready)
            for number, engine in enumerate(others, 2):
                progress(f"Starting engine {number} of {len(self.engines)}")
                try:
                    engine.wait_for_load(lambda text: None)
                except SetupError as error:
                    name = f"Engine {number} of {len(self.engines)} (dp_size)"
                    raise SetupError(f"{name} cannot start. {error}") from None
        except SetupError:
            self.close()
            raise
        return ready

    def resident_bytes(self) -> int:
        return sum(engine.resident_bytes() for engine in self.engines)

    def close(self) -> None:
        for engine in self.engines:
            engine.close()


def wait_for_any(engines: list[EngineClient], timeout_s: float) -> None:
    """Block until an engine has sent a message or has died."""
    readable = select.poll()
    for engine in engines:
        if not engine.is_exiting:
            readable.register(engine, select.POLLIN)
    readable.poll(timeout_s * 1000)


def total_capacity(ready: EngineReady, count: int) -> EngineReady:
    """The combined capacity of `count` engines. The limits on one request and on one step do not add up."""
    one = ready.capacity
    capacity = replace(
        one,
        max_batch_size=count * one.max_batch_size,
        num_blocks=count * one.num_blocks,
        num_cpu_blocks=count * one.num_cpu_blocks,
    )
    sizes = {name: count * getattr(ready, name) for name in ("kv_cache_bytes", "gpu_bytes", "pinned_bytes")}
    return replace(ready, capacity=capacity, **sizes)


def plan_placements(settings: Settings) -> Iterator[Placement | None]:
    """Divide the visible GPUs and the cores evenly, in order. A single engine gets None: the whole machine."""
    count, tp_size, cores = settings.dp_size, settings.tp_size, sorted(os.sched_getaffinity(0))
    if count == 1:
        yield None
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = list(map(str, range(count * tp_size))) if visible is None else visible.split(",")
    for index in range(count):
        first, end = index * len(cores) // count, (index + 1) * len(cores) // count
        yield Placement(cores[first : max(end, first + 1)], ",".join(gpus[index * tp_size : (index + 1) * tp_size]))


def _per_engine_settings(settings: Settings) -> Settings:
    if (count := settings.dp_size) == 1:
        return settings
    host_bytes = min(settings.kv_cache_host_cache_size, available_memory_bytes() // 2)
    threads = settings.threads or max(allowed_cores() // count, 1)
    return replace(settings, threads=threads, kv_cache_host_cache_size=host_bytes // count)
