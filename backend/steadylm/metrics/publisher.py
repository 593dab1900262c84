"""Publishes metric updates to Triton from a thread, so that no request waits for them.

Triton keeps the metrics in its own process, and each update is a round trip to it. So the increments of a counter are
added up, and a gauge publishes only its latest value. A histogram's observations cannot be merged, and wait in a queue.
"""

import threading
import time
import traceback
from collections import deque
from typing import Protocol

MAX_QUEUED_OBSERVATIONS = 65_536
"""A request makes about five, so this holds those of a burst of 10,000 requests."""
_PERIOD_S = 0.05
"""The pause between two rounds of publishing, and the longest that a round spends on observations."""
_STUCK_AFTER_S = 2
_PAUSE_AFTER_ERROR_S = 5
_CLOSE_TIMEOUT_S = 2


class TritonMetric(Protocol):
    """One series: a `pb_utils.Metric`."""

    def increment(self, amount: float, /) -> None: ...

    def set(self, value: float, /) -> None: ...

    def observe(self, value: float, /) -> None: ...


class MetricPublisher:
    """Any thread may call any method. `increment`, `set` and `observe` never wait for Triton."""

    def __init__(self, dropped: TritonMetric) -> None:
        """The counter `dropped` counts the observations that found the queue full."""
        self._dropped = dropped
        self._increments: dict[TritonMetric, float] = {}
        self._values: dict[TritonMetric, float] = {}
        self._observations: deque[tuple[TritonMetric, float]] = deque()
        self._pending_lock = threading.Lock()
        self._round_lock = threading.Lock()  # one round at a time, or a gauge's older value could land last
        self._round_began_at_s = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def increment(self, counter: TritonMetric, amount: float = 1) -> None:
        if amount:
            with self._pending_lock:
                self._increments[counter] = self._increments.get(counter, 0) + amount

    def set(self, gauge: TritonMetric, value: float) -> None:
        with self._pending_lock:
            self._values[gauge] = value

    def observe(self, histogram: TritonMetric, value: float) -> None:
        if len(self._observations) < MAX_QUEUED_OBSERVATIONS:
            self._observations.append((histogram, value))
        else:
            self.increment(self._dropped)

    def flush(self) -> None:
        """Publishes one round: every counter and gauge, and as many observations as fit in `_PERIOD_S`.

        Gauges go last, so a reader who sees that no request is live also sees those requests counted.
        """
        with self._round_lock:
            with self._pending_lock:
                increments, self._increments = self._increments, {}
                values, self._values = self._values, {}
            self._round_began_at_s = time.monotonic()
            while self._observations and time.monotonic() < self._round_began_at_s + _PERIOD_S:
                histogram, value = self._observations.popleft()
                histogram.observe(value)
            for counter, amount in increments.items():
                counter.increment(amount)
            for gauge, value in values.items():
                gauge.set(value)

    def wait_if_stuck(self) -> None:
        """Returns at once, unless a round has been waiting for Triton for seconds. Then it waits for that round."""
        if time.monotonic() - self._round_began_at_s > _STUCK_AFTER_S:
            with self._round_lock:
                pass

    def close(self) -> None:
        """Publishes a last round. The wait is bounded, because Triton may be gone."""
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        is_last_round = False
        while not is_last_round:
            is_last_round = self._closing.wait(_PERIOD_S)
            try:
                self.flush()
            except Exception:  # Triton's shared memory may be full for a while
                traceback.print_exc()
                self._closing.wait(_PAUSE_AFTER_ERROR_S)
