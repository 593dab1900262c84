"""A closed socket stops the work."""

import socket
import threading

import pytest
import uvicorn

from perf.server import Server
from steadylm.gateway.app import create_app
from tests.support.openai import HELLO, sent
from tests.support.waiting import is_idle, wait_until

CANCELLED = "steadylm_requests_ended_total{cancelled}"


@pytest.fixture(scope="module")
def behind_middleware(shared_server):
    """Starlette's BaseHTTPMiddleware hides a hang-up from handlers that poll for one."""
    app = create_app(shared_server.grpc)

    @app.middleware("http")
    async def pass_through(request, call_next):
        return await call_next(request)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        thread = threading.Thread(target=gateway.run, args=([listener],))
        thread.start()
        yield Server(None, None, "", "", "", f"127.0.0.1:{listener.getsockname()[1]}")
        gateway.should_exit = True
        thread.join()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("gateway", ["shared_server", "behind_middleware"])
def test_a_request_that_would_run_for_minutes_ends(server, request, gateway, stream):
    before = server.metrics()[CANCELLED]
    body = {"messages": HELLO, "ignore_eos": True, "n": 2, "stream": stream}
    with sent(request.getfixturevalue(gateway), "/v1/chat/completions", body):
        wait_until(lambda: server.metrics()["nv_trt_llm_inflight_batcher_metrics{generation_requests}"])
    wait_until(lambda: is_idle(server))
    assert server.metrics()[CANCELLED] == before + 1
