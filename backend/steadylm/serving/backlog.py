"""How far `detokenizer` is behind `llm`.

Triton queues the replies between them without limit, and tells neither. So they are numbered, and `detokenizer` sends
back some of the numbers that it takes, by a datagram, which is far cheaper than a call through Triton.
"""

import contextlib
import os
import socket

_MOST_BEHIND = 96
_RECEIPT_EVERY = 8
_PATIENCE_S = 1
"""A receipt can be lost, so after this long a few more replies go out, to bring another."""


def _open() -> tuple[socket.socket, str]:
    """The two models are children of one server. The address is abstract, and so leaves no file behind."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK), f"\0steadylm-backlog-{os.getppid()}"


class Receipts:
    """`detokenizer`'s end."""

    def __init__(self) -> None:
        self._socket, self._address = _open()

    def took(self, number: int) -> None:
        if number % _RECEIPT_EVERY == 0:
            with contextlib.suppress(OSError):
                self._socket.sendto(str(number).encode(), self._address)


class Backlog:
    """`llm`'s end. Until a first receipt shows that they can arrive, nothing counts as a backlog."""

    def __init__(self) -> None:
        self._socket, address = _open()
        with contextlib.suppress(OSError):
            self._socket.bind(address)
        self._sent = self._taken = 0
        self._had_room_at_s = 0.0

    def next_number(self) -> int:
        self._sent += 1
        if self._sent % _RECEIPT_EVERY == 0:  # the socket holds only a few
            self._read_receipts()
        return self._sent

    def is_full(self, now_s: float) -> bool:
        self._read_receipts()
        if self._taken and self._sent - self._taken >= _MOST_BEHIND:
            if now_s - self._had_room_at_s < _PATIENCE_S:
                return True
            self._taken = self._sent - _MOST_BEHIND + _RECEIPT_EVERY
        self._had_room_at_s = now_s
        return False

    def _read_receipts(self) -> None:
        with contextlib.suppress(BlockingIOError, ValueError):
            while True:
                self._taken = max(self._taken, min(int(self._socket.recv(32)), self._sent))
