"""Sinks, soft caps, bidirectional spans, the kinds of RoPE and the newer elementwise kernels, on every backend.

The expected values come from dense float64 formulas in this file, which share no code with the reference kernels.
"""

from dataclasses import replace
from functools import cache
from itertools import accumulate, product
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.interface import FP8, INT16, AttentionMetadata, AttentionOptions, ClampedSwiGLU, Heads
from steadylm.kernels.reference import ReferenceKernels
from tests.kernels.cuda import cases
from tests.kernels.paged_attention import cache_of_nans

pytestmark = pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")

KERNELS = {
    "reference": lambda: ReferenceKernels(torch.device("cpu")),
    "cpu": lambda: CpuKernels(threads=2),
    "cpu int16": lambda: CpuKernels(threads=2, matmul_precision="int8"),
    "gpu deterministic": cases.kernels,
    "gpu": lambda: cases.kernels(deterministic=False),
}
FLOAT_KERNELS = ["reference", "cpu", "gpu deterministic"]
LENGTH = 270
"""Past the first KV tile of the int16 kernel, and the first split of the GPU's."""
IMAGES = [(3, 9), (9, 11), (243, 265)]
"""Bidirectional spans. The last crosses position 256, and is longer than a query tile and than the short window."""


@cache
def kernels_named(name):
    return KERNELS[name]()


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Layer(NamedTuple):
    heads: Heads
    window: int = 0
    sinks: bool = False
    soft_cap: float = 0.0
    bidirectional: bool = False

    @property
    def sink_logits(self):
        """From no weight at all to nearly all of it."""
        return torch.tensor([3.0, -200, 0.5, 200]).repeat(self.heads.query)[: self.heads.query]

    def sequence(self):
        return normal(LENGTH, (self.heads.query + 2 * self.heads.kv) * self.heads.size)


def last_visible():
    last = torch.arange(LENGTH)
    for start, end in IMAGES:
        last[start:end] = end - 1
    return last


