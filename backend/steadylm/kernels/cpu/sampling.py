"""Choosing a token from each row of logits, without sorting.

Layout: [rows, vocabulary]. A token's gap is its distance below the row's largest logit; top-k and top-p each
find the widest gap to keep by bisection. Reduction order: masses sum lane by lane in id order, then across the
lanes; the draw walks the kept tokens in id order, in float64.
"""

import numpy as np

from steadylm.core.results import NO_TOKEN
from steadylm.kernels.cpu.compiler import Floats, Ints, Pointer, at, compiled
from steadylm.kernels.cpu.team import Team, work_item
from steadylm.kernels.cpu.vectors import LANES, exp, if_greater, largest, load, splat, store, sum_lanes

Columns = tuple[Floats, Ints, Floats, Floats, Floats]
"""The arrays of a `Draws`."""

_INFINITY_BITS = 0x7F800000


@compiled
def _has_nan(logits: Pointer, size: int) -> bool:
    found = splat(0.0)
    for i in range(0, size, LANES):
        x = load(logits, i, size, 0.0)
        found = if_greater(x, splat(-1.0), found, if_greater(splat(1.0), x, found, splat(1.0)))
    return bool(sum_lanes(found) > 0)


@compiled
def _mass_within(gaps: Floats, weights: Floats, cutoff: np.float32) -> np.float32:
    size, total = len(gaps), splat(0.0)
    for i in range(0, size, LANES):
        gap, weight = load(at(gaps, (0,)), i, size, 0.0), load(at(weights, (0,)), i, size, 0.0)
        total = total + if_greater(gap, splat(cutoff), splat(0.0), weight)
    result: np.float32 = sum_lanes(total)
    return result


@compiled
def _cutoff_for(gaps: Floats, weights: Floats, mass: float) -> np.float32:
    """The smallest gap within which `mass` lies. Non-negative floats are ordered as their bits are."""
    low, high = 0, _INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        if _mass_within(gaps, weights, np.int32(middle).view(np.float32)) >= mass:
            high = middle
        else:
            low = middle + 1
    return np.int32(low).view(np.float32)


@compiled
def _sample_row(
    logits: Pointer, size: int, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float
) -> int:
    peak = largest(logits, size)
    if _has_nan(logits, size) or not np.isfinite(peak):
        return NO_TOKEN
    if temperature == 0:
        token = 0
        while logits[token] != peak:
            token += 1
        return token

    gaps, weights = np.empty(size, np.float32), np.empty(size, np.float32)
    for i in range(0, size, LANES):
        gap = splat(peak) - load(logits, i, size, 0.0)
        store(at(gaps, (0,)), i, size, gap)
        store(at(weights, (0,)), i, size, exp(splat(0.0) - gap / splat(temperature)))
    cutoff = np.float32(np.inf)
    if 0 < top_k < size:
        cutoff = _cutoff_for(gaps, np.ones(size, np.float32), float(top_k))
    if 0 < top_p < 1:
        cutoff = _cutoff_for(gaps, weights, float(top_p * _mass_within(gaps, weights, cutoff)))

    total = 0.0
    for token in range(size):
        weights[token] *= (gaps[token] <= cutoff) & (weights[token] >= min_p)
        total += weights[token]
    token, reached = 0, np.float64(weights[0])
    while reached <= uniform * total:  # ends within the row: `reached` rises to exactly `total`
        token += 1
        reached += weights[token]
    return token


@work_item
def _sample(row: int, logits: Floats, draws: Columns, out: Ints) -> None:
    temperature, top_k, top_p, min_p, uniform = draws
    size = logits.shape[1]
    out[row] = _sample_row(
        at(logits, (row, 0)), size, temperature[row], top_k[row], top_p[row], min_p[row], uniform[row]
    )


@compiled
def sample(team: Team, logits: Floats, draws: Columns, out: Ints) -> None:
    _sample(team, len(logits), (logits, draws, out))


@work_item
def _log_prob(row: int, logits: Floats, token_ids: Ints, out: Floats) -> None:
    values, size = at(logits, (row, 0)), logits.shape[1]
    peak, total = largest(values, size), splat(0.0)
    for i in range(0, size, LANES):
        total = total + exp(load(values, i, size, -np.inf) - splat(peak))
    log_total = np.log(np.float64(sum_lanes(total)))
    for column in range(token_ids.shape[1]):
        out[row, column] = values[token_ids[row, column]] - peak - log_total


@compiled
def log_probs(team: Team, logits: Floats, token_ids: Ints, out: Floats) -> None:
    _log_prob(team, len(logits), (logits, token_ids, out))
