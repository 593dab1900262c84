from dataclasses import replace

import pytest
import torch

from steadylm.kernels.cuda.attention_plan import SHARES, most_splits, plan
from steadylm.kernels.interface import Batch, Heads
from tests.kernels.cuda.cases import (
    DTYPES,
    LLAMA,
    Pool,
    assert_close,
    assert_same_bits,
    integers,
    kernels,
    on_card,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of the NaNs that are the point here


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    ("heads", "block_size", "window", "dtype", "fp8"),
    [
        (Heads(6, 2, 24), 5, 0, torch.float32, False),
        (Heads(1, 1, 6), 1, 3, torch.float32, True),
        (Heads(4, 1, 128), 32, 0, torch.bfloat16, False),
        (Heads(7, 1, 80), 48, 70, torch.float16, True),
        *(on_card(LLAMA, 32, 0, dtype, fp8) for dtype in DTYPES for fp8 in (False, True)),
        on_card(LLAMA, 16, 100, torch.bfloat16, False),
        on_card(Heads(9, 3, 64), 32, 0, torch.bfloat16, False),
        on_card(Heads(8, 4, 256), 32, 0, torch.bfloat16, False),
        on_card(Heads(71, 1, 64), 32, 0, torch.bfloat16, False),
    ],
    ids=str,
)
def test_a_ragged_batch_matches_the_reference(heads, block_size, window, dtype, fp8, deterministic):
    chunks = [(3, 0, 1), (0, 0, 19), (4, 256, 257), (1, 63, 65), (2, 63, 64), (5, 250, 260)]
    pool = Pool([19, 65, 64, 1, 257, 260], heads, block_size, dtype, fp8)
    out = pool.attend(kernels(dtype, deterministic), chunks, window)
    assert out.dtype == dtype
    assert out.isfinite().all()
    assert_close(out, pool.expected(chunks, window), dtype)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    ("heads", "lengths", "window"),
    [
        (Heads(70, 1, 8), [600, 3], 0),
        on_card(LLAMA, [131_072, 4097, *range(1, 900, 3)], 0),
        on_card(LLAMA, [40_000, 4097, 20], 4096),
    ],
    ids=["toy", "real", "window"],
)
def test_a_padded_decode_step_that_knows_no_lengths_matches_the_reference(heads, lengths, window, deterministic):
    pool = Pool([*lengths, 1], heads, 32, torch.float16)
    chunks = [(row, length - 1, length) for row, length in enumerate(lengths)] + [(len(lengths), 0, 1)] * 3
    out = pool.attend(kernels(torch.float16, deterministic), chunks, window, max_length=131_072)
    assert_close(out, pool.expected(chunks, window), torch.float16)


@pytest.mark.parametrize(
    ("heads", "length", "window", "dtype", "fp8"),
    [
        (Heads(3, 1, 24), 520, 0, torch.float32, False),
        (Heads(4, 1, 16), 520, 260, torch.float16, True),
        *(on_card(LLAMA, 4616, 0, dtype, fp8) for dtype in DTYPES for fp8 in (False, True)),
        on_card(LLAMA, 4616, 1000, torch.bfloat16, False),
        on_card(Heads(9, 3, 64), 520, 0, torch.bfloat16, False),
    ],
    ids=str,
)
def test_a_token_has_the_same_bits_in_any_chunk_and_when_decoded(heads, length, window, dtype, fp8):
    """The last 12 tokens straddle the start of a split."""
    pool, backend, start = Pool([length, 9], heads, 12, dtype, fp8), kernels(dtype), length - 12
    whole = pool.attend(backend, [(0, start, length)], window)
    assert_same_bits(pool.attend(backend, [(1, 0, 9), (0, start - 3, length - 5)], window)[12:], whole[:-5])
    assert_same_bits(pool.attend(backend, [(0, start + 3, start + 4)], window), whole[3:4])
    decoded = pool.attend(backend, [(1, 8, 9), (0, length - 1, length), (1, 2, 6)], window, max_length=131_072)
    assert_same_bits(decoded[1], whole[-1])


@pytest.mark.parametrize("dtype", [on_card(dtype) for dtype in DTYPES], ids=str)
def test_a_prompt_has_the_same_bits_as_its_tokens_decoded_in_batches_of_any_size(dtype):
    pool, backend = Pool([2000], LLAMA, 32, dtype), kernels(dtype)
    whole = pool.attend(backend, [(0, 0, 2000)])
    assert_close(whole, pool.expected([(0, 0, 2000)]), dtype)
    for stride in (1, 7, 31, 333):
        decoded = pool.attend(backend, [(0, position, position + 1) for position in range(0, 2000, stride)])
        assert_same_bits(decoded, whole[::stride])


