"""How the scheduler chunks a replay. tests/simulation and tests/engine check what it answers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from steadylm.scheduler.mask_budget import MAX_REPLAY_MASKS
from tests.scheduler.test_scheduler import request, scheduler_with

PROMPT_LENGTH = 10


def chunks(scheduler, *mask_times_s):
    for sequence_id, time_s in enumerate(mask_times_s, 1):
        replay = replace(request(sequence_id, PROMPT_LENGTH, max_tokens=200), replay_ids=(7,) * 200)
        scheduler.add(replay, time_s and SimpleNamespace(mask_time_s=time_s))
    first, second = scheduler.schedule(), scheduler.schedule()
    return first.counts.tolist(), second.counts.tolist()


@pytest.mark.parametrize(
    ("mask_time_s", "expected"),
    [
        (None, ([PROMPT_LENGTH + 199], [])),
        (0.0001, ([PROMPT_LENGTH - 1 + MAX_REPLAY_MASKS], [MAX_REPLAY_MASKS])),
        (0.003, ([PROMPT_LENGTH], [7])),
        (1, ([PROMPT_LENGTH], [1])),
    ],
)
def test_a_chunk_has_as_many_claimed_positions_as_there_is_time_for_masks(mask_time_s, expected):
    assert chunks(scheduler_with(budget=256, blocks=256), mask_time_s) == expected


def test_replays_with_slow_masks_share_the_time_and_take_turns():
    assert chunks(scheduler_with(budget=256, blocks=256), 0.003, 0.003)[1] == [3, 3]
    assert chunks(scheduler_with(budget=256, blocks=256), 1, 1, 1)[1] == [1, 1]