def dense_attention(layer, qkv):
    heads = layer.heads
    queries, keys, values = qkv.double().view(len(qkv), -1, heads.size).split([heads.query, heads.kv, heads.kv], 1)
    keys, values = (each.repeat_interleave(heads.query // heads.kv, 1) for each in (keys, values))
    scores = torch.einsum("thf,phf->htp", queries, keys) * heads.size**-0.5
    if layer.soft_cap:
        scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
    visible = torch.ones(len(qkv), len(qkv), dtype=torch.bool).tril()
    for start, end in IMAGES if layer.bidirectional else ():
        visible[start:end, start:end] = True
    weights = scores.exp() * (visible.triu(1 - layer.window) if layer.window else visible)
    sinks = layer.sink_logits.double().exp()[:, None, None] if layer.sinks else 0
    return torch.einsum("htp,phf->thf", weights / (weights.sum(2, keepdim=True) + sinks), values).flatten(1).float()


class CachedSequence:
    """A sequence whose keys and values are all cached, in shuffled blocks. Every other slot holds NaN."""

    def __init__(self, kernels, layer, qkv, block_size=16, dtype=None):
        self.kernels, self.layer, self.qkv, self.block_size = kernels, layer, qkv.to(kernels.device), block_size
        blocks = -(-LENGTH // block_size) + 1
        self.table = torch.randperm(blocks, generator=torch.Generator().manual_seed(0))
        self.cache = cache_of_nans(kernels, blocks, block_size, layer.heads, dtype or kernels.kv_dtype)
        kernels.rope_and_store(self.qkv.clone(), None, self.metadata([(0, len(qkv))]), self.cache, layer.heads)

    def metadata(self, chunks):
        """Each chunk, as (start, end), is a sequence of its own in the batch."""
        positions = torch.cat([torch.arange(*chunk) for chunk in chunks])
        slots = self.table[positions // self.block_size] * self.block_size + positions % self.block_size
        starts = torch.tensor([0, *accumulate(end - start for start, end in chunks)])
        tensors = positions, slots, starts, torch.zeros(len(chunks), dtype=torch.int64), self.table[None]
        has_image = any(start < last and first < end for start, end in chunks for first, last in IMAGES)
        return AttentionMetadata(
            *(each.to(self.kernels.device) for each in tensors),
            LENGTH,
            last_visible=last_visible()[positions].to(self.kernels.device) if has_image else None,
        )

    def attend(self, chunks, queries_only=False):
        layer, metadata = self.layer, self.metadata(chunks)
        sinks = layer.sink_logits.to(self.kernels.device) if layer.sinks else None
        options, heads = AttentionOptions(sinks, layer.soft_cap, layer.bidirectional), layer.heads
        rows = self.qkv[metadata.positions, : heads.query * heads.size if queries_only else None].contiguous()
        return self.kernels.attend(rows, metadata, self.cache, heads, heads.size**-0.5, layer.window, options).cpu()


def rows_of(whole, chunks):
    return torch.cat([whole[start:end] for start, end in chunks])


LAYERS = {
    "sinks": Layer(Heads(4, 2, 10), sinks=True),
    "soft cap": Layer(Heads(3, 1, 18), window=40, soft_cap=1.5),
    "images": Layer(Heads(3, 1, 6), bidirectional=True),
    "all, in a short window": Layer(Heads(4, 1, 6), window=5, sinks=True, soft_cap=2.0, bidirectional=True),
    "widest head": Layer(Heads(2, 1, 512)),
}
CHUNKS = [(0, 13), (240, 269)]
OTHER_CHUNKS = [(268, 269), (250, 266), (8, 9), (1, 3), (264, 265)]
"""Parts of `CHUNKS`. Some begin inside an image, as after a prefix hit."""


def attention_cases():
    """The interpreter is slow, so the fast suite gives the GPU kernels only the layer that has every option."""
    for (kind, layer), name in product(LAYERS.items(), KERNELS):
        is_slow = "gpu" in name and not kind.startswith("all")
        if (kind, name) != ("widest head", "gpu"):
            yield pytest.param(layer, name, id=f"{kind}-{name}", marks=[pytest.mark.long] if is_slow else [])


@pytest.mark.parametrize(("layer", "name"), list(attention_cases()))
def test_attention_matches_its_formula_and_ignores_the_batch(layer, name):
    """The batches are so small that the GPU kernels split the contexts that pass position 256."""
    kernels, qkv = kernels_named(name), layer.sequence()
    sequence, expected = CachedSequence(kernels, layer, qkv), dense_attention(layer, qkv)
    tolerance = 2e-3 if kernels.kv_dtype is INT16 else 1e-5
    whole = torch.zeros_like(expected)
    whole[sequence.metadata(CHUNKS).positions.cpu()] = out = sequence.attend(CHUNKS)
    assert_close(out, rows_of(expected, CHUNKS), rtol=0, atol=tolerance)

    others = CachedSequence(kernels, layer, qkv, block_size=7)
    for chunks in (OTHER_CHUNKS, [(266, 267)]):  # the second has no `last_visible`
        out = others.attend(chunks, queries_only=True)
        assert_close(out, rows_of(whole, chunks), rtol=0, atol=0 if kernels.platform.batch_invariant else tolerance)


@pytest.mark.parametrize("name", ["cpu", "cpu int16"])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_whole_prompt_has_the_bits_of_its_smallest_chunks(layer, name):
    sequence = CachedSequence(kernels_named(name), layer, layer.sequence())
    ends = last_visible().unique() + 1 if layer.bidirectional else torch.arange(LENGTH) + 1
    chunks = list(zip([0, *ends.tolist()], ends.tolist(), strict=False))
    assert torch.equal(sequence.attend(chunks), sequence.attend([(0, LENGTH)]))


def test_a_split_context_has_the_bits_of_a_whole_one_on_the_gpu():
    layer = Layer(Heads(4, 1, 6), sinks=True, soft_cap=2.0, bidirectional=True)
    split, whole = (
        CachedSequence(cases.kernels(enable_split_kv_spans=enabled), layer, layer.sequence()).attend([(240, 269)])
        for enabled in (True, False)
    )
    assert torch.equal(split, whole)


@pytest.mark.parametrize("name", FLOAT_KERNELS)
def test_the_options_work_on_an_fp8_cache(name):
    layer = LAYERS["all, in a short window"]
    qkv = layer.sequence().to(torch.float8_e4m3fn).float()
    out = CachedSequence(kernels_named(name), layer, qkv, dtype=FP8).attend(CHUNKS)
    assert_close(out, rows_of(dense_attention(layer, qkv), CHUNKS), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", [*FLOAT_KERNELS, "cpu int16"])
def test_a_nan_late_in_an_image_reaches_the_whole_image_and_no_token_before_it(name):
    layer = Layer(Heads(4, 1, 6), bidirectional=True)
    qkv = layer.sequence()
    clean = CachedSequence(kernels_named(name), layer, qkv).attend([(240, 265)])
    qkv[263, -1] = torch.nan
    out = CachedSequence(kernels_named(name), layer, qkv).attend([(240, 265)])
    assert torch.equal(out[:3], clean[:3])
    assert out[3:].isnan().any(1).all()


def rotated(x, angles):
    """`x` is [tokens, heads, size]. A complex product turns the pairs that `angles` has frequencies for."""
    half = angles.shape[1]
    turned = torch.complex(x[..., :half].double(), x[..., half : 2 * half].double()) * (1j * angles[:, None]).exp()
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1).float()


@pytest.mark.parametrize("name", [*FLOAT_KERNELS, "cpu int16"])
@pytest.mark.parametrize("by_token", [False, True], ids=["by position", "by token"])
@pytest.mark.parametrize(("size", "rotary_dim"), [(38, 38), (38, 2), (38, 34), (256, 64)])
def test_rope_turns_the_leading_features_and_caches_what_it_turned(size, rotary_dim, by_token, name):
    kernels, layer = kernels_named(name), Layer(Heads(3, 1, size))
    qkv, angles, chunks = layer.sequence()[:7], normal(LENGTH, rotary_dim // 2, seed=1), [(0, 7)]
    table = torch.cat([angles.cos(), angles.sin()], 1).to(kernels.device)
    sequence = CachedSequence(kernels, layer, qkv)
    metadata, rows = sequence.metadata(chunks), sequence.qkv.clone()
    if by_token:
        metadata, angles = replace(metadata, rope_rows=table[20:27].clone()), angles[20:]
    expected = qkv.view(7, 5, size).clone()
    expected[:, :4] = rotated(expected[:, :4], angles[:7].double())

    queries = rows[:, : 3 * size].clone()
    kernels.rope_queries(queries, table, metadata, layer.heads)
    kernels.rope_and_store(rows, table, metadata, sequence.cache, layer.heads)
    assert_close(rows.cpu(), expected.flatten(1), rtol=0, atol=1e-6)
    assert torch.equal(queries, rows[:, : 3 * size])

    sequence.qkv = rows
    assert torch.equal(sequence.attend(chunks), CachedSequence(kernels, layer, rows).attend(chunks))


def clamped_swiglu(x):
    gate, up = x.chunk(2, 1)
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate / (1 + (-1.702 * gate).exp())


@pytest.mark.parametrize("name", FLOAT_KERNELS)
@pytest.mark.parametrize(
    ("activation", "gated", "formula"),
    [
        ("relu2", False, lambda x: x.clamp(min=0) ** 2),
        ("sigmoid", False, lambda x: 1 / (1 + (-x).exp())),
        (ClampedSwiGLU(1.702, 7), True, clamped_swiglu),
    ],
    ids=["relu2", "sigmoid", "clamped swiglu"],
)
def test_an_activation_matches_its_formula(activation, gated, formula, name):
    kernels, x = kernels_named(name), normal(5, 70) * 6
    x[0, :3] = x[1, -3:] = torch.tensor([-200, 200, torch.nan])
    out = kernels.activate(x.to(kernels.device), activation, gated).cpu()
    assert_close(out, formula(x.double()).float(), rtol=2e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("name", FLOAT_KERNELS)
def test_the_logits_soft_cap_matches_its_formula(name):
    kernels, x = kernels_named(name), normal(3, 1031) * torch.tensor([[0.01], [8], [100]])
    x[0, :4] = torch.tensor([-torch.inf, torch.inf, torch.nan, 0])
    logits = x.to(kernels.device, copy=True)
    kernels.soft_cap(logits, 30.0)
    expected = (30 * torch.tanh(x.double() / 30)).float()
    assert_close(logits.cpu(), expected, rtol=1e-6, atol=1e-5 if "gpu" in name else 0, equal_nan=True)


@pytest.mark.parametrize("name", FLOAT_KERNELS)
def test_multiply_broadcasts_and_takes_a_slice_of_columns(name):
    kernels = kernels_named(name)
    x, wide = normal(6, 19).to(kernels.device), normal(6, 50, seed=1).to(kernels.device)
    for other in (wide[:, :19].contiguous(), wide[:, 7:26], wide[:, 3:4], wide[:1, :19]):
        out = x.clone()
        kernels.multiply(out, other)
        assert torch.equal(out, x * other)
    nothing = kernels.activate(x[:0], "relu", gated=False)
    kernels.multiply(nothing, nothing)
