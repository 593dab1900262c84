"""Blocks of 4 tokens, one global table and two with a window of 8. The simulator checks what the blocks hold."""

import dataclasses
import itertools

import pytest

from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.kv_cache.spec import attention_groups
from steadylm.scheduler.output import ModelRunnerOutput
from steadylm.scheduler.scheduler import Scheduler

MIXED, ALL_WINDOWED = (0, 8, 8), (8,)
OUTPUT = 7
_ids, _tokens = itertools.count(), itertools.count(100)


def scheduler_with(windows=MIXED, blocks=300, host_blocks=0, **options):
    return Scheduler(
        Capacity(4, 32, 1000, blocks, 4, host_blocks, groups=attention_groups(*windows)).fit_max_seq_len(), **options
    )


def text(length):
    return list(itertools.islice(_tokens, length))


def add(scheduler, prompt, max_tokens=1):
    number = next(_ids)
    sampling = SamplingParams(max_tokens=max_tokens, detect_loops=False)
    scheduler.add(SequenceRequest(number, number, 0, tuple(prompt), sampling))
    return number


def step(scheduler):
    plan = scheduler.schedule()
    for copy in plan.copies:
        scheduler.cpu_cache.copy_ended(copy.id)
    count = int(plan.sampled.sum())
    return plan, scheduler.complete(plan, ModelRunnerOutput([OUTPUT] * count, [0.0] * count)).stats


def steps(scheduler):
    while scheduler.sequences:
        yield step(scheduler)


def cached_tokens(scheduler, prompt, max_tokens=1):
    add(scheduler, prompt, max_tokens)
    (started,) = (each for plan, _ in steps(scheduler) for each in plan.admitted())
    return started.cached_tokens


@pytest.mark.parametrize(
    ("windows", "expected"), [(MIXED, [11 + 6, 51 + 6, 201 + 6]), (ALL_WINDOWED, [3, 3, 3]), ((0,), [11, 51, 201])]
)
def test_only_the_global_tables_grow(windows, expected):
    scheduler = scheduler_with(windows)
    add(scheduler, text(1), max_tokens=900)
    used = {length: stats.used_blocks for length, (_, stats) in enumerate(steps(scheduler), 1)}
    assert [used[length] for length in (42, 202, 802)] == expected
    assert [scheduler.capacity.blocks_held(length) for length in (42, 202, 802)] == expected


@pytest.mark.parametrize("never_preempt", [False, True])
@pytest.mark.parametrize(("windows", "blocks", "longest"), [(MIXED, 60, 200), (ALL_WINDOWED, 5, 1000)])
def test_a_prompt_longer_than_the_pool_runs_in_the_chunks_that_fit(windows, blocks, longest, never_preempt):
    scheduler = scheduler_with(windows, blocks, never_preempt=never_preempt)
    assert scheduler.capacity.max_seq_len == longest > 2 * scheduler.capacity.kv_cache_tokens
    add(scheduler, text(longest - 1))
    chunks = [int(plan.counts.sum()) for plan, _ in steps(scheduler)]
    assert sum(chunks) == longest - 1
    assert min(chunks[:-1]) >= 8


def test_chunks_outgrow_the_window_where_blocks_are_spare():
    scheduler = scheduler_with()
    add(scheduler, text(100))
    assert [int(plan.counts.sum()) for plan, _ in steps(scheduler)] == [32, 32, 32, 4]


def test_a_reservation_is_for_a_window_and_not_for_the_whole_output():
    scheduler = scheduler_with(ALL_WINDOWED, blocks=16, never_preempt=True)
    for _ in range(4):
        add(scheduler, text(3), max_tokens=500)
    assert [len(plan) for plan, _ in steps(scheduler)] == [4] * 500


@pytest.mark.parametrize(("shared", "max_tokens", "steps_between"), [(41, 200, 1), (21, 18, 0)])
def test_a_reservation_does_not_count_on_passing_blocks_that_another_holds(shared, max_tokens, steps_between):
    scheduler, prompt = scheduler_with((40,), blocks=30, never_preempt=True), text(41)
    add(scheduler, prompt, max_tokens=200)
    step(scheduler), step(scheduler)
    add(scheduler, prompt[:shared], max_tokens)
    for _ in range(steps_between):
        step(scheduler)
    add(scheduler, text(3), max_tokens=200)
    history = [stats for _, stats in steps(scheduler)]
    assert (history[0].running, history[0].queued) == (2, 1)
    assert not any(stats.starved or stats.total_preemptions for stats in history)


def test_a_window_does_not_pass_what_a_step_in_flight_sees():
    scheduler = scheduler_with(ALL_WINDOWED)
    add(scheduler, text(100))
    first, _ = scheduler.schedule(), scheduler.schedule()
    assert scheduler.block_pool.num_free == 300 - 16
    assert scheduler.complete(first, ModelRunnerOutput([], [])).stats.used_blocks == 2 + 8


@pytest.mark.parametrize("windows", [MIXED, ALL_WINDOWED])
def test_a_system_prompt_is_found_long_after_the_window_has_passed_it(windows):
    scheduler, system = scheduler_with(windows), text(42)
    assert [cached_tokens(scheduler, system + text(60), max_tokens=20) for _ in range(3)] == [0, 40, 40]


@pytest.mark.parametrize(("windows", "blocks"), [(MIXED, 130), (ALL_WINDOWED, 30)])
@pytest.mark.parametrize(("turn", "expected"), [("next", 88), ("next, without the answer", 40), ("the same", 40)])
def test_a_conversation_outlasts_a_long_prompt_that_passes_more_blocks_than_the_pool_has(
    windows, blocks, turn, expected
):
    scheduler, prompt = scheduler_with(windows, blocks), text(41)
    cached_tokens(scheduler, prompt, max_tokens=50)
    cached_tokens(scheduler, text(200))
    more = {"next": [OUTPUT] * 50 + text(9), "next, without the answer": text(9), "the same": []}[turn]
    assert cached_tokens(scheduler, prompt + more) == expected


def test_a_window_that_was_missed_is_kept_from_then_on():
    scheduler, system = scheduler_with(blocks=130), text(42)
    assert [cached_tokens(scheduler, system + text(200)) for _ in range(4)] == [0, 0, 40, 40]


def test_a_hit_falls_back_to_the_last_whole_window():
    scheduler, prompt = scheduler_with(blocks=130), text(41)
    cached_tokens(scheduler, prompt, max_tokens=200)
    assert cached_tokens(scheduler, prompt + [OUTPUT] * 60 + text(9)) == 40


def test_the_host_gets_the_last_window_and_not_all_that_was_passed():
    scheduler, prompt = scheduler_with(ALL_WINDOWED, blocks=12, host_blocks=100), text(201)
    for each in (prompt, *(text(9) for _ in range(8))):
        cached_tokens(scheduler, each)
    assert scheduler.cpu_cache.cpu_blocks.total_allocated < 20
    assert cached_tokens(scheduler, prompt) == 200


def test_a_context_that_the_pool_held_whole_still_fits():
    for blocks, window, budget in itertools.product((1, 2, 5, 9), (1, 4, 7, 100), (1, 50)):
        capacity = Capacity(1, budget, 1000, blocks, 4)
        windowed = dataclasses.replace(capacity, num_blocks=3 * blocks, groups=attention_groups(0, window, window))
        assert windowed.fit_max_seq_len().max_seq_len >= capacity.fit_max_seq_len().max_seq_len == 4 * blocks
