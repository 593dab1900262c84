"""Which running sequences give way: to waiting sequences with a better claim, or when the KV cache runs out.

A lower priority always gives way to a higher one. Within a priority, a user gives way to one who holds clearly less of
the batch slots or of the KV cache. That never takes a user's oldest running sequence, and the user who gave way cannot
take the room back, so two users do not preempt each other in turns.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.fair_share import DEPOSIT_TOKENS, Account, FairShares
from steadylm.scheduler.kv_cache.manager import KVCacheManager
from steadylm.scheduler.sequence import Sequence

PREEMPTION_RATIO = 1.5
"""A user holds "clearly more" than another if it holds at least this many times as much."""

PATIENCE_STEPS = 4
"""How long an unfair wait may last before it leads to preemption. A victim has also run for this long."""


@dataclass
class _Holding:
    """The running sequences of one account, oldest first."""

    sequences: list[Sequence] = field(default_factory=list)
    num_tokens: int = 0
    added_standing: int = 0
    """The effect on the account's standing of the admissions and preemptions that have been chosen so far."""

    def add(self, sequence: Sequence) -> None:
        self.sequences.append(sequence)
        self.num_tokens += sequence.length

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        self.num_tokens -= sequence.length

    def load(self, capacity: Capacity) -> float:
        """The account's dominant share: its part of the batch slots or of the KV cache, whichever is greater."""
        return max(len(self.sequences) / capacity.max_batch_size, self.num_tokens / capacity.max_total_tokens)


def _holdings(running: list[Sequence], priority: int) -> dict[Account, _Holding]:
    holdings: dict[Account, _Holding] = {}
    for sequence in running:
        if (account := sequence.account).priority == priority:
            if account not in holdings:
                holdings[account] = _Holding()
            holdings[account].add(sequence)
    return holdings


def _holding_clearly_more(own: _Holding, holdings: dict[Account, _Holding], capacity: Capacity) -> list[Account]:
    """The accounts that have a sequence to spare for the owner of `own`. The one that holds most is first."""
    loads = {account: each.load(capacity) for account, each in holdings.items() if len(each.sequences) > 1}
    least = PREEMPTION_RATIO * own.load(capacity)
    return sorted((account for account, load in loads.items() if load >= least), key=lambda account: -loads[account])


def _first_to_give_way(holdings: dict[Account, _Holding], capacity: Capacity) -> Sequence:
    """Of one priority's sequences, returns the latest, or the latest of a user who holds clearly more than its user."""
    lasts = (holding.sequences[-1] for holding in holdings.values() if holding.sequences)
    last = max(lasts, key=lambda sequence: sequence.priority_key)
    if accounts := _holding_clearly_more(holdings[last.account], holdings, capacity):
        return holdings[accounts[0]].sequences[-1]
    return last


def victim_for_blocks(running: list[Sequence], capacity: Capacity, shares: FairShares) -> Sequence:
    """The pool is empty. Returns the sequence of the lowest priority that gives way."""
    lowest = running[-1].account.priority
    return _first_to_give_way(_holdings(running, lowest), capacity) if shares.is_contested(lowest) else running[-1]


class Patience:
    """Counts, for each priority, the steps in a row that have left the user who is furthest behind waiting unfairly.

    A wait is unfair if another user holds clearly more. Among users with like shares, sequences that end soon put that
    right, and nobody is preempted. Sequences that end without putting it right do not restart the count.
    """

    def __init__(self, capacity: Capacity, running: list[Sequence]) -> None:
        self._capacity, self._running, self._unfair_steps = capacity, running, Counter[int]()

    def count_wait(self, sequence: Sequence) -> None:
        """The sequence is the next of its priority, and this step has no room for it."""
        priority = sequence.account.priority
        holdings = _holdings(self._running, priority)
        own = holdings.pop(sequence.account, _Holding())
        own.add(sequence)
        if _holding_clearly_more(own, holdings, self._capacity):
            self._unfair_steps[priority] += 1
        else:
            self.reset(priority)

    def reset(self, priority: int) -> None:
        self._unfair_steps.pop(priority, None)

    def has_run_out(self, priority: int) -> bool:
        return self._unfair_steps[priority] >= PATIENCE_STEPS


