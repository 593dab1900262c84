"""FP8 tensor cores, against torch's own E4M3 rounding and a matmul in float64."""

from unittest import mock

import pytest
import torch

from steadylm.kernels.cuda import matmul, matmul_fp8
from steadylm.kernels.weights import dequantize
from tests.kernels.cuda.cases import DEVICE, ON_CARD, assert_close, assert_same_bits, integers, kernels, normal, on_card
from tests.kernels.test_grouped_and_quantized_matmul import random_weight

E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fp8_kernels(dtype=torch.float16):
    backend = kernels(dtype, deterministic=False)
    if not backend.gpu.converts_fp8:
        pytest.skip("the GPU has no FP8 tensor cores")
    return backend


def quantized(x):
    peaks = x.float().abs().amax(1, keepdim=True).clamp(min=1e-30)
    limits = torch.full_like(peaks, 448)  # torch would multiply by a reciprocal if either side were a number
    return (x.float() * (limits / peaks)).clamp(-448, 448).to(E4M3), peaks / limits


def expected(x, weight, rounded=True):
    codes, scales = quantized(x)
    inputs = codes.float().double() * scales if rounded else x.double()
    return (inputs @ dequantize(weight).to(DEVICE).double().T).float()


def assert_near(actual, wanted):
    """Rounding activations to FP8 moves results by about 3% of their size, so this tells whether that was done."""
    size = wanted.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
    tolerance = 1.2e-2 if actual.dtype == torch.bfloat16 else 5e-3 if ON_CARD else 1e-3
    torch.testing.assert_close(actual.float() / size, wanted / size, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "tokens", "features"),
    [(torch.float16, 70, 48), (torch.bfloat16, 5, 1040), on_card(torch.bfloat16, 300, 28672)],
    ids=str,
)
def test_activations_get_torchs_codes_and_a_scale_for_each_token(dtype, tokens, features):
    x = normal(tokens, features) * (3 * normal(tokens, features, seed=1)).clamp(max=8).exp()  # with subnormal codes
    x[0], x[1, -1] = 0, -60_000
    x[2] = torch.arange(features, device=DEVICE) % 64
    x[2, 0] = 448  # a scale of 1, under which many of these are ties
    x = x.to(dtype)
    for actual, wanted in zip(matmul_fp8.quantize(x, fp8_kernels(dtype).gpu), quantized(x), strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize(
    ("dtype", "kind", "tokens", "width", "depth"),
    [
        (torch.float16, "fp8", 0, 9, 16),
        (torch.float16, "fp8", 3, 9, 16),
        (torch.float16, "fp8", 2, 70, 1040),
        (torch.float16, "fp8/128", 17, 9, 272),
        (torch.bfloat16, "fp8", 65, 16, 32),
        *(on_card(torch.bfloat16, "fp8", tokens, 4096, 14336) for tokens in (1, 64, 65, 333, 8192)),
        *(on_card(torch.bfloat16, "fp8/128", tokens, 576, 7168) for tokens in (1, 100, 8191)),
    ],
    ids=str,
)
def test_a_dense_matmul_is_that_of_the_rounded_activations(dtype, kind, tokens, width, depth):
    backend, weight, x = fp8_kernels(dtype), random_weight(kind, width, depth), normal(tokens, depth, dtype=dtype)
    out = backend.linear(x, backend.pack(weight))
    assert out.dtype == dtype
    assert_near(out, expected(x, weight))


@pytest.mark.parametrize(
    ("kind", "count", "tokens", "each", "width", "depth"),
    [
        ("fp8", 3, 5, 2, 9, 48),
        ("fp8/128", 2, 2, 2, 9, 1040),
        *(on_card("fp8/128", 32, tokens, 8, 512, 7168) for tokens in (1, 100, 2048)),
        on_card("fp8/128", 32, 300, 8, 7168, 256),
        on_card("fp8", 16, 300, 8, 1536, 2048),
    ],
    ids=str,
)
def test_a_grouped_matmul_is_that_of_the_rounded_activations(kind, count, tokens, each, width, depth):
    backend, weights = fp8_kernels(), [random_weight(kind, width, depth) for _ in range(count)]
    x, choices = normal(tokens, depth, dtype=backend.dtype), torch.randint(count, (tokens, each))
    choices[0, 0], choices[-1, -1] = -1, count
    by_choice, wanted = x.repeat_interleave(each, 0), torch.zeros(tokens * each, width, device=DEVICE)
    for index, weight in enumerate(weights):
        rows = (choices.flatten() == index).nonzero()[:, 0].to(DEVICE)
        wanted[rows] = expected(by_choice[rows], weight)
    group, grouping = backend.pack_group(weights, count), backend.group_rows(choices.to(DEVICE), count)
    for inputs in (x, by_choice):
        assert_near(backend.grouped_linear(inputs, group, grouping), wanted)


def test_every_tile_gives_that_result():
    backend, weight, x = fp8_kernels(), random_weight("fp8/128", 9, 1040), normal(2, 1040, dtype=torch.float16)
    matrix, operand = backend.pack(weight), matmul_fp8.quantize(x, backend.gpu)
    plan = backend.plan(matrix, fp8=True)
    assert plan.splits == 2
    for tile in plan.candidates:
        assert_near(matmul.matmul(operand, matrix, x.dtype, plan, tile, backend.gpu), expected(x, weight))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize(("kind", "tokens"), [("fp8", 5), ("fp8", 65), ("fp8/128", 5)])
def test_a_nan_or_an_outlier_stays_in_its_own_token(kind, tokens):
    backend, weight = fp8_kernels(torch.bfloat16), random_weight(kind, 16, 144)
    x, matrix, group = normal(tokens, 144, dtype=torch.bfloat16), backend.pack(weight), backend.pack_group([weight], 1)
    spoilt = x.clone()
    spoilt[1, 3], spoilt[2, -1], spoilt[3, 0] = torch.nan, torch.inf, 1e30
    clean, out = backend.linear(x, matrix), backend.linear(spoilt, matrix)
    assert_same_bits(out[:1], clean[:1])
    assert_same_bits(out[4:], clean[4:])
    assert_close(out[1:3], torch.full((2, 16), torch.nan, device=DEVICE), x.dtype)

    out = backend.grouped_linear(spoilt[:5], group, backend.group_rows(integers([0, -1, -1, 0, 0])[:, None], 1))
    assert_same_bits(out[1:3].abs(), torch.zeros_like(out[1:3]))
    assert_near(out[[0, 4]], expected(x[[0, 4]], weight))


@pytest.mark.parametrize(
    "change",
    [
        {"deterministic": True},
        {"enable_fp8_matmul": False},
        {"capability": 86},
        {"dtype": torch.float32},
        {"exact": True},
        {"depth": 40},
        {"kind": "fp8/7"},
        {"kind": "nvfp4"},
        {"kind": "int8"},
        {"kind": "int4/128", "depth": 256},
    ],
    ids=str,
)
def test_activations_are_not_rounded_where_fp8_is_off_or_does_not_suit(change):
    case = {"dtype": torch.float16, "deterministic": False, "exact": False, "depth": 48, "kind": "fp8"} | change
    backend = kernels(case["dtype"], case["deterministic"], enable_fp8_matmul=case.get("enable_fp8_matmul", True))
    backend.gpu = backend.gpu._replace(capability=case.get("capability", backend.gpu.capability))
    weight, x = random_weight(case["kind"], 9, case["depth"]), normal(3, case["depth"], dtype=case["dtype"])
    matrix, group = backend.pack(weight, case["exact"]), backend.pack_group([weight], 1, case["exact"])
    for out in (
        backend.linear(x, matrix),
        backend.grouped_linear(x, group, backend.group_rows(integers([0] * 3)[:, None], 1)),
    ):
        assert_near(out, expected(x, weight, rounded=False))


def test_activations_are_not_rounded_for_logits():
    backend, weight, x = fp8_kernels(), random_weight("fp8", 9, 48), normal(3, 48, dtype=torch.float16)
    assert_close(backend.logits(x, backend.pack(weight)), expected(x, weight, rounded=False), torch.float32)


@pytest.mark.parametrize(
    ("change", "is_called"),
    [
        ({}, True),
        ({"tokens": 64}, False),
        ({"capability": 89}, False),
        ({"capability": 100}, False),
        ({"dtype": torch.float16}, False),
        ({"width": 24}, False),
        ({"kind": "fp8/128"}, False),
    ],
    ids=str,
)
def test_scaled_mm_is_called_only_within_its_constraints(change, is_called):
    """The layouts are those that torch's CUDA implementation demands, which is stricter than its CPU one."""
    case = {"tokens": 65, "capability": 90, "dtype": torch.bfloat16, "width": 32, "kind": "fp8"} | change
    backend = fp8_kernels(case["dtype"])
    backend.gpu = backend.gpu._replace(capability=case["capability"])
    with mock.patch.object(torch, "_scaled_mm") as scaled_mm, mock.patch.object(matmul, "matmul"):
        matrix = backend.pack(random_weight(case["kind"], case["width"], 144))
        backend.linear(normal(case["tokens"], 144, dtype=case["dtype"]), matrix)
    assert scaled_mm.called == is_called
    if is_called:
        a, b, a_scales, b_scales = scaled_mm.call_args.args
        assert (a.dtype, a.shape, a.stride()) == (E4M3, (65, 144), (144, 1))
        assert (b.dtype, b.shape, b.stride()) == (E4M3, (144, 32), (1, 144))
        for scales, shape in [(a_scales, (65, 1)), (b_scales, (1, 32))]:
            assert (scales.dtype, scales.shape, scales.is_contiguous()) == (torch.float32, shape, True)


@pytest.mark.on_card
@pytest.mark.parametrize(
    ("kind", "deterministic"), [("fp8", True), ("fp8/128", True), ("nvfp4", True), ("fp8", False), ("fp8/128", False)]
)
def test_quantized_matmuls_repeat_their_bits_while_the_card_is_busy(kind, deterministic):
    """A matmul that reads an overwritten register goes wrong only when it is held up, so another stream competes."""
    backend, weight = kernels(torch.bfloat16, deterministic), random_weight(kind, 4096, 7168)
    matrix, group = backend.pack(weight), backend.pack_group([weight] * 4, 4)
    rounded = not deterministic and backend.gpu.converts_fp8
    other_stream, busy = torch.cuda.Stream(), normal(4096, 4096, dtype=torch.bfloat16)
    other_stream.wait_stream(torch.cuda.current_stream())
    for tokens in (1, 60, 256, 2048):
        x = normal(tokens, 7168, dtype=torch.bfloat16)
        grouping = backend.group_rows(integers(index % 4 for index in range(tokens))[:, None], 4)
        runs = []
        for _ in range(20):
            with torch.cuda.stream(other_stream):
                torch.mm(busy, busy)
            runs.append(torch.stack([backend.linear(x, matrix), backend.grouped_linear(x, group, grouping)]))
        for out in runs[0]:
            assert_close(out, expected(x, weight, rounded), x.dtype)
        for run in runs[1:]:
            assert_same_bits(run, runs[0])
    other_stream.synchronize()
