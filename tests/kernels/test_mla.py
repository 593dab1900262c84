"""Latent attention's kernels, the CPU's and the GPU's, against the reference."""

import pytest
import torch

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.interface import FP8, INT16, AttentionMetadata, Heads, MLAVectors
from steadylm.kernels.reference import ReferenceKernels
from tests.kernels.cuda import cases
from tests.kernels.cuda.cases import assert_close, assert_same_bits, on_card
from tests.kernels.cuda.test_attention import padded_to

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of the NaNs that are the point here

KERNELS = {
    "cpu": lambda dtype: CpuKernels(threads=2),
    "triton": cases.kernels,
    "triton-any-order": lambda dtype: cases.kernels(dtype, deterministic=False),
}
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


class Pool:
    """Sequences in shuffled blocks, stored by the kernels themselves. Every other slot holds NaN."""

    def __init__(self, kernels, lengths, heads, rank, rotated, block_size, cache_dtype, rounded_to=None):
        generator, count = torch.Generator().manual_seed(0), max(lengths) // block_size + 1
        self.kernels, self._sizes, self._block_size = kernels, [rank, rotated], block_size
        self._tables = 1 + torch.randperm(len(lengths) * count, generator=generator).view(-1, count)
        self.vectors = torch.randn(len(lengths), max(lengths), 1 + heads, rank + rotated, generator=generator)
        """Each position's stored vector, then its queries."""
        self.vectors = self.vectors.to(rounded_to or kernels.dtype).to(kernels.dtype)
        storage = kernels.allocate((1, 1 + self._tables.numel(), block_size * (rank + rotated)), cache_dtype)
        storage.fill_({FP8: 0x7F, INT16: -1}.get(cache_dtype, torch.nan))
        self._cache = kernels.kv_cache(storage, block_size, Heads(heads, 1, rank + rotated))
        self.store([(batch_slot, 0, length) for batch_slot, length in enumerate(lengths)])

    def store(self, chunks):
        batch, vectors = self._step(chunks)
        self.kernels.store_latent(self._parts(vectors[:, 0]), batch, self._cache)

    def attend(self, chunks, padding=0):
        """Returns the attention output, [tokens, heads * rank]. Each chunk is (batch slot, start, end)."""
        batch, vectors = self._step(chunks)
        if padding:
            batch = padded_to(len(vectors) + padding, batch)
            vectors = torch.nn.functional.pad(vectors, (0, 0, 0, 0, 0, padding), value=torch.nan)
        queries = self._parts(vectors[:, 1:].flatten(0, 1))
        return self.kernels.attend_mla(queries, batch, self._cache, sum(self._sizes) ** -0.5).view(len(vectors), -1)

    def _parts(self, vectors):
        return MLAVectors(*(part.contiguous().to(self.kernels.device) for part in vectors.split(self._sizes, dim=1)))

    def _step(self, chunks):
        batch_slots, starts, ends = torch.tensor(chunks).T.contiguous()
        positions, of_tokens = (
            torch.cat([torch.arange(*each[1:]) for each in chunks]),
            batch_slots.repeat_interleave(ends - starts),
        )
        slots = self._tables[of_tokens, positions // self._block_size] * self._block_size + positions % self._block_size
        tensors = positions, slots, torch.tensor([0, *(ends - starts).cumsum(0)]), batch_slots, self._tables
        batch = AttentionMetadata(*(each.to(self.kernels.device) for each in tensors), int(ends.max()))
        return batch, self.vectors[of_tokens, positions]


def test_a_cpus_int16_cache_keeps_latent_vectors_in_float16_which_saturates():
    narrow, wide = (Pool(KERNELS["cpu"](F32), [50], 3, 30, 8, 16, dtype) for dtype in (INT16, F32))
    narrow.vectors[0, 7, 0, 1], narrow.vectors[0, 8, 0, 2], narrow.vectors[0, 49, 0, 3] = 1e9, -torch.inf, torch.nan
    wide.vectors = narrow.vectors.clone()
    wide.vectors[:, :, 0] = narrow.vectors[:, :, 0].clamp(-65504, 65504).half()
    for pool in (narrow, wide):
        pool.store([(0, 0, 50)])
    out, expected = narrow.attend([(0, 0, 50)]), wide.attend([(0, 0, 50)])
    assert torch.equal(out[:49], expected[:49])
    assert out[49].isnan().all()


@pytest.mark.parametrize("name", ["cpu", "triton"])
@pytest.mark.parametrize("interleaved", [True, False])
def test_rotation_is_a_complex_product(name, interleaved):
    kernels, x, angles, positions = KERNELS[name](F32), torch.randn(15, 47), torch.randn(9, 5), torch.tensor([8, 0, 3])
    inputs = x, torch.cat([angles.cos(), angles.sin()], dim=1), positions
    plain, rotated = kernels.split_and_rotate(*(each.to(kernels.device) for each in inputs), interleaved)
    pairs = x[:, 37:].view(15, 5, 2).unbind(2) if interleaved else x[:, 37:].chunk(2, dim=1)
    expected = torch.complex(*pairs) * torch.exp(1j * angles[positions.repeat_interleave(5)])
    assert torch.equal(plain.cpu(), x[:, :37])
    assert_close(rotated.cpu(), torch.cat([expected.real, expected.imag], dim=1), F32)


@pytest.mark.parametrize(
    ("name", "sizes", "dtype", "cache_dtype"),
    [
        ("cpu", (6, 35, 10, 5), F32, F32),
        ("cpu", (37, 35, 10, 48), F32, FP8),
        ("cpu", (16, 512, 64, 32), F32, F32),
        ("triton", (6, 35, 10, 5), F32, FP8),
        ("triton-any-order", (6, 20, 6, 48), F16, F16),
        *(
            on_card(name, (heads, 512, 64, 32), BF16, cache_dtype)
            for name in ("triton", "triton-any-order")
            for heads in (16, 128)
            for cache_dtype in (BF16, FP8)
        ),
    ],
    ids=str,
)
def test_a_ragged_batch_matches_the_reference(name, sizes, dtype, cache_dtype):
    lengths, chunks = [12, 65, 1, 257], [(2, 0, 1), (0, 0, 12), (3, 256, 257), (1, 63, 65)]
    reference = ReferenceKernels(torch.device("cpu"))
    expected = Pool(reference, lengths, *sizes, FP8 if cache_dtype == FP8 else F32, dtype).attend(chunks)
    out = Pool(KERNELS[name](dtype), lengths, *sizes, cache_dtype).attend(chunks).cpu()
    assert out.isfinite().all()
    assert_close(out, expected, dtype)


@pytest.mark.parametrize("name", ["triton", "triton-any-order"])
def test_a_step_padded_for_a_graph_gives_its_tokens_the_same_bits(name):
    pool = Pool(KERNELS[name](F32), [5, 9], 3, 20, 6, 4, F32)
    padded = pool.attend([(0, 0, 0), (0, 2, 5), (0, 0, 0), (1, 8, 9), (0, 0, 0)], padding=1)
    assert_same_bits(padded[:4], pool.attend([(0, 2, 5), (1, 8, 9)]))


def test_the_gpus_heads_may_take_several_tiles():
    pools = (Pool(each, [5], 37, 20, 6, 4, F32) for each in (cases.kernels(), cases.REFERENCE))
    assert_close(*(pool.attend([(0, 3, 5)]) for pool in pools), F32)


@pytest.mark.parametrize(
    ("name", "sizes", "dtype"),
    [
        ("cpu", (37, 35, 10, 12), F32),
        ("triton", (3, 20, 6, 12), F32),
        *(on_card("triton", (heads, 512, 64, 32), BF16) for heads in (16, 128)),
    ],
    ids=str,
)
def test_a_token_has_the_same_bits_in_any_chunk_and_when_decoded(name, sizes, dtype):
    """The tokens straddle the start of a split."""
    pool = Pool(KERNELS[name](dtype), [260, 3], *sizes, dtype)
    whole = pool.attend([(0, 253, 260)])
    assert_same_bits(pool.attend([(1, 0, 3), (0, 251, 258)])[5:], whole[:5])
    assert_same_bits(pool.attend([(0, 259, 260)]), whole[-1:])


@pytest.mark.parametrize(
    ("sizes", "length", "dtype"),
    [((12, 20, 6, 12), 259, F32), *(on_card((heads, 512, 64, 32), 8195, BF16) for heads in (16, 128))],
    ids=str,
)
def test_a_span_has_the_same_bits_whether_its_context_is_split_or_not(sizes, length, dtype):
    pools = (Pool(cases.kernels(dtype, enable_split_kv_spans=on), [length], *sizes, dtype) for on in (True, False))
    assert_same_bits(*(pool.attend([(0, length - 5, length)]) for pool in pools))


@pytest.mark.parametrize(("name", "cache_dtype", "feature"), [("cpu", FP8, 5), ("triton", FP8, 5), ("triton", F32, 21)])
def test_a_nan_reaches_only_the_tokens_that_see_it(name, cache_dtype, feature):
    pool = Pool(KERNELS[name](F32), [12], 3, 20, 6, 4, cache_dtype)
    expected = pool.attend([(0, 0, 12)])
    pool.vectors[0, 5, 0, feature] = expected[5:] = torch.nan
    pool.store([(0, 5, 6)])
    torch.testing.assert_close(pool.attend([(0, 0, 12)]), expected, atol=0, rtol=0, equal_nan=True)
