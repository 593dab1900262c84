"""MLA over decompressed keys and values, against the reference's absorbed form."""

from typing import NamedTuple

import pytest
import torch

from steadylm.kernels.cuda import mla_prefill
from steadylm.kernels.cuda.attention_plan import MAX_SPLIT_KV_TOKENS
from steadylm.kernels.interface import FP8, Heads, KVCache, MLAVectors
from tests.kernels.cuda.cases import REFERENCE, Pool, assert_close, kernels, normal, on_card
from tests.kernels.cuda.test_attention import padded_to

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of the NaNs that are the point here

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
UNTOUCHED = 7.0


class Sizes(NamedTuple):
    heads: int
    rank: int = 512
    rotated: int = 64
    key: int = 128
    value: int = 128


TINY = Sizes(1, 20, 6, 12, 10)


class Layer:
    """One MLA layer. Each chunk is (batch slot, start, end), and results are [tokens, heads, value]."""

    def __init__(self, sizes, lengths, dtype, fp8=False):
        self.sizes, self.scale = sizes, (sizes.key + sizes.rotated) ** -0.5
        self.pool = Pool(lengths, Heads(sizes.heads, 1, sizes.rank + sizes.rotated), 24, dtype, fp8)
        self.cache = KVCache(self.pool.cache.values, self.pool.cache.values)
        weights = (normal(sizes.heads, sizes.key + sizes.value, sizes.rank, seed=2) * sizes.rank**-0.5).to(dtype)
        self.keys, self.values = weights.float().split([sizes.key, sizes.value], dim=1)
        backend = kernels(dtype, deterministic=False)
        self.decompressor = backend.pack_mla_decompressor(weights.flatten(0, 1), sizes.heads, sizes.key)

    def step(self, chunks, padding=0):
        features, batch = self.pool.step(chunks)
        if padding:
            batch = padded_to(len(features) + padding, batch, batch.max_seq_len)
            features = torch.nn.functional.pad(features, (0, 0, 0, padding), value=torch.nan)
        heads, _, rotated, key, _ = self.sizes
        queries = features[:, : heads * (key + rotated)].reshape(-1, key + rotated)
        return MLAVectors(*(part.contiguous() for part in queries.split([key, rotated], dim=1))), batch

    def absorbed(self, queries):
        plain = queries.nope.float().unflatten(0, (-1, self.sizes.heads))
        return MLAVectors(
            torch.einsum("thk,hkr->thr", plain, self.keys).flatten(0, 1).contiguous(), queries.rope.float()
        )

    def projected(self, sums):
        return torch.einsum("thr,hvr->thv", sums.float().unflatten(0, (-1, self.sizes.heads)), self.values)

    def decompressed(self, chunks, padding=0):
        queries, batch = self.step(chunks, padding)
        out = queries.nope.new_full((len(queries.nope), self.sizes.value), UNTOUCHED)
        self.decompressor.attend(queries, batch, self.cache, self.scale, out)
        return out.unflatten(0, (-1, self.sizes.heads))

    def others(self, chunks, padding=0):
        queries, batch = self.step(chunks, padding)
        absorbed = MLAVectors(*(part.to(queries.nope.dtype) for part in self.absorbed(queries)))
        return self.projected(self.decompressor.attend_absorbed(absorbed, batch, self.cache, self.scale))

    def expected(self, chunk):
        queries, batch = self.step([chunk])
        stored = self.cache.values if self.cache.values.dtype == FP8 else self.cache.values.float()
        sums = REFERENCE.attend_mla(self.absorbed(queries), batch, KVCache(stored, stored), self.scale)
        return self.projected(sums)

    def check(self, chunks, taken, padding=0):
        """Checks that the chunks of the `taken` batch slots are decompressed, and that all others are absorbed."""
        counts = [end - start for _, start, end in chunks]
        decompressed = self.decompressed(chunks, padding)
        parts = (each.split([*counts, padding]) for each in (decompressed, self.others(chunks, padding)))
        for chunk, own, other in zip([*chunks, None], *parts, strict=True):
            if chunk and chunk[0] in taken:
                assert_close(own, self.expected(chunk), decompressed.dtype)
                continue
            assert_close(own, torch.full_like(own, UNTOUCHED).float(), F32)
            if chunk and len(other):
                assert_close(other, self.expected(chunk), decompressed.dtype)


