"""Decides when a stream's next response is due, so that delivery stays within the CPU time that it may take."""

from collections.abc import Callable
from typing import NamedTuple

_AUTO_MAX_GAP_S = 0.35
_MAX_BURST_S = 1 / 6
_MAX_DEBT_S = 10  # first and last responses are never delayed, so a rush of requests can overdraw the budget


class ResponseBudget(NamedTuple):
    """Responses a second, shared by all the streams that take one route."""

    auto_per_s: int
    """The rate that `stream_interval: auto` aims for."""
    max_per_s: int
    """The limit, whatever `stream_interval` says."""
    unpaced_streams: int = 0
    """With this many streams or fewer, `auto` sends every token at once."""


TRITON_BUDGET = ResponseBudget(auto_per_s=64, max_per_s=768)
"""For Triton's own clients. Each of their responses is a Triton response, which costs over a millisecond of CPU."""
SESSION_BUDGET = ResponseBudget(auto_per_s=3072, max_per_s=8192, unpaced_streams=32)
"""For a gateway's session. All the responses of one engine step share one Triton response."""


class Pacer:
    """Each response carries more tokens as the number of streams grows.

    Every running sequence counts as a stream here, even if it is not streamed or takes another route.
    """

    def __init__(
        self, stream_interval: int | str, budget: ResponseBudget, is_congested: Callable[[float], bool]
    ) -> None:
        """`is_congested(now_s)` says whether too many earlier responses are still on their way."""
        self._auto = not isinstance(stream_interval, int)
        self.min_tokens = stream_interval if isinstance(stream_interval, int) else 1
        self._budget, self.is_congested = budget, is_congested
        self._paid_until_s = 0.0  # when the responses sent so far would have been sent at the maximum rate

    def gap_s(self, now_s: float, num_streams: int, step_s: float = 0) -> float:
        """A stream's next response is due this long after its last one, if it has `min_tokens` by then."""
        is_paced = self._auto and num_streams > self._budget.unpaced_streams
        gap_s = min(num_streams / self._budget.auto_per_s, _AUTO_MAX_GAP_S) if is_paced else 0
        # Send early, by up to half the gap, if waiting for one more step would overshoot it. A lone stream never
        # sends early: its rate bounds what Triton buffers for a reader that has stalled.
        if num_streams > 1:
            gap_s -= min(step_s, gap_s / 2)
        if self._paid_until_s - now_s >= _MAX_BURST_S:  # over budget: equal shares
            gap_s = max(gap_s, num_streams / self._budget.max_per_s)
        return gap_s

    def record_response(self, now_s: float) -> None:
        paid_until_s = max(self._paid_until_s, now_s) + 1 / self._budget.max_per_s
        self._paid_until_s = min(paid_until_s, now_s + _MAX_DEBT_S)
