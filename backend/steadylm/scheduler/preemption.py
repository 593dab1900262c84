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

CLEARLY_MORE = 1.5
PATIENCE_STEPS = 4
"""While sequences end more often than this, their room is enough for fairness. A victim has also run for this long."""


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
    least = CLEARLY_MORE * own.load(capacity)
    return sorted((account for account, load in loads.items() if load >= least), key=lambda account: -loads[account])


def victim_for_blocks(running: list[Sequence], capacity: Capacity, shares: FairShares) -> Sequence:
    """The pool is empty. Returns the last running sequence, or the last of a user who holds clearly more."""
    last = running[-1]
    if shares.is_contested(last.account.priority):
        holdings = _holdings(running, last.account.priority)
        if accounts := _holding_clearly_more(holdings[last.account], holdings, capacity):
            return holdings[accounts[0]].sequences[-1]
    return last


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
        self._among_equals, self._holdings = among_equals, dict[Account, _Holding]()
        self._batch_slots, self._blocks = capacity.max_batch_size - len(running), kv.num_spare
        self._released = Counter[int]()
        self._blocks += sum(kv.blocks_released(sequence, self._released) for sequence in leaving)
        self._chosen: set[Sequence] = set()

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

    def _choose(self, victim: Sequence) -> Sequence:
        self._chosen.add(victim)
        self._batch_slots += 1
        self._blocks += self._kv.blocks_promised(victim) + self._kv.blocks_released(victim, self._released)
        return victim

    def _eligible(self, sequence: Sequence) -> Iterator[Sequence]:
        """Yields the sequences that may give way to this one: lower priorities, and then users who hold more."""
        for other in reversed(self._running):
            if other.account.priority <= sequence.account.priority:
                break
            if other not in self._chosen:
                yield other
        if not self._among_equals:
            return
        self._holdings = self._holdings or _holdings(self._running, sequence.account.priority)
        own = self._holdings.setdefault(sequence.account, _Holding())
        standing = self._shares.standing(sequence.account) + own.added_standing
        own.add(sequence)
        own.added_standing += sequence.length + DEPOSIT_TOKENS
        while victim := self._take_from_another_user(own, standing):
            yield victim

    def _take_from_another_user(self, own: _Holding, own_standing: float) -> Sequence | None:
        for account in _holding_clearly_more(own, self._holdings, self._capacity):
            holding = self._holdings[account]
            if self._shares.standing(account) + holding.added_standing - DEPOSIT_TOKENS <= own_standing:
                continue  # the victim would be first in the queue, and take its own place again
            for victim in reversed(holding.sequences[1:]):
                if victim.batch_slot is not None and victim.length - victim.length_at_admission >= PATIENCE_STEPS:
                    holding.remove(victim)
                    holding.added_standing -= DEPOSIT_TOKENS
                    return victim
        return None
