from collections import Counter

import pytest

from tests.simulation.beam_world import BeamWorld
from tests.simulation.hybrid_world import HybridBeamWorld, HybridImageWorld, HybridPoolingWorld, HybridWorld
from tests.simulation.pooling_world import DecoderPoolingWorld, EncoderWorld
from tests.simulation.replay_world import HybridReplayWorld, ImageReplayWorld, ReplayWorld
from tests.simulation.world import FULL_HOUSE_EVERY, World


@pytest.mark.parametrize("seeds", [50, pytest.param(100, marks=pytest.mark.long)])
def test_no_invariant_is_violated_with_every_kind_of_bad_luck_and_cuda_style_delays(seeds):
    counts = sum(map(World.simulate, range(seeds)), Counter())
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
    counts = sum((World.simulate(index * FULL_HOUSE_EVERY - 1) for index in range(6, 12)), Counter())
    assert counts["accepted"] == counts["ended"] == 1200
    kinds = ["drafts in a full house", "overlapped drafts", "accepted draft tokens", "rejected draft tokens"]
    assert [kind for kind in kinds if not counts[kind]] == []


BAD_LUCK = ["cancelled", "timeout", "error", "convicted", "engine deaths", "displaced by priority", "overlapped steps"]
CACHE_EVENTS = ["reused blocks", "saves", "restores", "hits past a window", "preempted for priority"]


def check_workload(world, seeds, kinds):
    counts = sum(map(world.simulate, seeds), Counter())
    assert counts["accepted"] == counts["ended"] == world.requests_per_seed * len(seeds)
    assert [kind for kind in kinds if not counts[kind]] == []


@pytest.mark.parametrize("seeds", [range(25, 50), pytest.param(range(100), marks=pytest.mark.long)])
def test_a_beam_search_finds_what_it_finds_alone(seeds):
    kinds = ["forks", "overlapped forks", "forks past a window", "forks beside an offload copy", "forks beside drafts"]
    kinds += ["partial blocks discarded", "beams computed again", "preempted beams", "beams resumed with output"]
    kinds += ["beams that joined a search late", "searches that waited for their ids"]
    check_workload(BeamWorld, seeds, BAD_LUCK + CACHE_EVENTS + kinds)


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(100), marks=pytest.mark.long)])
def test_a_decoder_pools_each_position_once(seeds):
    kinds = ["preempted while pooling", "inputs of max_seq_len", "longer than the pool"]
    check_workload(DecoderPoolingWorld, seeds, BAD_LUCK + CACHE_EVENTS + kinds)


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(100), marks=pytest.mark.long)])
def test_an_encoder_runs_each_input_whole(seeds):
    check_workload(EncoderWorld, seeds, [*BAD_LUCK, "waits for a step with room", "inputs of max_seq_len"])


@pytest.mark.parametrize("seeds", [range(25, 60), pytest.param(range(80), marks=pytest.mark.long)])
def test_recurrent_state_is_never_wrong_or_stale(seeds):
    kinds = ["snapshots in a prefill", "snapshots in decoding", "snapshots beside a draft", "overlapped snapshots"]
    kinds += ["hits on a prompt's snapshot", "hits on an output's snapshot", "hits that undo a draft"]
    kinds += ["hits on a restored snapshot", "resumed from a snapshot", "waits for a snapshot", "state rewound"]
    kinds += ["recurrent draft model's reads"]
    check_workload(HybridWorld, seeds, BAD_LUCK + CACHE_EVENTS + kinds)


@pytest.mark.parametrize("seeds", [range(25, 45), pytest.param(range(60), marks=pytest.mark.long)])
def test_a_beam_starts_from_its_parents_state(seeds):
    kinds = ["forks", "overlapped forks", "forks past a window", "hits on a beam's snapshot", "beams computed again"]
    check_workload(HybridBeamWorld, seeds, BAD_LUCK + CACHE_EVENTS + kinds)


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(60), marks=pytest.mark.long)])
def test_a_hybrid_decoder_pools_each_position_once(seeds):
    check_workload(HybridPoolingWorld, seeds, [*BAD_LUCK, "hits on a prompt's snapshot", "waits for a snapshot"])


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(40), marks=pytest.mark.long)])
def test_a_snapshot_belongs_to_its_prompts_images(seeds):
    check_workload(HybridImageWorld, seeds, ["images in a prefix hit", "admitted to wait for an image"])


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(100), marks=pytest.mark.long)])
def test_a_replay_ends_where_its_claim_differs_from_generation(seeds):
    kinds = ["true claims", "altered claims", "short claims", "long claims", "replays from a prefix hit"]
    kinds += ["replays resumed after a crash", "replays resumed after a preemption", "replays beside drafts"]
    kinds += ["claims in several chunks", "claims in several chunks, with a grammar", "overlapped claims"]
    check_workload(ReplayWorld, seeds, BAD_LUCK + CACHE_EVENTS + kinds)


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(40), marks=pytest.mark.long)])
def test_a_replay_goes_with_recurrent_state_and_with_images(seeds):
    check_workload(HybridReplayWorld, seeds, ["replays from a prefix hit", "claims in several chunks"])
    check_workload(ImageReplayWorld, seeds, ["images in a prefix hit", "altered claims"])


@pytest.mark.parametrize("world", [HybridWorld, World, BeamWorld, DecoderPoolingWorld, EncoderWorld])
def test_a_seed_replays(world):
    assert world.simulate(3) == world.simulate(3)
