"""Checking drafts. It needs no torch, so that the simulator can run it.

Every token is drawn from the model's own logits, with the random number of its position, just as without drafts. A
draft token that equals the draw only means that the next position's logits are valid. So there is no rejection
sampling, and nothing to undo.

A GPU draws at all of a step's positions in one launch, and the host waits once. Drawing in turn waits for each
position instead. It skips the rejected ones, which suits a CPU, and it lets a mask depend on the token before.
"""

import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from steadylm.core.results import Score
from steadylm.scheduling.plan import StepPlan, StepResult

DrawNext = Callable[[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]], StepResult]
"""Takes rows, their lengths, and which of the step's draft tokens each has just accepted."""


def draft_positions(plan: StepPlan) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """For the step's draft tokens end to end: each one's row, its position, and its index in its own draft."""
    counts = plan.draft_counts
    indices = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return plan.rows.repeat(counts), plan.ends.repeat(counts) + indices, indices


def parallel_draws(plan: StepPlan) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The rows, lengths and depths of each sampled entry's first draw, and then of a draw after each draft token."""
    rows, positions, indices = draft_positions(plan)
    first_rows = plan.rows[plan.sampled]
    return (
        np.concatenate([first_rows, rows]),
        np.concatenate([plan.ends[plan.sampled], positions + 1]),
        np.concatenate([np.zeros_like(first_rows), indices + 1]),
    )


def verify_in_parallel(plan: StepPlan, drawn: StepResult, draft_ids: list[int]) -> StepResult:
    """`drawn` has the draws of `parallel_draws`, and `draft_ids` the step's drafts end to end."""
    tokens, log_probs, tops = drawn.tokens, drawn.log_probs, drawn.tops
    ids, counts = plan.sequence_ids[plan.sampled].tolist(), plan.draft_counts[plan.sampled].tolist()
    further: dict[int, list[Score]] = {}
    start = 0
    for entry, (sequence_id, count) in enumerate(zip(ids, counts, strict=True)):
        last_draw = entry
        for draft in range(start, start + count):
            if draft_ids[draft] != tokens[last_draw]:
                break
            last_draw = len(ids) + draft
            score = Score(tokens[last_draw], log_probs[last_draw], tops.get(last_draw, ()))
            further.setdefault(sequence_id, []).append(score)
        start += count
    return drawn._replace(tokens=tokens[: len(ids)], log_probs=log_probs[: len(ids)], further=further)


def verify_in_turn(plan: StepPlan, first: StepResult, draft_ids: list[int], draw_next: DrawNext) -> StepResult:
    """`first` has each sampled entry's first draw, and `draft_ids` the step's drafts end to end."""
    ids, rows, ends, counts = (a[plan.sampled] for a in (plan.sequence_ids, plan.rows, plan.ends, plan.draft_counts))
    offsets, drafted = counts.cumsum() - counts, np.array(draft_ids)
    further: dict[int, list[Score]] = {}
    entries, drawn = np.arange(len(ids)), first
    for depth in itertools.count():
        has_more = counts[entries] > depth
        entries = entries[has_more]
        entries = entries[drafted[offsets[entries] + depth] == np.array(drawn.tokens)[has_more]]
        if not len(entries):
            break
        drawn = draw_next(rows[entries], ends[entries] + depth + 1, offsets[entries] + depth)
        for index, sequence_id in enumerate(ids[entries].tolist()):
            score = Score(drawn.tokens[index], drawn.log_probs[index], drawn.tops.get(index, ()))
            further.setdefault(sequence_id, []).append(score)
    return first._replace(further=further)
