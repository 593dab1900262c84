"""What an operator sees of a real server: first a healthy one, and then one fault after another."""

import contextlib
import json
import os
import pty
import re
import select
import socket
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http

from steadylm.metrics.findings import RULES
from steadylm.system.errors import SetupError
from tests.support.faults import SLOW_TOKEN
from tests.support.observing import get_status, grpc_collector, run_cli, wait_for_finding
from tests.support.openai import call_gateway
from tests.support.server import running_server
from tests.support.triton import Stream, get_response, infer, make_inputs
from tests.support.waiting import is_idle, wait_until

KEY = "sk-s3cret"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
HOSTILE_ID = "[red]\x1b[2J\nx"
ENDLESS = {"input_ids": [SLOW_TOKEN, 9], "ignore_eos": True, "acknowledge": True}


@pytest.fixture(scope="module")
def collector():
    with grpc_collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("watched")
    (folder / "sitecustomize.py").write_text("from tests.support.faults import install_faults\ninstall_faults()\n")
    flags = ["--kv_cache_max_tokens=2048", "--kv_cache_tokens_per_block=8", "--max_batch_size=8", "--stream_interval=1"]
    flags += ["--log_format=json", "--enable_iter_req_stats", "--api-key", KEY, "--trace_dir", folder / "traces"]
    environment = {"PYTHONPATH": f"{folder}:{os.getcwd()}", "OTEL_BSP_SCHEDULE_DELAY": "100"}
    with running_server(
        tiny_model, *flags, "--otlp_traces_endpoint", collector.endpoint, environment=environment
    ) as server:
        yield server


@pytest.fixture
def watched(shared):
    yield shared
    print(shared.log()[-5000:])
    wait_until(lambda: is_idle(shared))


def logged(server, event, **fields):
    lines = (json.loads(line) for line in server.log().split("\n")[:-1] if line.startswith("{"))
    return [line for line in lines if line["event"] == event and fields.items() <= line.items()]


def get(server, path):
    return call_gateway(server, path, **AUTHORIZED).json()


def listed(server, count):
    return wait_until(lambda: len(requests := get_status(server)["requests"]) == count and requests)


def test_a_healthy_busy_server_has_no_finding_and_counts_its_tokens(watched):
    def request(index):
        prompt = [SLOW_TOKEN, *range(100, 115), 200 + index]
        get_response(watched, input_ids=prompt, max_tokens=20 + index, ignore_eos=True)
        return get_status(watched)

    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(request, range(48)))
    wait_until(lambda: watched.metrics()["steadylm_output_tokens_total"] == sum(range(20, 68)))
    metrics, last = watched.metrics(), get_status(watched)
    assert max(each["running"] for each in seen) > 4
    assert [each["findings"] for each in (*seen, last)] == [[]] * 49
    assert [metrics[f"steadylm_finding{{{rule}}}"] for rule in RULES] == [0] * len(RULES)
    assert (metrics["steadylm_prompt_tokens_total"], metrics["steadylm_cached_prompt_tokens_total"]) == (
        48 * 17,
        47 * 16,
    )
    assert last["prefix_hit_rate"] == 47 * 16 / (48 * 17)
    assert 0 < last["first_token"]["p50_s"] < last["whole_request"]["p99_s"]
    assert (len(logged(watched, "request", outcome="length")), logged(watched, "finding")) == (48, [])
    assert "steadylm_output_tokens_total{" in call_gateway(watched, "/prometheus/metrics", **AUTHORIZED).text


