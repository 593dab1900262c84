"""Kills and freezes each of the server's processes in turn, while canaries run by every way into the server.

A fault may cost the requests in progress an error. It must not leave one hanging, or change the bits of an answer.
"""

import contextlib
import http.client
import json
import signal
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import click
import psutil
import tritonclient.grpc as triton

from perf.reliability.checks import Check, print_checks
from tests.support.raw_grpc import infer_inputs
from tests.support.server import Server, running_server

_STALL_TIMEOUT_S = 5
_HANG_S = 100
"""Longer than the server may take to notice any freeze. The slowest is the sandbox's, at 60 s."""
_LAUNCHER_FREEZE_S = 25
"""Longer than any silence that the launcher tolerates, to show that it does not blame others for its own."""
_MAX_TRITON_RESTARTS = 3
_TOKENS = 64


class Victim(NamedTuple):
    command: str
    """A part of the process's command line."""
    restarts_triton: bool = False
    loses_requests: bool = True


_VICTIMS = {
    "launcher": Victim("steadylm serve", loses_requests=False),
    "engine": Victim("steadylm.engine.process", loses_requests=False),
    "sandbox": Victim("steadylm.text.sandbox", loses_requests=False),
    "gateway": Victim("steadylm.gateway.process"),
    "tritonserver": Victim("--exit-timeout-secs", restarts_triton=True),
    **{
        model: Victim(f"/{model}/1/model.py", restarts_triton=True)
        for model in ("tokenizer", "llm", "detokenizer", "unary")
    },
}
FAULTS = [f"{how}-{name}" for name in _VICTIMS for how in ("kill", "freeze") if (how, name) != ("kill", "launcher")]
"""Nothing replaces the launcher, so killing it just ends the server."""

fault_option = click.option(
    "--fault", "faults", type=click.Choice(FAULTS), multiple=True, default=FAULTS, show_default="all"
)


class _ErrorAnswer(Exception):
    """A request ended without its whole answer, and the client was told so."""


def _complete(server: Server, **fields: Any) -> str:
    body = {"prompt": list(range(10, 80)), "max_tokens": _TOKENS, "temperature": 0, "logprobs": 0, "stream": True}
    with contextlib.closing(http.client.HTTPConnection(server.gateway, timeout=2 * _HANG_S)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | fields), {"Content-Type": "application/json"})
        *events, last = connection.getresponse().read().decode().strip().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    if last != "data: [DONE]" or any("error" in chunk for chunk in chunks):
        raise _ErrorAnswer
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    logprobs = [value for choice in choices for value in (choice["logprobs"] or {}).get("token_logprobs", [])]
    return json.dumps(["".join(choice["text"] for choice in choices), logprobs, choices[-1]["finish_reason"]])


def _through_gateway(server: Server) -> str:
    return _complete(server, ignore_eos=True)


