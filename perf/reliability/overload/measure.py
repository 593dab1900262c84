"""Measures the peak throughput in a closed loop, offers a multiple of it in an open loop, and times the recovery."""

import asyncio
import contextlib
import math
import random
import statistics
import time
from dataclasses import dataclass
from typing import NamedTuple

from perf.load.raw_stream import Outcome, stream_completion
from perf.reliability.prober import Probes, probing
from tests.support.server import Server, memory_bytes

_PROMPT_TOKENS, _OUTPUT_TOKENS = 16, range(8, 25)
"""Outputs differ in length, so that requests do not end in waves."""
_MEAN_OUTPUT_TOKENS = statistics.mean(_OUTPUT_TOKENS)
_TIMEOUT_S = 60
_RAMP = 0.1
"""The share of each phase that the throughput leaves out, while the batch fills."""
_MEMORY_READINGS = 50
_NORMAL_IN_A_ROW, _NORMAL_FACTOR = 3, 2


class Sent(NamedTuple):
    outcome: Outcome
    output_tokens: int
    due_at_s: float
    """Latency counts from here, so a load generator that falls behind cannot hide a wait."""
    ended_at_s: float

    @property
    def latency_s(self) -> float:
        return self.ended_at_s - self.due_at_s


@dataclass(frozen=True)
class Phase:
    sent: list[Sent]
    began_at_s: float
    duration_s: float

    @property
    def tokens_per_s(self) -> float:
        """Only the tokens of requests that were completed within the phase count."""
        first_s, last_s = self.began_at_s + _RAMP * self.duration_s, self.began_at_s + self.duration_s
        completed = self.ended_as(Outcome.COMPLETED)
        return sum(each.output_tokens for each in completed if first_s < each.ended_at_s <= last_s) / (last_s - first_s)

    def ended_as(self, outcome: Outcome) -> list[Sent]:
        return [each for each in self.sent if each.outcome is outcome]


@dataclass(frozen=True)
class Run:
    peak_before: Phase
    overload: Phase
    peak_after: Phase
    memory_bytes: list[int]
    """Of all the server's processes, at even intervals of the overload."""
    idle_latency_s: float
    recovery_s: float
    """From the last arrival of the overload until lone requests had a normal latency. Infinite if they never had."""
    probes: list[Probes]


def measure(server: Server, concurrency: int, peak_s: float, overload_s: float, factor: float) -> Run:
    """`concurrency` is that of the closed loop. It should fill the batch, and not the queue."""
    with probing(server.gateway, "/health") as probes:  # in every phase, so that its cost does not skew the comparison
        return asyncio.run(_measure(server, concurrency, peak_s, overload_s, factor, probes))


async def _measure(
    server: Server, concurrency: int, peak_s: float, overload_s: float, factor: float, probes: list[Probes]
) -> Run:
    load = _Load(server.gateway)
    idle_latency_s = statistics.median([await load.lone_latency_s() for _ in range(7)])
    peak_before = await load.closed_loop(concurrency, peak_s)
    rate = factor * peak_before.tokens_per_s / _MEAN_OUTPUT_TOKENS

    async def recover() -> float:
        await asyncio.sleep(overload_s)
        return await load.time_until_normal(idle_latency_s)

    overload, memory, recovery_s = await asyncio.gather(
        load.open_loop(rate, overload_s), _watch_memory(server, overload_s), recover()
    )
    peak_after = await load.closed_loop(concurrency, peak_s)
    return Run(peak_before, overload, peak_after, memory, idle_latency_s, recovery_s, probes)


async def _watch_memory(server: Server, duration_s: float) -> list[int]:
    readings, began_at_s = [], time.monotonic()
    for index in range(_MEMORY_READINGS):
        await asyncio.sleep(began_at_s + duration_s * index / _MEMORY_READINGS - time.monotonic())
        readings.append(await asyncio.to_thread(memory_bytes, server))
    return readings


class _Load:
    def __init__(self, address: str) -> None:
        self._address, self._rng = address, random.Random(0)

    async def closed_loop(self, concurrency: int, duration_s: float) -> Phase:
        phase = Phase([], time.monotonic(), duration_s)

        async def user() -> None:
            while (now_s := time.monotonic()) < phase.began_at_s + duration_s:
                phase.sent.append(await self._send(now_s, self._rng.choice(_OUTPUT_TOKENS)))

        await asyncio.gather(*(user() for _ in range(concurrency)))
        return phase

    async def open_loop(self, rate: float, duration_s: float) -> Phase:
        """Poisson arrivals, whatever becomes of the earlier ones."""
        phase = Phase([], time.monotonic(), duration_s)

        async def arrive(due_at_s: float) -> None:
            phase.sent.append(await self._send(due_at_s, self._rng.choice(_OUTPUT_TOKENS)))

        due_at_s = phase.began_at_s
        async with asyncio.TaskGroup() as group:
            while rate and (due_at_s := due_at_s + self._rng.expovariate(rate)) < phase.began_at_s + duration_s:
                await asyncio.sleep(due_at_s - time.monotonic())
                group.create_task(arrive(due_at_s))
        return phase

    async def lone_latency_s(self) -> float:
        sent = await self._send(time.monotonic(), _OUTPUT_TOKENS[0])
        return sent.latency_s if sent.outcome is Outcome.COMPLETED else math.inf

    async def time_until_normal(self, idle_latency_s: float) -> float:
        """Sends one request after another. Returns when the first of a few in a row with a normal latency was sent."""
        began_at_s, normal_sent_at_s = time.monotonic(), []
        while (sent_at_s := time.monotonic()) < began_at_s + _TIMEOUT_S:
            if await self.lone_latency_s() <= _NORMAL_FACTOR * idle_latency_s:
                normal_sent_at_s.append(sent_at_s)
            else:
                normal_sent_at_s.clear()
                await asyncio.sleep(0.02)
            if len(normal_sent_at_s) == _NORMAL_IN_A_ROW:
                return normal_sent_at_s[0] - began_at_s
        return math.inf

    async def _send(self, due_at_s: float, output_tokens: int) -> Sent:
        prompt, outcome = tuple(self._rng.choices(range(10, 300), k=_PROMPT_TOKENS)), Outcome.FAILED
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S):
                outcome = await stream_completion(self._address, prompt, output_tokens)
        return Sent(outcome, output_tokens, due_at_s, time.monotonic())
