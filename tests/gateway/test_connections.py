"""No crowd of connections, however they behave, keeps a probe or a small request from being answered."""

import asyncio
import contextlib
import gc
import http.client
import json
import logging
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import Counter

import pytest
from starlette.responses import Response

from steadylm.gateway.app import create_app
from steadylm.gateway.connections import ConnectionLimits
from steadylm.gateway.json_io import EventStream
from steadylm.gateway.log_limit import RateLimitFilter
from steadylm.gateway.process import GatewayServer
from steadylm.gateway.upstream import TritonUpstream
from tests.support.openai import call_gateway
from tests.support.server import Server, free_ports
from tests.support.waiting import wait_until

TEXT = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
CROWD = 400


def post(path, length, body=b""):
    return b"POST %b HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), length, body)


def get(path):
    return b"GET %b HTTP/1.1\r\nHost: test\r\n\r\n" % path.encode()


def read_response(connection):
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, response.read()


def is_closed(connection):
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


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


class ThreadedGateway:
    """The real HTTP server on a thread, with extra routes that record the order of events in `events`."""

    def __init__(self, triton_address, limits):
        self.events = []
        self.app = create_app(lambda: TritonUpstream(triton_address))
        self.app.add_route("/wait", self._wait, methods=["POST"])
        self.app.add_route("/endless", self._endless)
        self.app.add_route("/health/noted", self._note)
        listener = socket.create_server(("127.0.0.1", 0))
        self.gateway = f"127.0.0.1:{listener.getsockname()[1]}"
        self.server = GatewayServer(self.app, listener, limits, drain_timeout_s=1)
        self._thread = threading.Thread(target=self.server.run)

    def __enter__(self):
        self._thread.start()
        assert call_gateway(self, "/health").status == 200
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

    async def _wait(self, request):
        self.events.append("start")
        try:
            await asyncio.Future()
        finally:
            self.events.append("stop")

    async def _endless(self, request):
        async def events():
            while True:
                yield "x" * 2**16
                await asyncio.sleep(0)

        return EventStream(events())

    async def _note(self, request):
        for _ in range(5):  # a real probe's call to Triton also takes several turns
            await asyncio.sleep(0)
        self.events.append("probe")
        return Response()


@pytest.mark.parametrize("reused", [False, True], ids=["new", "kept-alive"])
def test_a_probe_overtakes_a_crowd_that_arrives_or_leaves(tiny_server, connect, reused):
    with ThreadedGateway(tiny_server.grpc, ConnectionLimits(1000)) as gateway:
        with gateway.paused() if not reused else contextlib.nullcontext():
            crowd = [connect(gateway, get("/version") if reused else post("/wait", 0)) for _ in range(CROWD)]
            probe = connect(gateway, get("/version") if reused else get("/health/noted"))
        if reused:
            assert {read_response(each)[0] for each in [*crowd, probe]} == {200}
            with gateway.paused():
                for each in crowd:
                    each.sendall(post("/wait", 0))
                probe.sendall(get("/health/noted"))
        wait_until(lambda: len(gateway.events) == CROWD + 1)
        assert gateway.events.index("probe") < CROWD / 4

        gateway.events.clear()
        with gateway.paused():
            for each in crowd:
                each.close()
            connect(gateway, get("/health/noted"))
        wait_until(lambda: len(gateway.events) == CROWD + 1)
        assert gateway.events.index("probe") < CROWD * 3 / 4


def test_a_request_whose_client_left_while_it_waited_never_starts(tiny_server, connect):
    with ThreadedGateway(tiny_server.grpc, ConnectionLimits(1000)) as gateway:
        reused = connect(gateway, get("/version"))
        read_response(reused)
        with gateway.paused():
            reused.sendall(post("/wait", 0))
            reused.close()
            for _ in range(50):
                connect(gateway, post("/wait", 0)).close()
        assert call_gateway(gateway, TEXT, SHORT).status == 200
        wait_until(lambda: not gateway.server.connections.open)
    assert not gateway.events


def test_connections_without_a_request_time_out_and_one_in_use_does_not(tiny_server, connect):
    with ThreadedGateway(tiny_server.grpc, ConnectionLimits(100, idle_timeout_s=1)) as gateway:
        in_use = connect(gateway, post("/wait", 0))
        silent, used = connect(gateway), connect(gateway, get("/version"))
        dribbling = [connect(gateway, b"GET /health HTTP/1.1\r\nName: "), connect(gateway, post(TEXT, 10**9))]

        def all_are_closed():
            for each in dribbling:
                with contextlib.suppress(OSError):
                    each.sendall(b"x")
            return all(map(is_closed, [silent, used, *dribbling]))

        wait_until(all_are_closed)
        assert not is_closed(in_use)


