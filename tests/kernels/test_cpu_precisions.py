"""The CPU's bfloat16, int8 and int4 kernels, against their arithmetic written out in torch.

The written-out arithmetic knows no instruction set, so a kernel that equals it has the same bits on every processor.
"""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from steadylm.kernels.cpu import quantize
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.integer_formats import INT4, INT8
from steadylm.kernels.interface import INT16, Heads
from steadylm.kernels.quantize_on_load import quantize_int8, to_int4
from steadylm.kernels.reference import ReferenceKernels
from steadylm.kernels.weights import QuantizedWeight, dequantize
from tests.kernels.paged_attention import attention_in_steps

KERNELS = {precision: CpuKernels(2, precision) for precision in ("float32", "bfloat16", "int8", "int4")}
NARROW, REFERENCE = KERNELS["int8"], ReferenceKernels(torch.device("cpu"))
shapes = pytest.mark.parametrize(("rows", "depth", "width"), [(1, 2, 1), (3, 18, 33), (23, 64, 64), (101, 330, 95)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fma(x, y, addend):
    """The product is exact in float64. The sum is rounded twice, which matters once in about 2**29 cases."""
    return (x.double() * y.double() + addend.double()).float()


def integer_matmul(x, weight):
    size = 64 if weight.group_size % 64 == 0 or weight.group_size >= x.shape[1] else 32
    x = x if weight.input_scales is None else x * weight.input_scales
    levels, group_scales = weight.format.decode(weight)
    padding, out = (0, -x.shape[1] % size), torch.zeros(len(x), len(levels))
    groups = zip(*(functional.pad(each, padding).split(size, 1) for each in (x, levels)), strict=True)
    for index, (values, codes) in enumerate(groups):
        bounded = torch.cat([values, values[:, ::2] + values[:, 1::2]], 1)
        scales = (bounded.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
        sums = ((values * (1 / scales)).round().long() @ codes.long().T).float()
        out = fma(sums * group_scales[:, index * size // weight.group_size], scales, out)
    return out * weight.row_scales


def random_int4(width, depth, group_size, dtype):
    groups = width, -(-depth // group_size)
    codes = torch.randint(256, (width, depth // 2), dtype=torch.uint8)
    zero_points = torch.randint(16, groups, dtype=torch.uint8)
    return QuantizedWeight(INT4, codes, torch.randn(groups).to(dtype), group_size, torch.ones(width), zero_points)


def assert_each_row_count_gives(kernels, x, matrix, expected):
    for count in {*range(1, 18), len(x)} & set(range(len(x) + 1)):
        assert torch.equal(kernels.linear(x[-count:], matrix), expected[-count:])


def rows_of_many_magnitudes(rows, depth):
    return torch.randn(rows, depth) * 10 ** torch.linspace(-6, 6, rows)[:, None]


@shapes
def test_int8_has_the_bits_of_its_definition(rows, depth, width):
    weight, x = (
        (torch.randn(width, depth - 1) * torch.rand(width, 1)).bfloat16(),
        rows_of_many_magnitudes(rows, depth - 1),
    )
    scales = weight.float().abs().amax(1, keepdim=True) / 127
    rounded, matrix = (weight / scales).round() * scales, NARROW.pack(weight)
    assert torch.equal(NARROW.embed(matrix, torch.arange(width)), rounded)
    out = integer_matmul(x, quantize_int8(weight))
    assert (
        (out - x.double() @ rounded.double().T).abs() <= x.abs().amax(1, keepdim=True) / 127 * rounded.norm(dim=1) * 2
    ).all()
    assert_each_row_count_gives(NARROW, x, matrix, out)


@shapes
@pytest.mark.parametrize(
    ("group_size", "dtype"), [(32, torch.float16), (96, torch.float16), (128, torch.float32), (None, torch.float16)]
)
def test_int4_has_the_bits_of_its_definition(rows, depth, width, group_size, dtype):
    weight, x = random_int4(width, depth, group_size or depth, dtype), rows_of_many_magnitudes(rows, depth)
    out, values = integer_matmul(x, weight), dequantize(weight)
    assert (
        (out - x.double() @ values.double().T).abs() <= x.abs().amax(1, keepdim=True) / 127 * values.norm(dim=1) * 2
    ).all()
    for precision in ("int4", "int8"):
        assert_each_row_count_gives(KERNELS[precision], x, KERNELS[precision].pack(weight), out)


@pytest.mark.parametrize("pattern", [(1, 1), (1, -1), (1, 0), (0.5, 0.5 + 1 / 127), (-1, -1), (-1, -0.01)], ids=str)
def test_the_largest_codes_and_activations_saturate_nothing(pattern):
    x, ones = torch.tensor(pattern).float().repeat(3, 15_000), torch.ones(3)
    codes = torch.tensor([[127, 127], [-128, -128], [127, -128]], dtype=torch.int8).repeat(1, 15_000)
    int8 = QuantizedWeight(INT8, codes.view(torch.uint8), ones[:, None], 30_000, ones)
    nibbles = torch.tensor([[0xFF], [0x00], [0x0F]], dtype=torch.uint8).repeat(1, 15_000)
    zero_points = torch.tensor([[0], [15], [8]], dtype=torch.uint8)
    for weight in (int8, QuantizedWeight(INT4, nibbles, ones[:, None], 30_000, ones, zero_points)):
        assert_each_row_count_gives(NARROW, x, NARROW.pack(weight), integer_matmul(x, weight))


def test_int8_is_exact_on_integers_and_an_outlier_coarsens_only_its_own_group():
    weight, x = torch.randint(-127, 128, (40, 200)).float(), torch.randint(-63, 64, (3, 200)).float()
    weight[:, 0], weight[:, 64:128], x[:, ::64], x[:, 1::64], x[:, 70] = 127, 0, 127, 0, 1e9
    assert torch.equal(NARROW.linear(x, NARROW.pack(weight)), x @ weight.T)


@shapes
def test_bfloat16_adds_the_odd_product_of_each_pair_first_as_the_unit_does(rows, depth, width):
    weight, x, out = torch.randn(width, depth), rows_of_many_magnitudes(rows, depth), torch.zeros(rows, width)
    for k in range(depth):
        out = fma(x[:, k ^ 1, None].bfloat16(), weight[:, k ^ 1].bfloat16(), out)
    assert_each_row_count_gives(KERNELS["bfloat16"], x, KERNELS["bfloat16"].pack(weight), out)


def test_bfloat16_drops_the_factors_that_could_make_a_subnormal_number():
    kernels, factors = KERNELS["bfloat16"], torch.tensor([[2.0**-56, 0], [2.0**-55, 0], [1e-40, 0], [1, 0]])
    kept = factors * torch.tensor([[0], [1], [0], [1]])
    assert torch.equal(kernels.linear(factors, kernels.pack(factors)), kept @ kept.T)


@pytest.mark.parametrize("precision", KERNELS)
@pytest.mark.parametrize("depth", [5, 6])
def test_what_is_not_finite_spoils_its_own_row_or_feature_only(precision, depth):
    kernels, x, weight = KERNELS[precision], torch.randn(5, depth), torch.randn(5, depth).bfloat16()
    x[1, 0], x[2], x[3, 2], weight[1, 3], weight[3, 0], weight[4] = torch.nan, 0, torch.inf, torch.nan, torch.inf, 0
    finite = kernels.linear(x, kernels.pack(weight)).isfinite()
    assert finite.tolist() == [[row % 2 == 0 and feature % 2 == 0 for feature in range(5)] for row in range(5)]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@shapes
def test_an_integer_checkpoint_has_the_bits_of_its_floats_in_the_float_precisions(precision, rows, depth, width):
    kernels, exact, x = KERNELS[precision], KERNELS["float32"], torch.randn(rows, depth)
    for weight in (random_int4(width, depth, 32, torch.float16), quantize_int8(torch.randn(width, depth))):
        assert_each_row_count_gives(kernels, x, kernels.pack(weight), exact.linear(x, exact.pack(dequantize(weight))))


@pytest.mark.parametrize(
    ("dtype", "depth"), [(torch.bfloat16, 2010), (torch.float16, 128), (torch.float32, 70)], ids=str
)
def test_the_int4_quantizer_agrees_with_torchs(dtype, depth):
    weight, x = (torch.randn(300, depth) * torch.rand(300, 1) * torch.rand(depth)).to(dtype), torch.randn(5, depth)
    weight[0], weight[1], weight[:, 5], weight[128:192] = 0, weight[1].abs(), 0, 0
    ours, theirs = quantize.quantize_int4(NARROW._pool, weight), to_int4(weight, torch.device("cpu"))
    assert torch.equal(ours.input_scales, theirs.input_scales)
    assert torch.equal(dequantize(ours), dequantize(theirs))
    assert not dequantize(ours)[weight == 0].any()
    assert_each_row_count_gives(KERNELS["int4"], x, KERNELS["int4"].pack(weight), integer_matmul(x, ours))


def test_int4_keeps_the_small_weights_that_meet_large_activations():
    """As in a fused QKV matrix, only a third of the outputs show which inputs are large."""
    kernels, weight, x = KERNELS["int4"], torch.randn(384, 1024), torch.randn(64, 1024)
    weight[256:, ::100], x[:, ::100] = weight[256:, ::100] / 5, x[:, ::100] * 20
    groups = weight.view(-1, 32)
    steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    q4_0 = ((groups / steps).round().clamp(-8, 7) * steps).view_as(weight)  # as llama.cpp rounds
    errors = [(out - x @ weight.T).square().sum() for out in (kernels.linear(x, kernels.pack(weight)), x @ q4_0.T)]
    assert errors[0] < 0.7 * errors[1]


def test_int4_keeps_embeddings_in_int8_and_says_what_weights_take():
    kernels, weight, ids = KERNELS["int4"], torch.randn(4096, 512), torch.arange(64)
    table = kernels.pack_embedding(weight)
    assert torch.equal(kernels.embed(table, ids), NARROW.embed(NARROW.pack(weight), ids))
    for matrix, itemsize in [(table, "embedding_itemsize"), (kernels.pack(weight), "weight_itemsize")]:
        held = sum(each.nbytes for each in matrix if isinstance(each, torch.Tensor))
        assert held == pytest.approx(weight.numel() * getattr(kernels.platform, itemsize), rel=0.02)


@pytest.mark.parametrize("choices", [None, [[1], [-1], [0]], [[1, 0], [0, 5], [1, 1]]], ids=str)
def test_inputs_are_permuted_as_in_the_reference(choices):
    x, orders, choices = torch.randn(3, 9), torch.randint(9, (2, 12)), choices and torch.tensor(choices)
    for rows in (x, x if choices is None else torch.randn(choices.numel(), 9)):
        assert torch.equal(
            NARROW.permute_inputs(rows, orders, choices), REFERENCE.permute_inputs(rows, orders, choices)
        )


@pytest.mark.parametrize("window", [0, 1, 5, 45, 256, 300])
@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(2, 2, 6), Heads(5, 1, 38)], ids=str)
def test_int16_attention_is_near_the_reference_and_ignores_chunks_and_block_sizes(heads, window):
    sequences = [torch.randn(length, (heads.query + 2 * heads.kv) * heads.size) for length in (1, 33, 256, 601)]
    angles = torch.randn(601, heads.size // 2)
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    whole = attention_in_steps(NARROW, sequences, heads, 32, 601, rope, INT16, window)
    expected = attention_in_steps(REFERENCE, sequences, heads, 32, 601, rope, torch.float32, window)
    assert_close(whole, expected, rtol=0, atol=2e-3)
    assert (whole - expected).norm() < (expected.bfloat16() - expected).norm() * 1.5
    for block_size, chunk in [(32, 1), (1, 13), (7, 8), (16, 40), (70, 9), (301, 255)]:
        assert torch.equal(attention_in_steps(NARROW, sequences, heads, block_size, chunk, rope, INT16, window), whole)


@pytest.mark.parametrize("heads", [Heads(2, 2, 1), Heads(25, 1, 3), Heads(2, 1, 33)], ids=str)
def test_int16_attention_takes_odd_head_sizes_and_more_query_heads_than_a_tile_has_rows(heads):
    sequences, angles = [torch.randn(270, (heads.query + 2 * heads.kv) * heads.size)], torch.randn(270, heads.size // 2)
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    whole = attention_in_steps(NARROW, sequences, heads, 32, 270, rope, INT16)
    assert_close(whole, attention_in_steps(NARROW, sequences, heads, 32, 270, rope), rtol=0, atol=3e-3)
    assert torch.equal(attention_in_steps(NARROW, sequences, heads, 5, 9, rope, INT16), whole)


@pytest.mark.parametrize("magnitude", [0.0, 1e-6, 1.0, 1e6])
def test_int16_attention_overflows_nothing_when_all_keys_and_values_are_alike(magnitude):
    sequence, heads = torch.full((600, 3 * 256), magnitude), Heads(1, 1, 256)
    rope = torch.tensor([1.0, 0]).repeat_interleave(128).repeat(600, 1)
    out = attention_in_steps(NARROW, [sequence], heads, 32, 600, rope, INT16)
    assert_close(out, sequence[:, :256], rtol=5e-3, atol=0)


def test_int16_attention_keeps_many_small_probabilities_beside_an_attention_sink():
    """The first token takes 90% of the attention. Its value is 0, so the answer comes from 4,000 faint tokens."""
    sequence, rope = torch.zeros(4001, 6), torch.tensor([[1.0, 0]]).repeat(4001, 1)
    sequence[:, 0], sequence[0, 2], sequence[1:, 4] = 2**0.5, torch.tensor(9 * 4000).log(), 1
    out = attention_in_steps(NARROW, [sequence], Heads(1, 1, 2), 32, 4001, rope, INT16)
    assert out[-1, 0].item() == pytest.approx(0.1, rel=5e-3)