def test_trtllm_serves_statistics_agree_with_the_tensors_and_the_log(watched):
    prompt = list(range(300, 330))
    get_response(watched, input_ids=prompt, max_tokens=1)
    wait_until(lambda: is_idle(watched))
    get(watched, "/metrics"), get(watched, "/perf_metrics")
    result = infer(watched, input_ids=prompt, max_tokens=5, ignore_eos=True, return_perf_metrics=True)
    wait_until(lambda: is_idle(watched))
    steps, (entry,) = get(watched, "/metrics"), get(watched, "/perf_metrics")
    assert get(watched, "/metrics") == get(watched, "/perf_metrics") == []

    batching = [step["inflightBatchingStats"] for step in steps]
    assert [(each["numCtxTokens"], each["numGenRequests"]) for each in batching] == [(6, 0)] + [(0, 1)] * 4
    assert [(step["numNewActiveRequests"], step["numCompletedRequests"]) for step in steps] == [
        (1, 0),
        *[(0, 0)] * 3,
        (0, 1),
    ]
    assert [step["kvCacheStats"]["usedNumBlocks"] for step in steps] == [4, 4, 4, 5, 0]
    own = [each for step in steps for each in step["requestStats"] if each["id"] == entry["request_id"]]
    assert [each["numGeneratedTokens"] for each in own] == [1, 2, 3, 4, 5]
    assert [each["stage"] for each in own[-2:]] == ["GENERATION_IN_PROGRESS", "GENERATION_COMPLETE"]

    perf = entry["perf_metrics"]
    assert (perf["first_iter"], perf["last_iter"]) == (steps[0]["iter"], steps[-1]["iter"])
    assert perf["kv_cache_metrics"]["num_reused_blocks"] == result.as_numpy("kv_cache_reused_blocks").item() == 3
    assert (
        perf["kv_cache_metrics"]["num_new_allocated_blocks"] == result.as_numpy("kv_cache_alloc_new_blocks").item() == 2
    )
    names = ("arrival_time", "first_scheduled_time", "first_token_time", "last_token_time")
    times = [perf["timing_metrics"][name] for name in names]
    assert times == sorted(times) == [result.as_numpy(f"{name}_ns").item() / 1e9 for name in names]
    (line,) = wait_until(lambda: logged(watched, "request", id=f"{entry['request_id']:08x}"))
    assert (line["prompt_tokens"], line["cached_tokens"], line["output_tokens"]) == (30, 24, 5)


def test_spans_continue_the_callers_trace_by_every_way_in_and_no_text_gets_out(watched, collector):
    def headers(digit):
        return {"Traceparent" if digit == "2" else "traceparent": f"00-{digit * 32}-{'b' * 16}-01"}

    fields = {"max_tokens": 3, "ignore_eos": True}
    completion = call_gateway(
        watched, "/v1/completions", {"prompt": "my secret", **fields}, **headers("1"), **AUTHORIZED
    ).json()
    for digit, protocol, address in (("2", http, watched.http), ("3", grpc, watched.grpc)):
        with protocol.InferenceServerClient(address) as client:
            client.infer("unary", make_inputs({"text_input": "my secret", **fields}, protocol), headers=headers(digit))
    for digit in "321":
        spans = collector.trace(digit * 32)
        request = spans.pop("llm_request")
        assert request.parent_span_id.hex() == "b" * 16
        assert {name: span.parent_span_id for name, span in spans.items()} == dict.fromkeys(
            ("queue", "prefill", "decode"), request.span_id
        )
    attributes = {each.key: each.value for each in request.attributes}
    assert attributes["gen_ai.usage.completion_tokens"].int_value == 3
    assert attributes["steadylm.client_id"].string_value == completion["id"]
    assert logged(watched, "request", client_id=completion["id"])
    reports = [get(watched, path) for path in ("/status", "/trace", "/metrics", "/perf_metrics")]
    assert "secret" not in f"{reports}{collector.spans}{watched.log()}"


def test_top_and_cancel_work_by_every_address_whatever_the_clients_ids(watched):
    urls = [f"http://{watched.gateway}", watched.http, f"grpc://{watched.grpc}", watched.grpc]
    streams = [Stream(watched, options={"request_id": name}, **ENDLESS) for name in ("", "", HOSTILE_ID, HOSTILE_ID)]
    ids = [each["id"] for each in listed(watched, 4)]
    for command in (["top"], ["cancel", ids[0]], ["trace", "-"]):
        with pytest.raises(SetupError, match="API key is missing or wrong"):
            run_cli(*command, "--url", urls[0])
    text = run_cli("top", "--url", urls[0], "--api-key", KEY)
    assert (text.count(r"[red]\x1b[2J"), "\x1b" in text, max(map(len, text.splitlines()))) == (2, False, 80)
    for index, url in enumerate(urls):
        options = ["--url", url, "--api-key", KEY]
        assert [each["id"] for each in json.loads(run_cli("top", "--json", *options))["requests"]] == ids[index:]
        run_cli("cancel", ids[index], *options)
        with pytest.raises(SetupError, match="No live request has the id"):
            run_cli("cancel", ids[index], *options)
    assert [list(stream)[-1]["finish_reason"].item() for stream in streams] == [b"cancelled"] * 4
    wait_until(lambda: len(logged(watched, "request", client_id=HOSTILE_ID)) == 2)
    with pytest.raises(SetupError, match="neither steadylm's gateway nor Triton's"):
        run_cli("top", "--url", watched.metrics_address)


