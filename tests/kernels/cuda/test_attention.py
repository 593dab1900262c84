from dataclasses import replace

import pytest
import torch

from steadylm.kernels.cuda import attention_plan
from steadylm.kernels.cuda.attention_plan import MAX_SPLIT_KV_TOKENS, SHARES, SPAN_WORKSPACE_BYTES, Planner, max_splits
from steadylm.kernels.interface import AttentionMetadata, Heads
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
    chunks = [(batch_slot, length - 1, length) for batch_slot, length in enumerate(lengths)]
    chunks += [(len(lengths), 0, 1)] * 3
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


def padded_to(tokens, batch, max_length=131_072):
    """Pads a ragged step as the runner does for a graph. The padding tokens belong to no sequence."""
    padding = (0, tokens - len(batch.positions))
    positions, slots = (torch.nn.functional.pad(each, padding) for each in (batch.positions, batch.slot_mapping))
    return replace(batch, positions=positions, slot_mapping=slots, max_seq_len=max_length, padded=True)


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
    positions, batch_slots = integers(range(sum(counts))), integers(range(len(counts)))
    batch = AttentionMetadata(
        positions, positions, integers([0, *counts]).cumsum(0), batch_slots, batch_slots[:, None], 16, padded=True
    )
    work = plan(batch, span, 0)
    assert sum(item[1] for item in _listed(work.spans) + _listed(work.singles)) == sum(counts)


def plan(batch, span, window, partial_bytes=1, **options):
    backend = kernels(**options)
    return Planner(backend.gpu, backend.options).plan(batch, span, window, partial_bytes)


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
    positions, batch_slots = integers(lengths) - 1, integers(range(len(lengths)))
    batch = AttentionMetadata(
        positions, positions, integers(range(len(lengths) + 1)), batch_slots, batch_slots[:, None], max(lengths)
    )
    work = plan(batch, 16, window)
    singles = _listed(work.singles)
    assert (len(_listed(work.spans)), len(_listed(work.cuts))) == (0, cut)
    for token, length in enumerate(lengths):
        starts, ends = zip(*(item[4:6] for item in singles if item[0] == token), strict=True)
        assert (*starts, length) == (max(length - (window or length), 0), *ends)
        assert all(start % 256 == 0 for start in starts[1:])
        assert len(starts) <= max_splits(length, window)
    partials = [item[6] for item in singles if item[6] >= 0]
    assert partials == list(range(len(partials)))
    assert len(partials) <= work.partials < SHARES * 56


def _batch_of(chunks, max_length=None):
    """Builds attention metadata that is good only for planning. Each chunk is (start, end)."""
    positions, batch_slots = integers(each for chunk in chunks for each in range(*chunk)), integers(range(len(chunks)))
    query_starts = integers([0, *(end - start for start, end in chunks)]).cumsum(0)
    return AttentionMetadata(
        positions,
        positions,
        query_starts,
        batch_slots,
        batch_slots[:, None],
        max_length or max(end for _, end in chunks),
    )


