"""`PrefillLimit`: how many tokens of long prompts a step may have while streams wait for it to end.

The limit is one of time. A token's cost is estimated from the model's shape, in units of a token at position 0. For
example, attention doubles the cost of SmolLM2-135M's tokens by position 3,072. The time that a unit takes is measured,
so it reflects the model's size, the precision, the cores and whatever else runs on them.
"""

import bisect
import math
from collections import deque

from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import SchedulerOutput

TARGET_S = 0.5
"""The time that long prompts may add to a step, and so to the gap between a stream's tokens."""
FIXED_TIME_MULTIPLE = 16
"""They may take this many times a step's fixed time if that is longer, because every step reads all the weights."""
CHUNK_MULTIPLE = 32
"""Limits are multiples of this, so that steps have few shapes. A CPU records a graph for each shape."""

_NUM_RECENT_STEPS = 4
"""The fastest of so many counts. A pause, a compilation or a tiny chunk can only make a step look too slow."""


class PrefillLimit:
    """It reads no clock: the model runner reports how long each step took."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._seconds_per_cost: deque[float] = deque(maxlen=_NUM_RECENT_STEPS)
        self._fixed_s: float | None = None

    def record(self, plan: SchedulerOutput, has_prefill: bool, elapsed_s: float) -> None:
        """Steps that prefill give the speed. The fastest step that only decodes gives the fixed time."""
        if has_prefill:
            cost = sum(map(self._cost, plan.starts.tolist(), plan.counts.tolist()))
            self._seconds_per_cost.append(elapsed_s / cost)
        elif self._fixed_s is None or elapsed_s < self._fixed_s:
            self._fixed_s = elapsed_s

    def tokens_from(self, start: int) -> int:
        """The most tokens of a chunk that begins at position `start`."""
        most = self._capacity.max_prefill_while_decoding
        assert most
        allowed_cost = min(self._cost_within_time(), most)
        sizes = range(CHUNK_MULTIPLE, most + 1, CHUNK_MULTIPLE)
        num_fitting = bisect.bisect_right(sizes, allowed_cost, key=lambda size: self._cost(start, size))
        return min(max(num_fitting, 1) * CHUNK_MULTIPLE, most)

    def _cost(self, start: int, count: int) -> float:
        """Estimates the cost of `count` tokens from position `start`, taking the middle one as typical."""
        middle = start + count / 2
        return count * (
            1 + sum(each.per_position * min(middle, each.window) for each in self._capacity.attention_costs)
        )

    def _cost_within_time(self) -> float:
        seconds_per_cost = min(self._seconds_per_cost, default=0)
        allowed_s = max(TARGET_S, FIXED_TIME_MULTIPLE * (self._fixed_s or 0))
        return allowed_s / seconds_per_cost if seconds_per_cost else math.inf
