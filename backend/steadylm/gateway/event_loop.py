"""The gateway's event loop, which works around a stall in grpc.aio.

gRPC's poller thread wakes the loop by writing a byte to a socket for each completed operation. The loop's callback
reads one byte in each turn. On a busy loop the bytes pile up, until the socket is full and the poller blocks. Linux
wakes it only when most of them have been read. Until then, which is some 200 turns, no gRPC call makes any progress.
"""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable
from typing import Any

_MAX_WAKE_UPS = 4096


class GatewayEventLoop(asyncio.SelectorEventLoop):
    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        owner = getattr(getattr(callback, "func", None), "__self__", None)  # gRPC passes a partial of a method
        if type(owner).__module__.startswith("grpc."):
            callback = functools.partial(_call_for_each_byte, fd, callback)
        super().add_reader(fd, callback, *args)


def _call_for_each_byte(wake_ups: socket.socket, callback: Callable[[], None]) -> None:
    with contextlib.suppress(BlockingIOError):  # another loop of this process has read them
        for _ in wake_ups.recv(_MAX_WAKE_UPS, socket.MSG_PEEK | socket.MSG_DONTWAIT):
            callback()
