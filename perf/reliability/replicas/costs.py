"""The CPU time that a request and a streamed response cost in each kind of process, beyond what it takes when idle."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from perf.reliability.replicas.streams import chat
from tests.support.replicas import ReplicatedServer
from tests.support.server import Server, cpu_time_s

_CLIENTS, _SHORT_REQUESTS, _LONG_REQUESTS, _LONG_TOKENS, _IDLE_S = 4, 300, 8, 200, 10
_KINDS = {
    "steadylm.engine": "engine",
    "steadylm.gateway.process": "gateway",
    "tritonserver": "Triton and its models",
    "triton_python_backend_stub": "Triton and its models",
    "ray::ServeReplica": "replica's actor",
}


class Cost(NamedTuple):
    request_ms: float
    """With its one response."""
    response_ms: float
    idle_ms_per_s: float


def _kind(server: Server, process: psutil.Process) -> str:
    if isinstance(server, ReplicatedServer) and process.pid == server.process.pid:
        return "gateway"
    command = " ".join(process.cmdline())
    return next((kind for word, kind in _KINDS.items() if word in command), "others")


def _used_ms(server: Server) -> Counter[str]:
    used: Counter[str] = Counter()
    for process in server.processes():
        used[_kind(server, process)] += round(1e3 * cpu_time_s(process))
    return used


def _spent(server: Server, work: Callable[[], int]) -> tuple[Counter[str], float, int]:
    before, began_at_s = _used_ms(server), time.monotonic()
    count = work()
    return _used_ms(server) - before, time.monotonic() - began_at_s, count


def measure(server: Server) -> dict[str, Cost]:
    """The server must have `stream_interval` 1."""

    def load(requests: int, tokens: int) -> int:
        """Returns the chunks after each request's first."""
        body = {"messages": [{"role": "user", "content": "Count from 1 to 500."}], "max_tokens": tokens}
        body |= {"temperature": 0, "ignore_eos": True}
        with ThreadPoolExecutor(_CLIENTS) as clients:
            return sum(clients.map(lambda _: len(chat(server.gateway, body).gaps_s), range(requests)))

    def wait() -> int:
        time.sleep(_IDLE_S)
        return 0

    load(2 * _CLIENTS, 4)
    idle, idle_s, _ = _spent(server, wait)
    short, short_s, _ = _spent(server, lambda: load(_SHORT_REQUESTS, 1))
    long, long_s, responses = _spent(server, lambda: load(_LONG_REQUESTS, _LONG_TOKENS))
    costs = {}
    for kind in sorted((short + idle).keys() - {"engine"}):
        rate = idle[kind] / idle_s
        request_ms = (short[kind] - rate * short_s) / _SHORT_REQUESTS
        costs[kind] = Cost(request_ms, (long[kind] - rate * long_s - request_ms * _LONG_REQUESTS) / responses, rate)
    return costs
