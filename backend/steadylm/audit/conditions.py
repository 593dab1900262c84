"""The conditions under which the audit repeats its requests. Each differs from its reference in one way.

A probe is a request whose answers are compared. The other requests only make load, or are aborted.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from steadylm.audit.answers import Answer
from steadylm.audit.client import AuditClient, AuditError
from steadylm.audit.prompts import AuditRequest, make_request

Job = Callable[[], Awaitable[object]]

_REQUESTS_PER_PROBE = 11
"""What `Auditor.run` sends for each probe, counting the requests that only make load or are aborted."""
_MAX_EVENTS_BEFORE_ABORT = 6


class Workload(NamedTuple):
    num_probes: int
    """The number of probes in each condition. Half are greedy and half are seeded."""
    max_tokens: int
    concurrency: int
    seed: int

    @property
    def num_requests(self) -> int:
        return self.num_probes * _REQUESTS_PER_PROBE


class Trial(NamedTuple):
    probe: AuditRequest
    reference: Answer
    answer: Answer


class Condition(NamedTuple):
    name: str
    trials: list[Trial]


class Auditor:
    def __init__(self, client: AuditClient, workload: Workload) -> None:
        self._client, self._workload, self._rng = client, workload, random.Random(workload.seed)

    async def run(self) -> AsyncIterator[Condition]:
        """Yields each condition as it is completed. Raises `AuditError` at the first request that fails."""
        probes, cold, warm, repeated = self._new_probes(), [], [], []
        for probe in probes:  # back to back, so that even a cache of one prompt is hit
            cold.append(await self._client.ask(probe))
            warm.append(await self._client.ask(probe))
            repeated.append(await self._client.ask(probe))
        if not any(answer.text or answer.tokens for answer in cold):
            raise AuditError("All of the server's answers are empty, so there is nothing to compare.")
        yield _condition("Repeated alone", probes, warm, repeated)
        yield _condition("Cold cache", probes, warm, cold)
        yield _condition("Under load", probes, warm, await self._ask_beside(probes, self._load()))
        yield _condition("Beside aborted streams", probes, warm, await self._ask_beside(probes, self._aborts(probes)))

        probes = self._new_probes()
        loaded = await self._ask_beside(probes, self._load())
        yield _condition("Cold cache, under load", probes, [await self._client.ask(each) for each in probes], loaded)

    def _new_probes(self) -> list[AuditRequest]:
        count, max_tokens = self._workload.num_probes, self._workload.max_tokens
        return [make_request(self._rng, max_tokens, is_seeded=index % 2 == 1) for index in range(count)]

    def _other_request(self) -> AuditRequest:
        """Its length is random, so that requests join and leave the server's batch at different steps."""
        return make_request(self._rng, self._rng.randint(1, self._workload.max_tokens), is_seeded=True)

    def _load(self) -> list[Job]:
        return [partial(self._client.ask, self._other_request()) for _ in range(self._workload.num_probes)]

    def _aborts(self, probes: Sequence[AuditRequest]) -> list[Job]:
        """Half of the aborted streams have a probe's own prompt, and so may share its KV blocks."""
        return [
            partial(self._client.abort, request, self._rng.randint(0, _MAX_EVENTS_BEFORE_ABORT))
            for request in (*probes, *self._new_probes())
        ]

    async def _ask_beside(self, probes: Sequence[AuditRequest], others: Sequence[Job]) -> list[Answer]:
        """Runs the probes and the other jobs in a random order, `concurrency` at a time."""
        answers: dict[AuditRequest, Answer] = {}

        async def ask(probe: AuditRequest) -> None:
            answers[probe] = await self._client.ask(probe)

        jobs: list[Job] = [*(partial(ask, probe) for probe in probes), *others]
        self._rng.shuffle(jobs)

        async def work() -> None:
            while jobs:
                await jobs.pop()()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(self._workload.concurrency):
                    workers.create_task(work())
        except* AuditError as errors:
            raise errors.exceptions[0] from None
        return [answers[probe] for probe in probes]


def _condition(
    name: str, probes: Sequence[AuditRequest], references: Sequence[Answer], answers: Sequence[Answer]
) -> Condition:
    return Condition(name, [Trial(*each) for each in zip(probes, references, answers, strict=True)])
