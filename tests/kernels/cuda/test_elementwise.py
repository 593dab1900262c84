import pytest
import torch

from steadylm.kernels.interface import FP8, AttentionMetadata, Heads
from tests.kernels.cuda.cases import (
    DEVICE,
    DTYPES,
    LLAMA,
    REFERENCE,
    Pool,
    as_fp8,
    assert_close,
    assert_same_bits,
    integers,
    kernels,
    normal,
    on_card,
)

SHAPES = pytest.mark.parametrize(("tokens", "features"), [(0, 64), (19, 50), (3, 1025), (2, 4096), on_card(999, 14336)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@SHAPES
def test_the_norm_matches_the_reference_and_ignores_other_rows(tokens, features, dtype):
    x, before = normal(tokens, features, dtype=dtype), normal(tokens, features, seed=1)
    weight, residual, expected = normal(features, seed=2), before.clone(), before.clone()
    out = kernels(dtype).add_rms_norm(x, residual, weight, 1e-5)
    assert_close(out, REFERENCE.add_rms_norm(x.float(), expected, weight, 1e-5), dtype)
    assert_same_bits(residual, expected)
    assert_same_bits(kernels(dtype).add_rms_norm(x[-1:].clone(), before[-1:].clone(), weight, 1e-5), out[-1:])


@pytest.mark.parametrize("backend", [kernels(torch.float16), REFERENCE], ids=["triton", "reference"])
@SHAPES
def test_inputs_are_gathered_in_the_order_of_the_matrix_that_their_row_chose(tokens, features, backend):
    """The orders are longer than a row, as a padded shard's are. A choice of no matrix only has to be harmless."""
    x, orders = normal(tokens, features, dtype=torch.float16), torch.randint(features, (3, features + 6), device=DEVICE)
    assert_same_bits(backend.permute_inputs(x, orders[:1]), x[:, orders[0]])
    choices = integers([2, 1, -(2**40), 0, 3][index % 5] for index in range(2 * tokens)).view(tokens, 2)
    by_choice, flat = x.repeat_interleave(2, dim=0), choices.flatten()
    has_matrix = ((flat >= 0) & (flat < 3))[:, None]
    expected = by_choice.gather(1, orders[flat % 3])
    for rows in (x, by_choice):
        assert_same_bits(backend.permute_inputs(rows, orders, choices).where(has_matrix, expected), expected)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@SHAPES
def test_the_gated_activation_matches_the_reference_and_ignores_other_rows(tokens, features, dtype):
    gate_up = normal(tokens, 2 * features, dtype=dtype)
    gate_up[:, 0], gate_up[:, 1] = -200, 200
    out = kernels(dtype).activate(gate_up, "silu", True)
    assert_close(out, REFERENCE.activate(gate_up.float(), "silu", True), dtype)
    assert_same_bits(kernels(dtype).activate(gate_up[-1:].clone(), "silu", True), out[-1:])


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("heads", [Heads(3, 1, 6), Heads(6, 2, 80), LLAMA], ids=str)
def test_rope_matches_the_reference_and_writes_only_its_slots(heads, dtype, fp8):
    pool, rope = Pool([7, 30], heads, 5, dtype, fp8), normal(30, heads.size).sin()
    qkv, batch = pool.step([(1, 29, 30), (0, 3, 7)])
    rotated, expected = qkv.float().clone(), [stored.flatten(0, 1).clone() for stored in pool.cache]
    REFERENCE.rope_and_store(rotated, rope, batch, Pool([7, 30], heads, 5, torch.float32).cache, heads)
    kernels(dtype).rope_and_store(qkv, rope, batch, pool.cache, heads)
    assert_close(qkv, rotated, dtype)
    written = qkv.view(5, -1, heads.size)[:, heads.query :].chunk(2, dim=1)
    for stored, before, new in zip(pool.cache, expected, written, strict=True):
        before[batch.slot_mapping] = as_fp8(new) if fp8 else new
        assert_same_bits(stored.flatten(0, 1), before)


def _one_token_sequences(count):
    index = integers(range(count))
    return AttentionMetadata(0 * index, index, integers(range(count + 1)), index, index[:, None].clone(), 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, on_card(torch.bfloat16)], ids=str)
def test_every_rounding_to_fp8_is_torchs(dtype):
    """The inputs are every midpoint of two E4M3 values, the neighbours of each, the extremes, and NaN."""
    codes = torch.arange(127, dtype=FP8, device=DEVICE).view(torch.float8_e4m3fn).float()
    integer = torch.int32 if dtype == torch.float32 else torch.int16
    halfway = ((codes[1:] + codes[:-1]) / 2).to(dtype).view(integer)
    extremes = torch.tensor([1e-40, 1e-7, 449, 464, 480, 6e4, torch.inf], device=DEVICE)
    values = torch.cat([codes.to(dtype), extremes.to(dtype), *((halfway + step).view(dtype) for step in (-1, 0, 1))])
    values = torch.cat([values, -values, torch.full((1024,), torch.nan, dtype=dtype, device=DEVICE)]).view(-1, 128)

    backend, heads = kernels(dtype), Heads(1, 1, 128)
    cache = backend.kv_cache(backend.allocate((2, len(values), 128), FP8), 1, heads)
    backend.rope_and_store(values.repeat(1, 3), normal(1, 128), _one_token_sequences(len(values)), cache, heads)
    assert_same_bits(cache.values.view(-1, 128), as_fp8(values))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_fp8_value_is_read_back_exactly(dtype):
    backend, heads = kernels(dtype), Heads(1, 1, 128)
    cache = backend.kv_cache(backend.allocate((2, 2, 128), FP8), 1, heads)
    cache.values.view(-1)[:] = torch.arange(256, device=DEVICE)
    cache.values[..., -1] = 0  # NaN has tests of its own
    out = backend.attend(normal(2, 3 * 128, dtype=dtype), _one_token_sequences(2), cache, heads, 1.0)
    assert torch.equal(out.float(), cache.values.view(2, -1).view(torch.float8_e4m3fn).float())
