"""Each step's plan, on its way from the first rank to the others.

All ranks then make the same calls to their runners, and so meet in the same collectives. Nothing comes back: a rank
that falls behind holds up the next collective.
"""

import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from steadylm.core.channel import Channel
from steadylm.core.request import Sampling, SequenceRequest
from steadylm.core.wire import Codec
from steadylm.engine.engine import Engine, StepRunner
from steadylm.models.ranks import Ranks
from steadylm.scheduling.plan import Admission, Copy, Draft, StepPlan, StepResult
from steadylm.scheduling.spread import with_own_copies


class _Admission(NamedTuple):
    """Only the first rank draws, so the others know no more of a request than what its passes depend on."""

    row: int
    request: SequenceRequest
    cached_tokens: int
    adapter_slot: int | None

    @classmethod
    def of(cls, admission: Admission) -> "_Admission":
        request = admission.request
        sampling = Sampling(seed=0, temperature=0, return_prompt_scores=request.sampling.return_prompt_scores)
        output_ids = tuple(admission.tokens[len(request.prompt_ids) :].tolist())
        plain = replace(request, sampling=sampling, output_ids=output_ids, bad_words=(), grammar="")
        return cls(admission.row, plain, admission.cached_tokens, admission.adapter_slot)

    def restored(self) -> Admission:
        tokens = np.array(self.request.prompt_ids + self.request.output_ids, np.int32)
        return Admission(self.row, self.request, tokens, self.cached_tokens, None, self.adapter_slot)


class _Draft(NamedTuple):
    entry: int
    size: int
    token_ids: tuple[int, ...]
    first_unread: int
    num_unread: int

    def restored(self) -> Draft:
        return Draft(self.size, self.token_ids, range(self.first_unread, self.first_unread + self.num_unread))


@dataclass(frozen=True)
class Order:
    ended_copies: tuple[int, ...]
    """Those that the plan counts on."""
    admissions: tuple[_Admission, ...]
    new_blocks: tuple[tuple[int, ...], ...]
    columns: tuple[tuple[int, ...], ...]
    drafts: tuple[_Draft, ...]
    copies: tuple[Copy, ...]
    verifies_in_parallel: bool

    @classmethod
    def of(cls, plan: StepPlan, ended_copies: Iterable[int] = ()) -> "Order":
        columns = plan.sequence_ids, plan.rows, plan.starts, plan.counts, plan.sampled, plan.draft_counts
        return cls(
            tuple(ended_copies),
            tuple(map(_Admission.of, plan.admissions)),
            plan.new_blocks.T.tolist(),
            np.array(columns).tolist(),
            tuple(
                _Draft(entry, d.size, d.token_ids, d.unread.start, len(d.unread)) for entry, d in plan.drafts.items()
            ),
            plan.copies,
            plan.verifies_in_parallel,
        )

    def plan(self) -> StepPlan:
        ids, rows, starts, counts, sampled, draft_counts = np.array(self.columns, np.int64)
        return StepPlan(
            tuple(admission.restored() for admission in self.admissions),
            np.array(self.new_blocks, np.int64).T,
            *(ids, rows, starts, counts, sampled.astype(bool), draft_counts),
            {draft.entry: draft.restored() for draft in self.drafts},
            self.copies,
            verifies_in_parallel=self.verifies_in_parallel,
        )


CODEC = Codec(Order)


class Leading:
    """The first rank's runner, which passes each plan on before it runs it."""

    def __init__(self, runner: StepRunner, ranks: Ranks, connections: list[socket.socket], timeout_s: float) -> None:
        for connection in connections:
            connection.settimeout(timeout_s)
        self._runner, self._channels = runner, [Channel(connection, CODEC) for connection in connections]
        self._ranks = ranks
        self._ended: list[int] = []

    def forward(self, plan: StepPlan) -> Any:
        Channel.send_to_all(self._channels, Order.of(plan, self._ended))
        self._ended.clear()
        return self._runner.forward(_own(plan, self._ranks))

    def sample(self, plan: StepPlan, forward: Any) -> Callable[[], StepResult]:
        return self._runner.sample(plan, forward)

    def ended_copies(self, wait: bool) -> list[int]:
        ended = list(self._runner.ended_copies(wait))
        self._ended += ended
        return ended


def follow(engine: Engine, ranks: Ranks, connection: socket.socket) -> NoReturn:
    channel = Channel(connection, CODEC)
    while True:
        for order in channel.receive():
            catch_up(engine.runner, order.ended_copies)
            engine.launch(_own(order.plan(), ranks))


def _own(plan: StepPlan, ranks: Ranks) -> StepPlan:
    return with_own_copies(plan, ranks.index, ranks.size) if ranks.attention_dp else plan


def catch_up(runner: StepRunner, ended_copies: tuple[int, ...]) -> None:
    """Wait for our part of the copies that have ended on the first rank. They end in the same order everywhere."""
    for copy_id in ended_copies:
        ours = next(iter(runner.ended_copies(wait=True)))
        assert ours == copy_id
