from collections import Counter

from tests.simulation.world import simulate


def test_no_invariant_is_violated_with_every_kind_of_bad_luck_and_cuda_style_delays():
    counts = sum(map(simulate, range(100)), Counter())
    assert counts["accepted"] == counts["ended"] == 20_000
    kinds = ["stop", "length", "cancelled", "timeout", "error", "refused", "convicted", "engine deaths", "preemptions"]
    kinds += ["reused blocks", "overlapped steps", "saves", "restores"]
    assert [kind for kind in kinds if not counts[kind]] == []


def test_a_seed_replays():
    assert simulate(3) == simulate(3)
