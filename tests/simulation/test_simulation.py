from collections import Counter

import pytest

from tests.simulation.world import FULL_HOUSE_EVERY, simulate


@pytest.mark.parametrize("seeds", [50, pytest.param(100, marks=pytest.mark.long)])
def test_no_invariant_is_violated_with_every_kind_of_bad_luck_and_cuda_style_delays(seeds):
    counts = sum(map(simulate, range(seeds)), Counter())
    assert counts["accepted"] == counts["ended"] == 200 * seeds
    kinds = ["stop", "length", "cancelled", "timeout", "error", "refused", "convicted", "engine deaths", "preemptions"]
    kinds += ["reused blocks", "overlapped steps", "saves", "restores"]
    kinds += ["accepted draft tokens", "rejected draft tokens", "overlapped drafts", "draft model's reads"]
    kinds += ["drafts verified in parallel", "drafts behind a mask"]
    kinds += ["hits past a window", "drafts past a window", "restores of windows", "preemptions with windows"]
    kinds += ["longer than the pool", "waits for an adapter slot", "passed for want of a slot"]
    kinds += ["displaced by priority", "displaced for fairness", "preempted for priority", "preempted for fairness"]
    kinds += ["unfair waits", "late chunks cut short"]
    assert [kind for kind in kinds if not counts[kind]] == []


def test_f1_a_full_house_with_overlap_and_three_draft_tokens():
    counts = sum((simulate(index * FULL_HOUSE_EVERY - 1) for index in range(6, 12)), Counter())
    assert counts["accepted"] == counts["ended"] == 1200
    kinds = ["drafts in a full house", "overlapped drafts", "accepted draft tokens", "rejected draft tokens"]
    assert [kind for kind in kinds if not counts[kind]] == []


def test_a_seed_replays():
    assert simulate(3) == simulate(3)