def test_a_full_gateway_says_so_and_still_answers_probes(tiny_server, connect):
    with ThreadedGateway(tiny_server.grpc, ConnectionLimits(16)) as gateway:
        wait_until(lambda: not gateway.server.connections.open)
        waiting = [connect(gateway, post("/wait", 0)) for _ in range(12)]
        wait_until(lambda: len(gateway.events) == 12)
        counted = "steadylm_requests_refused_total{too_many_connections}"
        before = tiny_server.metrics().get(counted, 0)
        extra = [connect(gateway, post(path, 100)) for path in (TEXT, "/requests/1/cancel") * 10]
        assert call_gateway(gateway, "/health").status == call_gateway(gateway, "/status").status == 200
        for status, body in map(read_response, extra):
            assert (status, json.loads(body)["error"]["code"]) == (429, "too_many_connections")
        wait_until(lambda: tiny_server.metrics().get(counted) == before + len(extra))
        waiting[0].close()
        wait_until(lambda: call_gateway(gateway, TEXT, SHORT).status == 200)


def test_a_client_that_stops_reading_is_dropped_and_a_slow_one_is_not(tiny_server, connect):
    with ThreadedGateway(tiny_server.grpc, ConnectionLimits(100, unread_timeout_s=2)) as gateway:
        slow, stalled = connect(gateway, get("/endless")), connect(gateway, get("/endless"))
        wait_until(lambda: slow.recv(2**15) and is_closed(stalled))
        assert not is_closed(slow)
        wait_until(lambda: len(gateway.server.server_state.tasks) == 1)
        slow.close()


def test_small_requests_pass_beside_stalled_uploads(tiny_server, connect):
    size = 8 * 2**20
    with ThreadedGateway(tiny_server.grpc, ConnectionLimits(100)) as gateway:
        for _ in range(32):
            connect(gateway, post(TEXT, size, bytes(size - 1)))
        wait_until(lambda: call_gateway(gateway, TEXT, b"{}".ljust(2**20 + 1)).status == 429)
        for padded_size in (0, 2**20):
            assert call_gateway(gateway, TEXT, json.dumps(SHORT).encode().ljust(padded_size)).status == 200


def test_idle_connections_beyond_the_file_limit_fill_neither_the_gateway_nor_its_log(tiny_server, connect, tmp_path):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "steadylm", "gateway", "--triton-url", tiny_server.grpc, "--port", str(port)]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=log,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
        ) as process,
    ):
        try:
            process.stdout.readline()
            gateway = Server(process, None, "", "", "", f"127.0.0.1:{port}")
            for data in (b"", b"POST /v1/comp", get("/version")):
                for _ in range(160):
                    connect(gateway, data)
                assert call_gateway(gateway, "/health").status == call_gateway(gateway, TEXT, SHORT).status == 200
            for _ in range(100):
                assert read_response(connect(gateway, b"not HTTP\r\n\r\n"))[0] == 400
        finally:
            process.send_signal(signal.SIGINT)
    lines = (tmp_path / "log").read_text().splitlines()
    assert "closes idle ones" in lines[0]
    assert len(lines) <= 20


def test_the_log_says_how_much_it_left_out_and_warnings_hide_no_error():
    now_s = 0
    limit = RateLimitFilter(clock=lambda: now_s)

    def record(level):
        return logging.LogRecord("asyncio", level, "", 0, "%d%%", (5,), None)

    assert Counter(limit.filter(record(logging.WARNING)) for _ in range(100)) == {True: 10, False: 90}
    assert limit.filter(error := record(logging.ERROR))
    assert error.getMessage() == "(90 earlier messages were left out.) 5%"
    now_s = 60
    assert limit.filter(record(logging.WARNING))


def test_a_closed_connection_is_freed_without_the_garbage_collector(tiny_server, connect):
    with ThreadedGateway(tiny_server.grpc, ConnectionLimits(100)) as gateway:
        opened = gateway.server.server_state.connections
        wait_until(lambda: not opened)
        gc.disable()
        try:
            finished, aborted = connect(gateway, get("/version")), connect(gateway, post("/wait", 0))
            read_response(finished)
            wait_until(lambda: gateway.events)
            references = [weakref.ref(part) for each in opened.copy() for part in (each, each.transport)]
            finished.close()
            aborted.close()
            assert len(references) == 4
            wait_until(lambda: not any(reference() for reference in references), timeout_s=10)
        finally:
            gc.enable()


def test_a_connection_that_waits_at_the_gate_starts_nothing_after_a_shutdown(tiny_server, connect):
    with ThreadedGateway(tiny_server.grpc, ConnectionLimits(1000)) as gateway:
        manager = gateway.server.connections
        with gateway.paused():
            crowd = [connect(gateway, post("/wait", 0)) for _ in range(CROWD)]
            manager.loop.call_soon_threadsafe(lambda: (manager._accept(), manager.stop_accepting()))
        wait_until(lambda: all(map(is_closed, crowd)))
        manager.stop_accepting = lambda: None
    assert not gateway.events
