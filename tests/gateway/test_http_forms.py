"""Browsers, proxies and HTTP libraries write one request in many ways."""

import asyncio
import codecs
import gzip
import json
import random
import zlib

import pytest
from starlette.responses import Response

from steadylm.config.api_keys import ApiKeys
from steadylm.config.settings import GatewaySettings
from steadylm.gateway import middleware
from steadylm.gateway.app import create_app
from steadylm.gateway.connections import MAX_HEADER_BYTES
from steadylm.gateway.middleware import RequestContext
from steadylm.gateway.upstream import TritonUpstream
from tests.support.connections import ThreadedGateway, app_without_triton, get, post, read_response
from tests.support.openai import call_gateway
from tests.support.waiting import wait_until

TEXT = "/v1/completions"
BODY = json.dumps({"prompt": "Hi", "max_tokens": 3, "temperature": 0}).encode()
STREAMED = json.dumps({"prompt": "Hi", "max_tokens": 3, "temperature": 0, "stream": True}).encode()
KEYS = ApiKeys({"k1": "ann"}, admin_key="k0")
KEY = "Authorization: Bearer k1\r\n"
PAGE = "https://chat.test"
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"


def chunked(*chunks, headers=""):
    head = f"POST {TEXT} HTTP/1.1\r\nHost: test\r\n{headers}Transfer-Encoding: chunked\r\n\r\n".encode()
    return head + b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in (*chunks, b""))


def encoded(body, encoding):
    return post(TEXT, body, f"Content-Encoding: {encoding}\r\n")


