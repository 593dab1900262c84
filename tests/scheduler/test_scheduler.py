import dataclasses
from collections import Counter
from types import SimpleNamespace

import pytest

from steadylm.protocol.outputs import FinishReason, WaitReason
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import ModelRunnerOutput
from steadylm.scheduler.scheduler import Scheduler
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig


def scheduler_with(batch_slots=4, budget=64, blocks=64, **options):
    return Scheduler(Capacity(batch_slots, budget, blocks * 4, blocks, block_size=4), **options)


def request(sequence_id, prompt_length, first_token=None, **sampling):
    first = 1000 * sequence_id if first_token is None else first_token
    return SequenceRequest(
        sequence_id, sequence_id, 0, tuple(range(first, first + prompt_length)), SamplingParams(**sampling)
    )


def finish(scheduler, plan, token=7):
    count = int(plan.sampled.sum())
    return scheduler.complete(plan, ModelRunnerOutput([token] * count, [0.0] * count))


def step(scheduler, *arrivals):
    """The tokens that each sequence computes in the next step."""
    for arrival in arrivals:
        scheduler.add(arrival)
    plan = scheduler.schedule()
    finish(scheduler, plan)
    return dict(zip(plan.sequence_ids.tolist(), plan.counts.tolist(), strict=True))


def test_an_arrival_joins_the_next_step_and_its_chunks_leave_room_for_decoding():
    scheduler = scheduler_with(budget=10)
    assert step(scheduler, request(1, 3)) == {1: 3}
    assert step(scheduler, request(2, 20), request(3, 3)) == {1: 1, 2: 9}
    assert step(scheduler) == {1: 1, 2: 9}
    assert step(scheduler) == {1: 1, 2: 2, 3: 3}


def test_a_short_prompt_passes_a_long_prefill():
    scheduler = scheduler_with(budget=20, blocks=128)
    assert step(scheduler, request(1, 200)) == {1: 20}
    assert step(scheduler, request(2, 4), request(3, 30)) == {1: 16, 2: 4}


def test_a_long_prompt_takes_smaller_chunks_only_while_a_stream_waits_for_them():
    scheduler = Scheduler(Capacity(4, 40, 512, 128, block_size=4, max_prefill_while_decoding=10))
    assert step(scheduler, request(1, 200)) == {1: 40}
    assert step(scheduler, request(2, 8, max_tokens=3)) == {1: 32, 2: 8}
    assert step(scheduler) == {1: 11, 2: 1}
    assert step(scheduler, request(3, 9, max_tokens=1)) == {1: 11, 2: 1, 3: 9}
    assert step(scheduler) == {1: 40}


def test_a_higher_priority_is_admitted_first():
    scheduler = scheduler_with(batch_slots=1)
    assert step(scheduler, request(1, 3), dataclasses.replace(request(2, 3), priority=1)) == {2: 3}


def test_a_full_batch_means_waiting():
    scheduler = scheduler_with(batch_slots=1)
    assert step(scheduler, request(1, 3, max_tokens=2), request(2, 3)) == {1: 3}
    assert step(scheduler) == {1: 1}
    assert step(scheduler) == {2: 3}


def test_a_prefix_is_reused_up_to_the_last_token():
    scheduler = scheduler_with()
    step(scheduler, request(1, 12, first_token=0, max_tokens=1))
    assert step(scheduler, request(2, 12, first_token=0), request(3, 15, first_token=0)) == {2: 4, 3: 3}


def test_samples_share_their_prompts_blocks_even_with_reuse_off():
    scheduler = scheduler_with(blocks=128, reuse_prefixes=False)
    samples = [dataclasses.replace(request(index, 17, first_token=0), parent_id=1) for index in (1, 2, 3)]
    assert step(scheduler, *samples, request(4, 17, first_token=0)) == {1: 17, 2: 1, 3: 1, 4: 17}
    assert scheduler.block_pool.num_free == 128 - (4 + 3 + 5)


def test_pressure_preempts_the_youngest_and_the_oldest_never_misses_a_step():
    scheduler = scheduler_with(blocks=40, budget=128)
    steps = [step(scheduler, request(1, 4), request(2, 4))]
    while scheduler.sequences:
        steps.append(step(scheduler))
    assert steps[0] == {1: 4, 2: 4}
    assert all(1 in counts for counts in steps[:156])
    assert steps[156] == {2: 81}  # it had generated 77 tokens, and computes them again


def test_an_output_that_fills_the_pool_ends_with_length():
    scheduler = scheduler_with(blocks=2)
    scheduler.add(request(1, 7))
    assert finish(scheduler, scheduler.schedule()).outputs[0].finish_reason is FinishReason.LENGTH


