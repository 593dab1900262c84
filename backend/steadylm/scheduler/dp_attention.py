"""Scheduling for DP attention, where each rank has its own sequences, batch slots and KV cache.

Sequences wait in one shared queue until a rank has a free batch slot, or a sequence that must give way to them. A step
is the ranks' plans concatenated, and all ranks run it. Batch slot `n` and block copy `n` belong to rank
`n % num_ranks`. Block numbers are local to a rank.
"""

import itertools
import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from steadylm.protocol.outputs import EngineOutputs, SchedulerStats, WaitReason
from steadylm.protocol.request import SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.fair_share import Account
from steadylm.scheduler.output import Matcher, ModelRunnerOutput, SchedulerOutput, SchedulerOutputBuilder
from steadylm.scheduler.preemption import PREEMPTION_RATIO
from steadylm.scheduler.prefix_affinity import PrefixAffinity, request_keys
from steadylm.scheduler.scheduler import HEADROOM_TOKENS, Scheduler
from steadylm.scheduler.sequence import Sequence

_PER_RANK_LIMITS = ("max_batch_size", "max_num_tokens", "num_blocks", "num_cpu_blocks")
_PLAN_ARRAYS = ("new_blocks", "sequence_ids", "batch_slots", "starts", "counts", "sampled", "draft_counts")


def total_capacity(per_rank: Capacity, num_ranks: int) -> Capacity:
    limits = {name: getattr(per_rank, name) * num_ranks for name in _PER_RANK_LIMITS}
    return replace(per_rank, attention_dp_size=num_ranks, **limits)