@pytest.fixture
def small_workspace(monkeypatch):
    monkeypatch.setattr(mla_prefill, "MAX_WORKSPACE_POSITIONS", 128)


@pytest.mark.parametrize(
    ("sizes", "dtype", "fp8", "padding"),
    [
        (TINY._replace(heads=2), F16, True, 3),
        (TINY, F32, False, 0),
        *(on_card(Sizes(heads), BF16, fp8, 3) for heads in (16, 128) for fp8 in (False, True)),
        on_card(Sizes(16), F32, False, 0),
    ],
    ids=str,
)
def test_a_mixed_step_decompresses_its_long_prefills_and_absorbs_the_rest(sizes, dtype, fp8, padding):
    chunks = [(0, 8, 9), (1, 11, 141), *[(0, 0, 0)] * padding, (2, 2, 5)]
    Layer(sizes, [9, 141, 5], dtype, fp8).check(chunks, {1}, padding)


def test_contexts_longer_than_the_workspace_take_several_rounds(small_workspace):
    """Both the first prefill's cached prefix and its own tokens cross the end of a round."""
    Layer(TINY, [270, 129], F16).check([(0, 135, 270), (1, 0, 129)], {0, 1})


def test_a_context_that_the_rounds_cannot_hold_stays_absorbed(small_workspace, monkeypatch):
    monkeypatch.setattr(mla_prefill, "MAX_SPLIT_KV_TOKENS", 2)
    Layer(TINY, [385, 385], F16).check([(0, 382, 385), (1, 382, 385)], {0})


@pytest.mark.parametrize(
    ("heads", "length", "fp8"), [on_card(16, 140_000, False), on_card(16, 70_000, True), on_card(128, 20_000, False)]
)
def test_a_chunk_of_a_long_prompt_matches_the_reference(heads, length, fp8):
    layer = Layer(Sizes(heads), [700, length, 3000], BF16, fp8)
    layer.check([(0, 0, 700), (1, length - 200, length), (2, 2996, 3000)], {0, 1}, padding=120)


@pytest.mark.parametrize("feature", [5, 21], ids=["plain", "rotated"])
def test_a_nan_reaches_only_the_tokens_that_see_it(small_workspace, feature):
    layer = Layer(TINY, [130], F16)
    expected = layer.decompressed([(0, 0, 130)])
    layer.cache.values.flatten(0, 1)[layer.pool.slots(0, 70, 71), 0, feature] = expected[70:] = torch.nan
    torch.testing.assert_close(layer.decompressed([(0, 0, 130)]), expected, atol=0, rtol=0, equal_nan=True)


def test_decode_steps_and_small_steps_launch_nothing_for_it():
    layer = Layer(TINY, [300], F16)

    def may_take(chunks, padding=0):
        return layer.decompressor.may_take(layer.step(chunks, padding)[1])

    assert may_take([(0, 0, MAX_SPLIT_KV_TOKENS + 1)])
    assert may_take([(0, 299, 300)], padding=MAX_SPLIT_KV_TOKENS)
    assert not may_take([(0, 299, 300)], padding=MAX_SPLIT_KV_TOKENS - 1)
    assert not may_take([(0, 299, 300)] * 256)
    assert not may_take([(0, 100, 100 + MAX_SPLIT_KV_TOKENS), (0, 299, 300)])


@pytest.mark.parametrize(
    "options", [{"deterministic": True}, {"deterministic": False, "enable_mla_decompression": False}]
)
def test_determinism_and_the_setting_keep_mla_absorbed(options):
    assert kernels(**options).pack_mla_decompressor(normal(8, 16), 2, 2) is None
