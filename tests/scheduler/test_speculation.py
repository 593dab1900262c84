import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadylm.protocol.outputs import TokenLogprobs
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import ModelRunnerOutput
from steadylm.scheduler.scheduler import Scheduler
from steadylm.scheduler.speculation import DraftModelPlanner, NGramPlanner, SpecDecodeConfig


def scheduler_with(*prompts, drafter=None, max_draft_len=7, budget=256, blocks=512):
    speculation = SpecDecodeConfig(drafter or NGramPlanner(2, True), max_draft_len, max_concurrency=2, token_cost=0.2)
    scheduler = Scheduler(Capacity(8, budget, blocks * 4, blocks, 4), speculation=speculation)
    for index, prompt in enumerate(prompts):
        add(scheduler, index, prompt)
    return scheduler


def add(scheduler, index, prompt):
    scheduler.add(SequenceRequest(index, index, 0, tuple(prompt), SamplingParams(detect_loops=False)))


def step(scheduler, token=7, right=False):
    """Every draw is `token`, and drafts are all right or all wrong."""
    plan = scheduler.schedule()
    count = int(plan.sampled.sum())
    extra_tokens = {
        int(plan.sequence_ids[entry]): [TokenLogprobs(token, 0)] * draft.size for entry, draft in plan.drafts.items()
    }
    scheduler.complete(
        plan, ModelRunnerOutput([token] * count, [0.0] * count, extra_tokens=extra_tokens if right else {})
    )
    return plan


@given(st.lists(st.integers(0, 3), min_size=3, max_size=30), st.integers(1, 5), st.booleans())
def test_an_ngram_draft_is_what_followed_the_longest_match(tokens, size, oldest):
    scheduler = scheduler_with(tokens[:-1], drafter=NGramPlanner(size, oldest), max_draft_len=3)
    step(scheduler, tokens[-1])
    expected = []
    for n in range(1, size + 1):
        if ends := [end for end in range(n, len(tokens)) if tokens[end - n : end] == tokens[-n:]]:
            expected = [tuple(itertools.islice(itertools.cycle(tokens[ends[0 if oldest else -1] :]), 3))]
    assert [draft.token_ids for draft in scheduler.schedule().drafts.values()] == expected


def test_a_draft_passes_over_the_token_in_flight_and_nothing_is_planned_behind_it():
    scheduler = scheduler_with([1, 2, 3, 4, 5, 6, 1])
    scheduler.schedule()
    assert scheduler.schedule().drafts[0].token_ids == (3, 4, 5)
    assert len(scheduler.schedule()) == 0


def test_drafts_grow_while_they_are_right_stop_while_they_are_wrong_and_come_back():
    scheduler = scheduler_with([7] * 4)

    def sizes(steps, right):
        return [int(step(scheduler, right=right).draft_counts.sum()) for _ in range(steps)]

    assert sizes(4, right=True) == [0, 3, 7, 7]
    assert sum(sizes(300, right=False)[100:]) < 10
    assert sizes(50, right=True)[-1] == 7


@pytest.mark.parametrize(("sequences", "expected"), [(2, [3, 3]), (3, [0, 0, 0])])
def test_nothing_is_drafted_past_max_concurrency(sequences, expected):
    scheduler = scheduler_with(*[[7] * 3] * sequences)
    step(scheduler)
    assert step(scheduler).draft_counts.tolist() == expected


def test_drafts_get_only_what_prompts_leave_of_a_step():
    scheduler = scheduler_with([7] * 3, budget=10)
    step(scheduler)
    add(scheduler, 1, range(100, 116))
    assert [step(scheduler).counts.tolist() for _ in range(2)] == [[1, 9], [1 + 2, 7]]


def test_a_draft_model_reads_a_prefix_once_and_only_to_draft():
    scheduler = scheduler_with(range(21), drafter=DraftModelPlanner(512), budget=16)
    drafts = [[(draft.prefill, draft.size) for draft in step(scheduler).drafts.values()] for _ in range(4)]
    assert drafts == [[], [], [(range(15), 0)], [(range(15, 23), 3)]]
    scheduler.cancel(0)
    add(scheduler, 1, range(22))
    step(scheduler)
    assert step(scheduler).drafts[0].prefill == range(20, 23)
