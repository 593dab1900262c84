import gc
import weakref

import pytest

from steadylm.gateway import garbage_collection


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def tick(monkeypatch):
    """A function that runs ten of a collector's ticks at a given time."""
    thresholds, now_s = gc.get_threshold(), [0]
    monkeypatch.setattr(garbage_collection, "time", type("Clock", (), {"monotonic": lambda: now_s[0]}))
    collector = garbage_collection.GarbageCollector()

    def tick(at_s, num_connections):
        now_s[0] = at_s
        for _ in range(10):
            collector.tick(num_connections)

    yield tick
    gc.unfreeze()
    gc.set_threshold(*thresholds)


def test_young_garbage_goes_at_once(tick):
    young = weakref.ref(Cycle())
    tick(0, num_connections=1000)
    assert young() is None


@pytest.mark.parametrize(("at_s", "num_connections"), [(62, 10), (3601, 1000)])
def test_old_garbage_goes_at_a_quiet_moment_or_within_an_hour(tick, at_s, num_connections):
    held = Cycle()
    old = weakref.ref(held)
    tick(0, num_connections=1000)
    del held
    tick(61, num_connections=1000)
    assert old() is not None
    tick(at_s, num_connections)
    assert old() is None