@contextlib.contextmanager
def top_in_a_terminal(url):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    modes, shown = termios.tcgetattr(theirs), bytearray()

    def type_and_see(keys, text):
        def seen():
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 2**16))
            return text.encode() in shown

        shown.clear()
        os.write(ours, keys.encode())
        wait_until(seen)

    command, environment = [sys.executable, "-m", "steadylm", "top", "--url", url], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment) as process:
        try:
            yield type_and_see
            type_and_see("q", "\x1b[?1049l")  # the screen that there was before
            assert (process.wait(30), termios.tcgetattr(theirs)) == (0, modes)
        finally:
            process.kill()
            os.close(ours), os.close(theirs)


def test_f4_a_runaway_is_named_and_is_cancelled_from_the_terminal(watched):
    runaway = {"prompt": [SLOW_TOKEN, 9], "ignore_eos": True, "max_tokens": 100_000, "logit_bias": {"77": 100}}
    with ThreadPoolExecutor(1) as pool, top_in_a_terminal(watched.http) as type_and_see:
        reply = pool.submit(call_gateway, watched, "/v1/completions", runaway, **AUTHORIZED)
        found, (request,) = wait_for_finding(watched, "runaway"), listed(watched, 1)
        assert re.match(
            rf"Request {request['id']} has made .* its peers end after .* repeating itself every 1 token\."
            r" It has ignore_eos\. Memory ",
            found["evidence"],
        )
        assert watched.metrics()["steadylm_finding{runaway}"] == 1
        type_and_see("", f"Request {request['id']} has made")
        type_and_see("\x1b[Bc", f"Cancel {request['id']}?")
        type_and_see("y", f"Cancelled {request['id']}")
    assert (reply.result().status, reply.result().json()["error"]["code"]) == (410, "cancelled")
    wait_until(lambda: watched.metrics()["steadylm_finding{runaway}"] == 0)
    assert len(logged(watched, "finding", rule="runaway")) == 1


def test_a_pool_that_is_too_small_is_named(watched):
    streams = [Stream(watched, **ENDLESS | {"input_ids": [SLOW_TOKEN] + [100 + n] * 1000}) for n in range(2)]
    found, seen = wait_for_finding(watched, "kv_blocks"), get_status(watched)
    assert "The KV cache of 2,048 tokens holds 1 sequence, with 1 more queued" in found["evidence"]
    assert "kv_cache_config.max_tokens" in found["remedy"]
    assert not {each["rule"] for each in seen["findings"]} & {"reservations", "batch_rows"}
    assert [(each["state"], each["waiting_for"]) for each in seen["requests"]] == [
        ("decode", None),
        ("queued", "blocks"),
    ]
    assert sum(each["blocks"] for each in seen["requests"]) == pytest.approx(seen["used_blocks"], abs=4)
    for stream in streams:
        stream.cancel()


def test_a_reader_that_has_stalled_is_named(watched):
    body = json.dumps({"prompt": [9], "ignore_eos": True, "max_tokens": 500, "n": 4, "stream": True, "logprobs": 20})
    host, _, port = watched.gateway.partition(":")
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # which keeps the sender's buffer small
        connection.connect((host, int(port)))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        assert "for 1 stream that nobody has read" in wait_for_finding(watched, "stalled_reader")["evidence"]


def test_a_frozen_engine_leaves_the_status_working_and_a_killed_one_leaves_a_finding_and_a_timeline(watched, tmp_path):
    stream, engine = Stream(watched, **ENDLESS), watched.find_process("steadylm.engine.process")
    wait_until(lambda: listed(watched, 1)[0]["output_tokens"])
    engine.suspend()
    (request,) = get(watched, "/status")["requests"]
    engine.kill()
    wait_until(lambda: listed(watched, 1)[0]["waiting_for"] == "engine")
    evidence = wait_for_finding(watched, "engine_restart")["evidence"]
    assert "The engine was killed" in evidence
    run_cli("trace", tmp_path / "asked.json", "--url", watched.grpc)
    for path in (Path(re.search(r"steps are in (.*)\.$", evidence)[1]), tmp_path / "asked.json"):
        names = {event["name"] for event in json.loads(path.read_text())["traceEvents"]}
        assert {"prefill", "decode", "engine fault", "finding runaway", f"request {request['id']}"} <= names
    wait_until(lambda: listed(watched, 1)[0]["output_tokens"] > request["output_tokens"] + 5, 120)
    assert len(logged(watched, "finding", rule="engine_restart")) == 1
    stream.cancel()
