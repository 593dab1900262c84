"""The CPU kernels give the bits that docs/arithmetic.md specifies.

The functions here follow that page, one scalar at a time. mpmath does the FMA and the elementary functions.
"""

import hashlib
import json
import math
import os
import struct
import subprocess
from functools import reduce
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch

from perf.same_bits.cells import compute_cells
from perf.same_bits.checkpoints import write_checkpoint
from perf.same_bits.columns import COLUMNS
from perf.same_bits.rows import all_rows, stored_digests
from steadylm.config.arithmetic import ARITHMETIC_VERSION
from steadylm.kernels.cpu import sampling
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.interface import Heads, SamplingMetadata
from steadylm.models.rope import rope_table
from tests.kernels.paged_attention import attention_in_steps
from tests.released.record_arithmetic import FOLDER, rope_digests

ROOT = Path(__file__).parents[2]
f32 = np.float32


def rounded(function, *arguments):
    """The float32 nearest to the function's exact value."""
    with mpmath.workprec(300):
        exact = function(*(mpmath.mpf(float(each)) for each in arguments))
    with mpmath.workprec(24):
        return f32(float(+exact))


def fma(a, b, c):
    return rounded(lambda a, b, c: a * b + c, a, b, c)


def chain(first, second):
    return reduce(lambda total, pair: fma(*pair, total), zip(first, second, strict=True), f32(0))


def lane_sum(values, add=lambda total, value: total + value):
    totals = np.array([reduce(add, values[lane::16], f32(0)) for lane in range(16)])
    for distance in (8, 4, 2, 1):
        totals = totals[:distance] + totals[distance:]
    return totals[0]


def exp(x):
    if x < -80:
        return f32(0)
    n = fma(x, f32(1 / math.log(2)), 1.5 * 2**23) - f32(1.5 * 2**23)
    remainder = fma(n, f32(355 / 512 - math.log(2)), fma(n, -355 / 512, x))
    coefficients = (f32(1 / math.factorial(power)) for power in range(7, -1, -1))
    return np.ldexp(reduce(lambda total, each: fma(total, remainder, each), coefficients, 0), int(n))


def float32_output(x, weights):
    return chain(x, weights)


def bfloat16_output(x, weights):
    return chain(*(torch.tensor(each).bfloat16().float().view(-1, 2).flip(1).flatten() for each in (x, weights)))


def int8_output(x, weights):
    row_scale = np.abs(weights).max() / f32(127)
    codes, sums, scales = np.rint(weights / row_scale), [], []
    for start in range(0, len(x), 64):
        group = x[start : start + 64]
        scales.append(max(np.abs(group).max(), np.abs(group[::2] + group[1::2]).max()) / f32(127))
        sums.append((np.rint(group * (f32(1) / scales[-1])) * codes[start : start + 64]).astype(int).sum())
    return chain(sums, scales) * row_scale


def normal(*shape, spread=1):
    return (np.random.default_rng(shape).normal(size=shape) * spread).astype(f32)


def test_the_page_names_the_current_version():
    assert (ROOT / "docs/arithmetic.md").read_text().startswith(f"# The arithmetic, version {ARITHMETIC_VERSION}\n")


@pytest.mark.parametrize(
    ("precision", "output"), [("float32", float32_output), ("bfloat16", bfloat16_output), ("int8", int8_output)]
)
def test_matmul(precision, output):
    kernels, x, weights = CpuKernels(2, precision), normal(2, 150), normal(9, 150)
    result = kernels.linear(torch.from_numpy(x), kernels.pack(torch.from_numpy(weights)))
    assert result.tolist() == [[output(row, each) for each in weights] for row in x]


def test_rms_norm():
    x, weights = normal(6, 150), normal(1, 150)
    squares = [float(lane_sum(row, lambda total, value: fma(value, value, total))) for row in x]
    expected = x * np.array([[1 / math.sqrt(each / 150 + 1e-5)] for each in squares], f32) * weights
    CpuKernels(2).rms_norm(torch.from_numpy(x), torch.from_numpy(weights), 1e-5)
    assert x.tolist() == expected.tolist()


