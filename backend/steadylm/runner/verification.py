"""Verifies draft tokens. This file needs no torch, so that the scheduler simulation can run it.

Every token is sampled from the target model's logits, with the random number of its position, exactly as without
speculation. A draft token is accepted if it equals the sampled token, and that only means that the logits at the next
position are valid. There is no rejection sampling, and speculation cannot change an answer.

There are two ways to do this. Parallel verification samples all draft positions in one launch and waits once, which
suits a GPU. Sequential verification waits for each position. It skips the positions after a rejection, which suits a
CPU, and it lets a token mask depend on the previous token.
"""

import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from steadylm.protocol.outputs import TokenLogprobs
from steadylm.scheduler.output import ModelRunnerOutput, SchedulerOutput

SampleNext = Callable[[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]], ModelRunnerOutput]
"""Samples one more token. It takes batch slots, their lengths, and the index of the draft token that each accepted."""


def draft_positions(plan: SchedulerOutput) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Returns, for each draft token of the step, its batch slot, its position, and its index in its own draft."""
    counts = plan.draft_counts
    indices = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return plan.batch_slots.repeat(counts), plan.ends.repeat(counts) + indices, indices


def parallel_samples(plan: SchedulerOutput) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Returns the batch slots, lengths and depths for `Sampler.sample`.

    There is one sample for each sampled entry of the plan, followed by one after each draft token.
    """
    batch_slots, positions, indices = draft_positions(plan)
    sampled_slots = plan.batch_slots[plan.sampled]
    return (
        np.concatenate([sampled_slots, batch_slots]),
        np.concatenate([plan.ends[plan.sampled], positions + 1]),
        np.concatenate([np.zeros_like(sampled_slots), indices + 1]),
    )


def verify_in_parallel(plan: SchedulerOutput, samples: ModelRunnerOutput, draft_ids: list[int]) -> ModelRunnerOutput:
    """`samples` holds the samples that `parallel_samples` lists. `draft_ids` holds all drafts, concatenated."""
    tokens, logprobs, top_logprobs = samples.tokens, samples.logprobs, samples.top_logprobs
    ids, counts = plan.sequence_ids[plan.sampled].tolist(), plan.draft_counts[plan.sampled].tolist()
    extra_tokens: dict[int, list[TokenLogprobs]] = {}
    start = 0
    for entry, (sequence_id, count) in enumerate(zip(ids, counts, strict=True)):
        last_sample = entry
        for draft in range(start, start + count):
            if draft_ids[draft] != tokens[last_sample]:
                break
            last_sample = len(ids) + draft
            extra = TokenLogprobs(tokens[last_sample], logprobs[last_sample], top_logprobs.get(last_sample, ()))
            extra_tokens.setdefault(sequence_id, []).append(extra)
        start += count
    return samples._replace(tokens=tokens[: len(ids)], logprobs=logprobs[: len(ids)], extra_tokens=extra_tokens)


def verify_sequentially(
    plan: SchedulerOutput, first: ModelRunnerOutput, draft_ids: list[int], sample_next: SampleNext
) -> ModelRunnerOutput:
    """`first` holds the first sample of each sampled entry. `draft_ids` holds all drafts, concatenated."""
    ids, batch_slots, ends, counts = (
        a[plan.sampled] for a in (plan.sequence_ids, plan.batch_slots, plan.ends, plan.draft_counts)
    )
    offsets, draft_array = counts.cumsum() - counts, np.array(draft_ids)
    extra_tokens: dict[int, list[TokenLogprobs]] = {}
    entries, samples = np.arange(len(ids)), first
    for depth in itertools.count():
        has_more = counts[entries] > depth
        entries = entries[has_more]
        entries = entries[draft_array[offsets[entries] + depth] == np.array(samples.tokens)[has_more]]
        if not len(entries):
            break
        samples = sample_next(batch_slots[entries], ends[entries] + depth + 1, offsets[entries] + depth)
        for index, sequence_id in enumerate(ids[entries].tolist()):
            extra = TokenLogprobs(samples.tokens[index], samples.logprobs[index], samples.top_logprobs.get(index, ()))
            extra_tokens.setdefault(sequence_id, []).append(extra)
    return first._replace(extra_tokens=extra_tokens)
