"""The gateway's process: `python -m steadylm.gateway.process SOCKET_FD GRPC_ADDRESS METRICS_ADDRESS`."""

import contextlib
import os
import resource
import socket
import sys
from collections.abc import Callable
from functools import partial

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from steadylm.gateway.app import create_app
from steadylm.gateway.triton_client import TritonClient, Upstream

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


def run_gateway(
    listener: socket.socket, connect: Callable[[], Upstream], api_key: str | None, drain_timeout_s: int
) -> None:
    """Returns after a signal, once the requests in progress have ended or the timeout has passed."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # the soft limit is often 1,024 connections
    config = uvicorn.Config(
        create_app(connect, api_key),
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
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    # The launcher has drained the requests by the time that it signals us.
    triton = partial(TritonClient, *sys.argv[2:])
    run_gateway(socket.socket(fileno=int(sys.argv[1])), triton, os.environ.get("STEADYLM_API_KEY"), 2)
