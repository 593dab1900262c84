"""The operator's routes in front of three replicas, against those of the one server that all three are."""

import re

from prometheus_client.parser import text_string_to_metric_families

from steadylm.cli.top import parse_statuses
from tests.support.openai import call_gateway, send_without_reading
from tests.support.waiting import wait_until

TEXT = "/v1/completions"


def test_health_needs_one_replica_and_the_models_need_none(fake_replicas):
    for worker in fake_replicas.workers[:2]:
        worker.trouble = "its Triton has stopped"
    assert [call_gateway(fake_replicas.gateway, path).status for path in ("/health", "/health_generate")] == [200, 200]
    assert [name for name, _ in fake_replicas.accepted] == ["c"]
    fake_replicas.workers[2].trouble = "its Triton has stopped"
    assert [call_gateway(fake_replicas.gateway, path).status for path in ("/health", "/status", "/v1/models")] == [
        503,
        503,
        200,
    ]


def test_the_status_adds_up_and_an_operators_cancel_is_final(fake_replicas, tiny_server):
    with send_without_reading(
        fake_replicas.gateway, TEXT, {"prompt": "Hi", "max_tokens": 900, "n": 8, "ignore_eos": True}
    ) as connection:
        (live,) = wait_until(lambda: call_gateway(tiny_server, "/status").json()["requests"])
        merged = call_gateway(fake_replicas.gateway, "/status")
        assert call_gateway(fake_replicas.gateway, f"/requests/{live['id']}/cancel", {}).status == 200
        assert connection.recv(12) == b"HTTP/1.1 410"
    (status,) = parse_statuses(merged.text)
    assert (status.num_requests, status.max_batch_size, status.trouble) == (3, 24, "")
    assert sorted(request["replica"] for request in merged.json()["requests"]) == list(merged.json()["replicas"])
    assert len(fake_replicas.accepted) == 1
    assert call_gateway(fake_replicas.gateway, f"/requests/{live['id']}/cancel", {}).status == 404


def test_metrics_have_each_replicas_series_under_one_heading(fake_replicas, tiny_server):
    def failovers(text):
        return int(re.search(r"^steadylm_failovers_total (\d+)$", text, re.MULTILINE)[1])

    before = failovers(call_gateway(fake_replicas.gateway, "/prometheus/metrics").text)
    fake_replicas.cuts += [1]
    call_gateway(fake_replicas.gateway, TEXT, {"prompt": "Hi", "max_tokens": 5, "ignore_eos": True})
    text = call_gateway(fake_replicas.gateway, "/prometheus/metrics").text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    assert len(families) == text.count("# TYPE") == len(list(text_string_to_metric_families(text)))
    accepted = {each.labels["replica"]: each.value for each in families["steadylm_requests_accepted"].samples}
    assert accepted == dict.fromkeys("abc", tiny_server.metrics()["steadylm_requests_accepted_total"])
    assert (families["steadylm_replicas"].samples[0].value, failovers(text)) == (3, before + 1)


def test_lists_and_timelines_say_whose_each_entry_is(fake_replicas):
    call_gateway(fake_replicas.gateway, TEXT, {"prompt": "Hi", "max_tokens": 2})
    for path in ("/metrics", "/perf_metrics"):  # whoever is asked first has the entries
        assert {entry["replica"] for entry in call_gateway(fake_replicas.gateway, path).json()} == {"a"}
    events = call_gateway(fake_replicas.gateway, "/trace").json()["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert sorted(names.values()) == [f"{kind} of {name}" for kind in ("engine", "requests") for name in "abc"]
    assert {event["pid"] for event in events} == set(names)
