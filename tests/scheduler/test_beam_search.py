"""The search's arithmetic, on a made-up model of five tokens."""

import itertools
import math
import random

import pytest

from steadylm.protocol.beam_search import BeamCandidate, BeamSearchParams, EarlyStopping
from steadylm.protocol.outputs import FinishReason
from steadylm.scheduler.beam_search import BeamSearch, NextTokens

END, TOKENS = 0, range(5)


def logprobs_after(token_ids, seed):
    rng = random.Random(repr((seed, token_ids)))
    weights = [rng.random() ** 3 for _ in TOKENS]
    return [math.log(weight / sum(weights)) for weight in weights]


def new_search(width, max_tokens, length_penalty=1.0, early_stopping="false", returned=None, stop=lambda ids: None):
    params = BeamSearchParams(tuple(range(width)), returned or width, length_penalty, EarlyStopping(early_stopping))
    return BeamSearch(params, max_tokens, [END], stop)


def advance(search, seed):
    rows = (logprobs_after(beam.token_ids, seed) for beam in search.running)
    search.advance([NextTokens(list(map(BeamCandidate, TOKENS, row, row))) for row in rows])


def run(search, seed):
    steps = 0
    while search.running:
        advance(search, seed)
        steps += 1
    return steps


@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("seed", range(5))
def test_a_search_that_is_wide_enough_ranks_every_output(seed, length_penalty):
    def score(ids):
        total = sum(logprobs_after(ids[:position], seed)[token] for position, token in enumerate(ids))
        return total / len(ids) ** length_penalty

    unfinished = (ids for length in range(3) for ids in itertools.product(TOKENS[1:], repeat=length))
    outputs = [*((*ids, END) for ids in unfinished), *itertools.product(TOKENS[1:], repeat=3)]
    search = new_search(128, 3, length_penalty)
    run(search, seed)
    found = [tuple(each.token for each in beam.logprobs) for beam in search.finished]
    assert found == sorted(outputs, key=score, reverse=True)
    assert list(map(search.score, search.finished)) == pytest.approx(list(map(score, found)))


def test_stopping_later_takes_more_steps_and_never_finds_less():
    totals = dict.fromkeys(("true", "false", "never"), 0)
    for seed in range(30):
        scores = []
        for early_stopping in totals:
            search = new_search(3, 12, 1.5, early_stopping)
            totals[early_stopping] += run(search, seed)
            scores.append(search.score(search.finished[0]))
        assert scores == sorted(scores)
    assert totals["true"] < totals["false"] < totals["never"]


@pytest.mark.parametrize("returned", [1, 3])
def test_settled_tokens_begin_every_returned_beam(returned):
    num_settled = 0
    for seed in range(50):
        search, settled = new_search(3, 15, 2.0, returned=returned), ()
        while search.running:
            settled = search.running[0].token_ids[: search.num_settled()]
            advance(search, seed)
        assert all(beam.token_ids[: len(settled)] == settled for beam in search.finished[:returned])
        num_settled += len(settled)
    assert num_settled > 50


def test_a_stop_ends_only_its_own_beam():
    search = new_search(4, 8, stop=lambda ids: FinishReason.STOP if ids[-2:] == (1, 2) else None)
    run(search, seed=3)
    assert all((1, 2) not in itertools.pairwise(beam.token_ids[:-1]) for beam in search.finished)
    assert len(search.finished) == 4


def test_ties_go_to_the_better_beam_and_the_lower_token_and_banned_tokens_to_nobody():
    search = new_search(3, 5)
    tied = NextTokens([BeamCandidate(3, -1, -1), BeamCandidate(2, -1, -1), BeamCandidate(1, -0.5, -math.inf)])
    search.advance([tied])
    assert [beam.token_ids for beam in search.running] == [(2,), (3,)]
    search.advance([tied, tied])
    assert [beam.token_ids for beam in search.running] == [(2, 2), (2, 3), (3, 2)]
