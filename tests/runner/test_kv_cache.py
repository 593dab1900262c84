import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadylm.kernels.interface import Heads
from steadylm.runner.kv_cache import choose_kv_cache_groups, count_lanes, place_layers, token_elements
from steadylm.scheduler.kv_cache.spec import FULL_ATTENTION, MLASpec, attention_groups, attention_spec

HEADS = Heads(4, 2, 8)
LAYER_ELEMENTS = 2 * 2 * 8


def gemma3(count):
    return [attention_spec(HEADS, 1024 if (index + 1) % 6 else 0) for index in range(count)]


@pytest.mark.parametrize(
    ("layers", "windows", "layers_each"),
    [
        (gemma3(62), (0, *[1024] * 6), 10),
        (gemma3(48), (0, *[1024] * 5), 8),
        (gemma3(34), (0, *[1024] * 6), 5),
        ([attention_spec(HEADS)] * 32, (0,), 32),
        ([attention_spec(HEADS, 4096)] * 32, (4096,), 32),
        ([attention_spec(HEADS)] * 21 + [attention_spec(HEADS, 9)] * 7, (0, 0, 0, 9), 7),
    ],
    ids=["gemma 27B", "gemma 12B", "gemma 4B", "llama", "mistral", "qwen2"],
)
def test_the_global_layers_fill_their_blocks_with_no_padding(layers, windows, layers_each):
    groups = choose_kv_cache_groups(layers)
    assert groups == attention_groups(*windows)
    assert token_elements(layers, groups) == layers_each * LAYER_ELEMENTS


def test_a_draft_model_gets_a_global_table_beside_a_target_that_has_none():
    target, draft = [attention_spec(HEADS, 4096)] * 32, [attention_spec(HEADS, 4096)] * 4
    groups = choose_kv_cache_groups(target, draft)
    assert groups.count(FULL_ATTENTION) == 1
    assert token_elements(target, groups) < token_elements(target) / 4


any_heads = st.sampled_from([HEADS, Heads(4, 1, 16), Heads(4, 1, 6)])
any_layer = st.builds(attention_spec, any_heads, st.integers(0, 11)) | any_heads.map(lambda heads: MLASpec(*heads))


@given(st.lists(any_layer, min_size=1, max_size=40))
def test_every_layer_has_its_own_lane_in_a_group_of_its_kind(layers):
    groups = choose_kv_cache_groups(layers)
    placements, counts = place_layers(layers, groups), count_lanes(layers, groups)
    assert len(set(placements)) == len(layers)
    assert [groups[placement.group] for placement in placements] == [layer.group for layer in layers]
    assert all(placement.lane < counts[placement.shape] for placement in placements)
