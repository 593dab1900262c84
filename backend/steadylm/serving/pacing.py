"""When a stream's next response is due.

A response costs Triton and the models over a millisecond of CPU. So all streams share a budget, and their tokens
merge as it gets tight.
"""

_AUTO_RESPONSES_PER_S, _AUTO_MAX_GAP_S = 64, 0.35
_MAX_RESPONSES_PER_S, _MAX_BURST = 768, 128
_MAX_DEBT_S = 10  # first and last responses are never held back, so a rush of requests can overdraw


class Pacer:
    def __init__(self, stream_interval: int | str) -> None:
        self._auto = not isinstance(stream_interval, int)
        self._min_tokens = stream_interval if isinstance(stream_interval, int) else 1
        self._paid_until_s = 0.0  # when the responses sent so far will have been earned at the maximum rate

    def is_due(self, now_s: float, sent_at_s: float, num_unsent: int, num_streams: int, step_s: float = 0) -> bool:
        """`auto` sends now if a further step like the last would overshoot its gap, but never at under half of it.

        A lone stream keeps to the rate, which bounds what Triton holds for a reader that has stalled.
        """
        gap_s = min(num_streams / _AUTO_RESPONSES_PER_S, _AUTO_MAX_GAP_S) if self._auto else 0
        gap_s -= min(step_s, gap_s / 2) if num_streams > 1 else 0
        if self._paid_until_s - now_s >= _MAX_BURST / _MAX_RESPONSES_PER_S:
            gap_s = max(gap_s, num_streams / _MAX_RESPONSES_PER_S)  # an equal share for each
        return num_unsent >= self._min_tokens and now_s - sent_at_s >= gap_s

    def spend(self, now_s: float) -> None:
        paid_until_s = max(self._paid_until_s, now_s) + 1 / _MAX_RESPONSES_PER_S
        self._paid_until_s = min(paid_until_s, now_s + _MAX_DEBT_S)
