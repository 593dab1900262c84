"""No crowd of connections, however they behave, keeps a probe or a small request from being answered."""

import asyncio
import contextlib
import gc
import json
import logging
import resource
import select
import signal
import subprocess
import sys
import weakref
from collections import Counter

import pytest
from starlette.responses import Response

from steadylm.gateway.app import create_app
from steadylm.gateway.connections import ConnectionLimits
from steadylm.gateway.json_io import EventStream
from steadylm.gateway.log_limit import RateLimitFilter
from steadylm.gateway.middleware import RequestGuard
from steadylm.gateway.upstream import TritonUpstream
from tests.support.connections import ThreadedGateway, get, post, read_response
from tests.support.openai import call_gateway
from tests.support.server import Server, free_ports
from tests.support.waiting import wait_until

TEXT = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
CROWD = 400


def is_closed(connection):
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


class RecordingGateway(ThreadedGateway):
    """It has extra routes, which record the order of events in `events`."""

    def __init__(self, triton_address, limits):
        super().__init__(create_app(lambda: TritonUpstream(triton_address)), limits)
        self.events = []
        self.app.add_route("/wait", self._wait, methods=["POST"])
        self.app.add_route("/endless", self._endless)
        self.app.add_route("/health/noted", self._note)

    def __enter__(self):
        super().__enter__()
        assert call_gateway(self, "/health").status == 200
        return self

    def held_body_bytes(self):
        middleware = self.app.middleware_stack
        while not isinstance(middleware, RequestGuard):
            middleware = middleware.app
        return middleware._held_bytes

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
    with RecordingGateway(tiny_server.grpc, ConnectionLimits(1000)) as gateway:
        with gateway.paused() if not reused else contextlib.nullcontext():
            crowd = [connect(gateway, get("/version") if reused else post("/wait")) for _ in range(CROWD)]
            probe = connect(gateway, get("/version") if reused else get("/health/noted"))
        if reused:
            assert {read_response(each).status for each in [*crowd, probe]} == {200}
            with gateway.paused():
                for each in crowd:
                    each.sendall(post("/wait"))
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
    with RecordingGateway(tiny_server.grpc, ConnectionLimits(1000)) as gateway:
        reused = connect(gateway, get("/version"))
        read_response(reused)
        with gateway.paused():
            reused.sendall(post("/wait"))
            reused.close()
            for _ in range(50):
                connect(gateway, post("/wait")).close()
        assert call_gateway(gateway, TEXT, SHORT).status == 200
        wait_until(lambda: not gateway.server.connections.open)
    assert not gateway.events


def test_connections_without_a_request_time_out_and_one_in_use_does_not(tiny_server, connect):
    with RecordingGateway(tiny_server.grpc, ConnectionLimits(100, idle_timeout_s=1)) as gateway:
        in_use = connect(gateway, post("/wait"))
        silent, used = connect(gateway), connect(gateway, get("/version"))
        dribbling = [connect(gateway, b"GET /health HTTP/1.1\r\nName: "), connect(gateway, post(TEXT, length=10**9))]

        def all_are_closed():
            for each in dribbling:
                with contextlib.suppress(OSError):
                    each.sendall(b"x")
            return all(map(is_closed, [silent, used, *dribbling]))

        wait_until(all_are_closed)
        assert not is_closed(in_use)


def test_a_full_gateway_says_so_and_still_answers_probes(tiny_server, connect):
    with RecordingGateway(tiny_server.grpc, ConnectionLimits(16)) as gateway:
        wait_until(lambda: not gateway.server.connections.open)
        waiting = [connect(gateway, post("/wait")) for _ in range(12)]
        wait_until(lambda: len(gateway.events) == 12)
        counted = "steadylm_requests_refused_total{too_many_connections}"
        before = tiny_server.metrics().get(counted, 0)
        extra = [connect(gateway, post(path, length=100)) for path in (TEXT, "/requests/1/cancel") * 10]
        assert call_gateway(gateway, "/health").status == call_gateway(gateway, "/status").status == 200
        assert read_response(connect(gateway, get("http://proxied/health"))).status == 200
        for status, _, body in map(read_response, extra):
            assert (status, json.loads(body)["error"]["code"]) == (429, "too_many_connections")
        wait_until(lambda: tiny_server.metrics().get(counted) == before + len(extra))
        waiting[0].close()
        wait_until(lambda: call_gateway(gateway, TEXT, SHORT).status == 200)


def test_a_client_that_stops_reading_is_dropped_and_a_slow_one_is_not(tiny_server, connect):
    with RecordingGateway(tiny_server.grpc, ConnectionLimits(100, unread_timeout_s=2)) as gateway:
        slow, stalled = connect(gateway, get("/endless")), connect(gateway, get("/endless"))
        wait_until(lambda: slow.recv(2**15) and is_closed(stalled))
        assert not is_closed(slow)
        wait_until(lambda: len(gateway.server.server_state.tasks) == 1)
        slow.close()


def test_small_requests_pass_beside_stalled_uploads(tiny_server, connect):
    size = 8 * 2**20
    with RecordingGateway(tiny_server.grpc, ConnectionLimits(100)) as gateway:
        for _ in range(32):
            connect(gateway, post(TEXT, bytes(size - 1), length=size))
        # If the next request came sooner, it could take the room of an upload's last bytes, and have that one refused.
        wait_until(lambda: gateway.held_body_bytes() == 32 * (size - 1))
        assert call_gateway(gateway, TEXT, b"{}".ljust(2**20 + 1)).status == 429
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
                assert read_response(connect(gateway, b"not HTTP\r\n\r\n")).status == 400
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
    with RecordingGateway(tiny_server.grpc, ConnectionLimits(100)) as gateway:
        opened = gateway.server.server_state.connections
        wait_until(lambda: not opened)
        gc.disable()
        try:
            finished, aborted = connect(gateway, get("/version")), connect(gateway, post("/wait"))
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
    with RecordingGateway(tiny_server.grpc, ConnectionLimits(1000)) as gateway:
        manager = gateway.server.connections
        with gateway.paused():
            crowd = [connect(gateway, post("/wait")) for _ in range(CROWD)]
            manager.loop.call_soon_threadsafe(lambda: (manager._accept(), manager.stop_accepting()))
        wait_until(lambda: all(map(is_closed, crowd)))
        manager.stop_accepting = lambda: None
    assert not gateway.events
