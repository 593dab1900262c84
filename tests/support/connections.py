"""The gateway's real HTTP server on a thread, and raw connections to it."""

import contextlib
import http.client
import json
import socket
import threading

import pytest

from steadylm.config.api_keys import NO_KEYS
from steadylm.config.settings import GatewaySettings
from steadylm.gateway.app import create_app
from steadylm.gateway.connections import ConnectionLimits
from steadylm.gateway.process import GatewayServer
from steadylm.gateway.upstream import TritonUpstream
from tests.support.openai import HttpResponse
from tests.support.server import free_ports
from tests.support.waiting import wait_until

_LIMITS = ConnectionLimits(1000)


def app_without_triton(keys=NO_KEYS, **settings):
    """For what the gateway answers by itself. A request that needs the model gets 503."""
    return create_app(lambda: TritonUpstream(f"127.0.0.1:{free_ports(1)[0]}"), keys, GatewaySettings(**settings))


class ThreadedGateway:
    """Serves `app` within a `with` block. The clients in `tests.support.openai` take it in place of a `Server`."""

    def __init__(self, app, limits=_LIMITS, drain_timeout_s=1, **server_options):
        listener = socket.create_server(("127.0.0.1", 0))
        self.app, self.gateway = app, f"127.0.0.1:{listener.getsockname()[1]}"
        self.openai_url = f"http://{self.gateway}/v1"
        self.server = GatewayServer(app, listener, limits, drain_timeout_s, **server_options)
        self._thread = threading.Thread(target=self.server.run)

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: hasattr(self.server, "connections"))
        return self

    def __exit__(self, *error):
        self.server.should_exit = True
        self._thread.join()

    @contextlib.contextmanager
    def paused(self):
        """Whatever the clients do meanwhile, the event loop sees in one turn."""
        barrier = threading.Barrier(2)
        self.server.connections.loop.call_soon_threadsafe(lambda: (barrier.wait(), barrier.wait()))
        barrier.wait()
        try:
            yield
        finally:
            barrier.wait()


@pytest.fixture
def connect():
    """Opens a connection and sends some bytes. All are closed when the test ends."""
    with contextlib.ExitStack() as connections:

        def connect(gateway, data=b""):
            host, _, port = gateway.gateway.partition(":")
            connection = connections.enter_context(socket.create_connection((host, int(port)), timeout=30))
            connection.sendall(data)
            return connection

        yield connect


def post(path, body=b"", headers="", length=None):
    """The bytes of a request. `headers` are whole lines. A `length` promises more of the body than is given."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    length = len(data) if length is None else length
    return f"POST {path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {length}\r\n\r\n".encode() + data


def get(path, headers=""):
    return f"GET {path} HTTP/1.1\r\nHost: test\r\n{headers}\r\n".encode()


def read_response(connection, method=None):
    with contextlib.closing(http.client.HTTPResponse(connection, method=method)) as response:
        response.begin()
        return HttpResponse(response.status, response.headers, response.read().decode())
