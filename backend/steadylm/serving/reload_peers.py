"""Connects the processes that one model has while Triton reloads it.

Triton starts a new process, and sends it every new request, while the old one finishes its own. So the old requests
could be neither seen nor stopped. Each process therefore listens on a Unix socket, and passes stops, cancels and
requests for the status on to the others. Almost always there are none.
"""

import contextlib
import errno
import os
import socket
import threading
import traceback
from collections.abc import Callable, Sequence
from enum import StrEnum, auto

import msgspec

from steadylm.system.ipc import peer_credentials
from steadylm.system.worker import BackgroundWorker

_MAX_PROCESSES = 16
_MAX_QUEUED_CALLS = 1024
_TIMEOUT_S = 2


class Command(StrEnum):
    HELLO = auto()
    STOP_TICKET = auto()
    STOP_CLIENT_ID = auto()
    ABANDON = auto()
    CANCEL = auto()
    STATUS = auto()


class _Call(msgspec.Struct, array_like=True):
    command: Command
    arguments: Sequence[str]


class ReloadPeers:
    """Any thread may call `ask` and `tell`."""

    def __init__(self, sideband_address: str, answer: Callable[[Command, Sequence[str]], str]) -> None:
        """`answer` carries out a peer's command in this process alone."""
        self._answer = answer
        self._peers = {f"{sideband_address}-{number}" for number in range(_MAX_PROCESSES)}
        self._worker = BackgroundWorker(_MAX_QUEUED_CALLS)
        listener = socket.socket(socket.AF_UNIX)
        own_address = next((address for address in sorted(self._peers) if _try_bind(listener, address)), None)
        if own_address:  # otherwise it can still reach the earlier processes, but later ones cannot reach it
            listener.listen()
            self._peers.remove(own_address)
            threading.Thread(target=self._serve, args=(listener,), daemon=True).start()
        self.ask(Command.HELLO, *filter(None, [own_address]))

    def ask(self, command: Command, *arguments: str) -> list[str]:
        """Returns the answer of each peer that gives one in time. A peer that has exited is forgotten."""
        answers = []
        for address in self._peers.copy():
            try:
                answers.append(_call(address, _Call(command, arguments)))
            except (ConnectionRefusedError, PermissionError):
                self._peers.discard(address)
            except OSError:  # it hangs, or is exiting
                continue
        return list(filter(None, answers))

    def tell(self, command: Command, *arguments: str) -> None:
        """Never blocks."""

        def call() -> None:
            self.ask(command, *arguments)

        if self._peers and arguments:
            self._worker.try_submit(call)

    def _serve(self, listener: socket.socket) -> None:
        while True:
            try:
                with contextlib.suppress(OSError, msgspec.DecodeError), listener.accept()[0] as connection:
                    _prepare(connection)
                    call = msgspec.msgpack.decode(_read_to_end(connection), type=_Call)
                    if call.command is Command.HELLO:
                        self._peers.update(call.arguments)
                    else:
                        connection.sendall(self._answer(call.command, call.arguments).encode())
            except Exception:
                traceback.print_exc()


def _try_bind(listener: socket.socket, address: str) -> bool:
    try:
        listener.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def _call(address: str, call: _Call) -> str:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_S)
        connection.connect(address)
        _prepare(connection)
        connection.sendall(msgspec.msgpack.encode(call))
        connection.shutdown(socket.SHUT_WR)
        return _read_to_end(connection).decode()


def _prepare(connection: socket.socket) -> None:
    """An abstract address has no file permissions, so the other end's user is checked here."""
    connection.settimeout(_TIMEOUT_S)
    _, uid, _ = peer_credentials(connection)
    if uid != os.getuid():
        raise PermissionError


def _read_to_end(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.read()
