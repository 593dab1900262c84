"""`python -m perf fairness`: what an urgent request and a polite user get from a server that one user has filled.

Steps and tokens are counted in the server's own timeline, so those figures do not depend on the machine's speed.
"""

import contextlib
import http.client
import json
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import click

from steadylm.config.settings import DEFAULT_MODEL
from tests.support.server import Server, running_server

_COMPLETIONS = "/v1/completions"
_BURST_CHATS = 100
_TIMEOUT_S = 120


class Service(NamedTuple):
    """What one request got."""

    steps_to_first_token: int
    """The steps that began after it had reached `llm`, up to the one that gave its first token."""
    first_token_s: float
    share: float
    """Its part of all the tokens that were generated while it was live."""


@contextlib.contextmanager
def flood(server: Server, requests: int, samples: int, max_tokens: int, **fields: Any) -> Iterator[None]:
    """Keeps the server full of one user's long outputs, with more of them queued."""
    body = {"prompt": "Once", "n": samples, "max_tokens": max_tokens, "ignore_eos": True, "user": "flooder"} | fields

    def is_full() -> bool:
        has_arrived = server.metrics()["steadylm_requests_live"] == requests  # some samples may have ended already
        steps = [event["args"] for event in _timeline(server) if _is_step(event)][-3:]
        is_decoding = len(steps) == 3 and all(step["waiting_for"] and not step["prefill_tokens"] for step in steps)
        return has_arrived and is_decoding

    with contextlib.ExitStack() as connections:
        for _ in range(requests):
            connections.enter_context(send(server, _COMPLETIONS, body))
        _wait_until(is_full)
        yield
    _wait_until(lambda: not server.metrics()["steadylm_requests_live"])


def serve(server: Server, **fields: Any) -> Service:
    client_id = uuid.uuid4().hex
    call(server, _COMPLETIONS, {"prompt": "The sky is", "ignore_eos": True} | fields, client_id)
    return _service(_timeline(server), client_id)


def burst(server: Server) -> list[Service]:
    """Many short chats at once, with no prefix in common but the template's."""

    def chat(client_id: str) -> None:
        messages = [{"role": "user", "content": f"Say something about {client_id}."}]
        call(server, "/v1/chat/completions", {"messages": messages, "max_tokens": 32, "ignore_eos": True}, client_id)

    client_ids = [uuid.uuid4().hex[:16] for _ in range(_BURST_CHATS)]
    with ThreadPoolExecutor(_BURST_CHATS) as threads:
        list(threads.map(chat, client_ids))
    events = _timeline(server)
    return [_service(events, client_id) for client_id in client_ids]


@contextlib.contextmanager
def send(server: Server, path: str, body: object, client_id: str = "") -> Iterator[http.client.HTTPConnection]:
    with contextlib.closing(http.client.HTTPConnection(server.gateway, timeout=_TIMEOUT_S)) as connection:
        data = json.dumps(body) if body else None
        connection.request("POST" if body else "GET", path, data, {"X-Request-Id": client_id})
        yield connection


def call(server: Server, path: str, body: object = None, client_id: str = "") -> Any:
    with send(server, path, body, client_id) as connection:
        response = connection.getresponse()
        if response.status != 200:
            raise click.ClickException(f"{path} gave {response.status}: {response.read().decode()}")
        return json.load(response)


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline_s = time.monotonic() + _TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise click.ClickException(f"the flood did not fill the server, or did not leave it, in {_TIMEOUT_S} s")
        time.sleep(0.1)


def _timeline(server: Server) -> list[dict[str, Any]]:
    return list(call(server, "/trace")["traceEvents"])


def _is_step(event: dict[str, Any]) -> bool:
    return "step" in event.get("args", {})


def _service(events: list[dict[str, Any]], client_id: str) -> Service:
    index = next(index for index, event in enumerate(events) if event.get("args", {}).get("client_id") == client_id)
    request = events[index]
    first_token_us = next(event["ts"] for event in events[index:] if event["name"] == "decode")  # its phases follow it
    arrived_us, ended_us = request["ts"], request["ts"] + request["dur"]
    steps = [event for event in events if _is_step(event) and arrived_us <= event["ts"] <= ended_us - event["dur"]]
    return Service(
        steps_to_first_token=sum(step["ts"] < first_token_us for step in steps),
        first_token_s=(first_token_us - arrived_us) / 1e6,
        share=request["args"]["output_tokens"] / sum(step["args"]["output_tokens"] for step in steps),
    )


def _report_first_tokens(label: str, services: list[Service]) -> None:
    steps, times_s = [each.steps_to_first_token for each in services], [each.first_token_s for each in services]
    click.echo(
        f"{label}: first token after {min(steps)} to {max(steps)} steps;"
        f" median {statistics.median(times_s):.2f} s, longest {max(times_s):.2f} s"
    )


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option("--runs", type=click.IntRange(1), default=5, help="Short requests of each kind.")
def main(model: str, runs: int) -> None:
    """Measure priority and fairness through the gateway, beside 384 outputs of 4,000 tokens."""
    with running_server(model, "--kv_cache_max_tokens=16384") as server:
        with flood(server, requests=3, samples=128, max_tokens=4000):
            urgent = [serve(server, max_tokens=2, priority=1, user="flooder") for _ in range(runs)]
            _report_first_tokens("A higher priority", urgent)
            _report_first_tokens("Another user", [serve(server, max_tokens=2, user="polite") for _ in range(runs)])
            for samples in (64, 128):
                share = serve(server, n=samples, max_tokens=16, user="polite").share
                click.echo(f"Another user with {samples} samples of 16 tokens: {share:.0%} of the tokens")
            share = serve(server, prompt=["The sky is"] * 4, n=128, max_tokens=16, user="polite").share
            click.echo(f"Another user with 512 samples of 16 tokens: {share:.0%} of the tokens")
        _report_first_tokens(f"{_BURST_CHATS} short chats at once, without the flood", burst(server))


if __name__ == "__main__":
    main()
