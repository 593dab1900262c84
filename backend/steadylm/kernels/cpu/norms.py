"""RMSNorm, gated RMSNorm and LayerNorm.

Layout: [tokens, features]. Reduction order: lane by lane along the features, and then across the lanes.
"""

import numpy as np

from steadylm.kernels.cpu.simd import LANES, Floats, Pointer, at, compiled, fma, load, silu, splat, store, sum_lanes
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item


@compiled
def _add(target: Pointer, x: Pointer, size: int) -> None:
    for i in range(0, size, LANES):
        store(target, i, size, load(x, i, size, 0.0) + load(target, i, size, 0.0))


@compiled
def _normalize(source: Pointer, weight: Pointer, size: int, eps: float, target: Pointer) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        values = load(source, i, size, 0.0)
        squares = fma(values, values, squares)
    scale = splat(1 / np.sqrt(sum_lanes(squares) / size + eps))
    for i in range(0, size, LANES):
        store(target, i, size, load(source, i, size, 0.0) * scale * load(weight, i, size, 0.0))


@work_item
def _add_rms_norm(item: int, x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    rows, size = x.shape
    for row in rows_of(item, rows):
        _add(at(residual, (row, 0)), at(x, (row, 0)), size)
        _normalize(at(residual, (row, 0)), at(weight, (0,)), size, eps, at(out, (row, 0)))


@compiled
def add_rms_norm(pool: ThreadPool, x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    _add_rms_norm(pool, num_items(len(x)), (x, residual, weight, eps, out))


@work_item
def _add_layer_norm(
    item: int, x: Floats, residual: Floats, weight: Floats, bias: Floats, eps: float, out: Floats
) -> None:
    rows, size = x.shape
    for row in rows_of(item, rows):
        residual_row, target, sums = at(residual, (row, 0)), at(out, (row, 0)), splat(0.0)
        _add(residual_row, at(x, (row, 0)), size)
        for i in range(0, size, LANES):
            sums = sums + load(residual_row, i, size, 0.0)
        mean = splat(sum_lanes(sums) / size)
        for i in range(0, size, LANES):
            store(target, i, size, load(residual_row, i, size, 0.0) - mean)
        _normalize(target, at(weight, (0,)), size, eps, target)
        _add(target, at(bias, (0,)), size)


@compiled
def add_layer_norm(
    pool: ThreadPool, x: Floats, residual: Floats, weight: Floats, bias: Floats, eps: float, out: Floats
) -> None:
    _add_layer_norm(pool, num_items(len(x)), (x, residual, weight, bias, eps, out))


@work_item
def _rms_norm(item: int, x: Floats, weights: Floats, eps: float) -> None:
    heads, size = weights.shape
    for row in rows_of(item, len(x)):
        for head in range(heads):
            values = at(x, (row, head * size))
            _normalize(values, at(weights, (head, 0)), size, eps, values)


@compiled
def rms_norm(pool: ThreadPool, x: Floats, weights: Floats, eps: float) -> None:
    _rms_norm(pool, num_items(len(x)), (x, weights, eps))


@compiled
def _gate(source: Pointer, gate: Pointer, size: int, target: Pointer) -> None:
    for i in range(0, size, LANES):
        store(target, i, size, load(source, i, size, 0.0) * silu(load(gate, i, size, 0.0)))


@work_item
def _gated_rms_norm(
    item: int, x: Floats, gates: Floats, weights: Floats, eps: float, norm_before_gate: bool, out: Floats
) -> None:
    groups, size = weights.shape
    for row in rows_of(item, len(x)):
        for group in range(groups):
            start, weight = (row, group * size), at(weights, (group, 0))
            source, gate, target = at(x, start), at(gates, start), at(out, start)
            if norm_before_gate:
                _normalize(source, weight, size, eps, target)
                _gate(target, gate, size, target)
            else:
                _gate(source, gate, size, target)
                _normalize(target, weight, size, eps, target)


@compiled
def gated_rms_norm(
    pool: ThreadPool, x: Floats, gates: Floats, weights: Floats, eps: float, norm_before_gate: bool, out: Floats
) -> None:
    _gated_rms_norm(pool, num_items(len(x)), (x, gates, weights, eps, norm_before_gate, out))
