"""Which key opens which route, whom a request counts for, and which errors count as refusals."""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from click.testing import CliRunner
from starlette.datastructures import Headers
from starlette.responses import Response

from steadylm.cli.top import top
from steadylm.config.api_keys import NO_KEYS, ApiKeys
from steadylm.gateway.app import create_app
from steadylm.gateway.auth import key_digest
from steadylm.gateway.connections import ConnectionLimits
from steadylm.gateway.upstream import TritonUpstream
from tests.support.connections import ThreadedGateway, app_without_triton, get, post, read_response
from tests.support.openai import HELLO, call_gateway, serving_app
from tests.support.server import free_ports
from tests.support.waiting import wait_until

TEXT = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
TEAM = ApiKeys({"k1": "ann", "k2": "bob"}, admin_key="k0")


class WatchedBackend:
    """Keeps what the routes tell the real backend."""

    def __init__(self, backend):
        self._start, self.users, self.refusals = backend.start, [], Counter()
        backend.start, backend.count_refusal = self.start, self.count_refusal

    def count_refusal(self, reason):
        self.refusals[reason] += 1

    def start(self, request, origin):
        self.users.append(origin.user)
        return self._start(request, origin)


@contextlib.contextmanager
def watched_gateway(triton_address, keys):
    app = create_app(lambda: TritonUpstream(triton_address), keys)
    with serving_app(app) as gateway:
        yield gateway, WatchedBackend(app.state.models.first)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_with_several_keys_the_user_is_the_keys_name(tiny_server):
    with watched_gateway(tiny_server.grpc, TEAM) as (gateway, backend):
        for key in ("k1", "k2", "k0"):
            assert call_gateway(gateway, TEXT, SHORT | {"user": "eve"}, **bearer(key)).status == 200
    assert backend.users == ["ann", "bob", "admin"]


@pytest.mark.parametrize("keys", [NO_KEYS, ApiKeys({"k1": "ann", "k2": "ann"}, "k0")], ids=["none", "one-name"])
def test_otherwise_it_is_the_user_field_and_no_two_users_merge(tiny_server, keys):
    users = ["eve", "x" * 100_000 + "a", "x" * 100_000 + "b", "a\0b", "a\0c"]
    with watched_gateway(tiny_server.grpc, keys) as (gateway, backend):
        for user in users:
            assert call_gateway(gateway, TEXT, SHORT | {"user": user}, **bearer("k1")).status == 200
        call_gateway(gateway, TEXT, SHORT | {"user": backend.users[1]}, **bearer("k1"))
        call_gateway(gateway, "/v1/chat/completions", {"messages": HELLO, "max_tokens": 1, "user": "a"}, **bearer("k1"))
        call_gateway(gateway, "/v1/responses", {"input": "a", "max_output_tokens": 1, "user": "b"}, **bearer("k1"))
    assert (backend.users[0], backend.users[-2:], len(set(backend.users))) == ("eve", ["a", "b"], 8)
    assert all(len(user) < 80 and user.isprintable() for user in backend.users)


def test_the_admin_key_alone_opens_the_operators_routes(tiny_server):
    operators = {
        "/status",
        "/trace",
        "/metrics",
        "/perf_metrics",
        "/prometheus/metrics",
        "/requests/{request_id}/cancel",
        "/v1/load_lora_adapter",
        "/v1/unload_lora_adapter",
        "/v1/update_weights",
    }
    with watched_gateway(tiny_server.grpc, TEAM) as (gateway, _):
        paths = call_gateway(gateway, "/openapi.json", **bearer("k1")).json()["paths"]
        assert {path for path in paths if call_gateway(gateway, path, **bearer("k1")).status == 403} == operators
        assert not {call_gateway(gateway, path, **bearer("k0")).status for path in paths} & {401, 403}
        arguments = ["--url", gateway.gateway, "--json", "--api-key=k1"]
        assert "give --admin-key" in str(CliRunner().invoke(top, arguments).exception)
        assert CliRunner().invoke(top, arguments, env={"STEADYLM_ADMIN_KEY": "k0"}).exit_code == 0
    with watched_gateway(tiny_server.grpc, ApiKeys(admin_key="k0")) as (gateway, _):
        assert {path for path in paths if call_gateway(gateway, path).status == 401} == operators


