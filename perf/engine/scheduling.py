"""`python -m perf.engine.scheduling`: what a step costs the scheduler, and whether `max_tokens` affects the time."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import ModelRunnerOutput
from steadylm.scheduler.scheduler import Scheduler
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig
from steadylm_client import Client, Message
from tests.support.server import running_server

_ROWS, _QUEUED, _HISTORY, _STEPS, _RUNS = 4096, 10_000, 200_000, 100, 7
_QUESTIONS = ("Why is the sky blue?", "What does a lighthouse do?", "Describe a cat in two sentences.")


class _FullHouse:
    """Every row decodes, the queue stays long, and at each step some sequences finish and some are cancelled."""

    def __init__(self, history: int) -> None:
        self._scheduler, self._ids = Scheduler(Capacity(_ROWS, 8192, 8192, 65536, 32)), itertools.count()
        for _ in range(history // 1000):
            added = [self._add(max_tokens=1) for _ in range(1000)]
            for sequence_id in added[::2]:
                self._scheduler.cancel(sequence_id)
            while self._scheduler.sequences:
                self._step()
        while len(self._scheduler.running) < _ROWS - 32:
            self.step_ms()

    def step_ms(self) -> float:
        while len(self._scheduler.waiting) < _QUEUED:
            self._add()
        latest = list(itertools.islice(reversed(self._scheduler.sequences.values()), 4))
        began_at_s = time.process_time()
        for sequence in (*self._scheduler.running[-4:], *latest):
            self._scheduler.cancel(sequence.request.id)
        self._step()
        return 1000 * (time.process_time() - began_at_s)

    def _add(self, max_tokens: int = 0) -> int:
        index = next(self._ids)
        sampling = SamplingParams(max_tokens=max_tokens or 64 + index % 400)
        self._scheduler.add(SequenceRequest(index, index, 0, (index, *range(40)), sampling))
        return index

    def _step(self) -> None:
        plan = self._scheduler.schedule()
        count = int(plan.sampled.sum())
        self._scheduler.complete(plan, ModelRunnerOutput([7] * count, [0.0] * count))


def measure_step_cost() -> None:
    houses = {"new": _FullHouse(0), f"after {_HISTORY:,} requests, half cancelled": _FullHouse(_HISTORY)}
    times = zip(*([house.step_ms() for house in houses.values()] for _ in range(_STEPS)), strict=True)
    for name, steps_ms in zip(houses, times, strict=True):
        print(f"A step at {_ROWS:,} rows with {_QUEUED:,} queued, {name}: {statistics.median(steps_ms):.1f} ms")


def measure_search_cost() -> None:
    """Sixteen long prompts whose outputs match nothing, so that every step searches them all and drafts nothing."""
    for name, speculation in (
        ("without drafts", None),
        ("with n-grams", SpecDecodeConfig(NGramPlanner(8, True), 3, 16, 0.2)),
    ):
        scheduler, steps_us = Scheduler(Capacity(16, 16 * 8000, 8192, 4096, 32), speculation=speculation), []
        for index in range(16):
            scheduler.add(SequenceRequest(index, index, 0, tuple(range(index, index + 8000)), SamplingParams()))
        for token in range(10_000, 10_000 + _STEPS):
            began_at_s = time.process_time()
            scheduler.complete(scheduler.schedule(), ModelRunnerOutput([token] * 16, [0.0] * 16))
            steps_us.append(1e6 * (time.process_time() - began_at_s))
        print(f"A step at 16 rows of 8,000 tokens, {name}: {statistics.median(steps_us):.0f} microseconds")


def measure_absent_max_tokens() -> None:
    """The pool holds one context, so any reservation for the whole of it would serialise the three."""

    def ask(max_tokens: int | None, question: str) -> str:
        result = client.generate([Message(role="user", content=question)], max_tokens=max_tokens)
        assert result.finish_reason == "stop"
        return result.text

    def seconds(max_tokens: int | None) -> float:
        began_at_s = time.perf_counter()
        answers.add(tuple(pool.map(partial(ask, max_tokens), _QUESTIONS)))
        return time.perf_counter() - began_at_s

    answers: set[tuple[str, ...]] = set()
    with (
        running_server("--kv_cache_max_tokens=8192") as server,
        Client(server.grpc) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        seconds(512)
        ratios = [seconds(None) / seconds(512) for _ in range(_RUNS)]
    assert len(answers) == 1
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"Three chats without max_tokens take {statistics.median(ratios):.2f} ({spread}) of their time with 512")


if __name__ == "__main__":
    measure_step_cost()
    measure_search_cost()
    measure_absent_max_tokens()
