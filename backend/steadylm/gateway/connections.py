"""The gateway's connections: how many there may be, when they time out, and in which order they are served.

    accept ──► _NewConnection ──(gate)──► HttpConnection ──(gate)──► the application
               a bare socket, until       uvicorn's protocol
               its first bytes arrive

Probes and the operator's requests are urgent, and skip the gate. They are told by their first bytes, because parsing
the headers of thousands of other requests first would already take too long. While the server is overloaded, the
`LoadShedder` sees each request as it leaves a gate, and may refuse it there.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import re
import resource
import select
import socket
import struct
import termios
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from steadylm.config.settings import GatewaySettings
from steadylm.gateway.auth import ADMIN_PATHS, PROBE_PATHS
from steadylm.gateway.errors import ApiError
from steadylm.gateway.load_shedding import MAX_REQUEST_BYTES, LoadShedder
from steadylm.gateway.middleware import REFUSAL_KEY
from steadylm.gateway.paths import canonical_path
from steadylm.gateway.work_gate import WorkGate
from steadylm.protocol.errors import RefusalReason

MAX_HEADER_BYTES = 2**16
"""A request line and headers of this size always pass. Larger ones are refused, unless they arrive in one piece."""

_URGENT = re.compile(f"(GET|HEAD|POST) ({'|'.join(PROBE_PATHS + ADMIN_PATHS)})".encode())
_REQUEST_LINE = re.compile(rb"[A-Z]+ (/[\w/]*)")
_REQUEST_IS_COMPLETE = (h11.DONE, h11.MUST_CLOSE, h11.MIGHT_SWITCH_PROTOCOL)  # type: ignore[attr-defined]
"""h11's states of a client that has sent a whole request. The last is for a request with an `Upgrade` header."""
_PEEK_BYTES = 32
_BACKLOG = 4096
_MAX_CONNECTIONS = 2**16
_MIN_SPARE_FILES = 32
_URGENT_CONNECTIONS = 16
_MAX_UNPARSED_BYTES = 2**16
_EVICTION_GRACE_S = 0.25
"""A connection has this long to send its request, before a newer one may take its place."""
_ACCEPT_RETRY_S, _SWEEP_INTERVAL_S = 0.02, 1

_log = logging.getLogger("uvicorn.error")


