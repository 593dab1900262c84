"""The gateway's process.

The launcher runs `python -m steadylm.gateway.process SOCKET_FD HEARTBEAT_FD KEYS_FD GRPC_ADDRESS METRICS_ADDRESS`.
"""

import contextlib
import resource
import socket
import sys
from collections.abc import Callable
from functools import partial

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from steadylm.config.api_keys import ApiKeys
from steadylm.gateway.app import create_app
from steadylm.gateway.upstream import TritonUpstream, Upstream

_KEEP_ALIVE_S = 75  # longer than clients and load balancers keep a connection, so that they are the ones to close it
_BACKLOG = 4096
_MAX_PIPELINED_BYTES = 2**16


class _DisconnectAwareProtocol(H11Protocol):
    """uvicorn stops reading when a client pipelines a request, and would then miss a disconnect behind it."""

    def data_received(self, data: bytes) -> None:
        if self.conn.their_state in (h11.DONE, h11.MUST_CLOSE):
            self.cycle.keep_alive &= len(self.conn.trailing_data[0]) + len(data) <= _MAX_PIPELINED_BYTES
            if not self.cycle.keep_alive:
                return  # the connection closes after this response, which tells the client to resend the rest
        super().data_received(data)

    def handle_events(self) -> None:
        super().handle_events()
        if self.conn.their_state is h11.DONE:
            self.flow.resume_reading()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, heartbeat: socket.socket | None) -> None:
        super().__init__(config)
        self._heartbeat = heartbeat

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second. The heartbeat shows the launcher that the event loop turns."""
        if self._heartbeat:
            with contextlib.suppress(OSError):  # the launcher is not reading
                self._heartbeat.send(b".", socket.MSG_DONTWAIT)
        return await super().on_tick(counter)


def run_gateway(
    listener: socket.socket,
    connect: Callable[[], Upstream],
    keys: ApiKeys,
    drain_timeout_s: int,
    heartbeat: socket.socket | None = None,
) -> None:
    """Returns after a signal, once the requests in progress have ended or the timeout has passed."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # the soft limit is often 1,024 connections
    config = uvicorn.Config(
        create_app(connect, keys),
        http=_DisconnectAwareProtocol,  # h11, because httptools has no limit on headers
        loop="asyncio",  # uvicorn would pick uvloop whenever Ray has installed it
        ws="none",
        log_level="warning",
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=drain_timeout_s,
    )
    with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has stopped
        _Server(config, heartbeat).run([listener])


def _main(listener_fd: str, heartbeat_fd: str, keys_fd: str, *triton_addresses: str) -> None:
    with open(int(keys_fd)) as keys_file:
        keys = ApiKeys.from_json(keys_file.read())
    listener, heartbeat = socket.socket(fileno=int(listener_fd)), socket.socket(fileno=int(heartbeat_fd))
    # The launcher has drained the requests by the time that it signals us.
    run_gateway(listener, partial(TritonUpstream, *triton_addresses), keys, drain_timeout_s=2, heartbeat=heartbeat)


if __name__ == "__main__":
    _main(*sys.argv[1:])