@pytest.mark.parametrize(
    ("chunks", "window", "room", "cut_tokens"),
    [
        ([(32_000, 32_004)], 0, 4096, 4),
        ([(0, 512), (32_000, 32_032), (9000, 9001)], 0, 4096, 33),
        ([(1000, 1000 + MAX_SPLIT_KV_TOKENS)], 0, 4096, MAX_SPLIT_KV_TOKENS),
        ([(1000, 1001 + MAX_SPLIT_KV_TOKENS)], 0, 4096, 0),
        ([(300, 302)] * 64, 0, 4096, 0),
        ([(32_000, 32_032), (32_000, 32_004), (32_000, 32_004), (32_000, 32_001)], 0, 300, 5),
        ([(1277, 1297)], 1024, 4096, 20),
    ],
    ids=["draft", "beside a prompt", "longest", "too long", "too many", "workspace full", "window"],
)
def test_short_spans_are_cut_into_splits_within_a_bounded_workspace(chunks, window, room, cut_tokens):
    batch = _batch_of(chunks)
    work = plan(batch, 32, window, SPAN_WORKSPACE_BYTES // room)
    merged = {token: list(range(first, first + count)) for token, first, count, *_ in _listed(work.cuts)}
    written = {}
    for token, tokens, *_, partial, stride in _listed(work.spans) + _listed(work.singles):
        for nth in range(tokens if partial >= 0 else 0):
            written.setdefault(token + nth, []).append(partial + nth * stride)
    assert len(merged) == cut_tokens
    assert written == merged
    partials = sorted(each for own in merged.values() for each in own)
    assert partials == list(range(len(partials)))
    assert len(partials) <= work.partials <= room + len(chunks) * max_splits(batch.max_seq_len, window)

    uncut = plan(batch, 32, window, enable_split_kv_spans=False)
    assert all(item[6] == -1 for item in _listed(uncut.spans))


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    ("heads", "length", "count", "window", "dtype", "fp8"),
    [
        (Heads(16, 1, 16), 262, 12, 0, torch.float32, False),
        (Heads(16, 1, 16), 270, 20, 9, torch.float16, True),
        *(on_card(LLAMA, 32_780, count, 0, torch.bfloat16, fp8) for count in (4, 100) for fp8 in (False, True)),
        on_card(Heads(32, 16, 128), 32_780, 32, 1024, torch.bfloat16, False),
    ],
    ids=str,
)
def test_a_span_gives_the_same_result_whether_its_context_is_split_or_not(
    heads, length, count, window, dtype, fp8, deterministic
):
    """The span straddles the start of a split, so some of its tokens see nothing of that split."""
    pool, chunks = Pool([length, 3], heads, 16, dtype, fp8), [(1, 0, 3), (0, length - count, length)]
    split = pool.attend(kernels(dtype, deterministic), chunks, window)
    assert_close(split, pool.expected(chunks, window), dtype)
    if deterministic:
        assert_same_bits(split, pool.attend(kernels(dtype, enable_split_kv_spans=False), chunks, window))


@pytest.mark.parametrize(("position", "window", "spoilt"), [(255, 0, slice(3, None)), (246, 8, slice(2))])
def test_a_nan_in_a_split_context_reaches_only_the_tokens_that_see_it(position, window, spoilt):
    pool, backend = Pool([260], Heads(2, 1, 16), 4, torch.float16), kernels(torch.float16)
    expected = pool.attend(backend, [(0, 252, 260)], window)
    pool.cache.values.flatten(0, 1)[pool.slots(0, position, position + 1), 0, 5] = expected[spoilt] = torch.nan
    torch.testing.assert_close(pool.attend(backend, [(0, 252, 260)], window), expected, atol=0, rtol=0, equal_nan=True)


@pytest.fixture
def plans_made(monkeypatch):
    made, make = [], attention_plan.Planner._make
    monkeypatch.setattr(attention_plan.Planner, "_make", lambda *arguments: made.append(1) or make(*arguments))
    return made


@pytest.mark.parametrize(("reuse", "plans"), [(True, 2), (False, 4)])
def test_a_pass_plans_once_for_each_window(plans_made, reuse, plans):
    pool, backend = Pool([6], Heads(2, 1, 16), 4, torch.float32), kernels(enable_attention_plan_reuse=reuse)
    qkv, batch = pool.step([(0, 2, 6)])
    with backend.share_attention_plans():
        for window in (0, 3, 0, 3):
            other_table = replace(batch, block_tables=batch.block_tables.clone())
            out = backend.attend(qkv, other_table, pool.cache, pool.heads, 0.25, window)
            assert_close(out, pool.expected([(0, 2, 6)], window), torch.float32)
    assert len(plans_made) == plans


def test_a_plan_serves_neither_another_batch_nor_a_later_pass():
    """A graph's warm-up run and its capture are two passes over the same tensors."""
    pool, backend = Pool([6], Heads(2, 1, 16), 4, torch.float32), kernels()
    (qkv, batch), (later_qkv, later) = pool.step([(0, 0, 2)], 6), pool.step([(0, 4, 6)])
    expected = pool.expected([(0, 4, 6)])
    with backend.share_attention_plans():
        backend.attend(qkv, batch, pool.cache, pool.heads, 0.25)
        assert_close(backend.attend(later_qkv, later, pool.cache, pool.heads, 0.25), expected, torch.float32)
    batch.positions.copy_(later.positions)
    assert_close(backend.attend(later_qkv, batch, pool.cache, pool.heads, 0.25), expected, torch.float32)
    with backend.share_attention_plans():
        assert_close(backend.attend(later_qkv, batch, pool.cache, pool.heads, 0.25), expected, torch.float32)