def compressed(size):
    """A body of `size` bytes, in about a sixteenth of that."""
    return gzip.compress(random.Random(0).randbytes(size // 16).ljust(size), compresslevel=1)


def preflight(origin):
    asked = "Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization,x-stainless-os\r\n"
    return get(TEXT, f"Origin: {origin}\r\n{asked}").replace(b"GET", b"OPTIONS")


def message_of(answer):
    return answer.json()["error"]["message"]


FORMS = {
    "chunked": chunked(BODY[:5], BODY[5:]),
    "gzip": encoded(gzip.compress(BODY), "gzip"),
    "chunked-gzip": chunked(gzip.compress(BODY), headers="Content-Encoding: GZIP\r\n"),
    "deflate": encoded(zlib.compress(BODY), "deflate"),
    "charset-as-encoding": encoded(b" " + BODY, "UTF-8"),
    "decompressed-by-a-proxy": encoded(BODY, "zstd"),
    "mislabeled-with-a-byte-order-mark": encoded(codecs.BOM_UTF8 + BODY, "gzip"),
    "mislabeled-with-a-newline": encoded(b"\n" + BODY, "none"),
    "h2c": post(TEXT, BODY, H2C),
    "absolute-form": post(f"http://test:9000{TEXT}", BODY),
    "trailing-slash": post(f"{TEXT}/", BODY),
    "doubled-slashes": post("//v1//completions", BODY),
    "query": post(f"{TEXT}?api-version=1&next=http://a//b/", BODY),
    "cookies": post(TEXT, BODY, f"Cookie: a={'x' * 60_000}\r\n"),
}


@pytest.mark.parametrize("request_bytes", FORMS.values(), ids=FORMS)
def test_each_form_gets_the_plain_requests_answer_twice_on_one_connection(tiny_server, connect, request_bytes):
    expected = call_gateway(tiny_server, TEXT, BODY).json()["choices"]
    connection, log = connect(tiny_server), tiny_server.log()
    for _ in range(2):
        connection.sendall(request_bytes)
        assert read_response(connection).json()["choices"] == expected
    assert "WARNING" not in tiny_server.log().removeprefix(log)


def test_a_stream_reaches_an_http_1_0_proxy_and_asks_it_not_to_buffer(tiny_server, connect):
    answer = read_response(connect(tiny_server, post(TEXT, STREAMED).replace(b"1.1\r\nHost: test", b"1.0")))
    assert (answer.status, answer.headers["Transfer-Encoding"], answer.events()[-1]) == (200, None, "[DONE]")
    assert (answer.headers["X-Accel-Buffering"], answer.headers["Cache-Control"]) == ("no", "no-cache, no-transform")


def test_a_page_may_read_streams_and_errors(tiny_server):
    app = create_app(lambda: TritonUpstream(tiny_server.grpc), KEYS, GatewaySettings(allowed_origins=(PAGE,)))
    with ThreadedGateway(app) as gateway:
        for path, body, key, status in (
            (TEXT, STREAMED, "k1", 200),
            (TEXT, BODY, "wrong", 401),
            (TEXT, b"{", "k1", 400),
            ("/nothing", None, "k1", 404),
        ):
            answer = call_gateway(gateway, path, body, Origin=PAGE, Authorization=f"Bearer {key}")
            assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, PAGE)
        other = call_gateway(gateway, "/version", Origin="https://other.test")
        assert "Access-Control-Allow-Origin" not in other.headers


def test_a_preflight_needs_no_key_but_an_allowed_origin(connect):
    with ThreadedGateway(app_without_triton(KEYS, allowed_origins=(PAGE,))) as gateway:
        allowed, other = (read_response(connect(gateway, preflight(each))) for each in (PAGE, "https://other.test"))
    assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert "authorization" in allowed.headers["Access-Control-Allow-Headers"]
    assert (other.status, other.headers["Access-Control-Allow-Origin"]) == (400, None)


@pytest.fixture(scope="module")
def gateway():
    """It has keys and no Triton. `/size` answers with the size of the body that a route gets."""

    async def size(request):
        return Response(str(len(RequestContext.of(request).body)))

    async def wait(request):
        await asyncio.Future()

    app = app_without_triton(KEYS)
    app.add_route("/size", size, methods=["POST"])
    app.add_route("/wait", wait, methods=["POST"])
    with ThreadedGateway(app) as gateway:
        yield gateway


def test_by_default_a_preflight_is_told_which_setting_to_change(gateway, connect):
    answer = read_response(connect(gateway, preflight(PAGE)))
    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert "--allowed-origins" in message_of(answer)


def test_a_client_that_expects_100_continue_gets_it_or_a_refusal_that_ends_the_connection(gateway, connect):
    expect = "Expect: 100-continue\r\n"
    connection = connect(gateway, post("/size", headers=KEY + expect, length=2))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(b"{}")
    assert read_response(connection).text == "2"
    for key, length, status in (("", 2, 401), (KEY, 10**9, 413)):
        answer = connect(gateway, post("/size", headers=key + expect, length=length)).makefile("rb").read()
        assert answer.startswith(b"HTTP/1.1 %d" % status)


def test_a_compressed_body_has_the_limits_of_a_plain_one(gateway, connect, monkeypatch):
    def send(size):
        request = post("/size", compressed(size), f"{KEY}Content-Encoding: gzip\r\n")
        return read_response(connect(gateway, request))

    assert send(8 * 2**20).text == str(8 * 2**20)
    too_large = send(8 * 2**20 + 1)
    assert (too_large.status, message_of(too_large)) == (413, f"the body is over the limit of {8 * 2**20} bytes")
    tiny = post("/size", gzip.compress(bytes(2**17)), f"{KEY}Content-Encoding: gzip\r\n")
    assert read_response(connect(gateway, tiny)).text == str(2**17)
    monkeypatch.setattr(middleware, "_MAX_HELD_BYTES", 0)  # leaves room for one body of the largest size
    with connect(gateway, post("/wait", compressed(7 * 2**20), f"{KEY}Content-Encoding: gzip\r\n")):
        wait_until(lambda: send(2 * 2**20).status == 429)
    wait_until(lambda: send(2 * 2**20).status == 200)


@pytest.mark.parametrize(
    ("body", "encoding", "status", "cause"),
    [
        (b"\x28\xb5\x2f\xfd", "zstd", 415, "'zstd', and only gzip and deflate"),
        (gzip.compress(BODY), "gzip, gzip", 415, "only gzip and deflate"),
        (b"not gzip", "gzip", 400, "not gzip data"),
        (gzip.compress(BODY)[:-4], "gzip", 400, "one complete gzip stream"),
        (gzip.compress(BODY) * 2, "gzip", 400, "nothing after it"),
        (gzip.compress(bytes(2**17 + 1)), "gzip", 413, "32 times its compressed size; send it uncompressed"),
    ],
    ids=["zstd", "twice", "garbage", "cut", "two-streams", "ratio"],
)
def test_a_body_that_cannot_be_decompressed_is_refused(gateway, connect, body, encoding, status, cause):
    answer = read_response(connect(gateway, post("/size", body, f"{KEY}Content-Encoding: {encoding}\r\n")))
    assert answer.status == status
    assert cause in message_of(answer)


@pytest.mark.parametrize("pipelined", [b"", get("/version")], ids=["alone", "pipelined"])
@pytest.mark.parametrize("header", [H2C, "Connection: close\r\n"], ids=["h2c", "close"])
def test_a_hang_up_is_seen_whatever_the_client_asked_of_its_connection(gateway, connect, header, pipelined):
    tasks = gateway.server.server_state.tasks
    wait_until(lambda: not tasks)
    with connect(gateway, post("/wait", b"{}", KEY + header)) as connection:
        wait_until(lambda: tasks)
        connection.sendall(pipelined)
        for _ in range(3):  # turns of the event loop, in which it reads those bytes
            assert call_gateway(gateway, "/openapi.json").status == 401
    wait_until(lambda: not tasks)


def test_a_websocket_gets_the_status_that_makes_clients_fall_back(gateway, connect):
    upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    assert read_response(connect(gateway, get("/v1/responses", KEY + upgrade))).status == 426


@pytest.mark.parametrize("target", ["//status", "/status/", "http://test/status", "/%73tatus", "//prometheus//metrics"])
def test_no_spelling_of_an_operators_route_opens_it(gateway, connect, target):
    assert read_response(connect(gateway, get(target, KEY))).status == 403


def test_under_a_prefix_the_routes_keep_their_keys():
    app = app_without_triton(KEYS)
    app.root_path = "/llm"  # as Ray Serve's `route_prefix` does
    with ThreadedGateway(app) as gateway:
        assert call_gateway(gateway, "/llm/version/").status == 200
        assert call_gateway(gateway, "/llm/status", Authorization="Bearer k1").status == 403
        app.root_path = "/sta"
        assert call_gateway(gateway, "/status", Authorization="Bearer k1").status == 404


def test_a_models_name_keeps_its_slashes():
    assert middleware.canonical_path("//v1//models//my//folder/") == "/v1/models//my//folder/"
    assert middleware.canonical_path("/v1/models/") == "/v1/models"


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions", "add /v1 to the client's base URL, so that it calls /v1/chat/completions"),
        ("/v1/v1/responses", "remove '/v1' from the client's base URL, so that it calls /v1/responses"),
        ("/v1/tokenize", "remove '/v1' from the client's base URL, so that it calls /tokenize"),
        ("/v1/moderations", "/openapi.json lists the routes"),
    ],
)
def test_a_wrong_base_url_is_explained(gateway, connect, path, advice):
    answer = read_response(connect(gateway, post(path, b"{}", KEY)))
    assert (answer.status, message_of(answer)) == (404, f"there is no route '{path}'; {advice}")


