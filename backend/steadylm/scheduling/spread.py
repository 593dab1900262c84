"""Scheduling under attention data parallelism, where each rank has rows and a pool for its own sequences.

Sequences wait in one queue until a rank has a row for them. Each step is the ranks' plans end to end, and all ranks run
it. Row `r` and copy `r` are those of rank `r % ranks`, and a block's number is within its row's rank.
"""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from steadylm.core.affinity import Affinity, request_keys
from steadylm.core.request import SequenceRequest
from steadylm.core.results import StepReport, StepStats, Wait
from steadylm.scheduling.capacity import Capacity
from steadylm.scheduling.plan import PlanBuilder, StepPlan, StepResult
from steadylm.scheduling.scheduler import Scheduler

if TYPE_CHECKING:
    from steadylm.text.guides.matching import Matcher

_OF_EACH_RANK = ("max_batch_size", "max_num_tokens", "num_blocks", "num_host_blocks")
_ARRAYS = ("new_blocks", "sequence_ids", "rows", "starts", "counts", "sampled", "draft_counts")


def of_all(each: Capacity, ranks: int) -> Capacity:
    return replace(each, **{name: getattr(each, name) * ranks for name in _OF_EACH_RANK})


def of_each(whole: Capacity, ranks: int) -> Capacity:
    return replace(whole, **{name: getattr(whole, name) // ranks for name in _OF_EACH_RANK})


def of_runner(each: Capacity, ranks: int) -> Capacity:
    """It sees every row and token, and has its own blocks."""
    return replace(of_all(each, ranks), num_blocks=each.num_blocks, num_host_blocks=each.num_host_blocks)


def with_own_copies(plan: StepPlan, rank: int, ranks: int) -> StepPlan:
    """The others' keep their places in line, and move nothing."""
    copies = (copy if copy.id % ranks == rank else copy._replace(blocks=(), slots=()) for copy in plan.copies)
    return replace(plan, copies=tuple(copies)) if plan.copies else plan


@dataclass(frozen=True)
class _JointPlan(StepPlan):
    parts: tuple[StepPlan, ...] = ()


class _HostCaches:
    def __init__(self, ranks: list[Scheduler]) -> None:
        self._caches = [rank.host_cache for rank in ranks]

    @property
    def in_flight(self) -> bool:
        return any(cache.in_flight for cache in self._caches)

    def copy_ended(self, copy_id: int) -> None:
        own_id, rank = divmod(copy_id, len(self._caches))
        self._caches[rank].copy_ended(own_id)


class Spread:
    """Stands in for a `Scheduler`. The queue is one too, with no rows, so a sequence always has just one owner."""

    def __init__(self, scheduler: Callable[[Capacity], Scheduler], each: Capacity, size: int) -> None:
        self.queue = scheduler(replace(each, max_batch_size=0, num_host_blocks=0))
        self.ranks = [scheduler(each) for _ in range(size)]
        for index, rank in enumerate(self.ranks):
            rank.free_rows[:] = (row * size + index for row in rank.free_rows)
            rank.adapter_slots = self.queue.adapter_slots  # every rank has a part in every token
        self.capacity, self.speculation = of_all(each, size), self.queue.speculation
        self.sequences = ChainMap(self.queue.sequences, *(rank.sequences for rank in self.ranks))
        self.host_cache = _HostCaches(self.ranks)
        self._affinity, self._verifying, self._iterations = Affinity(), False, 0
        self._idle = PlanBuilder().build()

    def add(self, request: SequenceRequest, matcher: "Matcher | None" = None) -> None:
        self.queue.add(request, matcher)

    def cancel(self, sequence_id: int) -> None:
        for scheduler in (self.queue, *self.ranks):
            scheduler.cancel(sequence_id)

    def schedule(self) -> StepPlan:
        if self._verifying:
            return self._idle
        self._place()
        plans = {rank: rank.schedule() for rank in sorted(self.ranks, key=_first_in_line)}
        plan = _joined([plans[rank] for rank in self.ranks])
        self._verifying = plan.verifies
        return plan

    def complete(self, plan: StepPlan, result: StepResult) -> StepReport:
        self._verifying &= not plan.verifies
        self._iterations += bool(len(plan))
        parts = plan.parts if isinstance(plan, _JointPlan) else (plan,) * len(self.ranks)
        reports = list(map(Scheduler.complete, self.ranks, parts, _split(result, parts)))
        return StepReport(
            sum((report.outputs for report in reports), ()),
            self._stats([report.stats for report in reports]),
            prompt_scores=result.prompt_scores,
            prefilled=sum((report.prefilled for report in reports), ()),
            verified=sum((report.verified for report in reports), ()),
        )

    def _place(self) -> None:
        while self.queue.waiting and (loads := self._open_ranks()):
            sequence = self.queue.waiting[0]
            request = sequence.request
            self.queue.cancel(request.id)
            self.ranks[self._affinity.choose(request_keys(request), loads)].add(request, sequence.matcher)

    def _open_ranks(self) -> dict[int, int]:
        """With their loads. None is open while one waits for an adapter's slot, or the others could keep it forever."""
        has_room_for = self.queue.adapter_slots.has_room_for
        if not all(has_room_for(rank.waiting[0].request.adapter) for rank in self.ranks if rank.waiting):
            return {}
        loads = {index: len(rank.sequences) for index, rank in enumerate(self.ranks)}
        return {index: load for index, load in loads.items() if load < self.ranks[index].capacity.max_batch_size}

    def _stats(self, each: list[StepStats]) -> StepStats:
        queue = StepStats(queued=len(self.queue.waiting), waiting_for=Wait.ROW if self.queue.waiting else None)
        return replace(sum(each, StepStats()) + queue, iteration=self._iterations)


def _first_in_line(rank: Scheduler) -> tuple[int, ...]:
    """The rank with the oldest waiting sequence has the first pick of the adapters' slots."""
    return rank.waiting[0].rank if rank.waiting else ()


def _joined(plans: list[StepPlan]) -> _JointPlan:
    firsts = itertools.accumulate(map(len, plans), initial=0)
    return _JointPlan(
        admissions=sum((plan.admissions for plan in plans), ()),
        drafts={
            at + entry: draft for plan, at in zip(plans, firsts, strict=False) for entry, draft in plan.drafts.items()
        },
        copies=tuple(
            copy._replace(id=copy.id * len(plans) + rank) for rank, plan in enumerate(plans) for copy in plan.copies
        ),
        preempted=sum((plan.preempted for plan in plans), ()),
        verifies_in_parallel=all(plan.verifies_in_parallel for plan in plans if plan.verifies),
        parts=tuple(plans),
        **{name: np.concatenate([getattr(plan, name) for plan in plans]) for name in _ARRAYS},
    )


def _split(result: StepResult, plans: tuple[StepPlan, ...]) -> Iterator[StepResult]:
    counts = (int(plan.sampled.sum()) for plan in plans)
    for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0)):
        tops = {index - start: top for index, top in result.tops.items() if start <= index < end}
        yield result._replace(tokens=result.tokens[start:end], log_probs=result.log_probs[start:end], tops=tops)
