"""Quantizing on load gives the same codes and scales in numba and in torch, on any threads, and for any shard."""

import pytest
import torch

from steadylm.kernels import quantize_on_load
from steadylm.kernels.cpu.quantize import quantize_int4
from steadylm.kernels.cpu.thread_pool import start_thread_pool
from steadylm.kernels.quantize_on_load import quantize_int8, to_int4
from steadylm.kernels.weights import dequantize

ONE_THREAD, THREE_THREADS = start_thread_pool(1), start_thread_pool(3)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
QUANTIZERS = {
    "numba": lambda weight, whole=None: quantize_int4(THREE_THREADS, weight, whole),
    "torch": lambda weight, whole=None: to_int4(weight, DEVICE, whole),
}


def awkward_weight(dtype, columns=330):
    """Has zeros, rows of one sign, scales that round to 0 in float16, and few distinct values, which tie."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(300, columns, generator=generator) * torch.rand(columns, generator=generator)
    weight[0], weight[1], weight[2], weight[3] = 0, weight[1].abs(), -weight[2].abs(), weight[3] * 1e-8
    weight[4:9], weight[:, 5], weight[128:192] = weight[4:9].round(), 0, 0
    return weight.to(dtype)


def assert_same_rows(part, whole, rows=slice(None)):
    assert torch.equal(part.input_scales.cpu(), whole.input_scales.cpu())
    for own, expected in zip(part.tensors, whole.tensors, strict=True):
        assert torch.equal(own.cpu(), expected.cpu()[rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_int4_is_the_same_from_every_quantizer(quantizer, dtype):
    weight = awkward_weight(dtype)
    assert_same_rows(QUANTIZERS[quantizer](weight), quantize_int4(ONE_THREAD, weight))


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_a_shard_gets_the_int4_of_the_whole_however_that_is_cut_into_parts(quantizer, monkeypatch):
    quantize, weight = QUANTIZERS[quantizer], awkward_weight(torch.bfloat16)
    expected, rows = quantize(weight), torch.tensor([7, 8, 299, 130, 7])
    assert not torch.equal(quantize(weight[rows]).input_scales, expected.input_scales)
    monkeypatch.setattr(quantize_on_load, "_MEASURED_ELEMENTS", 1)
    for sizes in ([300], [64, 236], [10, 20, 100, 170], [299, 1]):
        assert_same_rows(quantize(weight[rows], iter(weight.split(sizes))), expected, rows)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_a_group_that_is_not_finite_gives_nan_and_spoils_no_other(quantizer):
    weight = awkward_weight(torch.float32, 128)
    weight[20, 3], weight[21, 70] = torch.nan, torch.inf
    is_nan = dequantize(QUANTIZERS[quantizer](weight)).isnan().view(300, 2, 64).all(2)
    assert is_nan.nonzero().tolist() == [[20, 0], [21, 1]]


@pytest.mark.parametrize("columns", [128, 330])
def test_int4_on_the_meta_device_has_the_shapes_and_types_of_the_real_one(columns):
    def layout(device):
        quantized = to_int4(awkward_weight(torch.bfloat16, columns).to(device), device)
        return [(each.shape, each.dtype) for each in (*quantized.tensors, quantized.input_scales)]

    assert layout(torch.device("meta")) == layout(DEVICE)


def test_int8_rounds_each_row_on_its_own_with_true_divisions():
    """float64 has enough bits for its quotient to round to float32's. The last row's scale is subnormal."""
    weight = awkward_weight(torch.float32)
    weight[-1] = 190 * 2.0**-149
    scales = (weight.abs().amax(1).double() / 127).float()
    codes = (weight.double() / scales[:, None]).float().nan_to_num(0).round().clamp(-127, 127)
    for rows in (slice(None), slice(7, 8), slice(290, None)):
        quantized = quantize_int8(weight[rows])
        assert torch.equal(quantized.row_scales, scales[rows])
        assert torch.equal(quantized.codes.view(torch.int8), codes[rows].to(torch.int8))
