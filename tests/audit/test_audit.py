import asyncio
import json
import re
import signal
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner
from fastapi import FastAPI
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse

from steadylm.audit.answers import Answer, Token, compare, read_answer
from steadylm.audit.client import parse_base_url
from steadylm.cli.main import commands
from tests.audit.drifting_server import DriftingServer
from tests.support.openai import serving_app
from tests.support.server import free_ports
from tests.support.waiting import wait_until

STEADY, DRIFTED = ["0 of 2", "0", "-", "-", "-"], ["2 of 2", "2", "3", "6", "0.12"]


def audit(url, *flags, env=None):
    return CliRunner().invoke(commands, ["audit", "--url", url, "--prompts=2", "--max-tokens=8", *flags], env=env)


def audit_app(app, *flags, **options):
    with serving_app(app) as server:
        return audit(server.gateway, *flags, **options)


def table(result):
    rows = (re.split(r" {2,}", line) for line in result.stdout.splitlines())
    return {(row[0], row[1]): row[2:] for row in rows if row[1:2] in (["greedy"], ["seeded"])}


def changed_rows(result):
    rows = table(result)
    assert len(rows) == 10, result.output
    return {name: row for name, row in rows.items() if row != STEADY}


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_steadylm_passes_with_logprobs_and_cache_hits(server, api):
    result = audit(server.openai_url, "--api", api, "--seed", str(len(api)))
    assert (result.exit_code, changed_rows(result)) == (0, {}), result.output
    assert result.stdout.endswith("\n\n0 of 20 answers changed.\n")  # no note of missing logprobs or cached tokens


def test_a_steady_server_gets_exactly_the_announced_load_and_only_the_key_that_is_meant_for_it():
    mock, other_keys = DriftingServer(), {"STEADYLM_API_KEY": "ours", "OPENAI_API_KEY": "theirs"}
    with serving_app(mock.app) as server:
        result = audit(server.gateway, "--concurrency=3", env=other_keys)
        streams = [body for body in mock.bodies if body.get("stream")]
        wait_until(lambda: mock.hang_ups == len(streams) == 8)
    assert (result.exit_code, changed_rows(result), mock.keys) == (0, {}, {None})
    assert (f"with {len(mock.bodies)} requests" in result.stdout, mock.peak <= 3) == (True, True)
    assert max(body["max_tokens"] for body in mock.bodies) == 8
    assert "prefix cache may be off" in result.stdout


def test_a_cold_cache_is_named_with_the_position_and_size_of_its_drift():
    result = audit_app(DriftingServer("cold").app)
    names = [(name, kind) for name in ("Cold cache", "Cold cache, under load") for kind in ("greedy", "seeded")]
    assert (result.exit_code, changed_rows(result)) == (1, dict.fromkeys(names, DRIFTED))
    assert r"Cold cache: after 20 equal characters, a text went on with '\x1b[2J" in result.stdout
    assert ("\x1b" in result.output, "8 of 20 answers changed." in result.stdout) == (False, True)


def test_a_seed_that_is_ignored_changes_only_seeded_answers():
    result = audit_app(DriftingServer("unseeded").app)
    assert (result.exit_code, {kind for _, kind in changed_rows(result)}) == (1, {"seeded"})
    assert table(result)["Repeated alone", "seeded"] == DRIFTED


def test_a_drift_of_logprobs_alone_under_load_fails():
    result = audit_app(DriftingServer("load", changes_tokens=False).app)
    rows = changed_rows(result)
    assert (result.exit_code, {name for name, _ in rows} & {"Repeated alone", "Cold cache"}) == (1, set())
    assert {tuple(row[1:]) for row in rows.values()} == {("0", "3", "-", "0.12")}


def test_damage_by_aborted_streams_shows_in_the_text_of_a_server_without_logprobs():
    result = audit_app(DriftingServer("abort", has_logprobs=False).app, "--prompts=8", "--seed=1", "--concurrency=2")
    changed = {name for (name, _), row in table(result).items() if row[1] != "0"}
    assert (result.exit_code, changed - {"Cold cache, under load"}) == (1, {"Beside aborted streams"})
    assert "only texts were compared" in result.stdout


def test_extra_fields_are_added_or_removed_and_the_key_is_sent():
    mock = DriftingServer()
    result = audit_app(mock.app, "--extra-body", '{"top_logprobs": null, "top_k": 5}', "--api-key=k", "--model=m")
    assert (result.exit_code, mock.keys) == (0, {"Bearer k"})
    assert {(body["model"], body["top_k"], "top_logprobs" in body) for body in mock.bodies} == {("m", 5, False)}