def rank_capacity(total: Capacity, num_ranks: int) -> Capacity:
    return replace(total, attention_dp_size=1, **{name: getattr(total, name) // num_ranks for name in _PER_RANK_LIMITS})


def runner_capacity(per_rank: Capacity, num_ranks: int) -> Capacity:
    """A rank's model runner sees the batch slots and tokens of all ranks, but only its own blocks."""
    total = total_capacity(per_rank, num_ranks)
    return replace(total, num_blocks=per_rank.num_blocks, num_cpu_blocks=per_rank.num_cpu_blocks)


def with_own_copies(plan: SchedulerOutput, rank: int, num_ranks: int) -> SchedulerOutput:
    """Leaves out the other ranks' copies. Their offload copies stay but are empty, so that all see the same ids end."""
    if plan.state_loads or plan.state_saves:
        loads = tuple(each for each in plan.state_loads if each.batch_slot % num_ranks == rank)
        saves = tuple(each for each in plan.state_saves if each.batch_slot % num_ranks == rank)
        plan = replace(plan, state_loads=loads, state_saves=saves)
    copies = (copy if copy.id % num_ranks == rank else copy._replace(blocks=(), cpu_blocks=()) for copy in plan.copies)
    if any(admission.forks for admission in plan.admissions):
        own = (each if each.batch_slot % num_ranks == rank else each._replace(forks=()) for each in plan.admissions)
        plan = replace(plan, admissions=tuple(own))
    return replace(plan, copies=tuple(copies)) if plan.copies else plan


@dataclass(frozen=True)
class _JointPlan(SchedulerOutput):
    rank_plans: tuple[SchedulerOutput, ...] = ()


class _JointCPUCache:
    def __init__(self, ranks: list[Scheduler]) -> None:
        self._caches = [rank.cpu_cache for rank in ranks]

    @property
    def in_flight(self) -> bool:
        return any(cache.in_flight for cache in self._caches)

    def copy_ended(self, copy_id: int) -> None:
        local_id, rank = divmod(copy_id, len(self._caches))
        self._caches[rank].copy_ended(local_id)


class DPAttentionScheduler:
    """Has the interface of a `Scheduler`, and contains one for each rank.

    The shared queue is one more `Scheduler`, with no batch slots. So every sequence has exactly one owner at any time.
    """

    def __init__(self, make_scheduler: Callable[[Capacity], Scheduler], per_rank: Capacity, num_ranks: int) -> None:
        self.queue = make_scheduler(replace(per_rank, max_batch_size=0, num_cpu_blocks=0))
        self.ranks = [make_scheduler(per_rank) for _ in range(num_ranks)]
        for index, rank in enumerate(self.ranks):
            rank.free_batch_slots[:] = (batch_slot * num_ranks + index for batch_slot in rank.free_batch_slots)
            rank.join(self.queue)  # LoRA slots are shared, because every rank computes a shard of every token's MLP
        self.capacity, self.speculation = total_capacity(per_rank, num_ranks), self.queue.speculation
        self.sequences = ChainMap(self.queue.sequences, *(rank.sequences for rank in self.ranks))
        self.cpu_cache = _JointCPUCache(self.ranks)
        self._affinity, self._drafts_in_flight, self._num_steps = PrefixAffinity(), False, 0
        self._empty_plan = SchedulerOutputBuilder().build()

    def add(self, request: SequenceRequest, matcher: Matcher | None = None) -> None:
        self.queue.add(request, matcher)

    def cancel(self, sequence_id: int) -> None:
        for scheduler in (self.queue, *self.ranks):
            scheduler.cancel(sequence_id)

    def schedule(self) -> SchedulerOutput:
        if self._drafts_in_flight:
            return self._empty_plan
        usages: dict[int, list[_RankUsage]] = {}  # by priority; counting visits every sequence, so it is done once
        while (sequence := self.queue.waiting.first()) and (loads := self._open_ranks(sequence, usages)):
            chosen = self._affinity.choose(request_keys(sequence.request), loads)
            if usage := usages.get(sequence.account.priority):
                usage[chosen].add(sequence)
            self.ranks[chosen].add(sequence.request, sequence.matcher)
            self.queue.cancel(sequence.request.id)  # only now, so that the user's account stays open
        # The rank with the most urgent waiting sequence has the first pick of the LoRA slots.
        by_urgency = sorted(self.ranks, key=_urgency)
        plans = {rank: rank.schedule() for rank in by_urgency}
        plan = _join([plans[rank] for rank in self.ranks])
        if encoder_cache := self.queue.encoder_cache:  # all ranks share it, so it is planned once
            running = sorted(itertools.chain(*(rank.running for rank in self.ranks)), key=attrgetter("priority_key"))
            num_tokens = min(rank.encoder_budget for rank in self.ranks)
            plan = replace(plan, encoder=encoder_cache.plan(running, plan.admissions, num_tokens))
        self._drafts_in_flight = plan.verifies
        return plan

    def complete(self, plan: SchedulerOutput, result: ModelRunnerOutput) -> EngineOutputs:
        if plan.verifies:
            self._drafts_in_flight = False
        if len(plan):
            self._num_steps += 1
        plans = plan.rank_plans if isinstance(plan, _JointPlan) else (plan,) * len(self.ranks)
        reports = list(map(Scheduler.complete, self.ranks, plans, _split(result, plans)))
        queued = len(self.queue.waiting)
        queue_stats = SchedulerStats(queued=queued, waiting_for=WaitReason.BATCH_SLOT if queued else None)
        stats = sum((report.stats for report in reports), SchedulerStats()) + queue_stats
        if self.queue.encoder_cache:
            stats = self.queue.encoder_cache.with_stats(stats)
        return EngineOutputs(
            sum((report.outputs for report in reports), ()),
            replace(stats, iteration=self._num_steps),
            prompt_logprobs=result.prompt_logprobs,
            prefilled=sum((report.prefilled for report in reports), ()),
            verified=sum((report.verified for report in reports), ()),
        )

    def _open_ranks(self, sequence: Sequence, usages: "dict[int, list[_RankUsage]]") -> dict[int, int]:
        """Returns the ranks that can take the sequence, each with its load. A free batch slot is better than a claim.

        While a rank waits for a LoRA slot, no rank takes new sequences that use an adapter, unless they have a higher
        priority. They could keep every LoRA slot busy forever.
        """
        priority, shares = sequence.account.priority, self.queue.shares
        if sequence.request.lora_name:
            has_room_for = self.queue.lora_slots.has_room_for
            for first in (rank.waiting.first() for rank in self.ranks):
                if first and first.account.priority <= priority and not has_room_for(first.request.lora_name):
                    return {}
        num_slots = self.ranks[0].capacity.max_batch_size
        loads = {index: len(rank.sequences) for index, rank in enumerate(self.ranks)}
        free = {index: load for index, load in loads.items() if load < num_slots}
        is_lowest = max(shares.levels) == priority
        if is_lowest and (free or not shares.is_contested(priority)):
            return free
        if priority not in usages:
            usages[priority] = [_RankUsage(rank, priority) for rank in self.ranks]
        claims = {index: usage.load_if_claimed(sequence) for index, usage in enumerate(usages[priority])}
        claimable = {index: load for index, load in claims.items() if load is not None}
        if is_lowest:
            return claimable
        # Prefer the ranks where preempting lower priorities frees enough blocks. On another, it would have to wait.
        lacking = {index: usages[priority][index].blocks_lacking(sequence) for index in claimable}
        least = min(lacking.values(), default=0)
        best = {index: load for index, load in claimable.items() if lacking[index] == least}
        return {index: load for index, load in free.items() if index in best} or best


def _urgency(rank: Scheduler) -> tuple[float, int]:
    first = rank.waiting.first()
    return first.priority_key if first else (math.inf, 0)


class _RankUsage:
    """What one rank holds for a priority and the higher ones. Lower priorities would give way, and are left out."""

    def __init__(self, rank: Scheduler, priority: int) -> None:
        self._capacity, self._counts, self._load, self._blocks = rank.capacity, Counter[Account](), 0, 0
        running = Counter(each.account for each in rank.running if each.account.priority == priority)
        self._most_running = max(running.values(), default=0)
        for sequence in rank.sequences.values():
            if sequence.account.priority <= priority:
                self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        self._counts[sequence.account] += 1
        self._load += 1
        self._blocks += self._blocks_for(sequence)

    def load_if_claimed(self, sequence: Sequence) -> int | None:
        """The number of sequences held, or None if the rank is full and none would give way to this one."""
        num_slots = self._capacity.max_batch_size
        if self._load < num_slots:
            return self._load
        is_unfair = self._most_running >= PREEMPTION_RATIO * (self._counts[sequence.account] + 1)
        # A sequence never leaves its rank, so claims must not drain the shared queue. As many may wait as can run.
        num_waiting = self._load - num_slots
        return self._load if is_unfair and num_waiting < num_slots else None

    def blocks_lacking(self, sequence: Sequence) -> int:
        """The blocks that the sequence would lack even if all lower priorities left. Sharing is not counted."""
        return max(self._blocks + self._blocks_for(sequence) - self._capacity.num_blocks, 0)

    def _blocks_for(self, sequence: Sequence) -> int:
        return self._capacity.blocks_needed(min(sequence.length + HEADROOM_TOKENS, sequence.max_length))


def _join(plans: list[SchedulerOutput]) -> _JointPlan:
    drafts, copies, first_entry = {}, [], 0
    for rank, plan in enumerate(plans):
        drafts.update({first_entry + entry: draft for entry, draft in plan.drafts.items()})
        copies += [copy._replace(id=copy.id * len(plans) + rank) for copy in plan.copies]
        first_entry += len(plan)
    return _JointPlan(
        admissions=sum((plan.admissions for plan in plans), ()),
        drafts=drafts,
        copies=tuple(copies),
        preempted=sum((plan.preempted for plan in plans), ()),
        verifies_in_parallel=all(plan.verifies_in_parallel for plan in plans if plan.verifies),
        state_loads=sum((plan.state_loads for plan in plans), ()),
        state_saves=sum((plan.state_saves for plan in plans), ()),
        rank_plans=tuple(plans),
        **{name: np.concatenate([getattr(plan, name) for plan in plans]) for name in _PLAN_ARRAYS},
    )


def _split(result: ModelRunnerOutput, plans: tuple[SchedulerOutput, ...]) -> Iterator[ModelRunnerOutput]:
    counts = (int(plan.sampled.sum()) for plan in plans)
    for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0)):
        top = {index - start: each for index, each in result.top_logprobs.items() if start <= index < end}
        yield result._replace(tokens=result.tokens[start:end], logprobs=result.logprobs[start:end], top_logprobs=top)