def test_each_refusal_counts_once_under_its_reason(tiny_server):
    cases = [
        (TEXT, SHORT, "wrong", "unauthorized"),
        ("/status", None, "k1", "unauthorized"),
        ("/v1/images/generations", {}, "k1", "not_found"),
        (TEXT, None, "k1", "not_found"),
        (TEXT, b"{", "k1", "invalid_input"),
        (TEXT, SHORT | {"top_p": 2}, "k1", "invalid_input"),
        (TEXT, {"prompt": [99999]}, "k1", "invalid_input"),
        (TEXT, {"prompt": [5] * 2000, "stream": True}, "k1", "context_length_exceeded"),
        (TEXT, {"prompt": [[]] * 70_000}, "k1", "request_too_large"),
        (TEXT, SHORT, "k1", None),
    ]
    with watched_gateway(tiny_server.grpc, TEAM) as (gateway, backend):
        for path, body, key, reason in cases:
            backend.refusals.clear()
            call_gateway(gateway, path, body, **bearer(key))
            assert backend.refusals == ({reason: 1} if reason else {}), (path, key)
        backend._start = None  # a bug in a route
        assert call_gateway(gateway, TEXT, SHORT, **bearer("k1")).json()["error"]["type"] == "server_error"
        assert backend.refusals == {"internal": 1}


def test_a_failed_probe_is_no_refusal():
    with watched_gateway(f"127.0.0.1:{free_ports(1)[0]}", NO_KEYS) as (gateway, backend):
        assert call_gateway(gateway, "/health").status == call_gateway(gateway, TEXT, SHORT).status == 503
    assert backend.refusals == {"unavailable": 1}


def test_an_operators_cancel_is_no_refusal(tiny_server):
    with watched_gateway(tiny_server.grpc, NO_KEYS) as (gateway, backend), ThreadPoolExecutor() as pool:
        answer = pool.submit(
            call_gateway, gateway, TEXT, {"prompt": [5], "n": 128, "max_tokens": 1000, "ignore_eos": True}
        )
        wait_until(lambda: call_gateway(gateway, "/status").json()["requests"])
        live = call_gateway(gateway, "/status").json()["requests"][0]
        call_gateway(gateway, f"/requests/{live['id']}/cancel", b"")
        assert answer.result().status == 410
    assert not backend.refusals


@pytest.mark.parametrize(
    ("authorization", "x_api_key", "accepted"),
    [
        (None, "k1", "k1"),
        ("Bearer k1", "dummy", "k1"),
        ("Bearer dummy", "k2", "k2"),
        ("Basic k1", "k2", "k2"),
        ("Bearer k1", "k2", "k1"),
        ("Bearer dummy", "dummy", None),
        ("Bearer", "", None),
    ],
)
def test_either_header_may_hold_the_key_and_routes_see_the_one_that_was_accepted(authorization, x_api_key, accepted):
    async def show_digest(request):
        return Response(key_digest(request.headers).hex())

    app = app_without_triton(TEAM)
    app.add_route("/digest", show_digest)
    headers = {"x-api-key": x_api_key} | ({"Authorization": authorization} if authorization else {})
    with serving_app(app) as gateway:
        answer = call_gateway(gateway, "/digest", **headers)
    if accepted:
        assert answer.text == key_digest(Headers(bearer(accepted))).hex()
    else:
        assert answer.status == 401
        assert "`x-api-key: KEY`" in answer.json()["error"]["message"]


def test_the_gateways_own_refusals_have_anthropics_format_under_its_path(connect):
    key = "x-api-key: k1\r\n"
    with ThreadedGateway(app_without_triton(TEAM), ConnectionLimits(16)) as gateway:

        def refusal(request):
            with connect(gateway, request) as connection:
                answer = read_response(connection)
            return answer.status, answer.json().get("type"), answer.json()["error"]["type"]

        assert refusal(post("/v1/messages?beta=true")) == (401, "error", "authentication_error")
        assert refusal(get("/v1/messages/batches", key)) == (404, "error", "not_found_error")
        assert refusal(get("/v1/messages_of_another_kind", key)) == (404, None, "invalid_request_error")
        assert refusal(post("/v1/messages", headers=key, length=10**9)) == (413, "error", "request_too_large")
        wait_until(lambda: not gateway.server.connections.open)
        uploads = [connect(gateway, post(TEXT, headers=key, length=1)) for _ in range(12)]
        wait_until(lambda: len(gateway.server.server_state.tasks) == len(uploads))
        assert refusal(post("/v1/messages/count_tokens", headers=key)) == (429, "error", "rate_limit_error")
        for upload in uploads:
            upload.close()


def test_the_anthropic_package_lists_the_model_with_its_key(tiny_server):
    with watched_gateway(tiny_server.grpc, TEAM) as (gateway, _):
        (card,) = call_gateway(gateway, "/v1/models", **bearer("k1")).json()["data"]
        with anthropic.Anthropic(base_url=f"http://{gateway.gateway}", api_key="k1") as client:
            (model,) = client.models.list()
            assert client.models.retrieve(model.id) == model
    anthropic.types.ModelInfo.model_validate(model.to_dict())
    assert (model.display_name, model.created_at.timestamp()) == (card["id"], card["created"])
    assert model.max_input_tokens == 1023
