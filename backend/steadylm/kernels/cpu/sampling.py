"""Logit adjustments, sampling without a sort, and logprobs.

Layout: [rows, vocabulary]. A token's gap is its distance below the row's largest logit. Top-k and top-p each find the
widest gap to keep by bisection.

Reduction order: probability masses sum lane by lane in id order, and then across the lanes. The final choice walks the
kept tokens in id order, in float64. Adjustments round each operation to float32, so they equal the reference's bits.
"""

import math

import numpy as np
from numpy.typing import NDArray

from steadylm.kernels.cpu.simd import (
    LANES,
    Floats,
    Ints,
    Pointer,
    at,
    compiled,
    exp,
    if_greater,
    load,
    max_value,
    splat,
    store,
    sum_lanes,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item
from steadylm.protocol.outputs import NO_TOKEN
from steadylm.system.portable_math import LN2

_Params = tuple[Floats, Ints, Floats, Floats, Floats]
"""The arrays of a `SamplingMetadata`."""

_INFINITY_BITS = 0x7F800000


_Adjustments = tuple[Floats, NDArray[np.int32], Floats, NDArray[np.uint8]]
"""The arrays of a `LogitsAdjustments`."""

_FLOAT32_MAX, _FORBIDDEN = np.finfo(np.float32).max, np.float32(-np.inf)


@work_item
def _adjust_logits(item: int, logits: Floats, logit_rows: Ints, batch_slots: Ints, adjustments: _Adjustments) -> None:
    biases, all_counts, penalties, masks = adjustments
    slot, values = batch_slots[item], at(logits, (logit_rows[item], 0))
    bias, counts, mask = at(biases, (slot, 0)), at(all_counts, (slot, 0)), at(masks, (slot, 0))
    repetition, presence, frequency = penalties[slot, 0], penalties[slot, 1], penalties[slot, 2]
    for token in range(logits.shape[1]):
        value, count = values[token] + bias[token], counts[token]
        if count > 0 and np.isfinite(value):
            value = min(value / repetition, _FLOAT32_MAX) if value > 0 else max(value * repetition, -_FLOAT32_MAX)
        if count > 1:
            value -= np.float32(count >> 1) * frequency + presence
        values[token] = value if mask[token >> 3] >> (token & 7) & 1 else _FORBIDDEN


@compiled
def adjust_logits(
    pool: ThreadPool, logits: Floats, logit_rows: Ints, batch_slots: Ints, adjustments: _Adjustments
) -> None:
    _adjust_logits(pool, len(logit_rows), (logits, logit_rows, batch_slots, adjustments))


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
    """Returns the smallest gap within which `mass` lies. It bisects the bits, which order non-negative floats."""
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
    row_max = max_value(logits, size)
    if _has_nan(logits, size) or not np.isfinite(row_max):
        return NO_TOKEN
    if temperature == 0:
        token = 0
        while logits[token] != row_max:
            token += 1
        return token

    gaps, weights = np.empty(size, np.float32), np.empty(size, np.float32)
    for i in range(0, size, LANES):
        gap = splat(row_max) - load(logits, i, size, 0.0)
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
    while reached <= uniform * total:  # this ends within the row, because `reached` rises to exactly `total`
        token += 1
        reached += weights[token]
    return token


@work_item
def _sample(row: int, logits: Floats, params: _Params, out: Ints) -> None:
    temperature, top_k, top_p, min_p, uniform = params
    size = logits.shape[1]
    out[row] = _sample_row(
        at(logits, (row, 0)), size, temperature[row], top_k[row], top_p[row], min_p[row], uniform[row]
    )


@compiled
def sample(pool: ThreadPool, logits: Floats, params: _Params, out: Ints) -> None:
    _sample(pool, len(logits), (logits, params, out))


_SQRT_HALF = math.sqrt(0.5)
_ATANH_SERIES = tuple(2 / power for power in range(21, 0, -2))


@compiled
def log(x: float) -> float:
    """The logarithm of a positive float64, to 3 ULP. libm's last bit would depend on its version and on the processor.

    With `x = mantissa * 2 ** exponent`, it is `exponent * ln(2) + 2 * atanh((mantissa - 1) / (mantissa + 1))`.
    """
    mantissa, exponent = math.frexp(x)
    if mantissa < _SQRT_HALF:
        mantissa, exponent = 2 * mantissa, exponent - 1
    ratio = (mantissa - 1) / (mantissa + 1)
    square, series = ratio * ratio, 0.0
    for coefficient in _ATANH_SERIES:
        series = series * square + coefficient
    return exponent * LN2 + series * ratio


@work_item
def _logprobs(row: int, logits: Floats, token_ids: Ints, out: Floats) -> None:
    values, size = at(logits, (row, 0)), logits.shape[1]
    row_max, total = max_value(values, size), splat(0.0)
    for i in range(0, size, LANES):
        total = total + exp(load(values, i, size, -np.inf) - splat(row_max))
    log_total = log(np.float64(sum_lanes(total)))
    for column in range(token_ids.shape[1]):
        out[row, column] = values[token_ids[row, column]] - row_max - log_total


@compiled
def logprobs(pool: ThreadPool, logits: Floats, token_ids: Ints, out: Floats) -> None:
    _logprobs(pool, len(logits), (logits, token_ids, out))
