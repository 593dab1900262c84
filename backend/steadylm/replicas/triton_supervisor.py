"""Runs a replica's Triton, on loopback, from a child process of the replica.

The child outlives a replica that is killed. It sees their socket close, and cleans up after Triton. It neither restarts
nor drains Triton, because Ray replaces a failed replica, and waits for a replica's requests before ending it.
"""

import contextlib
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace

import click

from steadylm.checkpoint.pins import PINS_VARIABLE, hold_pins
from steadylm.config.settings import Settings
from steadylm.launcher.launcher import is_triton_ready, start_triton
from steadylm.launcher.ports import TritonPorts
from steadylm.launcher.served_models import ServedModels
from steadylm.launcher.triton_process import TritonFailure, TritonProcess
from steadylm.launcher.tritonserver import find_tritonserver
from steadylm.replicas.launch import check_generates
from steadylm.serving import launcher_link
from steadylm.system.errors import SetupError
from steadylm.system.host import allowed_cores
from steadylm.system.ipc import Channel, Codec
from steadylm.system.process import parent_channel, spawn_module
from steadylm.system.progress import is_unfinished_bar

_EXIT_TIMEOUT_S = 10


@dataclass(frozen=True)
class TritonStarted:
    grpc_address: str
    metrics_address: str


@dataclass(frozen=True)
class TritonExited:
    cause: str


_Message = Settings | TritonStarted | TritonExited
_CODEC: Codec[_Message] = Codec(Settings, TritonStarted, TritonExited)


class TritonSupervisor:
    """The replica's handle on the child process."""

    def __init__(self, settings: Settings) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # A new session, because Ray kills a dead worker's process group.
            self._process = spawn_module("steadylm.replicas.triton_supervisor", theirs, new_session=True)
        self._channel = Channel(self._socket, _CODEC)
        self._channel.send(settings)
        self._unread: list[_Message] = []

    def wait_for_start(self) -> TritonStarted:
        """Raises SetupError."""
        if isinstance(message := self._next(), TritonExited):
            raise SetupError(message.cause)
        return message

    def wait_for_exit(self) -> str:
        """Returns a sentence that says why Triton has exited."""
        message = self._next()
        assert isinstance(message, TritonExited)
        return message.cause

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)

    def _next(self) -> TritonStarted | TritonExited:
        try:
            while not self._unread:
                self._unread = self._channel.receive()
        except EOFError:
            return TritonExited("The process that kept Triton has ended.")
        message = self._unread.pop(0)
        assert not isinstance(message, Settings)
        return message


_LOOPBACK = "127.0.0.1"
_CPU_MEMORY_FRACTION = 0.5


def run_triton(channel: Channel[_Message], settings: Settings) -> None:
    """Runs in the child, until Triton fails or a signal arrives."""
    server, settings = find_tritonserver(), _with_share_of_memory(settings)
    check_generates(settings)
    with _reserved_ports() as ports, ServedModels.without_repository({"": settings}) as models:
        models.prepare_all()
        verbose = settings.log_level == "debug"
        with contextlib.closing(start_triton(server, models, ports, verbose, models.configure)) as triton:
            while not is_triton_ready(ports):
                _handle_message(triton)
                triton.check_startup_hang()
            channel.send(TritonStarted(ports.address(ports.grpc), ports.address(ports.metrics)))
            while True:
                _handle_message(triton)


def _handle_message(triton: TritonProcess) -> None:
    _, message = triton.next_message()
    match message:
        case launcher_link.Notice(text) if not is_unfinished_bar(text):
            click.echo(text, err=True)
        case launcher_link.Failed(text):
            raise SetupError(text)


def _with_share_of_memory(settings: Settings) -> Settings:
    """A KV cache's pages become resident only when used, so replicas on one machine would all count the same free
    memory.
    """
    if settings.device != "cpu" or settings.kv_cache_free_gpu_memory_fraction or not settings.threads:
        return settings
    share = min(settings.threads * settings.dp_size / allowed_cores(), 1)
    return replace(settings, kv_cache_free_gpu_memory_fraction=_CPU_MEMORY_FRACTION * share)


@contextlib.contextmanager
def _reserved_ports() -> Iterator[TritonPorts]:
    """Binds three ports without listening. Triton can bind them too, and the kernel gives them to nobody else."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(3)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((_LOOPBACK, 0))
        yield TritonPorts(_LOOPBACK, *(holder.getsockname()[1] for holder in holders))


def _interrupt_on_close(channel: Channel[_Message]) -> None:
    with contextlib.suppress(EOFError):
        while True:
            channel.receive()
    os.kill(os.getpid(), signal.SIGTERM)


def _interrupt(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal must not interrupt the cleanup
    raise SetupError("The process that kept Triton was told to end.")


def main() -> None:
    channel = parent_channel(_CODEC)
    (settings,) = channel.receive()
    assert isinstance(settings, Settings)
    hold_pins(os.environ.get(PINS_VARIABLE))  # the replicas of a local Ray inherit the pins of `steadylm serve`
    try:
        signal.signal(signal.SIGTERM, _interrupt)
        threading.Thread(target=_interrupt_on_close, args=(channel,), daemon=True).start()
        run_triton(channel, settings)
    except (SetupError, TritonFailure) as error:
        with contextlib.suppress(OSError):
            channel.send(TritonExited(str(error)))
        os._exit(1)  # do not wait for any thread


if __name__ == "__main__":
    main()
