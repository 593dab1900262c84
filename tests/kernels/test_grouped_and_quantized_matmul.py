"""Grouped matmuls and quantized weights, on the CPU's kernels and on the GPU's."""

import weakref

import pytest
import torch
from torch.testing import assert_close

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.cuda import matmul
from steadylm.kernels.integer_formats import INT4, INT8
from steadylm.kernels.interface import ForwardBatch
from steadylm.kernels.reference import ReferenceKernels
from steadylm.kernels.weights import QuantizedWeight, dequantize
from steadylm.models.quantization import QUANT_FORMATS
from steadylm.system.errors import SetupError
from tests.kernels.cuda import cases

CPU, GPU = CpuKernels(threads=2), cases.kernels()
FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
QUANTISED = {"fp8": None, "fp8/128": 128, "fp8/7": 7, "nvfp4": 16, "mxfp4": 32}
"""Each kind of quantized weight, with the number of input features that share a scale."""
INTEGERS = {"int8": None, "int4": None, "int4/32": 32, "int4/96": 96, "int4/128": 128, "int4/32 float32": 32}
"""int4's scales are float16, unless the name says otherwise."""
ROUNDING = ["int8", "int4", "bfloat16"]
both = pytest.mark.parametrize("kernels", [CPU, GPU], ids=["cpu", "gpu"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_weight(kind, width, depth):
    """Returns a random weight. A quantized one is drawn from every code but NaN."""
    if kind in FLOATS:
        return (torch.randn(width, depth) / depth**0.5).to(FLOATS[kind])
    group = (QUANTISED | INTEGERS)[kind] or depth
    group_scales, row_scales = torch.rand(width, -(-depth // group)) + 0.1, (torch.rand(width) + 0.1) / depth**0.5
    codes = torch.randint(256, (width, depth // 2 if "fp4" in kind or "int4" in kind else depth), dtype=torch.uint8)
    if kind == "int8":
        return QuantizedWeight(INT8, codes, torch.ones(width, 1), group, row_scales / 100)
    if kind.startswith("int4"):
        group_scales = (group_scales / depth**0.5 / 8).to(torch.float32 if "float32" in kind else torch.float16)
        zero_points = torch.randint(16, group_scales.shape, dtype=torch.uint8)
        return QuantizedWeight(INT4, codes, group_scales, group, torch.ones(width), zero_points)
    if kind == "mxfp4":
        exponents = torch.randint(120, 136, group_scales.shape, dtype=torch.uint8).view(torch.int8)
        return QuantizedWeight(QUANT_FORMATS["mxfp4"], codes, exponents, group, row_scales / 300)
    if kind == "nvfp4":
        group_scales = torch.randint(0x7F, group_scales.shape, dtype=torch.uint8)
        return QuantizedWeight(QUANT_FORMATS["nvfp4"], codes, group_scales, group, row_scales / 300)
    return QuantizedWeight(
        QUANT_FORMATS["fp8"], codes.masked_fill(codes & 0x7F == 0x7F, 0), group_scales, group, row_scales / 100
    )


def grouped(kernels, x, group, choices, count):
    grouping = kernels.group_rows(choices.to(kernels.device), count)
    return kernels.grouped_linear(x.to(kernels.device, kernels.dtype), group, grouping).cpu()


def dense(kernels, x, matrix):
    return kernels.logits(x.to(kernels.device, kernels.dtype), matrix).cpu()


def expected(x, weights, choices, int4=False):
    reference = ReferenceKernels(torch.device("cpu"), int4)
    return grouped(reference, x, reference.pack_group(weights, len(weights)), choices, len(weights))


@pytest.mark.parametrize(
    ("precision", "kind"),
    [
        *(("float32", kind) for kind in (*FLOATS, "fp8/7", "nvfp4", "mxfp4", "int4/32", "int8")),
        *((precision, "bfloat16") for precision in ROUNDING),
        *(("int8", kind) for kind in INTEGERS),
    ],
)
@pytest.mark.parametrize(
    ("count", "tokens", "each", "width", "depth"), [(1, 1, 1, 1, 2), (3, 130, 2, 70, 150), (256, 9, 8, 33, 6)]
)
def test_a_cpus_row_gets_the_bits_that_its_matrix_alone_gives_it(precision, kind, count, tokens, each, width, depth):
    kernels, weights = CpuKernels(2, precision), [random_weight(kind, width, depth) for _ in range(count)]
    x, choices = torch.randn(tokens, depth), torch.randint(-(count > 1), count + (count > 1), (tokens, each))
    out, rows = grouped(kernels, x, group := kernels.pack_group(weights, count), choices, count), choices.flatten()
    tolerance = 1e-5 if precision == "float32" else 0.08
    assert_close(out, expected(x, weights, choices, int4=precision == "int4"), rtol=0, atol=tolerance)
    x = x.repeat_interleave(each, 0)
    assert torch.equal(grouped(kernels, x, group, choices, count), out)
    for index in set(rows.tolist()) & set(range(count)):
        assert torch.equal(out[rows == index], kernels.linear(x[rows == index], kernels.pack(weights[index])))


@pytest.mark.parametrize(
    ("dtype", "kind", "count", "tokens", "each", "width", "depth"),
    [
        (torch.float32, "bfloat16", 2, 50, 2, 70, 40),
        (torch.bfloat16, "bfloat16", 256, 1, 8, 9, 20),
        (torch.float16, "fp8/128", 2, 20, 1, 9, 150),
        (torch.bfloat16, "nvfp4", 3, 4, 2, 9, 40),
        (torch.bfloat16, "mxfp4", 3, 4, 2, 9, 96),
        cases.on_card(torch.bfloat16, "mxfp4", 32, 300, 4, 5760, 2880),
        (torch.float16, "int4/32", 3, 4, 2, 9, 70),
        (torch.bfloat16, "int8", 3, 4, 2, 9, 48),
        *(cases.on_card(torch.bfloat16, kind, 16, 300, 8, 4096, 7168) for kind in ("nvfp4", "int4/128")),
    ],
    ids=str,
)
def test_a_gpus_grouped_matmul_matches_the_reference(dtype, kind, count, tokens, each, width, depth):
    kernels = cases.kernels(dtype, deterministic=False)
    weights = [random_weight(kind, width, depth) for _ in range(count)]
    x, choices = torch.randn(tokens, depth).to(dtype), torch.randint(count, (tokens, each))
    choices[0, 0], choices[-1, -1] = -1, count
    out = grouped(kernels, x, group := kernels.pack_group(weights, count), choices, count)
    cases.assert_close(out, expected(x, weights, choices), dtype)
    cases.assert_same_bits(grouped(kernels, x[:1].repeat(each, 1), group, choices[:1], count), out[:each])


@pytest.mark.parametrize(
    ("kind", "depth", "splits"),
    [
        *((kind, 150, 1) for kind in ("float16", "fp8/128", "nvfp4", "mxfp4", "int4/96", "int8")),
        ("fp8", 1030, 2),
        *(cases.on_card(kind, 7168, 14) for kind in ("float16", "nvfp4", "int4/128")),
    ],
)
def test_every_tile_gives_a_row_the_same_bits_in_a_group_or_out_of_one(kind, depth, splits):
    kernels, weights = cases.kernels(torch.float16), [random_weight(kind, 20, depth) for _ in range(2)]
    x, group = cases.normal(19, depth, dtype=torch.float16), kernels.pack_group(weights, 2)
    alone, plan = kernels.linear(x, kernels.pack(weights[1])), kernels.plan(group)
    assert plan.splits == splits
    for index, tile in enumerate(plan.candidates):
        grouping = kernels.group_rows(cases.integers([1] * (19 - index))[:, None], 2)
        out = matmul.grouped_matmul(x[index:].clone(), group, grouping, x.dtype, plan, tile, kernels.gpu)
        cases.assert_same_bits(out, alone[index:])


@both
@pytest.mark.parametrize("rank", [1, 5])
def test_a_low_rank_pair_gives_zeros_for_no_choice_whatever_is_in_the_row(kernels, rank):
    downs, ups = ([random_weight("bfloat16", *shape) for _ in range(2)] for shape in [(rank, 37), (37, rank)])
    x, choices = torch.randn(5, 37), torch.tensor([[1], [-1], [2**16], [1], [-(2**40)]])
    x[[1, 2, 4]], downs[0][:] = torch.nan, torch.nan
    inner = grouped(kernels, x, kernels.pack_group(downs, 2), choices, 2)
    out = grouped(kernels, inner, kernels.pack_group(ups, 2), choices, 2)
    assert_close(out[[0, 3]], x[[0, 3]] @ downs[1].float().T @ ups[1].float().T)
    assert not out[[1, 2, 4]].any()


@both
@pytest.mark.parametrize("kind", ["bfloat16", "nvfp4", "int4/32", "int8"])
def test_no_rows_give_no_rows(kernels, kind):
    weight, x = random_weight(kind, 3, 16), torch.empty(0, 16)
    assert grouped(kernels, x, kernels.pack_group([weight], 1), torch.empty(0, 2, dtype=torch.int64), 1).shape == (0, 3)
    assert dense(kernels, x, kernels.pack(weight)).shape == (0, 3)


@pytest.mark.parametrize(
    ("kernels", "kind"),
    [
        (CPU, "bfloat16"),
        (CPU, "nvfp4"),
        (CPU, "int4/32"),
        (CpuKernels(2, "int8"), "float32"),
        (CpuKernels(2, "int4"), "float32"),
        (GPU, "bfloat16"),
        (GPU, "fp8"),
        (GPU, "int4/32"),
    ],
)
def test_repacking_changes_one_matrix_only(kernels, kind):
    weights = [random_weight(kind, 35, 20) for _ in range(4)]
    x, choices, group = torch.randn(1, 20), torch.tensor([[0, 1, 2]]), kernels.pack_group(weights[:3], 3)
    kernels.repack(group, 1, weights[3])
    anew = kernels.pack_group([weights[0], weights[3], weights[2]], 3)
    assert torch.equal(grouped(kernels, x, group, choices, 3), grouped(kernels, x, anew, choices, 3))


@both
def test_a_group_lets_each_weight_go_before_it_reads_the_next(kernels):
    read = []

    def next_weight(_):
        assert not any(each() is not None for each in read)
        read.append(weakref.ref(weight := torch.randn(4, 4)))
        return weight

    kernels.pack_group(map(next_weight, range(3)), 3)
    assert len(read) == 3


@both
@pytest.mark.parametrize(
    "kinds",
    [
        ("bfloat16", "fp8"),
        ("fp8", "nvfp4"),
        ("nvfp4", "mxfp4"),
        ("fp8/7", "fp8"),
        ("nvfp4", "float32"),
        ("int8", "fp8"),
        ("int4/32", "int4/128"),
        ("int4/32", "int4/32 float32"),
    ],
)
def test_a_group_refuses_weights_of_different_kinds(kernels, kinds):
    with pytest.raises(SetupError, match="quantized in different ways"):
        kernels.pack_group([random_weight(kind, 4, 16) for kind in kinds], 2)


@pytest.mark.parametrize("precision", ["float32", *ROUNDING])
def test_a_cpu_graph_replays_a_grouped_matmul_with_other_choices(precision):
    kernels, calls, x = CpuKernels(2, precision), [], torch.randn(60, 20)
    group = kernels.pack_group([random_weight("bfloat16", 40, 20) for _ in range(5)], 5)

    def forward(inputs):
        calls.append(inputs)
        return kernels.grouped_linear(x, group, kernels.group_rows(inputs.token_ids, 5))

    replaying, shape = kernels.with_graph_replay(forward), (60, 2)
    steps = [torch.full(shape, -1), torch.randint(-1, 6, shape), torch.full(shape, 4), torch.randint(5, shape)]
    for choices in steps:
        assert torch.equal(replaying(ForwardBatch(choices, (), choices)), grouped(kernels, x, group, choices, 5))
    assert len(calls) == 1


@pytest.mark.parametrize("precision", ROUNDING)
def test_exact_and_quantized_matrices_stay_out_of_the_rounding(precision):
    kernels, x, choices = CpuKernels(2, precision), torch.randn(3, 20), torch.zeros(3, 1, dtype=torch.int64)
    for weight, exact in [(random_weight("bfloat16", 9, 20), True), (random_weight("nvfp4", 9, 20), False)]:
        unrounded = CPU.linear(x, CPU.pack(weight))
        assert torch.equal(kernels.linear(x, kernels.pack(weight, exact)), unrounded)
        assert torch.equal(grouped(kernels, x, kernels.pack_group([weight], 1, exact), choices, 1), unrounded)


@pytest.mark.parametrize("kind", QUANTISED | INTEGERS)
@pytest.mark.parametrize(("rows", "width", "depth"), [(1, 1, 2), (3, 33, 18), (140, 1100, 300)])
def test_quantized_weights_give_a_cpu_the_bits_of_their_floats(kind, rows, width, depth):
    weight, x = random_weight(kind, width, depth), torch.randn(rows, depth)
    matrix, floats = CPU.pack(weight), CPU.linear(x, CPU.pack(dequantize(weight)))
    for count in {1, 2, 7, rows} & set(range(rows + 1)):
        assert torch.equal(CPU.linear(x[-count:], matrix), floats[-count:])


@pytest.mark.parametrize("kind", QUANTISED | INTEGERS)
@pytest.mark.parametrize(
    ("dtype", "deterministic"), [(torch.float32, True), (torch.float16, False), (torch.bfloat16, True)], ids=str
)
def test_quantized_weights_give_a_gpu_the_matmul_of_their_dequantized_values(kind, dtype, deterministic):
    kernels, weight = cases.kernels(dtype, deterministic), random_weight(kind, 9, 150)
    x = torch.randn(3, 150).to(dtype)
    # Only int4, and fp8 in groups, are rounded to the activations' type.
    cases.assert_close(
        dense(kernels, x, kernels.pack(weight)),
        x.float() @ dequantize(weight).T,
        dtype if kind.startswith(("int4", "fp8/")) else torch.float32,
    )


@pytest.mark.parametrize("kind", INTEGERS)
@pytest.mark.parametrize("depth", [128, 130])
def test_a_gpu_decodes_every_integer_weight_exactly(kind, depth):
    weight = random_weight(kind, 20, depth)
    weight.codes[:4, :64] = torch.arange(256).view(4, 64)
    assert torch.equal(dense(GPU, torch.eye(depth), GPU.pack(weight)), dequantize(weight).T)


@both
def test_every_mxfp4_code_is_decoded_exactly_at_any_usual_scale(kernels):
    exponents = torch.arange(27, 228, 5)
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2, dtype=torch.uint8)
    scales, ones = exponents.to(torch.uint8).view(torch.int8)[:, None], torch.ones(len(exponents))
    weight = QuantizedWeight(QUANT_FORMATS["mxfp4"], codes.repeat(len(exponents), 1), scales, 32, ones)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.outer(2.0 ** (exponents - 127).double(), torch.cat([magnitudes, -magnitudes] * 2).double()).float()
    assert torch.equal(dequantize(weight), values)
    assert torch.equal(dense(kernels, torch.eye(32), kernels.pack(weight)), values.T)


@both
def test_mxfp4s_nan_scale_spoils_its_own_feature_only(kernels):
    weight = random_weight("mxfp4", 4, 64)
    weight.group_scales[1, 0], weight.group_scales[2, 1] = -1, 0  # the bytes 255 and 0
    assert dense(kernels, torch.randn(1, 64), kernels.pack(weight)).isfinite().tolist() == [[True, False, True, True]]


@both
@pytest.mark.parametrize("kind", ["fp8", "fp8/7", "nvfp4"])
def test_a_nan_among_codes_or_scales_spoils_its_own_feature_only(kernels, kind):
    weight = random_weight(kind, 4, 20)
    spoilt = weight.group_scales if kind == "nvfp4" else weight.codes
    spoilt[1, 0], spoilt[2, -1] = 0x7F, 0xFF
    assert dense(kernels, torch.randn(1, 20), kernels.pack(weight)).isnan().tolist() == [[False, True, True, False]]


@both
def test_a_nan_among_int4s_scales_spoils_its_own_feature_only(kernels):
    weight = random_weight("int4/32", 4, 70)
    weight.group_scales[1, 0] = weight.group_scales[2, -1] = torch.nan
    assert dense(kernels, torch.randn(1, 70), kernels.pack(weight)).isnan().tolist() == [[False, True, True, False]]


@both
@pytest.mark.parametrize(
    ("kind", "bytes_each"),
    [
        ("fp8", 1.005),
        ("fp8/128", 1.04),
        ("nvfp4", 0.57),
        ("mxfp4", 0.54),
        ("int8", 1.005),
        ("int4/32", 0.6),
        ("int4/128", 0.53),
    ],
)
def test_quantized_weights_stay_packed(kernels, kind, bytes_each):
    matrix = kernels.pack(random_weight(kind, 32, 2048))
    assert sum(each.nbytes for each in matrix if isinstance(each, torch.Tensor)) < 32 * 2048 * bytes_each