@dataclass(frozen=True)
class ConnectionLimits:
    max_connections: int
    idle_timeout_s: int = GatewaySettings.keep_alive_timeout_s
    """For a request's complete headers. It can be long, as an idle connection gives way to a new one at the limit."""
    unread_timeout_s: int = 300
    """For a client to take any of a response that is waiting."""

    @classmethod
    def for_this_process(cls, idle_timeout_s: int) -> "ConnectionLimits":
        """Leaves files for the channels to Triton or Ray, and for late imports."""
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        available = max_files - len(os.listdir("/proc/self/fd")) - max(_MIN_SPARE_FILES, max_files // 16)
        return cls(min(max(available, 4), _MAX_CONNECTIONS), idle_timeout_s)

    @property
    def max_requests(self) -> int:
        """The remaining connections are kept for urgent requests, and for telling others that the gateway is full."""
        return self.max_connections - min(_URGENT_CONNECTIONS, self.max_connections // 4)


class ConnectionManager:
    """Accepts connections up to the limit. At the limit, a new connection takes the place of the longest idle."""

    def __init__(
        self,
        listener: socket.socket,
        limits: ConnectionLimits,
        shedder: LoadShedder,
        make_protocol: Callable[..., "HttpConnection"],
        on_invalid_request: Callable[[], None],
    ) -> None:
        self.on_invalid_request, self.shedder = on_invalid_request, shedder
        self.limits, self.gate, self.loop = limits, WorkGate(shedder.is_active), asyncio.get_running_loop()
        self.make_protocol = partial(make_protocol, manager=self)
        self.open: set[_NewConnection | HttpConnection] = set()
        self.idle: OrderedDict[_NewConnection | HttpConnection, float] = OrderedDict()
        """The open connections that have no request in progress, and since when."""
        self._listener, self.is_accepting = listener, True
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._accept_timer = self.loop.call_soon(self._resume_accepting)
        self._sweep_timer = self.loop.call_later(_SWEEP_INTERVAL_S, self._sweep)

    @property
    def is_full(self) -> bool:
        return len(self.open) - len(self.idle) > self.limits.max_requests

    def forget(self, connection: "_NewConnection | HttpConnection") -> None:
        self.open.discard(connection)
        self.idle.pop(connection, None)

    def stop_accepting(self) -> None:
        """A new connection that waits at the gate is closed when its turn comes. uvicorn drains the attached ones."""
        self.is_accepting = False
        self._accept_timer.cancel()
        self._sweep_timer.cancel()
        self.loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for connection in list(self.idle):
            connection.close()

    def _resume_accepting(self) -> None:
        self.loop.add_reader(self._listener.fileno(), self._accept)

    def _pause_accepting(self) -> None:
        self.loop.remove_reader(self._listener.fileno())
        self._accept_timer = self.loop.call_later(_ACCEPT_RETRY_S, self._resume_accepting)

    def _accept(self) -> None:
        """Empties the kernel's queue, as a probe may be at the end of it."""
        if len(self.open) >= self.limits.max_connections:
            # An evicted connection's file is free only in the next turn, so each turn makes room for one.
            if not self._evict_longest_idle():
                self._pause_accepting()
            return
        for _ in range(min(self.limits.max_connections - len(self.open), _BACKLOG)):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                _log.warning("The gateway cannot accept a connection: %s.", error.strerror)
                self._evict_longest_idle()
                self._pause_accepting()
                return
            _NewConnection(self, client)

    def _evict_longest_idle(self) -> bool:
        connection, since_s = next(iter(self.idle.items()), (None, 0))
        if connection is None or time.monotonic() - since_s < _EVICTION_GRACE_S:
            return False
        _log.warning(
            "The gateway has its limit of %d connections, so it closes idle ones. The limit follows `ulimit -Hn`.",
            self.limits.max_connections,
        )
        connection.close()
        return True

    def _sweep(self) -> None:
        """One timer for all connections costs less than one for each request."""
        self._sweep_timer = self.loop.call_later(_SWEEP_INTERVAL_S, self._sweep)
        cutoff_s = time.monotonic() - self.limits.idle_timeout_s
        for connection in [connection for connection, since_s in self.idle.items() if since_s < cutoff_s]:
            connection.close()
        for connection in self.open:
            if isinstance(connection, HttpConnection):
                connection.check_reader()


class _NewConnection:
    """An accepted socket. Giving it a transport and a parser costs several times more than accepting it."""

    def __init__(self, manager: ConnectionManager, client: socket.socket) -> None:
        self._manager, self._socket, self._idle_since_s = manager, client, time.monotonic()
        self._attaching: asyncio.Task[None] | None = None
        manager.open.add(self)
        if not self._dispatch():
            self._wait_for_request()

    def close(self) -> None:
        self._stop_waiting()
        self._manager.forget(self)
        self._socket.close()

    def _wait_for_request(self) -> None:
        self._manager.idle[self] = self._idle_since_s = time.monotonic()
        self._manager.loop.add_reader(self._socket.fileno(), self._dispatch)

    def _stop_waiting(self) -> None:
        if self._manager.idle.pop(self, None) is not None:
            self._manager.loop.remove_reader(self._socket.fileno())

    def _dispatch(self) -> bool:
        """Returns False if the client has yet to send anything."""
        try:
            first_bytes = self._socket.recv(_PEEK_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            first_bytes = b""
        self._stop_waiting()
        if not first_bytes:
            self.close()
        elif _URGENT.match(first_bytes):
            self._attach()
        else:
            self._manager.gate.queue_new_request(self._on_passing_gate)
        return True

    def _on_passing_gate(self) -> None:
        try:
            if not self._manager.is_accepting or _has_hung_up(self._socket.fileno()):
                self.close()
            elif not self._shed():
                self._attach()
        except OSError:
            self.close()

    def _shed(self) -> bool:
        """Returns whether the request has been refused. Otherwise its bytes are still in the socket."""
        if (refusal := self._manager.shedder.refuse(self._peek)) is None:
            return False
        self._socket.recv(refusal.request_bytes, socket.MSG_DONTWAIT)
        is_sent = self._socket.send(refusal.response, socket.MSG_DONTWAIT) == len(refusal.response)
        if is_sent and refusal.keeps_alive:
            self._wait_for_request()
        else:
            self.close()
        return True

    def _peek(self) -> bytes:
        return self._socket.recv(MAX_REQUEST_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)

    def _attach(self) -> None:
        def hand_over() -> HttpConnection:
            self._manager.forget(self)
            return self._manager.make_protocol(idle_since_s=self._idle_since_s)

        async def attach() -> None:
            await self._manager.loop.connect_accepted_socket(hand_over, self._socket)
            self._attaching = None

        self._socket.setblocking(False)
        with contextlib.suppress(OSError):  # asyncio does this only if the listener names its protocol
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._attaching = self._manager.loop.create_task(attach())


class HttpConnection(H11Protocol):
    """uvicorn's protocol, with its parsing and its tear-down behind the gate.

    It is the h11 protocol, because the httptools one has no limit on headers.
    """

    def __init__(self, manager: ConnectionManager, idle_since_s: float, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._manager, self._idle_since_s = manager, idle_since_s
        self._has_passed_gate = True  # as a `_NewConnection`
        self._unparsed = b""
        self._unread_bytes = self._unread_s = 0
        manager.open.add(self)

    def close(self) -> None:
        self._manager.idle.pop(self, None)
        self.transport.close()

    def data_received(self, data: bytes) -> None:
        if self._unparsed:
            self._unparsed += data
            if len(self._unparsed) > _MAX_UNPARSED_BYTES:
                self.flow.pause_reading()
        elif self._has_passed_gate or (self.conn.their_state is h11.IDLE and _URGENT.match(data)):
            self._has_passed_gate = False
            self._parse(data)
        else:
            self._unparsed = data
            self._manager.idle.pop(self, None)
            if self._is_between_requests:
                self._manager.gate.queue_new_request(self._on_passing_gate)
            else:
                self._manager.gate.queue_start(self._on_passing_gate)

    def handle_events(self) -> None:
        previous_request = self.cycle
        super().handle_events()
        if self.cycle is not previous_request:
            self._manager.idle.pop(self, None)
            if not self._manager.is_accepting:  # this connection was still being attached when the drain began
                self._refuse(ApiError.shutting_down())
            elif self._manager.is_full:
                self._refuse_unless_urgent()
        if self.conn.their_state in _REQUEST_IS_COMPLETE:
            # uvicorn stops reading when a client pipelines a request, and would then miss a disconnect behind it.
            self.flow.resume_reading()

    def send_400_response(self, msg: str) -> None:
        """The bytes are not valid HTTP, so the application never sees a request to refuse."""
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self._manager.on_invalid_request()
            self._send_protocol_error()
        if self._is_responding:
            self.cycle.disconnected = True
        self.close()

    def on_response_complete(self) -> None:
        self._idle_since_s = time.monotonic()
        super().on_response_complete()
        self._note_if_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._manager.forget(self)
        # On Python 3.11, a closed transport still refers to itself, and would stay until a full garbage collection.
        vars(self.transport).pop("_read_ready_cb", None)
        if self._is_responding:
            self.cycle.disconnected = True  # so that nothing more is written in the meantime
            self._manager.gate.queue_stop(partial(super().connection_lost, exc))
        else:
            super().connection_lost(exc)

    def check_reader(self) -> None:
        """Called every second. Drops the connection if its client has stopped reading."""
        if not (buffered_bytes := self.transport.get_write_buffer_size() if self.transport else 0):
            if self._unread_bytes:
                self._unread_bytes = 0
                self._note_if_idle()
            return
        client = self.transport.get_extra_info("socket")
        # The kernel's queue counts too. It can hold megabytes, and takes more from us only when much of it has gone.
        (queued_bytes,) = struct.unpack("i", fcntl.ioctl(client.fileno(), termios.TIOCOUTQ, bytes(4)))
        unread_bytes = buffered_bytes + queued_bytes
        self._unread_s = self._unread_s + _SWEEP_INTERVAL_S if unread_bytes == self._unread_bytes else 0
        self._unread_bytes = unread_bytes
        if self._unread_s >= self._manager.limits.unread_timeout_s:
            _log.warning("A client has read nothing for %d s, so its connection is closed.", self._unread_s)
            with contextlib.suppress(OSError):  # have the kernel discard its queue as well
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()

    @property
    def _is_between_requests(self) -> bool:
        return self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]

    @property
    def _is_responding(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _on_passing_gate(self) -> None:
        if self.transport.is_closing() or _has_hung_up(self.transport.get_extra_info("socket").fileno()):
            self._unparsed = b""
            self.transport.close()
            return
        self.flow.resume_reading()
        if not self._shed():
            data, self._unparsed = self._unparsed, b""
            self._parse(data)

    def _sheddable_bytes(self) -> bytes:
        """h11 never sees a request that is shed, so it must be between requests, and have written its last response."""
        return self._unparsed if self._is_between_requests and not self.transport.get_write_buffer_size() else b""

    def _shed(self) -> bool:
        """Returns whether the request has been refused. Otherwise its bytes are still unparsed."""
        if (refusal := self._manager.shedder.refuse(self._sheddable_bytes)) is None:
            return False
        self._unparsed = b""
        self._unset_keepalive_if_required()  # uvicorn's timer still counts from an earlier response
        self.transport.write(refusal.response)
        if not refusal.keeps_alive:
            self.close()
        self._idle_since_s = time.monotonic()
        self._note_if_idle()
        return True

    def _parse(self, data: bytes) -> None:
        if self.conn.their_state in _REQUEST_IS_COMPLETE:  # the client is pipelining
            self.cycle.keep_alive &= len(self.conn.trailing_data[0]) + len(data) <= _MAX_UNPARSED_BYTES
            if not self.cycle.keep_alive:
                return  # the connection closes after this response, which tells the client to resend the rest
        super().data_received(data)
        self._note_if_idle()

    def _note_if_idle(self) -> None:
        """Unfinished headers, and the rest of a body that has been refused, leave a connection idle."""
        if not (self._is_responding or self._unparsed or self.transport.is_closing()):
            self._unread_bytes = self.transport.get_write_buffer_size()
            if not self._unread_bytes:
                self._manager.idle[self] = self._idle_since_s

    def _refuse_unless_urgent(self) -> None:
        """A request that has yet to send its body could hold its connection for long, so it is never urgent."""
        if canonical_path(self.scope["path"]).startswith(PROBE_PATHS + ADMIN_PATHS) and not self.cycle.more_body:
            return
        limit = self._manager.limits.max_requests
        message = f"the gateway has its limit of {limit} connections in use; try again soon"
        self._refuse(ApiError(429, message, code=RefusalReason.TOO_MANY_CONNECTIONS))

    def _refuse(self, error: ApiError) -> None:
        cast(dict[str, Any], self.scope)[REFUSAL_KEY] = error
        self.cycle.keep_alive = False

    def _send_protocol_error(self) -> None:
        """In place of uvicorn's plain text, which names no cause."""
        unparsed = self.conn.trailing_data[0]
        if self.conn.our_state is h11.SEND_RESPONSE:
            path, error = self.scope["path"], ApiError(400, "the body's chunked encoding is not valid")
        elif len(unparsed) > MAX_HEADER_BYTES and (request_line := _REQUEST_LINE.match(unparsed)):
            message = f"the headers are over the limit of {MAX_HEADER_BYTES} bytes; look for large cookies"
            path, error = request_line[1].decode(), ApiError(431, message)
        else:
            path, error = "", ApiError(400, "the request is not valid HTTP/1.1; this port has no TLS and no HTTP/2")
        response = error.response(canonical_path(path))
        headers = [*response.raw_headers, (b"connection", b"close")]
        head = h11.Response(status_code=error.status, headers=headers, reason=HTTPStatus(error.status).phrase)
        self.transport.write(self.conn.send(head) + response.body)

    def _should_upgrade(self) -> bool:
        """Java's clients offer HTTP/2 with every request. uvicorn declines too, but logs two warnings each time."""
        return False


def _has_hung_up(descriptor: int) -> bool:
    """Unlike a read, this sees the end of the stream behind bytes that are still unread."""
    poll = select.poll()
    poll.register(descriptor, select.POLLRDHUP)
    return bool(poll.poll(0))