async def hang():
    await asyncio.sleep(3)


@pytest.mark.parametrize(
    ("respond", "cause"),
    [
        (lambda: JSONResponse({"error": "slow\x1b[2J down"}, 429), "HTTP 429.*lower --concurrency"),
        (lambda: RedirectResponse("/v1/elsewhere"), "HTTP 307"),
        (lambda: PlainTextResponse("<html>"), "not an OpenAI completion"),
        (lambda: {"choices": []}, "not an OpenAI completion"),
        (lambda: PlainTextResponse(" " * (2**24 + 1)), "over 16 MiB"),
        (lambda: {"choices": [{"message": {"content": ""}}]}, "answers are empty"),
        (hang, "taken 1 s"),
    ],
    ids=["refusal", "redirect", "html", "no choice", "huge", "empty", "hang"],
)
def test_a_server_that_cannot_be_audited_does_not_pass(respond, cause):
    app = FastAPI()
    app.post("/v1/chat/completions")(respond)
    result = audit_app(app, "--model=m", f"--time-limit={1 if respond is hang else 60}")
    assert (result.exit_code, bool(re.search(cause, result.stderr)), "\x1b" in result.output) == (2, True, False)


def test_an_interrupted_audit_is_incomplete_and_not_changed():
    app, asked, is_over = FastAPI(), threading.Event(), threading.Event()
    app.post("/v1/chat/completions")(lambda: asked.set() or is_over.wait(120))
    # A shell's background job inherits an ignored SIGINT.
    program = "import signal; signal.signal(2, signal.default_int_handler); from steadylm.cli.main import main; main()"
    with serving_app(app) as server:
        arguments = [sys.executable, "-c", program, "audit", "--url", server.gateway, "--model=m"]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert asked.wait(120)
                process.send_signal(signal.SIGINT)
                assert ("It was interrupted." in process.communicate(timeout=60)[1], process.returncode) == (True, 2)
            finally:
                is_over.set()
                process.kill()


def test_several_models_and_a_closed_port_are_explained():
    app = FastAPI()
    app.get("/v1/models")(lambda: {"data": [{"id": "a"}, {"id": "b"}]})
    for result, cause in ((audit_app(app), "['a', 'b']; choose"), (audit(f"127.0.0.1:{free_ports(1)[0]}"), "connect")):
        assert (result.exit_code, cause in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "flag",
    ["--url=ftp://localhost", "--url=http://me:secret@localhost", "--url=http://[", "--extra-body=[]",
     "--extra-body={", '--extra-body={"n": 2}', '--extra-body={"temperature": 0.7}', "--concurrency=1000"],
)  # fmt: skip
def test_a_bad_flag_is_refused_by_name(flag):
    result = audit(f"127.0.0.1:{free_ports(1)[0]}", flag)
    assert (result.exit_code, flag.partition("=")[0] in result.stderr, "secret" in result.output) == (2, True, False)


@pytest.mark.parametrize(
    ("given", "base"),
    [
        ("localhost:8080", "http://localhost:8080/v1"),
        ("https://localhost/v1/", "https://localhost/v1"),
        ("http://localhost/openai/v1/chat/completions?version=2", "http://localhost/openai/v1?version=2"),
    ],
)
def test_a_url_is_taken_as_people_paste_it(given, base):
    assert str(parse_base_url(given)) == base


def test_an_answer_that_ends_earlier_or_for_another_reason_differs():
    answer = Answer("ab", "length", (Token("a", -1.0), Token("b", -2.0)), 0, None)
    assert compare(answer, answer._replace(cached_tokens=5)) is None
    assert compare(answer, answer._replace(text="a", tokens=answer.tokens[:1])) == (None, 0, 1, 1, ("b", ""))
    assert compare(answer, answer._replace(finish_reason="stop")) == (None, 0, None, 2, ("<length>", "<stop>"))


def test_a_tool_call_counts_but_its_id_does_not():
    def answer(call_id, arguments):
        call = {"id": call_id, "function": {"name": "f", "arguments": arguments}}
        return read_answer(json.dumps({"choices": [{"message": {"content": "On it.", "tool_calls": [call]}}]}).encode())

    assert compare(answer("a", "1"), answer("b", "1")) is None
    assert compare(answer("a", "1"), answer("a", "2")).continuations == ("1)", "2)")
