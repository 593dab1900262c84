"""Where recurrent state is saved, and so what a prompt reuses. The simulation checks that the state is right."""

import itertools

import pytest

from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import ModelRunnerOutput
from steadylm.scheduler.scheduler import Scheduler
from steadylm.scheduler.snapshot_planner import long_interval, short_interval

ANSWER = 7
SYSTEM = list(range(100, 140))
_ids = itertools.count()


def new_scheduler(budget=256, blocks=1000, snapshot_blocks=2, **options):
    return Scheduler(Capacity(8, budget, blocks * 4, blocks, 4, snapshot_blocks=snapshot_blocks), **options)


def run(scheduler, *prompts, max_tokens=1):
    """Runs prompts that arrive together. Returns the tokens that each reused, and the steps' plans."""
    ids, plans = [next(_ids) for _ in prompts], []
    for number, prompt in zip(ids, prompts, strict=True):
        sampling = SamplingParams(max_tokens, detect_loops=False)
        scheduler.add(SequenceRequest(number, number, 0, tuple(prompt), sampling))
    while scheduler.sequences:
        plans.append(plan := scheduler.schedule())
        count = int(plan.sampled.sum())
        scheduler.complete(plan, ModelRunnerOutput([ANSWER] * count, [0.0] * count))
    reused = dict(each for plan in plans for each in plan.admitted())
    return [reused[number] for number in ids], plans


def test_a_second_turn_starts_within_a_block_of_the_first_answers_end():
    scheduler = new_scheduler()
    run(scheduler, SYSTEM, max_tokens=30)
    assert run(scheduler, [*SYSTEM, *[ANSWER] * 30, 1, 2, 3])[0] == [68]


def test_a_second_turn_that_drops_the_reasoning_and_its_opening_tokens_still_hits():
    scheduler = new_scheduler()
    run(scheduler, [*SYSTEM[:39], 50, 51], max_tokens=30)
    assert run(scheduler, [*SYSTEM[:39], *range(20)])[0] == [32]


@pytest.mark.parametrize("together", [False, True])
def test_a_system_prompt_is_computed_twice_and_then_reused(together):
    scheduler, prompts = new_scheduler(), [SYSTEM + [user] * 30 for user in range(4)]
    reused = run(scheduler, *prompts)[0] if together else [run(scheduler, each)[0][0] for each in prompts]
    assert reused == [0, 0, 40, 40]


def test_the_samples_of_a_prompt_wait_for_the_first_ones_snapshot():
    assert run(new_scheduler(budget=16), *[SYSTEM * 2] * 3)[0] == [0, 72, 76]


def test_a_long_prompt_keeps_its_large_steps_and_can_be_left_at_each_interval():
    scheduler, prompt = new_scheduler(budget=64), list(range(300))
    _, plans = run(scheduler, prompt)
    assert [int(plan.counts.sum()) for plan in plans] == [64, 64, 64, 64, 36, 8]
    assert run(scheduler, [*prompt[:200], 1])[0] == [128]


def test_a_long_output_keeps_only_its_latest_snapshot():
    scheduler = new_scheduler()
    _, plans = run(scheduler, SYSTEM, max_tokens=401)
    assert sum(len(plan.state_saves) for plan in plans) == 1 + 101
    assert len(scheduler.block_pool._key_of) == 440 // 4 + 2 * 2


@pytest.mark.parametrize("options", [{"reuse_prefixes": False}, {"blocks": 20, "snapshot_blocks": 16}])
def test_no_step_is_cut_for_a_snapshot_that_nobody_could_use(options):
    _, plans = run(new_scheduler(**options), SYSTEM, max_tokens=10)
    assert len(plans) == 10
    assert not any(plan.state_saves for plan in plans)


def test_a_snapshot_is_gone_once_any_of_its_blocks_is():
    scheduler = new_scheduler()
    _, plans = run(scheduler, [*SYSTEM, 1])
    scheduler.block_pool.discard(scheduler.block_pool._key_of[plans[0].state_saves[0].blocks[1]])
    assert run(scheduler, [*SYSTEM, 1])[0] == [0]


@pytest.mark.parametrize(("snapshot_blocks", "intervals"), [(1, (32, 1024)), (26, (64, 4096)), (250, (512, 32768))])
def test_larger_snapshots_are_taken_less_often(snapshot_blocks, intervals):
    capacity = Capacity(1, 1, 1, 1, 32, snapshot_blocks=snapshot_blocks)
    assert (short_interval(capacity), long_interval(capacity)) == intervals
