"""The shortcut that refuses requests from their raw bytes gives the application's answers, and spares other users."""

import asyncio
import contextlib
import json
from collections import Counter

import openai
import pytest

from steadylm.config.api_keys import NO_KEYS, ApiKeys
from steadylm.config.settings import GatewaySettings
from steadylm.gateway import backend
from steadylm.gateway.app import create_app
from steadylm.gateway.generation_routes import GENERATION_ROUTES
from steadylm.gateway.upstream import TritonUpstream
from tests.support.connections import ThreadedGateway, post, read_response
from tests.support.openai import HELLO, call_gateway, openai_client
from tests.support.waiting import wait_until

TEXT = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
MAX_SEQUENCES = 8 + 128  # the tiny server's batch and queue


class HeldUpstream(TritonUpstream):
    """Requests with the prompt "hold" count as live, and never leave the gateway. So it stays full for their user."""

    def __init__(self, address):
        super().__init__(address)
        tokenize, self.seen = self._session._tokenize, Counter()

        async def hold_or_tokenize(rows, *others):
            return await (asyncio.Future() if rows[0].get("text_input") == "hold" else tokenize(rows, *others))

        self._session._tokenize = hold_or_tokenize

    async def generate(self, rows, origin, on_delta):
        self.seen["requests"] += 1
        await super().generate(rows, origin, on_delta)


@pytest.fixture
def flooded(tiny_server, monkeypatch, connect):
    """Yields a gateway that the anonymous user has filled, and a count of the requests that reach its application."""
    monkeypatch.setattr(backend, "_OVERLOAD_LASTS_S", 600)
    monkeypatch.setattr("steadylm.gateway.work_gate._GATHER_S", 0.2)
    with contextlib.ExitStack() as stack:

        def start(keys=NO_KEYS, authorization="", **settings):
            app = create_app(lambda: HeldUpstream(tiny_server.grpc), keys, GatewaySettings(**settings))
            gateway = stack.enter_context(ThreadedGateway(app))
            assert call_gateway(gateway, "/health").status == 200
            hold = post(TEXT, {"prompt": "hold"}, f"Authorization: {authorization}\r\n")
            held = [stack.enter_context(connect(gateway, hold)) for _ in range(MAX_SEQUENCES)]
            seen = app.state.models.first.upstream.seen
            wait_until(lambda: seen["requests"] == MAX_SEQUENCES)
            first_refusal = call_gateway(gateway, TEXT, SHORT, Authorization=authorization)
            assert (first_refusal.status, seen.pop("requests")) == (429, MAX_SEQUENCES + 1)
            return gateway, seen, first_refusal, held

        yield start


def test_the_shortcut_gives_the_applications_refusal_and_counts_it(flooded, tiny_server):
    counted = "steadylm_requests_refused_total{overloaded}"
    before = tiny_server.metrics()[counted]
    gateway, seen, from_application, _ = flooded()
    shed = call_gateway(gateway, TEXT, SHORT)
    assert (shed.status, shed.text) == (429, from_application.text)
    assert shed.headers.keys() == from_application.headers.keys()
    with openai_client(gateway) as client:
        for call in (
            lambda: client.chat.completions.create(model="", messages=HELLO),
            lambda: client.responses.create(model="", input="Hi"),
        ):
            with pytest.raises(openai.RateLimitError, match="max_queued_requests is 128"):
                call()
    assert not seen
    wait_until(lambda: tiny_server.metrics()[counted] >= before + 4)


def test_a_connection_stays_usable_between_refusals_unless_it_asks_to_close(flooded, connect):
    gateway, seen, _, _ = flooded()
    with connect(gateway) as connection:
        statuses = []
        for user in ("", "", "polite", "", "", "polite"):
            connection.sendall(post(TEXT, SHORT | {"user": user}))
            statuses.append(read_response(connection).status)
        assert (statuses, seen["requests"]) == ([429, 429, 200] * 2, 2)
        with connect(gateway) as unused:
            for each in (connection, unused):
                each.sendall(post(TEXT, SHORT, "Connection: close\r\n"))
                assert (read_response(each).status, each.recv(1)) == (429, b"")


