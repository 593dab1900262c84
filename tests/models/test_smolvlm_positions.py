import pytest

from steadylm.models.vision.smolvlm import _position_ids


@pytest.mark.parametrize(("side", "moved"), [(26, []), (27, []), (32, []), (25, [5, 9, 10, 15, 18, 20, 23])])
def test_position_ids_do_not_depend_on_the_processor(side, moved):
    """Published models have the first three sides. At 25, torch's `arange` on x86 would move three more patches."""
    buckets = [index - (index in moved) for index in range(side)]
    assert _position_ids(side).tolist() == [row * side + column for row in buckets for column in buckets]
