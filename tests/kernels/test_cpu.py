"""The numba kernels against the reference, at sizes that are no multiple of a vector or a tile."""

import itertools
import os
import subprocess
import sys
import threading

import pytest
import torch
from torch.testing import assert_close

from steadylm.kernels.cpu import thread_pool
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.cpu.simd import has_feature
from steadylm.kernels.interface import (
    FP8,
    INT16,
    AttentionMetadata,
    ForwardBatch,
    Heads,
    LogitsAdjustments,
    SamplingMetadata,
)
from steadylm.kernels.reference import ReferenceKernels
from steadylm.protocol.outputs import NO_TOKEN
from tests.kernels.paged_attention import attention_in_steps, cache_of_nans

CPU, REFERENCE = CpuKernels(threads=2), ReferenceKernels(torch.device("cpu"))
both = pytest.mark.parametrize("kernels", [CPU, REFERENCE], ids=["cpu", "reference"])
stored_as = pytest.mark.parametrize("dtype", [torch.float32, FP8], ids=["float32", "fp8"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 1, 1), (3, 17, 33), (23, 64, 64), (70, 2100, 95)])
def test_linear_keeps_the_weights_precision_and_each_rows_bits(dtype, rows, depth, width):
    weight, x = torch.randn(width, depth).to(dtype), torch.randn(rows, depth)
    matrix = CPU.pack(weight)
    out = CPU.linear(x, matrix)
    assert_close(out.double(), x.double() @ weight.double().T, rtol=0, atol=2e-7 * depth + 1e-6)
    assert torch.equal(CPU.embed(matrix, torch.arange(width)), weight.float())
    for count in {1, 2, 7, 9, rows} & set(range(rows + 1)):
        assert torch.equal(CPU.linear(x[-count:], matrix), out[-count:])


def test_a_replayed_pass_runs_no_python_and_gives_the_same_bits():
    heads, rope, calls = Heads(2, 1, 6), torch.randn(40, 6), []
    embedding, bias = CPU.pack(torch.randn(50, 24)), torch.randn(24)
    cache, tables = cache_of_nans(CPU, 2, 40, heads, torch.float32), torch.tensor([[1], [0]])

    def forward(inputs):
        token_ids, (batch,), wanted = inputs.token_ids, inputs.attention_metadata, inputs.logits_indices
        calls.append(len(token_ids))
        x = CPU.embed(embedding, token_ids)
        qkv = CPU.add_rms_norm(x, CPU.new_residual(x), bias, 1e-5)
        CPU.add_bias(qkv, bias)
        CPU.rope_and_store(qkv, rope, batch, cache, heads)
        return CPU.take(CPU.attend(qkv, batch, cache, heads, 0.4), wanted)

    replaying, results = CPU.with_graph_replay(forward), []
    for lengths in [(1, 19), (3, 4), (10, 10), (6, 1), (17, 3)]:
        positions, batch_slots = torch.cat([torch.arange(length) for length in lengths]), torch.randperm(2)
        slots = tables[batch_slots, 0].repeat_interleave(torch.tensor(lengths)) * 40 + positions
        batch = AttentionMetadata(positions, slots, torch.tensor([0, *lengths]).cumsum(0), batch_slots, tables, 40)
        inputs = ForwardBatch(torch.randint(50, positions.shape), (batch,), torch.randperm(len(positions))[:5])
        results.append((replaying(inputs), forward(inputs)))
    assert calls == [20, 20, 7, 7, 20, 7, 20]
    assert all(torch.equal(*pair) for pair in results)


def test_the_pools_workers_are_compiled_and_running():
    """Without the thread pool's workers, every answer would be right but slow."""
    assert thread_pool._worker_loop.signatures
    assert any("_worker_loop" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (5, 16), (40, 75)])
def test_norm_and_activation_match_the_reference(rows, size):
    x, weight, residual = torch.randn(rows, size), torch.randn(size), torch.randn(rows, size)
    ours, theirs = residual.clone(), residual.clone()
    assert_close(CPU.add_rms_norm(x, ours, weight, 1e-5), REFERENCE.add_rms_norm(x, theirs, weight, 1e-5))
    assert torch.equal(ours, theirs)
    for scale in (1, 200):
        gate_up = torch.randn(rows, 2 * size) * scale
        assert_close(CPU.activate(gate_up, "silu", True), REFERENCE.activate(gate_up, "silu", True))


