"""Opens a crowd of streams, hangs up, and watches the server recover."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from dataclasses import dataclass

from perf.load.raw_stream import Outcome, stream_completion
from perf.reliability.hang_ups.crowd import Crowd, Route
from perf.reliability.prober import Probes, probing
from tests.support.server import Server, cpu_time_s

_GIVE_UP_S, _POLL_S, _ARRIVAL_POLL_S = 120, 0.1, 0.5
_QUIET_S = 2
"""The server must stay idle this long. An idle engine alone proves nothing, as requests may still wait in Triton."""
_ACCEPTED, _STARTED = "steadylm_requests_accepted_total", "steadylm_queue_seconds_count"
_LIVE = "steadylm_requests_live"
_HELD = (_LIVE, "steadylm_sequences{running}", "steadylm_sequences{queued}", "nv_trt_llm_kv_cache_block_metrics{used}")


@dataclass(frozen=True)
class Recovery:
    """Times count from the hang-up, and are infinite if the benchmark gave up waiting."""

    open_s: float
    """How long the streams were open before the hang-up."""
    live_at_hang_up: int
    ended_early: Counter[Outcome]
    served_s: float
    """When a new request, sent right after the hang-up, had its whole answer."""
    free_s: float
    """When the server became idle for good, with no request, batch slot or KV block held."""
    accepted_afterwards: int
    started_afterwards: int
    """Requests of the crowd that had their first step after the hang-up."""
    cores: float
    """The server's CPU time over the elapsed time, from the hang-up until it was free."""
    probes: list[Probes]


def measure(server: Server, route: Route, streams: int, hold_s: float | None = None) -> Recovery:
    """Hangs up after `hold_s`, or by default once the server has accepted or refused every request."""
    paths = ("/health", "/status") if route is Route.FLOOD else ("/health",)
    with probing(server.gateway, *paths) as probes:
        return asyncio.run(_measure(server, route, streams, hold_s, probes))


async def _measure(server: Server, route: Route, streams: int, hold_s: float | None, probes: list[Probes]) -> Recovery:
    began_at_s = time.monotonic()
    async with Crowd(server, route, streams) as crowd:
        await (_wait_until_arrived(server, crowd, streams) if hold_s is None else asyncio.sleep(hold_s))
        before, cpu_before_s = await asyncio.to_thread(server.metrics), _cpu_s(server)
    served_at_s, (free_at_s, cpu_after_s) = await asyncio.gather(
        _serve_one(server), asyncio.to_thread(_wait_until_free, server)
    )
    after, free_s = server.metrics(), free_at_s - crowd.hung_up_at_s
    return Recovery(
        open_s=crowd.hung_up_at_s - began_at_s,
        live_at_hang_up=int(before[_LIVE]),
        ended_early=crowd.ended_early,
        served_s=served_at_s - crowd.hung_up_at_s,
        free_s=free_s,
        accepted_afterwards=int(after[_ACCEPTED] - before[_ACCEPTED]) - 1,  # the new request is not of the crowd
        started_afterwards=int(after[_STARTED] - before[_STARTED]) - 1,
        cores=(cpu_after_s - cpu_before_s) / free_s,
        probes=probes,
    )


async def _wait_until_arrived(server: Server, crowd: Crowd, streams: int) -> None:
    deadline_s = time.monotonic() + _GIVE_UP_S
    while time.monotonic() < deadline_s:
        await asyncio.sleep(_ARRIVAL_POLL_S)
        if (await asyncio.to_thread(server.metrics))[_LIVE] + crowd.ended_early.total() >= streams:
            return


async def _serve_one(server: Server) -> float:
    """Retries a refusal, as a client would. Returns the time of the answer."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_GIVE_UP_S):
            while await stream_completion(server.gateway, (9,), 4) is not Outcome.COMPLETED:
                await asyncio.sleep(_POLL_S)
            return time.monotonic()
    return math.inf


def _wait_until_free(server: Server) -> tuple[float, float]:
    """Returns the time from which the server stayed idle, and its CPU time then."""
    deadline_s, accepted, idle_since_s, cpu_s = time.monotonic() + _GIVE_UP_S, -1.0, math.inf, math.nan
    while time.monotonic() < idle_since_s + _QUIET_S:
        if time.monotonic() > deadline_s:
            return math.inf, math.nan
        metrics = server.metrics()
        if any(metrics[name] for name in _HELD):
            idle_since_s = math.inf
        elif idle_since_s == math.inf or metrics[_ACCEPTED] != accepted:
            idle_since_s, cpu_s = time.monotonic(), _cpu_s(server)
        accepted = metrics[_ACCEPTED]
        time.sleep(_POLL_S)
    return idle_since_s, cpu_s


def _cpu_s(server: Server) -> float:
    return sum(map(cpu_time_s, server.processes()))
