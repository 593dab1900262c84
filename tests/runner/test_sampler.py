import dataclasses
import hashlib
import struct
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import generation

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.runner.device import Device
from steadylm.runner.input_batch import InputBatch
from steadylm.runner.sampler import Sampler
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import Admission, SchedulerOutputBuilder
from tests.support.engines import make_request

KERNELS = CpuKernels(threads=2)


def sample(logits, requests):
    """Each request's output so far is in the request. The logits are adjusted in place."""
    histories = [np.array(each.prompt_ids + each.output_ids, np.int32) for each in requests]
    lengths, plan = np.array(list(map(len, histories))), SchedulerOutputBuilder()
    plan.admissions += [
        Admission(batch_slot, each, histories[batch_slot], lengths[batch_slot], None)
        for batch_slot, each in enumerate(requests)
    ]
    input_batch = InputBatch(KERNELS, Device(), Capacity(len(requests), 1, lengths.max() + 1, 1, 4096))
    input_batch.update(plan.build())
    sampler = Sampler(KERNELS, Device(), input_batch, logits.shape[1])
    sampler.admit(plan.admissions)
    return sampler.sample(logits, np.arange(len(requests)), lengths)()


def adjusted(logits, prompt, output, **fields):
    logits = logits.clone()
    sample(logits, [dataclasses.replace(make_request(prompt, **fields), output_ids=tuple(output))])
    return logits


def test_a_seed_draws_what_it_always_has():
    result = sample(
        torch.zeros(3, 1000), [make_request([0] * length, temperature=1, seed=2**64 - 1) for length in (1, 2, 3)]
    )
    keys = [struct.pack("<QII", 2**64 - 1, 0, position) for position in (1, 2, 3)]
    assert result.tokens == [
        int.from_bytes(hashlib.blake2b(key, digest_size=3).digest(), "little") * 1000 >> 24 for key in keys
    ]


def test_ties_among_the_likeliest_go_to_the_lower_id_whatever_the_neighbours_ask_for():
    logits = torch.tensor([[-1.0, 2, -0.5, 2, -1, 2]]).repeat(3, 1)
    result = sample(logits, [make_request([0], return_token_scores=True, num_top_tokens=count) for count in (2, 0, 5)])
    assert [[each.token for each in result.top_logprobs[row]] for row in range(3)] == [[1, 3], [], [1, 3, 5, 2, 0]]


def test_the_repetition_penalty_and_bad_words_equal_transformers():
    logits, prompt, output = torch.linspace(-3, 3, 10)[None], [1, 8, 8], [2, 7]
    history, words = torch.tensor([prompt + output]), ((4,), (7, 5), (2, 7, 6), (1, 9))
    penalised = generation.RepetitionPenaltyLogitsProcessor(1.5)(history, logits)
    expected = generation.NoBadWordsLogitsProcessor(list(map(list, words)))(history, penalised)
    assert torch.equal(adjusted(logits, prompt, output, repetition_penalty=1.5, bad_words=words), expected)


def test_presence_and_frequency_count_the_output_only():
    logits = adjusted(torch.zeros(1, 4), [0, 1], [1, 2, 2, 2], presence_penalty=1.0, frequency_penalty=0.25)
    assert logits.tolist() == [[0, -1.25, -1.75, 0]]


def test_end_tokens_are_banned_until_min_tokens():
    fields = {"min_tokens": 2, "stop_token_ids": (1,), "logit_bias_ids": (2,), "logit_bias_values": (5.0,)}
    assert adjusted(torch.zeros(1, 3), [0], [0], **fields).tolist() == [[0, -np.inf, 5]]
    assert adjusted(torch.zeros(1, 3), [0], [0, 0], **fields).tolist() == [[0, 0, 5]]


def test_allowed_tokens_are_narrowed_by_bad_words_and_min_tokens():
    fields = {"allowed_token_ids": (1, 2, 3), "bad_words": ((0, 3),), "min_tokens": 1, "stop_token_ids": (1, 4)}
    assert adjusted(torch.zeros(1, 5), [0], [], **fields).isfinite().nonzero()[:, 1].tolist() == [2]
    assert adjusted(torch.zeros(1, 5), [0], [2], **fields).isfinite().nonzero()[:, 1].tolist() == [1, 2, 3]


def test_an_extreme_repetition_penalty_leaves_a_choice():
    assert adjusted(torch.tensor([[3.0, -3.0]]), [0, 1], [], repetition_penalty=1e-45).isfinite().all()


@pytest.mark.parametrize("varied", ["seed", "sample", "position"])
def test_draws_follow_the_distribution_that_transformers_gives(varied):
    count, logits = 4000, torch.linspace(0, 4, 12)[None]
    expected = logits
    for warper in (
        generation.TemperatureLogitsWarper(1.5),
        generation.TopKLogitsWarper(9),
        generation.TopPLogitsWarper(0.9),
        generation.MinPLogitsWarper(0.27),
    ):
        expected = warper(None, expected)
    fields = {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.27}
    requests = [
        make_request([0] * (1 + i), **fields) if varied == "position" else make_request([0], **fields, **{varied: i})
        for i in range(count)
    ]
    result = sample(logits.repeat(count, 1), requests)
    counts = Counter(result.tokens)
    assert set(counts) == set(expected[0].isfinite().nonzero().ravel().tolist())
    assert [counts[token] / count for token in range(12)] == pytest.approx(expected.softmax(1)[0].tolist(), abs=0.025)
    assert result.logprobs == pytest.approx(logits.log_softmax(1)[0, result.tokens].tolist(), abs=1e-6)