@stored_as
@pytest.mark.parametrize("window", [0, 1, 5, 32, 45, 1000])
@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(2, 2, 6), Heads(5, 1, 38)], ids=str)
def test_attention_matches_the_reference_and_ignores_chunks_and_block_sizes(heads, window, dtype):
    sequences = [torch.randn(length, (heads.query + 2 * heads.kv) * heads.size) for length in (1, 32, 33, 101)]
    angles = torch.randn(101, heads.size // 2)
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    whole = attention_in_steps(CPU, sequences, heads, 32, 101, rope, dtype, window)
    assert_close(whole, attention_in_steps(REFERENCE, sequences, heads, 32, 50, rope, dtype, window))
    for block_size, chunk in [(32, 1), (1, 13), (7, 8), (16, 40), (70, 9)]:
        assert torch.equal(attention_in_steps(CPU, sequences, heads, block_size, chunk, rope, dtype, window), whole)


@pytest.mark.parametrize(
    ("kernels", "dtype"), [*itertools.product([CPU, REFERENCE], [torch.float32, FP8]), (CPU, INT16)]
)
@pytest.mark.parametrize("chunk", [1, 16])
@pytest.mark.parametrize("columns", [slice(6, 12), slice(12, 18)], ids=["key", "value"])
@pytest.mark.parametrize(("window", "reached"), [(0, range(5, 16)), (3, range(5, 8)), (9, range(5, 14))])
def test_a_nan_reaches_only_the_tokens_that_see_it(kernels, window, reached, columns, chunk, dtype):
    sequence = torch.randn(16, 18)
    sequence[5, columns] = torch.nan
    out = attention_in_steps(kernels, [sequence], Heads(1, 1, 6), 4, chunk, torch.ones(16, 6), dtype, window)
    assert out[reached].isnan().all()
    assert out[[token for token in range(16) if token not in reached]].isfinite().all()


@pytest.mark.parametrize(("kernels", "dtype"), [(CPU, torch.float32), (CPU, INT16), (REFERENCE, torch.float32)])
def test_an_infinite_value_does_not_reach_earlier_tokens_whose_blocks_others_may_share(kernels, dtype):
    sequence = torch.randn(8, 18)
    sequence[5, 12:] = torch.inf
    out = attention_in_steps(kernels, [sequence], Heads(1, 1, 6), 4, 8, torch.ones(8, 6), dtype)
    assert out.isfinite().all(1).tolist() == [True] * 5 + [False] * 3


def test_fp8_rounds_as_the_reference_does_and_is_read_back_exactly():
    """The inputs are every code, every midpoint of two, the float32 on either side of each, and values out of range."""
    codes = torch.arange(0x7F, dtype=FP8).view(torch.float8_e4m3fn).float()
    points = torch.cat([codes, (codes[1:] + codes[:-1]) / 2, torch.tensor([464, 480, 1e9, torch.inf, torch.nan])])
    points = torch.cat([points, points.nextafter(torch.tensor(0.0)), points.nextafter(torch.tensor(torch.inf))])
    qkv, heads = torch.zeros(len(points), 6), Heads(1, 1, 2)
    qkv[:, 4], qkv[:, 5] = points, -points
    tokens = torch.arange(len(points))  # each is a sequence, so its output is its own value
    batch = AttentionMetadata(tokens * 0, tokens, torch.arange(len(points) + 1), tokens, tokens[:, None], 1)
    ours, theirs = (cache_of_nans(kernels, len(points), 1, heads, FP8) for kernels in (CPU, REFERENCE))
    CPU.rope_and_store(qkv, torch.ones(1, 2), batch, ours, heads)
    REFERENCE.rope_and_store(qkv, torch.ones(1, 2), batch, theirs, heads)
    numbers = ~points.isnan()
    assert torch.equal(ours.values[numbers], theirs.values[numbers])
    expected = theirs.values.view(torch.float8_e4m3fn).float().flatten(1)
    assert expected[~numbers].isnan().all()
    assert_close(CPU.attend(qkv, batch, ours, heads, 1.0), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("vocabulary", [1, 203, 2048])
def test_adjustments_are_the_references_to_the_bit(vocabulary):
    logits, bias = torch.randn(6, vocabulary) * 5, torch.randn(5, vocabulary)
    for value in (torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-40, 0.0):
        logits[torch.rand(logits.shape) < 0.03] = value
    bias[:, ::2], bias[:, 1::7] = 0, -torch.inf
    penalties = torch.tensor([[1.3, 0.7, 0.1], [1, 0, 0], [1e-30, -2, 1.9], [1e30, 0.3, -0.7], [0.9, 1.1, 0.3]])
    masks = torch.randint(256, (5, -(-vocabulary // 8)), dtype=torch.uint8) | 0x11
    tables = LogitsAdjustments(bias, torch.randint(9, bias.shape, dtype=torch.int32), penalties, masks)
    entries, batch_slots, ours = torch.tensor([5, 0, 2, 3]), torch.tensor([2, 3, 0, 2]), logits.clone()
    for count in (0, 4):
        CPU.adjust_logits(ours, entries[:count], batch_slots[:count], tables)
        REFERENCE.adjust_logits(logits, entries[:count], batch_slots[:count], tables)
        assert_close(ours, logits, rtol=0, atol=0, equal_nan=True)


@both
def test_penalties_tell_the_prompt_from_the_output(kernels):
    logits, first = torch.tensor([[4.0, 4.0, -4.0, 4.0, 4.0, 4.0]]), torch.tensor([0])
    bias, counts = torch.tensor([[1.0, 2, 0, 0, 0, 0]]), torch.tensor([[0, 1, 1, 2, 7, 0]], dtype=torch.int32)
    masks = torch.tensor([[0b011111]], dtype=torch.uint8)
    kernels.adjust_logits(logits, first, first, LogitsAdjustments(bias, counts, torch.tensor([[2, 0.5, 0.25]]), masks))
    assert logits.tolist() == [[5, 3, -8, 1.25, 0.75, -torch.inf]]


def draws(uniform, temperature=1.0, top_k=0, top_p=0.0, min_p=0.0):
    return SamplingMetadata(
        *(torch.full(uniform.shape, value) for value in (temperature, top_k, top_p, min_p)), uniform
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.0},
        {},
        {"temperature": 0.6, "top_k": 7},
        {"top_p": 0.8},
        {"temperature": 1.7, "min_p": 0.1},
        {"top_k": 40, "top_p": 0.5, "min_p": 0.02},
        {"temperature": 1e-40},
        {"temperature": 100.0, "top_k": 3},
        {"top_p": 1e-30},
        {"top_k": 10**9, "top_p": 1.0, "min_p": 1.0},
    ],
    ids=str,
)
def test_sampling_matches_the_reference(settings):
    logits, asked = torch.randn(100, 203) * 3, draws(torch.rand(100), **settings)
    logits[:, ::5] = -torch.inf
    tokens = CPU.sample(logits, asked)
    assert torch.equal(tokens, REFERENCE.sample(logits, asked))
    columns = torch.stack([tokens, tokens.flip(0)], dim=1)
    assert_close(CPU.logprobs(logits, columns), REFERENCE.logprobs(logits, columns))


@both
def test_the_ends_of_the_unit_interval_draw_allowed_tokens(kernels):
    logits = torch.tensor([[-torch.inf, 1.0, 1.0, -torch.inf]] * 2)
    assert kernels.sample(logits, draws(torch.tensor([0.0, 1 - 2**-24]))).tolist() == [1, 2]


@both
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_unusable_logits_fail_their_own_row_only(kernels, temperature):
    logits = torch.zeros(4, 37)
    logits[0, 36], logits[1], logits[2, 3], logits[3, 9] = torch.nan, -torch.inf, torch.inf, 50
    assert kernels.sample(logits, draws(torch.rand(4), temperature)).tolist() == [NO_TOKEN] * 3 + [9]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="AVX2 is an x86 extension")
@pytest.mark.skipif(not has_feature("avx512f"), reason="all of this has just run without it")
def test_all_of_this_holds_without_avx512():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", __file__, "-k", "not avx512"]
    result = subprocess.run(command, env=os.environ | avx2, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_workers_start_compiled_so_that_a_process_can_exit_at_once():
    program = (
        "from steadylm.kernels.cpu import thread_pool as module;"
        "module.threading.Thread.start = lambda self: print(len(module._worker_loop.signatures));"
        "module.start_thread_pool(2)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1\n"