def test_what_a_step_in_flight_refers_to_is_not_free():
    scheduler = scheduler_with(batch_slots=1)
    scheduler.add(request(1, 8))
    in_flight = scheduler.schedule()
    scheduler.cancel(1)
    scheduler.add(request(2, 8))
    assert len(scheduler.schedule()) == 0
    assert scheduler.block_pool.num_free == 62
    assert finish(scheduler, in_flight).outputs == ()
    assert step(scheduler) == {2: 8}


@pytest.mark.parametrize(
    ("options", "prompt_length", "wait"),
    [
        ({}, 8, None),
        ({"batch_slots": 1}, 8, WaitReason.BATCH_SLOT),
        ({"budget": 8}, 8, WaitReason.TOKEN_BUDGET),
        ({"never_preempt": True}, 8, WaitReason.RESERVATIONS),
        ({"budget": 500}, 130, WaitReason.BLOCKS),
        ({"budget": 500, "never_preempt": True}, 130, WaitReason.BLOCKS),
    ],
)
def test_a_report_says_what_the_queue_waits_for(options, prompt_length, wait):
    scheduler = scheduler_with(**options)
    for sequence_id in (1, 2):
        scheduler.add(request(sequence_id, prompt_length))
    assert finish(scheduler, scheduler.schedule()).stats.waiting_for is wait


def test_starving_preemption_and_the_tokens_computed_twice_are_reported():
    scheduler = scheduler_with(reuse_prefixes=False)
    for sequence_id in (1, 2):
        scheduler.add(request(sequence_id, 2 + 3 * sequence_id, max_tokens=200))
    computed, preempted, starved = Counter(), [], set()
    while scheduler.sequences:
        plan = scheduler.schedule()
        for sequence_id, start, end in zip(plan.sequence_ids, plan.starts, plan.ends, strict=True):
            computed.update((sequence_id, position) for position in range(start, end))
        preempted += plan.step_started().preempted if plan.step_started() else ()
        stats = finish(scheduler, plan).stats
        starved.update(stats.starved)
    assert (preempted, starved, stats.touched_blocks) == ([2], {2}, 64)
    assert stats.total_recomputed_tokens == computed.total() - len(computed) > 0


@pytest.mark.parametrize(("queued", "batch_slots", "prefill"), [(15, 128, 64), (100, 128, 448), (100, 8, 64)])
def test_the_limit_on_prefill_yields_to_a_long_queue_that_has_batch_slots(queued, batch_slots, prefill):
    scheduler = Scheduler(Capacity(batch_slots, 512, 512, 8192, block_size=4, max_prefill_while_decoding=64))
    step(scheduler, request(1, 3))
    assert sum(step(scheduler, *(request(2 + index, 200) for index in range(queued))).values()) == 1 + prefill


def test_sequences_with_slow_masks_take_turns_and_hold_up_no_other():
    scheduler = scheduler_with(batch_slots=16, blocks=256)
    mask_times_s = {1: 0.008, 2: None, 3: 0.0002, **dict.fromkeys(range(4, 10), 0.008)}
    for sequence_id, time_s in mask_times_s.items():
        scheduler.add(request(sequence_id, 1), time_s and SimpleNamespace(mask_time_s=time_s))
    assert len(step(scheduler)) == 9  # a first mask is computed before its sequence arrives
    assert [sorted(step(scheduler)) for _ in range(4)] == [[1, 2, 3, first, first + 1] for first in (4, 6, 8, 4)]


def test_a_mask_that_alone_is_over_the_budget_still_gets_its_turn():
    scheduler = scheduler_with()
    for sequence_id in (1, 2, 3):
        scheduler.add(request(sequence_id, 1), SimpleNamespace(mask_time_s=1))
    assert [sorted(step(scheduler)) for _ in range(4)] == [[1, 2, 3], [1, 2], [1, 3], [1, 2]]


@pytest.mark.parametrize(("mask_time_s", "draft_size"), [(0.0001, 3), (0.001, 3), (0.009, 2), (0.03, 0)])
def test_a_draft_is_as_long_as_the_time_for_its_masks_allows(mask_time_s, draft_size):
    speculation = SpecDecodeConfig(NGramPlanner(2, True), 3, 4, 0.05)
    scheduler = scheduler_with(speculation=speculation)
    scheduler.add(
        dataclasses.replace(request(1, 1), prompt_ids=(7, 8, 9, 6) * 3), SimpleNamespace(mask_time_s=mask_time_s)
    )
    step(scheduler)
    assert sum(draft.size for draft in scheduler.schedule().drafts.values()) == draft_size
