"""The order of the queue: by priority, then by a fair share of tokens among users, then by arrival.

Each user has a virtual token counter, as in VTC ("Fairness in Serving Large Language Models"). It counts the tokens
computed for the user, and the user with the lowest count is admitted next. Each priority has a virtual clock, which is
about the count of a user who gets exactly a fair share. A user who starts to wait is lifted to the clock, so time
spent idle earns no credit.

For example, the `clock` is at 1,000. Alice has `tokens` 1,200 and two running sequences. Bob has `tokens` 700, one
running sequence and none waiting, so his `counter` is the clock's 1,000. Now each sends a request, and Bob's `tokens`
are lifted to that 1,000. A `standing` is the counter plus a deposit for each running sequence: 1,200 + 2 * 64 = 1,328
for Alice, and 1,000 + 64 = 1,064 for Bob. Bob's is lower, so his request is admitted first.
"""

import bisect
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from steadylm.scheduler.sequence import Sequence

DEPOSIT_TOKENS = 64
"""Counted for each running sequence, for its coming output. Without it, one user would take all slots that are free."""

_MAX_IDLE_DEBTORS = 1024
_ARRIVAL = attrgetter("request.id")


@dataclass(eq=False, slots=True)
class Account:
    """One user at one priority. It exists while the user has a sequence in the engine."""

    priority: int
    user: str
    tokens: float
    """The virtual token counter."""
    num_sequences: int = 0
    num_running: int = 0
    num_waiting: int = 0


@dataclass
class _Level:
    """The users of one priority."""

    clock: float = 0.0
    accounts: dict[str, Account] = field(default_factory=dict)
    idle_debtors: OrderedDict[str, float] = field(default_factory=OrderedDict)
    """The counters of users who left while ahead of the clock, so that one request at a time is no way around them."""


class FairShares:
    """The users' counters. The ranks of DP attention share one of these, and each has its own `WaitingQueue`."""

    def __init__(self) -> None:
        self.levels: dict[int, _Level] = {}
        self.queues: list[WaitingQueue] = []

    def open(self, priority: int, user: str) -> Account:
        """Returns the account for a new sequence."""
        level = self.levels.setdefault(priority, _Level())
        if user not in level.accounts:
            level.accounts[user] = Account(priority, user, level.idle_debtors.pop(user, level.clock))
        level.accounts[user].num_sequences += 1
        return level.accounts[user]

    def close(self, account: Account) -> None:
        """One of the account's sequences is gone."""
        account.num_sequences -= 1
        if account.num_sequences:
            return
        level = self.levels[account.priority]
        del level.accounts[account.user]
        if not level.accounts:
            del self.levels[account.priority]
        elif account.tokens > level.clock:
            level.idle_debtors[account.user] = account.tokens
            if len(level.idle_debtors) > _MAX_IDLE_DEBTORS:
                level.idle_debtors.popitem(last=False)

    def is_contested(self, priority: int) -> bool:
        return len(self.levels[priority].accounts) > 1

    def counter(self, account: Account) -> float:
        """Only a user who is kept waiting can fall behind the clock."""
        return account.tokens if account.num_waiting else max(account.tokens, self.levels[account.priority].clock)

    def standing(self, account: Account) -> float:
        """Within a priority, the account with the lowest standing is served first."""
        return self.counter(account) + DEPOSIT_TOKENS * account.num_running

    def refund_deposit(self, account: Account) -> None:
        """One of the account's sequences has stopped running. Nothing else lowers a standing."""
        account.num_running -= 1
        for queue in self.queues:
            queue.reposition(account)

    def advance_clock(self, priority: int, num_tokens: int) -> None:
        """A step computes `num_tokens` for this priority.

        The clock keeps up with the waiting user who is furthest behind. It also moves by an equal share of the tokens,
        or else an endless supply of new users, who all start at the clock, would starve a user who is ahead of it.
        """
        level = self.levels[priority]
        if firsts := [first for queue in self.queues if (first := queue.first(priority))]:
            furthest_behind = min(first.account.tokens for first in firsts)
            level.clock = max(level.clock + num_tokens / len(level.accounts), furthest_behind)
        else:
            level.clock += num_tokens  # nobody waits, so nobody runs up a debt


class _Place(NamedTuple):
    """An account's place in the queue. Tuples compare field by field, and no two have the same `sequence_id`."""

    priority: int
    standing: float
    sequence_id: int
    account: Account
    position: int = 0
    """The index of the sequence in its account's line."""


class WaitingQueue:
    """A line of sequences for each account, in order of arrival. A preempted sequence keeps its time of arrival.

    Standings rise in every step, so a recorded place may be too good. It is corrected when it reaches the front.
    """

    def __init__(self, shares: FairShares) -> None:
        self._shares, self._length = shares, 0
        self._lines: dict[Account, list[Sequence]] = {}
        self._places: dict[Account, _Place] = {}
        self._order: list[_Place] = []
        shares.queues.append(self)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator["Sequence"]:
        """Yields the sequences in the order in which they would be admitted if there were room for all."""
        heap: list[_Place] = []
        unseen = iter(self._order)
        recorded = next(unseen, None)
        while recorded or heap:
            if recorded and (not heap or recorded[:3] < heap[0][:3]):
                heapq.heappush(heap, self._current_place(recorded.account))
                recorded = next(unseen, None)
                continue
            priority, standing, _, account, position = heapq.heappop(heap)
            line = self._lines[account]
            yield line[position]
            if position + 1 < len(line):
                standing += line[position].length + DEPOSIT_TOKENS
                heapq.heappush(heap, _Place(priority, standing, line[position + 1].request.id, account, position + 1))

    def overtakers(self, max_scanned: int) -> Iterator["Sequence"]:
        """Yields the sequences that may start out of order.

        Where users compete, none passes an earlier one of its own user. That would keep the user's standing high, and
        the earlier one could wait forever.
        """
        for sequence in itertools.islice(self, max_scanned):
            if sequence is self._lines[sequence.account][0] or not self._shares.is_contested(sequence.account.priority):
                yield sequence

    def first(self, priority: int | None = None) -> "Sequence | None":
        """The next sequence to admit, of all or of one priority."""
        index = 0 if priority is None else bisect.bisect_left(self._order, (priority,))
        while index < len(self._order) and priority in (None, (place := self._order[index]).priority):
            if place.standing == self._shares.standing(place.account):
                return self._lines[place.account][0]
            self.reposition(place.account)
        return None

    def add(self, sequence: "Sequence") -> None:
        account = sequence.account
        account.tokens = self._shares.counter(account)
        account.num_waiting += 1
        self._length += 1
        bisect.insort(self._lines.setdefault(account, []), sequence, key=_ARRIVAL)
        self.reposition(account)

    def remove(self, sequence: "Sequence") -> None:
        account, line = sequence.account, self._lines[sequence.account]
        account.num_waiting -= 1
        self._length -= 1
        del line[bisect.bisect_left(line, sequence.request.id, key=_ARRIVAL)]
        if not line:
            del self._lines[account]
        self.reposition(account)

    def reposition(self, account: Account) -> None:
        if place := self._places.pop(account, None):
            del self._order[bisect.bisect_left(self._order, place)]
        if account in self._lines:
            self._places[account] = place = self._current_place(account)
            bisect.insort(self._order, place)

    def _current_place(self, account: Account) -> _Place:
        return _Place(account.priority, self._shares.standing(account), self._lines[account][0].request.id, account)
