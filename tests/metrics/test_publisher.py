"""`MetricPublisher` against a Triton that answers only when the test lets it."""

import threading

import pytest

from steadylm.metrics.publisher import MAX_QUEUED_OBSERVATIONS, MetricPublisher
from tests.support.waiting import wait_until


class Series:
    """Records its round trips."""

    def __init__(self):
        self.updates = []

    def increment(self, value):
        self.updates.append(value)

    set = observe = increment


@pytest.fixture
def held_up():
    """A publisher whose thread is stuck in a round trip, its counter of drops, and a function that frees the thread."""
    dropped, stuck, entered, free = Series(), Series(), threading.Event(), threading.Event()
    stuck.set = lambda value: entered.set() or free.wait()
    publisher = MetricPublisher(dropped)
    publisher.set(stuck, 1)
    assert entered.wait(30)
    yield publisher, dropped, free.set
    free.set()
    publisher.close()


def test_a_burst_waits_for_no_round_trip_and_loses_nothing(held_up):
    (publisher, dropped, free), counter, gauge, histogram = held_up, Series(), Series(), Series()
    for number in range(50_000):
        publisher.increment(counter)
        publisher.set(gauge, number)
        publisher.observe(histogram, number)
    free()
    wait_until(lambda: len(histogram.updates) == 50_000 and gauge.updates)
    assert (counter.updates, gauge.updates, dropped.updates) == ([50_000], [49_999], [])
    assert histogram.updates == list(range(50_000))


def test_observations_beyond_the_limit_are_counted(held_up):
    (publisher, dropped, free), histogram = held_up, Series()
    for _ in range(MAX_QUEUED_OBSERVATIONS + 7):
        publisher.observe(histogram, 1)
    free()
    wait_until(lambda: len(histogram.updates) == MAX_QUEUED_OBSERVATIONS and dropped.updates == [7])


def test_a_frozen_triton_holds_up_whoever_asks(held_up, monkeypatch):
    publisher, _, free = held_up
    monkeypatch.setattr("steadylm.metrics.publisher._STUCK_AFTER_S", 0)
    asker = threading.Thread(target=publisher.wait_if_stuck)
    asker.start()
    asker.join(0.1)
    assert asker.is_alive()
    free()
    asker.join()


def test_a_failed_round_trip_does_not_end_the_publishing(capsys):
    publisher, broken, gauge = MetricPublisher(Series()), Series(), Series()
    broken.set = lambda value: 1 / 0
    publisher.set(broken, 1)
    wait_until(lambda: "ZeroDivisionError" in capsys.readouterr().err)
    publisher.set(gauge, 2)
    publisher.close()
    assert gauge.updates == [2]