def test_another_user_or_priority_passes_and_so_does_the_flooder_once_there_is_room(flooded):
    gateway, seen, _, held = flooded()
    for fields in ({"user": "polite"}, {"priority": 1}):
        assert call_gateway(gateway, TEXT, SHORT | fields).status == 200
    held[0].close()
    wait_until(lambda: call_gateway(gateway, TEXT, SHORT).status == 200)
    assert seen["requests"] == 3


def test_with_several_keys_the_key_decides_and_a_wrong_one_gets_401(flooded):
    gateway, seen, _, _ = flooded(ApiKeys({"k1": "ann", "k2": "bob"}), "Bearer k1")
    body = SHORT | {"user": "bob"}
    statuses = [call_gateway(gateway, TEXT, body, Authorization=f"Bearer {key}").status for key in ("k1", "k2", "k3")]
    assert (statuses, seen["requests"]) == ([429, 200, 401], 1)


def test_whatever_is_in_doubt_goes_to_the_application(flooded, connect):
    gateway, seen, _, _ = flooded()
    for bad in (b"{", b"[]", b'{"user": "\xff"}', b'{"x":' + b"[" * 5000, SHORT | {"priority": 7}, SHORT | {"user": 5}):
        with connect(gateway) as connection:
            connection.sendall(post(TEXT, bad))
            assert read_response(connection).status == 400, bad
    for unusual in (
        post(TEXT, SHORT, "Connection: Upgrade\r\nUpgrade: h2c\r\n"),
        post(TEXT, json.dumps(SHORT).encode().ljust(2**17)),
    ):
        with connect(gateway) as connection:
            connection.sendall(unusual)
            assert read_response(connection).status == 429
    assert seen.pop("requests") == 2

    with connect(gateway) as connection:
        connection.sendall(post(TEXT, SHORT) + post(TEXT, SHORT | {"user": "polite"}, "Connection: close\r\n"))
        answers = connection.makefile("rb").read()
    assert answers.startswith(b"HTTP/1.1 429")
    assert b"HTTP/1.1 200" in answers


def test_a_body_that_holds_a_request_is_not_taken_for_one(flooded, connect):
    gateway, _, _, _ = flooded()
    outer, inner = post(TEXT, b" " + post(TEXT, SHORT)), post(TEXT, SHORT)
    with connect(gateway) as connection:
        connection.sendall(outer.removesuffix(inner))
        assert call_gateway(gateway, TEXT, SHORT | {"user": "polite"}).status == 200  # the first part is parsed by now
        connection.sendall(inner)
        assert read_response(connection).status == 400


def test_the_shortcut_reads_anthropics_user_and_answers_in_anthropics_format(flooded):
    gateway, seen, from_application, _ = flooded()
    body = {"model": "any", "messages": HELLO, "max_tokens": 1}
    for path in ("/v1/messages", "/v1/messages?beta=true"):
        shed = call_gateway(gateway, path, body | {"metadata": {"user_id": None}})
        error = {"type": "rate_limit_error", "message": from_application.json()["error"]["message"]}
        assert (shed.status, shed.json()) == (429, {"type": "error", "error": error})
    assert not seen
    for polite in ({"metadata": {"user_id": "polite"}}, {"user": "polite"}):
        assert call_gateway(gateway, "/v1/messages", body | polite).status != 429
    assert call_gateway(gateway, "/v1/messages/count_tokens", {"model": "any", "messages": HELLO}).status != 429


def test_a_route_that_the_shortcut_does_not_know_cannot_generate(tiny_server, monkeypatch):
    monkeypatch.delitem(GENERATION_ROUTES, TEXT)
    with ThreadedGateway(create_app(lambda: TritonUpstream(tiny_server.grpc))) as gateway:
        assert call_gateway(gateway, TEXT, SHORT).status == 500


def test_a_web_page_can_read_its_refusal(flooded):
    gateway, _, _, _ = flooded(allowed_origins=("https://chat.test",))
    refusal = call_gateway(gateway, TEXT, SHORT, Origin="https://chat.test")
    assert (refusal.status, refusal.headers["Access-Control-Allow-Origin"]) == (429, "https://chat.test")
    assert refusal.headers["Access-Control-Expose-Headers"] == "Retry-After"
