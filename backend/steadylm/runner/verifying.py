"""Checking drafts. It needs no torch, so that the simulator can run it.

A draft is never sampled from, and nothing is undone. Tokens are drawn one position after another, just as without
drafts: a draft token that equals the draw only means that the next position's logits are there already.
"""

import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from steadylm.core.results import Score
from steadylm.scheduling.plan import StepPlan, StepResult

DrawNext = Callable[[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]], StepResult]
"""Takes rows, their lengths, and which of the step's draft tokens each has just accepted."""


def verify(plan: StepPlan, first: StepResult, draft_ids: list[int], draw_next: DrawNext) -> StepResult:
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