@pytest.mark.parametrize(
    ("part", "poison", "window", "fp8", "deterministic"),
    [
        ("keys", torch.nan, 6, False, True),
        ("values", torch.nan, 0, False, False),
        ("values", torch.inf, 6, False, True),
        ("values", 0x7F, 6, True, False),
    ],
)
def test_a_nan_reaches_only_the_tokens_that_see_it(part, poison, window, fp8, deterministic):
    pool, backend = Pool([20], Heads(2, 1, 16), 4, torch.float16, fp8), kernels(torch.float16, deterministic)
    clean = pool.attend(backend, [(0, 0, 20)], window)
    getattr(pool.cache, part).flatten(0, 1)[pool.slots(0, 9, 10), 0, 5] = poison
    clean[9 : 9 + (window or 20)] = torch.nan
    torch.testing.assert_close(pool.attend(backend, [(0, 0, 20)], window), clean, atol=0, rtol=0, equal_nan=True)
    assert pool.attend(backend, [(0, 11, 12)], window).isnan().all()


@pytest.mark.parametrize("deterministic", [on_card(True), on_card(False)])
def test_a_replayed_graph_follows_the_lengths_of_the_moment(deterministic):
    pool, backend = Pool([5000, 700], LLAMA, 32, torch.bfloat16), kernels(torch.bfloat16, deterministic)
    later = [(0, 4999, 5000), (1, 699, 700)]
    expected = pool.attend(backend, later, max_length=131_072)
    qkv, batch = pool.step([(0, 0, 1), (1, 3, 4)], max_length=131_072)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = backend.attend(qkv, batch, pool.cache, LLAMA, LLAMA.size**-0.5)
    later_qkv, later_batch = pool.step(later)
    qkv.copy_(later_qkv)
    batch.positions.copy_(later_batch.positions)
    graph.replay()
    assert_same_bits(out, expected)


def padded_to(tokens, batch):
    """As the runner pads a ragged step for a graph. The padding tokens belong to no sequence."""
    padding = (0, tokens - len(batch.positions))
    positions, slots = (torch.nn.functional.pad(each, padding) for each in (batch.positions, batch.slots))
    return replace(batch, positions=positions, slots=slots, max_length=131_072, padded=True)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    ("chunks", "tokens"),
    [
        ([(2, 0, 0), (0, 2, 5), (2, 0, 0), (2, 0, 0), (1, 259, 260), (2, 0, 2), (2, 0, 0), (2, 0, 0)], 8),
        ([(0, 0, 2), (2, 0, 0), (2, 0, 0), (2, 0, 2)], 4),
        ([(2, 0, 0), (2, 0, 0)], 2),
    ],
    ids=["mixed", "full", "empty"],
)
def test_a_step_padded_for_a_graph_gives_its_tokens_the_same_bits(chunks, tokens, deterministic):
    pool, backend = Pool([5, 260, 2], Heads(4, 1, 16), 4, torch.float16), kernels(torch.float16, deterministic)
    real, batch = pool.step(chunks, max_length=260)
    qkv = torch.nn.functional.pad(real, (0, 0, 0, tokens - len(real)), value=torch.nan)
    out = backend.attend(qkv, padded_to(tokens, batch), pool.cache, pool.heads, 0.25)
    if live := [chunk for chunk in chunks if chunk[2]]:
        assert_same_bits(out[: len(real)], pool.attend(backend, live))


@pytest.mark.parametrize(
    "counts", [[2] * 8 + [0] * 8, [16] + [0] * 15, [5, 5, 6], [1] * 16, [2, 2, 2, 5, 5], [1]], ids=str
)
@pytest.mark.parametrize("span", [1, 4, 32])
def test_the_lists_of_a_padded_step_hold_its_worst_case(counts, span):
    positions, rows = integers(range(sum(counts))), integers(range(len(counts)))
    batch = Batch(positions, positions, integers([0, *counts]).cumsum(0), rows, rows[:, None], 16, padded=True)
    work = plan(batch, span, 0)
    assert sum(item[1] for item in _listed(work.spans) + _listed(work.singles)) == sum(counts)


def _listed(work):
    return work[1 : 1 + int(work[0, 0])].tolist()


@pytest.mark.parametrize(
    ("lengths", "window", "cut"),
    [
        ([131_072], 0, 1),
        ([300] * 280 + [131_072, 5000], 0, 2),
        ([131_072] * 63, 0, 63),
        ([131_072] * 64, 0, 0),
        ([100_001, 4096, 7], 4096, 2),
        ([100_001], 20_000, 1),
    ],
    ids=["alone", "among short ones", "most", "too many", "window", "wide window"],
)
def test_long_sequences_are_cut_into_splits_within_a_bounded_workspace(lengths, window, cut):
    positions, rows = integers(lengths) - 1, integers(range(len(lengths)))
    batch = Batch(positions, positions, integers(range(len(lengths) + 1)), rows, rows[:, None], max(lengths))
    work = plan(batch, 16, window)
    singles = _listed(work.singles)
    assert (len(_listed(work.spans)), len(_listed(work.cuts))) == (0, cut)
    for token, length in enumerate(lengths):
        starts, ends = zip(*(item[4:6] for item in singles if item[0] == token), strict=True)
        assert (*starts, length) == (max(length - (window or length), 0), *ends)
        assert all(start % 256 == 0 for start in starts[1:])
        assert len(starts) <= most_splits(length, window)
    partials = [item[6] for item in singles if item[6] >= 0]
    assert partials == list(range(len(partials)))
    assert len(partials) <= work.partials < SHARES * 56
