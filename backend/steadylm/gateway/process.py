"""The gateway's process.

The launcher runs this command:

    python -m steadylm.gateway.process SOCKET_FD HEARTBEAT_FD KEYS_FD GRPC_ADDRESS [METRICS_ADDRESS [SETTINGS_JSON]]
"""

import asyncio
import contextlib
import logging
import resource
import socket
import sys
from collections.abc import Callable
from functools import partial

import uvicorn
from fastapi import FastAPI

from steadylm.config.api_keys import ApiKeys
from steadylm.config.settings import GATEWAY_DEFAULTS, GatewaySettings
from steadylm.gateway.app import create_app
from steadylm.gateway.connections import MAX_HEADER_BYTES, ConnectionLimits, ConnectionManager, HttpConnection
from steadylm.gateway.event_loop import GatewayEventLoop
from steadylm.gateway.garbage_collection import GarbageCollector
from steadylm.gateway.load_shedding import LoadShedder
from steadylm.gateway.log_limit import RateLimitFilter
from steadylm.gateway.model_registry import ModelRegistry
from steadylm.gateway.upstream import TritonUpstream, Upstream
from steadylm.protocol.errors import RefusalReason

_SEND_ERRORS_S = 1
"""After the drain, the requests that are left have this long to send their errors."""


class GatewayServer(uvicorn.Server):
    """uvicorn, with our own handling of connections.

    On a signal, it stops accepting and drains: the requests in progress have `drain_timeout_s` to finish. Then
    `ModelRegistry.stop` ends each generation with an error, and `_SEND_ERRORS_S` later uvicorn cancels what is left.
    """

    def __init__(
        self,
        app: FastAPI,
        listener: socket.socket,
        limits: ConnectionLimits,
        drain_timeout_s: int,
        heartbeat: socket.socket | None = None,
        garbage_collector: GarbageCollector | None = None,
    ) -> None:
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=limits.idle_timeout_s,
            timeout_graceful_shutdown=drain_timeout_s + _SEND_ERRORS_S,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        )
        super().__init__(config)
        self._app, self._listener, self._limits, self._heartbeat = app, listener, limits, heartbeat
        self._garbage_collector, self._drain_timeout_s = garbage_collector, drain_timeout_s

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        with asyncio.Runner(loop_factory=GatewayEventLoop) as runner:
            runner.run(self.serve(sockets))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        make_protocol = partial(
            HttpConnection, config=self.config, server_state=self.server_state, app_state=self.lifespan.state
        )
        models: ModelRegistry = self._app.state.models

        def count_invalid_request() -> None:
            models.first.count_refusal(RefusalReason.INVALID_INPUT)

        shedder = LoadShedder(models, self._app.state.authenticator)
        self.connections = ConnectionManager(
            self._listener, self._limits, shedder, make_protocol, count_invalid_request
        )

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second. The heartbeat shows the launcher that the event loop turns."""
        if self._heartbeat:
            with contextlib.suppress(OSError):  # the launcher is not reading
                self._heartbeat.send(b".", socket.MSG_DONTWAIT)
            await self._abort_failed_models(self._heartbeat)
        if self._garbage_collector:
            self._garbage_collector.tick(counter, len(self.connections.open))
        return await super().on_tick(counter)

    async def _abort_failed_models(self, launcher: socket.socket) -> None:
        """The launcher writes a line with the host of each model that has lost a process."""
        with contextlib.suppress(BlockingIOError):
            for host in launcher.recv(2**16, socket.MSG_DONTWAIT).decode().splitlines():
                await self._app.state.models.abort_requests(host)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.connections.stop_accepting()
        models: ModelRegistry = self._app.state.models
        end_of_drain = asyncio.get_running_loop().call_later(self._drain_timeout_s, models.stop)
        await super().shutdown()
        end_of_drain.cancel()
        models.stop()  # after a second Ctrl-C, uvicorn returns while requests are in progress


def run_gateway(
    listener: socket.socket,
    connect: Callable[[], Upstream],
    keys: ApiKeys,
    drain_timeout_s: int,
    heartbeat: socket.socket | None = None,
    settings: GatewaySettings = GATEWAY_DEFAULTS,
) -> None:
    """Returns after a signal, once the requests in progress have ended or the timeout has passed."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # the soft limit is often 1,024 connections
    app = create_app(connect, keys, settings)
    limits = ConnectionLimits.for_this_process(settings.keep_alive_timeout_s)
    server = GatewayServer(app, listener, limits, drain_timeout_s, heartbeat, GarbageCollector())
    for name in ("uvicorn.error", "asyncio"):
        logging.getLogger(name).addFilter(RateLimitFilter())
    with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has stopped
        server.run()


def _main(
    listener_fd: str,
    heartbeat_fd: str,
    keys_fd: str,
    grpc_address: str,
    metrics_address: str = "",
    settings_json: str = "{}",
) -> None:
    with open(int(keys_fd)) as keys_file:
        keys = ApiKeys.from_json(keys_file.read())
    listener, heartbeat = socket.socket(fileno=int(listener_fd)), socket.socket(fileno=int(heartbeat_fd))
    connect, settings = partial(TritonUpstream, grpc_address, metrics_address), GatewaySettings.from_json(settings_json)
    # The launcher has drained the requests by the time that it signals us.
    run_gateway(listener, connect, keys, drain_timeout_s=2, heartbeat=heartbeat, settings=settings)


if __name__ == "__main__":
    _main(*sys.argv[1:])
