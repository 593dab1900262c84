"""What this machine's cores can do at best: read memory, and multiply and add."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from steadylm.kernels.cpu.memory import Arena
from steadylm.kernels.cpu.simd import LANES, Floats, at, fma, load, splat, sum_lanes
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item

_READ_SHAPE = (512, 2**18)  # 512 MB, which is beyond any cache
_ITEMS, _ROUNDS = 64, 200_000

_uncached: Callable[[Callable[..., Any]], Any] = numba.njit(nogil=True)  # the cache knows only the kernels' source


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops: float
    """In float32."""


def _read_row(row: int, values: Floats, out: Floats) -> None:
    size, first, second = values.shape[1], splat(0.0), splat(0.0)
    for i in range(0, size, 2 * LANES):
        first = first + load(at(values, (row, 0)), i, size, 0.0)
        second = second + load(at(values, (row, 0)), i + LANES, size, 0.0)
    out[row] = sum_lanes(first + second)


def _six_chains(item: int, out: Floats) -> None:
    """As many as AVX2's registers hold."""
    x, a, b, c, d, e, f = splat(out[item]), splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
    for _ in range(2 * _ROUNDS):
        a, b, c, d, e, f = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e), fma(x, x, f)
    out[item] = sum_lanes(a + b + c + d + e + f) > 0


def _twelve_chains(item: int, out: Floats) -> None:
    """Enough to fill two AVX-512 units."""
    x, a, b, c, d, e, f = splat(out[item]), splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
    g, h, i, j, k, m = splat(7.0), splat(8.0), splat(9.0), splat(10.0), splat(11.0), splat(12.0)
    for _ in range(_ROUNDS):
        a, b, c, d, e, f = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e), fma(x, x, f)
        g, h, i, j, k, m = fma(x, x, g), fma(x, x, h), fma(x, x, i), fma(x, x, j), fma(x, x, k), fma(x, x, m)
    out[item] = sum_lanes(a + b + c + d + e + f + g + h + i + j + k + m) > 0


def _best_s(function: Callable[..., None], team: ThreadPool, items: int, *arguments: Floats) -> float:
    job = work_item(function)
    run, times_s = _uncached(lambda team, items, arguments: job(team, items, arguments)), []
    for _ in range(12):
        began_at_s = time.perf_counter()
        run(team, items, arguments)
        times_s.append(time.perf_counter() - began_at_s)
    return min(times_s)


def measure_ceilings(team: ThreadPool) -> Ceilings:
    values = Arena().allocate(_READ_SHAPE, torch.float32).fill_(1).numpy()
    read_s = _best_s(_read_row, team, len(values), values, np.zeros(len(values), np.float32))
    chains_s = min(_best_s(each, team, _ITEMS, np.ones(_ITEMS, np.float32)) for each in (_six_chains, _twelve_chains))
    return Ceilings(values.nbytes / read_s, _ITEMS * _ROUNDS * 12 * 2 * LANES / chains_s)
