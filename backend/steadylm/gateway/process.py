"""The gateway process: `python -m steadylm.gateway.process FD GRPC METRICS`: a listening socket, and Triton's ports."""

import contextlib
import os
import resource
import socket
import sys

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from steadylm.gateway.app import create_app

_KEEP_ALIVE_S = 75  # longer than clients and load balancers keep a connection, so that they close it and not we
_BACKLOG = 4096
_MAX_EARLY_BYTES = 2**16


class _Attentive(H11Protocol):
    """uvicorn stops reading when bytes come ahead of an answer, and so would not see a hang-up behind them."""

    def data_received(self, data: bytes) -> None:
        if self.conn.their_state in (h11.DONE, h11.MUST_CLOSE):
            self.cycle.keep_alive &= len(self.conn.trailing_data[0]) + len(data) <= _MAX_EARLY_BYTES
            if not self.cycle.keep_alive:
                return  # the connection ends with this answer, which tells a client to send the rest again
        super().data_received(data)

    def handle_events(self) -> None:
        super().handle_events()
        if self.conn.their_state is h11.DONE:
            self.flow.resume_reading()


def run_gateway(
    listener: socket.socket, triton_address: str, metrics_address: str | None, api_key: str | None, drain_timeout_s: int
) -> None:
    """Returns after a signal, once the requests in progress have ended or the timeout has passed."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # often 1,024, and a connection is a file
    config = uvicorn.Config(
        create_app(triton_address, api_key, metrics_address),
        http=_Attentive,  # the faster parser has no limit on headers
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
    run_gateway(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], sys.argv[3], os.environ.get("STEADYLM_API_KEY"), 2)