def test_attention():
    size, window, qkv = 6, 19, normal(24, 3, 6)
    sequence = torch.from_numpy(qkv).flatten(1)
    result = attention_in_steps(CpuKernels(2), [sequence], Heads(1, 1, size), 4, 10, None, window=window)
    for position, output in enumerate(result.tolist()):
        _, keys, values = qkv[max(position + 1 - window, 0) : position + 1].swapaxes(0, 1)
        scores = np.array([chain(qkv[position, 0] * f32(size**-0.5), key) for key in keys])
        weights = list(map(exp, scores - scores.max()))
        assert output == [chain(weights, column) / lane_sum(weights) for column in values.T]


def test_logprobs():
    logits = normal(4, 150, spread=3)
    result = CpuKernels(2).logprobs(torch.from_numpy(logits), torch.arange(150).repeat(4, 1))
    for row, logprobs in zip(logits - logits.max(1, keepdims=True), result.tolist(), strict=True):
        total = lane_sum(list(map(exp, row)))
        assert logprobs == [rounded(lambda x, total: x - mpmath.log(total), each, total) for each in row]


def test_the_logarithm_is_within_three_ulp():
    totals = np.ldexp(np.random.default_rng(0).uniform(1, 2, (20, 200)), np.arange(20)[:, None]).astype(f32)
    for total in [1.0, 1 + 2**-23, *totals.ravel().tolist()]:
        with mpmath.workprec(100):
            assert abs(sampling.log(total) - mpmath.log(total)) <= 3 * math.ulp(math.log(total))
    assert math.isnan(sampling.log(math.nan))


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(0, 0, 0), (20, 0, 0), (40, 0.8, 0), (0, 0, 0.1)])
def test_sampling(top_k, top_p, min_p):
    kernels, count, temperature = CpuKernels(2), 300, f32(1.7)
    logits = np.rint(normal(150, spread=4)) / f32(2)  # many are tied
    gaps = logits.max() - logits
    weights = np.array([exp(-gap / temperature) for gap in gaps])
    if top_k:
        weights *= gaps <= np.sort(gaps)[top_k - 1]
    if top_p:
        enough = f32(top_p) * lane_sum(weights)
        weights *= gaps <= min(gap for gap in gaps if lane_sum(weights * (gaps <= gap)) >= enough)
    totals = np.cumsum(weights * (weights >= f32(min_p)), dtype=np.float64)
    keys = (struct.pack("<QII", 2**64 - 1, 2, position) for position in range(count))
    numbers = [int.from_bytes(hashlib.blake2b(key, digest_size=3).digest(), "little") / 2**24 for key in keys]

    uniforms = kernels.uniforms(torch.full([count], -1), torch.full([count], 2), torch.arange(count))
    columns = (torch.full([count], each) for each in (float(temperature), top_k, float(top_p), float(min_p)))
    tokens = kernels.sample(torch.from_numpy(logits).repeat(count, 1), SamplingMetadata(*columns, uniforms))
    assert tokens.tolist() == [np.argmax(totals > number * totals[-1]) for number in numbers]


def test_rope():
    """At this theta and width, the `pow` in torch 2.13's AVX2 code misrounds frequency 37."""
    table = rope_table({"rope_type": "default", "rope_theta": 1e6}, 128, 2**15)
    frequencies = [f32(1) / rounded(mpmath.power, 1e6, f32(2 * index) / f32(128)) for index in range(64)]
    for position in (0, 1, 355, 2**15 - 1):
        angles = [f32(position) * frequency for frequency in frequencies]
        assert table[position].tolist() == [rounded(each, x) for each in (mpmath.cos, mpmath.sin) for x in angles]


def test_rope_tables_have_their_stored_digests():
    assert rope_digests() == json.loads((FOLDER / "rope.json").read_text())


@pytest.mark.long
def test_the_libraries_code_for_the_oldest_processors_gives_the_stored_digests(tmp_path):
    """Without AVX2 and FMA, torch, NumPy and libm round some results differently."""
    python, variables = COLUMNS["plain-libs"].python()
    script = "import json, tests.released.record_arithmetic as module; print(json.dumps(module.rope_digests()))"
    printed = subprocess.check_output([*python, "-c", script], cwd=ROOT, env=os.environ | variables)
    assert json.loads(printed) == json.loads((FOLDER / "rope.json").read_text())

    rows, stored = [row for row in all_rows() if row.precision == "float32" or row.model == "llama"], stored_digests()
    for model in {row.model for row in rows}:
        write_checkpoint(model, tmp_path / model)
    assert dict(compute_cells("plain-libs", rows, tmp_path)) == {row: stored[str(row)] for row in rows}
