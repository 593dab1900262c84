"""A closed socket stops the work."""

import pytest

from steadylm.gateway.app import create_app
from steadylm.gateway.upstream import TritonUpstream
from tests.support.openai import HELLO, send_without_reading, serving_app
from tests.support.waiting import is_idle, wait_until

CANCELLED = "steadylm_requests_ended_total{cancelled}"


@pytest.fixture(scope="module")
def behind_middleware(shared_server):
    """Starlette's BaseHTTPMiddleware hides a hang-up from handlers that poll for one."""
    app = create_app(lambda: TritonUpstream(shared_server.grpc))

    @app.middleware("http")
    async def pass_through(request, call_next):
        return await call_next(request)

    with serving_app(app) as gateway:
        yield gateway


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("gateway", ["shared_server", "behind_middleware"])
def test_a_request_that_would_run_for_minutes_ends(server, request, gateway, stream):
    before = server.metrics()[CANCELLED]
    body = {"messages": HELLO, "ignore_eos": True, "n": 2, "stream": stream}
    with send_without_reading(request.getfixturevalue(gateway), "/v1/chat/completions", body):
        wait_until(lambda: server.metrics()["nv_trt_llm_inflight_batcher_metrics{generation_requests}"])
    wait_until(lambda: is_idle(server))
    assert server.metrics()[CANCELLED] == before + 1


@pytest.mark.parametrize("early", [b"\r\n", b"GET /version HTTP/1.1\r\nHost: test\r\n\r\n", b"x" * 2**20], ids=len)
def test_bytes_after_the_body_do_not_hide_a_hang_up(server, early):
    with send_without_reading(server, "/v1/chat/completions", {"messages": HELLO, "ignore_eos": True}) as connection:
        wait_until(lambda: server.metrics()["steadylm_requests_live"])
        connection.sendall(early)
    wait_until(lambda: is_idle(server))


def test_a_request_sent_ahead_is_still_answered(server):
    with send_without_reading(server, "/v1/chat/completions", {"messages": HELLO, "max_tokens": 3}) as connection:
        connection.sendall(b"GET /version HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n")
        assert connection.makefile("rb").read().count(b"200 OK") == 2