class PreemptionPlanner:
    """Chooses victims for the next waiting sequences, which have one priority. It changes nothing, and lasts one step.

    With overlap, a victim keeps its room until its step completes. So the planner counts the room of the sequences that
    are `leaving` as free, and does not preempt twice for the same need.
    """

    def __init__(
        self,
        capacity: Capacity,
        kv: KVCacheManager,
        shares: FairShares,
        running: list[Sequence],
        leaving: Iterable[Sequence],
        among_equals: bool,
    ) -> None:
        self._capacity, self._kv, self._shares, self._running = capacity, kv, shares, running
        self._among_equals = among_equals
        self._holdings: dict[int, dict[Account, _Holding]] = {}  # by priority, and without the victims so far
        self._batch_slots, self._blocks = capacity.max_batch_size - len(running), kv.num_spare
        self._released = Counter[int]()
        self._blocks += sum(kv.blocks_released(sequence, self._released) for sequence in leaving)

    def victims_for(self, sequence: Sequence, required: Iterable[Sequence] = ()) -> list[Sequence] | None:
        """Returns the victims that make room for one more sequence, or None if no eligible ones would be enough.

        `required` are victims that the caller has chosen already. After None, the planner is used up.
        """
        kv = self._kv
        self._batch_slots -= 1
        self._blocks -= kv.admission_cost(sequence, kv.find_prefix(sequence), kv.headroom)
        victims = [self._choose(each) for each in required]
        eligible = self._eligible(sequence)
        while self._batch_slots < 0 or self._blocks < 0:
            if (victim := next(eligible, None)) is None:
                return None
            victims.append(self._choose(victim))
        return victims

    def _holdings_of(self, priority: int) -> dict[Account, _Holding]:
        if priority not in self._holdings:
            self._holdings[priority] = _holdings(self._running, priority)
        return self._holdings[priority]

    def _choose(self, victim: Sequence) -> Sequence:
        holding = self._holdings_of(victim.account.priority)[victim.account]
        holding.remove(victim)
        holding.added_standing -= DEPOSIT_TOKENS
        self._batch_slots += 1
        self._blocks += self._kv.blocks_promised(victim) + self._kv.blocks_released(victim, self._released)
        return victim

    def _eligible(self, sequence: Sequence) -> Iterator[Sequence]:
        """Yields the sequences that may give way to this one: lower priorities, and then users who hold more.

        The caller must `_choose` each one before it asks for the next.
        """
        priority = sequence.account.priority
        for lower in sorted((each for each in self._shares.levels if each > priority), reverse=True):
            holdings = self._holdings_of(lower)
            while any(holding.sequences for holding in holdings.values()):
                yield _first_to_give_way(holdings, self._capacity)
        if not self._among_equals:
            return
        holdings = self._holdings_of(priority)
        own = holdings.setdefault(sequence.account, _Holding())
        standing = self._shares.standing(sequence.account) + own.added_standing
        own.add(sequence)
        own.added_standing += sequence.length + DEPOSIT_TOKENS
        while victim := self._from_another_user(holdings, own, standing):
            yield victim

    def _from_another_user(
        self, holdings: dict[Account, _Holding], own: _Holding, own_standing: float
    ) -> Sequence | None:
        for account in _holding_clearly_more(own, holdings, self._capacity):
            holding = holdings[account]
            if self._shares.standing(account) + holding.added_standing - DEPOSIT_TOKENS <= own_standing:
                continue  # the victim would be first in the queue, and take its own place again
            for victim in reversed(holding.sequences[1:]):
                if victim.batch_slot is not None and victim.length - victim.length_at_admission >= PATIENCE_STEPS:
                    return victim
        return None
