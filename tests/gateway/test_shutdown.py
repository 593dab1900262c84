"""However far a request has come when the gateway stops, it ends with 503 or an error event, and no traceback."""

import asyncio
import json
import logging

import pytest

from steadylm.gateway.app import create_app
from steadylm.gateway.upstream import TritonUpstream
from tests.support.connections import ThreadedGateway, app_without_triton, get, post, read_response
from tests.support.waiting import wait_until

TEXT = "/v1/completions"


class StalledUpstream(TritonUpstream):
    """A generation gives its first delta, and then nothing."""

    num_stalled = 0

    async def generate(self, rows, origin, on_delta):
        deltas = []
        await super().generate([row | {"stream": True} for row in rows], origin, deltas.append)
        on_delta(deltas[0])
        self.num_stalled += 1
        await asyncio.Future()


@pytest.fixture
def tracebacks():
    """A function that lists the tracebacks in uvicorn's log, which does not reach `caplog`."""
    records, logger = [], logging.getLogger("uvicorn.error")

    def keep(record):
        records.append(record)
        return True

    logger.addFilter(keep)
    yield lambda: [record for record in records if record.exc_info]
    logger.removeFilter(keep)


def test_generations_that_outlast_the_drain_are_told_so(tiny_server, connect, tracebacks):
    app = create_app(lambda: StalledUpstream(tiny_server.grpc))
    body = {"prompt": "Hi", "max_tokens": 8, "ignore_eos": True}
    with ThreadedGateway(app, drain_timeout_s=0) as gateway:
        whole, streamed = (connect(gateway, post(TEXT, body | {"stream": stream})) for stream in (False, True))
        wait_until(lambda: app.state.models.first.upstream.num_stalled == 2)
    assert read_response(whole).status == 503
    *_, error, last = read_response(streamed).events()
    assert (json.loads(error)["error"]["type"], last) == ("server_error", "[DONE]")
    assert not tracebacks()


def test_a_body_that_arrives_after_the_drain_starts_no_generation(tiny_server, connect):
    app, body = create_app(lambda: TritonUpstream(tiny_server.grpc)), b'{"prompt": "Hi", "max_tokens": 1}'
    with ThreadedGateway(app) as gateway:
        uploading = connect(gateway, post(TEXT, length=len(body)))
        wait_until(lambda: gateway.server.server_state.tasks)
        gateway.server.connections.loop.call_soon_threadsafe(app.state.models.stop)
        wait_until(lambda: app.state.models.has_stopped)
        uploading.sendall(body)
        assert read_response(uploading).status == 503


@pytest.mark.parametrize("is_forced", [False, True], ids=["drained", "second-ctrl-c"])
def test_a_request_that_is_cancelled_gets_503(connect, tracebacks, is_forced):
    with ThreadedGateway(app_without_triton(), drain_timeout_s=0) as gateway:
        uploading = connect(gateway, post("/v1/messages", b"{", length=2))
        wait_until(lambda: gateway.server.server_state.tasks)
        gateway.server.force_exit = is_forced
    answer = read_response(uploading)
    assert (answer.status, answer.json()["error"]["type"]) == (503, "overloaded_error")
    assert not tracebacks()


def test_a_connection_that_is_attached_as_the_drain_begins_starts_nothing(connect):
    with ThreadedGateway(app_without_triton()) as gateway:
        manager = gateway.server.connections
        with gateway.paused():
            late = connect(gateway, get("/version"))
            manager.loop.call_soon_threadsafe(lambda: (manager._accept(), manager.stop_accepting()))
        answer = read_response(late)
        manager.stop_accepting = lambda: None
    assert (answer.status, answer.headers["Connection"]) == (503, "close")