def test_head_and_options_leave_the_connection_usable(gateway, connect):
    connection = connect(gateway)
    for method, path, status in (("HEAD", "/version", 200), ("HEAD", "/", 404), ("OPTIONS", TEXT, 405)):
        connection.sendall(get(path, KEY).replace(b"GET", method.encode()))
        answer = read_response(connection, method)
        assert answer.status == status
    assert answer.headers["Allow"] == "POST"


def test_headers_have_a_stated_limit_however_they_are_split(gateway, connect):
    request = get("/version", f"Cookie: {'x' * (MAX_HEADER_BYTES - 100)}\r\n")
    connection = connect(gateway, request[:-4])
    assert call_gateway(gateway, "/openapi.json").status == 401  # the first part is parsed by now
    connection.sendall(request[-4:])
    assert read_response(connection).status == 200
    answer = read_response(
        connect(gateway, b"POST /v1/messages HTTP/1.1\r\nCookie: ".ljust(MAX_HEADER_BYTES + 1, b"x"))
    )
    assert (answer.status, answer.json()["type"]) == (431, "error")
    assert f"limit of {MAX_HEADER_BYTES} bytes" in message_of(answer)


@pytest.mark.parametrize(
    ("request_bytes", "cause"),
    [(b"\x16\x03\x01\x02\x00", "no TLS"), (chunked(headers=KEY).replace(b"\r\n0\r\n", b"\r\nzz\r\n"), "chunked")],
    ids=["tls", "bad-chunk"],
)
def test_bytes_that_are_not_http_get_an_error_in_json(gateway, connect, request_bytes, cause):
    answer = read_response(connect(gateway, request_bytes))
    assert answer.status == 400
    assert cause in message_of(answer)
