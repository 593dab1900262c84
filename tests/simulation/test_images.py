from collections import Counter

import pytest

from tests.simulation.image_world import ImageWorld

KINDS = [
    *("cancelled", "timeout", "engine deaths", "reused blocks", "accepted draft tokens", "preempted with images"),
    *("images encoded", "images in a prefix hit", "encoder cache hits", "damaged images", "evictions"),
    *("admitted to wait for an image", "tokens beside the tower", "hits inside a tile"),
]


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 100), marks=pytest.mark.long)])
def test_every_image_token_finds_its_own_features_in_a_bounded_cache(seeds):
    counts = sum(map(ImageWorld.simulate, seeds), Counter())
    assert counts["accepted"] == counts["ended"] == ImageWorld.requests_per_seed * len(seeds)
    assert [kind for kind in KINDS if not counts[kind]] == []
