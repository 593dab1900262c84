"""Admission control: the limits on live requests, and whose request gives way when one of them is reached.

A full queue that refused whoever came next would let a flood lock out everybody else. So a new request may displace
requests that have not started, if they have a lower priority, or the same priority and a user who holds clearly more
of the queue. The last in line goes first: the lowest priority, then the user who holds most, then the latest arrival.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator

from steadylm.config.settings import Settings
from steadylm.frontend.request_state import RequestState, SequenceState
from steadylm.protocol.errors import RequestError
from steadylm.scheduler.capacity import Capacity

_DISPLACEMENT_RATIO = 1.25
"""A user gives way only if it holds this many times as much. Users with similar shares leave each other alone."""
_MAX_DISPLACED = 256
"""The most requests that one new request displaces for one limit. It bounds the work of a refusal."""

_Account = tuple[int, str]  # a priority and a user


class _Limit:
    """One limit, and how much of it each account holds."""

    def __init__(self, size: int, unit: str, setting: tuple[str, int], cost: Callable[[SequenceState], int]) -> None:
        """`setting` is the name and value that errors give."""
        self.size, self.unit, self.setting, self.cost = size, unit, setting, cost
        self.used = 0
        self.held = Counter[_Account]()
        self.ranking: list[tuple[int, int, str]] = []
        """Sorted (priority, amount held, user), for the accounts that have a request to displace."""

    def cost_of(self, request: RequestState) -> int:
        return sum(map(self.cost, request.sequences))

    def charge(self, account: _Account, amount: int, is_displaceable: bool) -> None:
        priority, user = account
        entry = priority, self.held[account], user
        index = bisect.bisect_left(self.ranking, entry)
        if self.ranking[index : index + 1] == [entry]:
            del self.ranking[index]
        self.used += amount
        self.held[account] += amount
        if is_displaceable:
            bisect.insort(self.ranking, (priority, self.held[account], user))
        if not self.held[account]:
            del self.held[account]


class AdmissionControl:
    """Counts live sequences, their tokens and their image files against the `max_queued_*` settings."""

    def __init__(self, settings: Settings, capacity: Capacity) -> None:
        max_samples, max_tokens = settings.max_queued_requests, settings.max_queued_tokens
        self.limits = [
            _Limit(
                capacity.max_batch_size + max_samples,
                "samples",
                ("max_queued_requests", max_samples),
                lambda sequence: sequence.charged_samples,
            ),
            _Limit(
                capacity.max_total_tokens + max_tokens,
                "tokens",
                ("max_queued_tokens", max_tokens),
                lambda sequence: sequence.charged_tokens,
            ),
        ]
        if capacity.vision:
            max_bytes = settings.max_queued_image_bytes
            size = max(max_bytes, settings.max_image_bytes)  # so that any one request fits
            setting = ("max_queued_image_bytes", max_bytes)
            self.limits.append(_Limit(size, "image bytes", setting, lambda sequence: sequence.charged_image_bytes))
        self._displaceable: dict[_Account, dict[RequestState, None]] = {}  # in order of arrival

    def find_room(self, request: RequestState) -> dict[RequestState, RequestError]:
        """Returns the requests that must leave for this one to fit, each with its error, or refuses this one."""
        for limit in self.limits:
            if (needed := limit.cost_of(request)) > limit.size:
                setting, value = limit.setting
                problem = (
                    f"and the batch rows make {needed} {limit.unit}; the limit is {limit.size}."
                    f" Ask for fewer, or raise {setting} from {value} to at least {value + needed - limit.size}"
                )
                raise RequestError.invalid(request.options.width_field, problem)
        displaced: dict[RequestState, RequestError] = {}
        for limit in self.limits:
            excess = limit.used + limit.cost_of(request) - limit.size - sum(map(limit.cost_of, displaced))
            if excess <= 0:
                continue
            error = RequestError.queue_full(*limit.setting, is_displaced=True)
            for count, victim in enumerate(self._last_in_line(limit, request), 1):
                if victim not in displaced and limit.cost_of(victim):
                    displaced[victim] = error
                    excess -= limit.cost_of(victim)
                if excess <= 0 or count == _MAX_DISPLACED:
                    break
            if excess > 0:
                raise RequestError.queue_full(*limit.setting)
        return displaced

    def add(self, request: RequestState) -> None:
        account = _account_of(request)
        is_resumed = any(sequence.output_ids for sequence in request.sequences)  # its client has part of the answer
        if not is_resumed:
            self._displaceable.setdefault(account, {})[request] = None
        for limit in self.limits:
            limit.charge(account, limit.cost_of(request), account in self._displaceable)

    def protect(self, request: RequestState) -> None:
        """The request has started or is ending, so nothing displaces it any more."""
        account = _account_of(request)
        requests = self._displaceable.get(account, {})
        if request in requests:
            del requests[request]
            if not requests:
                del self._displaceable[account]
                for limit in self.limits:
                    limit.charge(account, 0, is_displaceable=False)

    def release(self, request: RequestState, sequence: SequenceState) -> None:
        self.protect(request)
        account = _account_of(request)
        for limit in self.limits:
            limit.charge(account, -limit.cost(sequence), account in self._displaceable)

    def _last_in_line(self, limit: _Limit, newcomer: RequestState) -> Iterator[RequestState]:
        """Yields the requests that the newcomer may displace, in the order in which they give way."""
        own_priority, _ = own_account = _account_of(newcomer)
        too_much = _DISPLACEMENT_RATIO * (limit.held[own_account] + limit.cost_of(newcomer))
        for priority, held, user in reversed(limit.ranking):
            if priority < own_priority or (priority == own_priority and held <= too_much):
                return
            for request in reversed(self._displaceable[priority, user]):
                yield request
                held -= limit.cost_of(request)
                if priority == own_priority and held <= too_much:
                    break


def _account_of(request: RequestState) -> _Account:
    first = request.sequences[0].request
    return first.priority, first.user