def _through_sandbox(server: Server) -> str:
    """The title makes the schema new, so the sandbox must check it. It does not change the answer."""
    schema = {"title": uuid.uuid4().hex, "type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 4}
    return _complete(server, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


def _canary_inputs(**fields: Any) -> Any:
    switches = dict.fromkeys(("ignore_eos", "return_output_ids", "return_log_probs"), True)
    return infer_inputs({"text_input": "The quick brown fox", "max_tokens": _TOKENS, **switches, **fields})


def _bits(results: Sequence[Any]) -> str:
    if not results or results[-1].as_numpy("finish_reason").item() != b"length":
        raise _ErrorAnswer
    names = ("output_ids", "output_log_probs")
    return b"".join(result.as_numpy(name).tobytes() for name in names for result in results).hex()


def _through_ensemble(server: Server) -> str:
    results: list[Any] = []
    errors: list[Exception] = []

    def receive(result: Any, error: Exception | None) -> None:
        if error:
            errors.append(error)
        else:
            results.append(result)

    with triton.InferenceServerClient(server.grpc) as client:  # closing waits for the stream to end
        client.start_stream(receive)
        client.async_stream_infer("ensemble", _canary_inputs(stream=True))
    if errors:
        raise _ErrorAnswer
    return _bits(results)


def _through_unary(server: Server) -> str:
    with triton.InferenceServerClient(server.grpc) as client:
        return _bits([client.infer("unary", _canary_inputs())])


_ROUTES: dict[str, Callable[[Server], str]] = {
    "gateway": _through_gateway,
    "sandbox": _through_sandbox,
    "ensemble": _through_ensemble,
    "unary": _through_unary,
}


class _Canary(threading.Thread):
    """Sends one request over and over, each time after the last has ended. So a request that hangs stops it."""

    def __init__(self, send: Callable[[], str], answers: Counter[str]) -> None:
        super().__init__(daemon=True)
        self._send, self._answers, self.stopping = send, answers, threading.Event()
        self.errors, self.longest_s = 0, 0.0
        self.last_success_began_at_s = 0.0

    def run(self) -> None:
        while not self.stopping.is_set():
            began_at_s = time.monotonic()
            try:
                self._answers[self._send()] += 1
            except (_ErrorAnswer, OSError, http.client.HTTPException, triton.InferenceServerException):
                self.errors += 1
                self.longest_s = max(self.longest_s, time.monotonic() - began_at_s)
                time.sleep(0.2)
            else:
                self.longest_s = max(self.longest_s, time.monotonic() - began_at_s)
                self.last_success_began_at_s = began_at_s


@contextlib.contextmanager
def _running_canaries(server: Server, answers: dict[str, Counter[str]]) -> Iterator[dict[str, _Canary]]:
    canaries = {route: _Canary(partial(send, server), answers[route]) for route, send in _ROUTES.items()}
    for canary in canaries.values():
        canary.start()
    try:
        yield canaries
    finally:
        for canary in canaries.values():
            canary.stopping.set()
        for canary in canaries.values():
            canary.join(1)


def _wait_for(condition: Callable[[], bool]) -> bool:
    deadline_s = time.monotonic() + _HANG_S
    while not condition() and time.monotonic() < deadline_s:
        time.sleep(0.1)
    return condition()


def _stuck_routes(canaries: dict[str, _Canary]) -> list[str]:
    """Waits until each canary has had the answer to a request sent from now on. Returns those that never do."""
    now_s = time.monotonic()

    def stuck() -> list[str]:
        return [route for route, canary in canaries.items() if canary.last_success_began_at_s < now_s]

    _wait_for(lambda: not stuck())
    return stuck()


def _inflict(server: Server, canaries: dict[str, _Canary], fault: str) -> Check:
    how, name = fault.split("-")
    victim = _VICTIMS[name]
    if stuck := _stuck_routes(canaries):
        return Check(False, f"{fault}: not tried, as there is no answer through {', '.join(stuck)}")
    for canary in canaries.values():
        canary.errors, canary.longest_s = 0, 0
    process = next(each for each in server.processes() if victim.command in " ".join(each.cmdline()))
    began_at_s = time.monotonic()
    process.send_signal(signal.SIGKILL if how == "kill" else signal.SIGSTOP)
    try:
        if name == "launcher":
            time.sleep(_LAUNCHER_FREEZE_S)
        elif not _wait_for(lambda: not process.is_running()):
            return Check(False, f"{fault}: the process was still there after {_HANG_S} s")
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    if stuck := _stuck_routes(canaries):
        return Check(False, f"{fault}: no answer through {', '.join(stuck)} within {_HANG_S} s")
    errors, longest_s = sum(each.errors for each in canaries.values()), max(c.longest_s for c in canaries.values())
    return Check(
        longest_s < _HANG_S and (victim.loses_requests or not errors),
        f"{fault}: serving again after {time.monotonic() - began_at_s:.0f} s;"
        f" {errors} errors, and no request took over {longest_s:.0f} s",
    )


def _share_among_servers(faults: Sequence[str]) -> list[list[str]]:
    """The launcher gives up after three restarts of Triton in ten minutes, so further faults need a fresh server."""
    shares: list[list[str]] = [[]]
    restarts = 0
    for fault in faults:
        restarts += _VICTIMS[fault.split("-")[1]].restarts_triton
        if restarts > _MAX_TRITON_RESTARTS:
            shares.append([])
            restarts = 1
        shares[-1].append(fault)
    return shares


def inflict_faults(model: str, faults: Sequence[str]) -> list[Check]:
    checks, answers = [], {route: Counter[str]() for route in _ROUTES}
    flags = (f"--stall_timeout_s={_STALL_TIMEOUT_S}", "--kv_cache_max_tokens=4096", "--log_requests=false")
    for share in _share_among_servers(faults):
        with running_server(model, *flags) as server, _running_canaries(server, answers) as canaries:
            for fault in share:
                checks.append(_inflict(server, canaries, fault))
                if not checks[-1].passed:
                    click.echo(f"The server's log after {fault}:\n{server.log()[-4000:]}", err=True)
    counts = ", ".join(f"{len(each)} in {each.total():,} through {route}" for route, each in answers.items())
    return [*checks, Check(all(len(each) == 1 for each in answers.values()), f"distinct answers: {counts}")]


@click.command(help=__doc__)
@click.argument("model")
@fault_option
def main(model: str, faults: Sequence[str]) -> None:
    sys.exit(not print_checks(inflict_faults(model, faults)))


if __name__ == "__main__":
    main()
