"""MoE routing, and the weighted sum of the experts' outputs. The experts themselves are a grouped matmul.

Layout: [tokens, experts] and [tokens, top_k]. Reduction order: by expert for the softmax, and otherwise by choice.
"""

import numpy as np

from steadylm.kernels.cpu.simd import LANES, Floats, Ints, at, compiled, exp, fma, load, max_value, splat, store
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item

_Routing = tuple[bool, float, bool, int, int]
"""The fields of `MoERouting` after `top_k`."""

_MASKED = np.finfo(np.float32).min
"""The choice score of a masked expert, and of NaN. An expert that was already chosen has less: minus infinity."""


@compiled
def _pop_best(choice_scores: Floats, start: int, end: int) -> int:
    """Returns the first index of the largest score in `start:end`, and marks it as chosen."""
    best = start
    for index in range(start, end):
        if choice_scores[index] > choice_scores[best]:
            best = index
    choice_scores[best] = -np.inf
    return best


@compiled
def _score(logits: Floats, row: int, sigmoid: bool, scores: Floats) -> None:
    count, source = len(scores), at(logits, (row, 0))
    row_max, one = splat(max_value(source, count)), splat(1.0)
    for i in range(0, count, LANES):
        x = load(source, i, count, 0.0)
        store(at(scores, (0,)), i, count, one / (one + exp(splat(0.0) - x)) if sigmoid else exp(x - row_max))
    total = np.float32(0)
    for expert in range(count):
        total += scores[expert]
    for expert in range(0 if sigmoid else count):
        scores[expert] /= total


@compiled
def _mask_groups(choice_scores: Floats, groups: int, top_k_groups: int) -> None:
    """Masks the experts outside the best `top_k_groups` groups."""
    size, unpicked, group_scores = len(choice_scores) // groups, choice_scores.copy(), np.zeros(groups, np.float32)
    for group in range(groups):
        for _ in range(min(size, 2)):
            group_scores[group] += choice_scores[_pop_best(unpicked, group * size, (group + 1) * size)]
        group_scores[group] = max(group_scores[group], _MASKED)
    for _ in range(top_k_groups):
        _pop_best(group_scores, 0, groups)
    for expert in range(len(choice_scores)):
        if group_scores[expert // size] != -np.inf:
            choice_scores[expert] = _MASKED


@work_item
def _moe_route(
    item: int, logits: Floats, correction_bias: Floats, routing: _Routing, expert_ids: Ints, weights: Floats
) -> None:
    (tokens, count), (renormalize, scale, sigmoid, groups, top_k_groups) = logits.shape, routing
    scores, choice_scores = np.empty(count, np.float32), np.empty(count, np.float32)
    for row in rows_of(item, tokens):
        _score(logits, row, sigmoid, scores)
        for expert in range(count):
            score = scores[expert] + correction_bias[expert] if len(correction_bias) else scores[expert]
            choice_scores[expert] = score if score > _MASKED else _MASKED
        if top_k_groups < groups:
            _mask_groups(choice_scores, groups, top_k_groups)
        total = 1e-20
        for choice in range(expert_ids.shape[1]):
            expert_ids[row, choice] = _pop_best(choice_scores, 0, count)
            total += scores[expert_ids[row, choice]]
        for choice in range(expert_ids.shape[1]):
            weights[row, choice] = scores[expert_ids[row, choice]] / (total if renormalize else 1) * scale


@compiled
def moe_route(
    pool: ThreadPool, logits: Floats, correction_bias: Floats, routing: _Routing, expert_ids: Ints, weights: Floats
) -> None:
    _moe_route(pool, num_items(len(logits)), (logits, correction_bias, routing, expert_ids, weights))


@work_item
def _moe_combine(item: int, x: Floats, weights: Floats, out: Floats) -> None:
    (tokens, top_k), size = weights.shape, out.shape[1]
    for row in rows_of(item, tokens):
        for i in range(0, size, LANES):
            total = splat(0.0)
            for choice in range(top_k):
                total = fma(load(at(x, (row * top_k + choice, 0)), i, size, 0.0), splat(weights[row, choice]), total)
            store(at(out, (row, 0)), i, size, total)


@compiled
def moe_combine(pool: ThreadPool, x: Floats, weights: Floats, out: Floats) -> None:
    _moe_combine(pool, num_items(len(out)), (x, weights, out))
