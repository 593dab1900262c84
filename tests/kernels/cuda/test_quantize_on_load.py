"""`--quantization int4` on the Triton kernels and on the reference kernels."""

from unittest import mock

import pytest
import torch

from steadylm.kernels import quantize_on_load
from steadylm.kernels.quantize_on_load import to_int4
from steadylm.kernels.reference import ReferenceKernels
from steadylm.kernels.weights import dequantize
from tests.kernels.cuda.cases import DEVICE, assert_close, integers, kernels, normal
from tests.kernels.test_grouped_and_quantized_matmul import random_weight

both = pytest.mark.parametrize(
    "backend", [kernels(quantization="int4"), ReferenceKernels(DEVICE, int4=True)], ids=["triton", "reference"]
)


def assert_holds(backend, matrix, values):
    """Multiplies by the identity, which reads the matrix back."""
    x = torch.eye(values.shape[1], device=DEVICE)
    if matrix.data.ndim == 3:
        out = backend.grouped_linear(x, matrix, backend.group_rows(integers([1] * len(x))[:, None], 2))
    else:
        out = backend.linear(x, matrix)
    assert_close(out.T, values.to(DEVICE), torch.float32)


@both
def test_matrices_and_groups_are_quantized(backend):
    first, second = (normal(70, 9, seed=seed).cpu().T for seed in range(2))
    assert_holds(backend, backend.pack(first), dequantize(to_int4(first, DEVICE)))
    assert_holds(backend, group := backend.pack_group([first, second], 2), dequantize(to_int4(second, DEVICE)))
    backend.repack(group, 1, first)
    assert_holds(backend, group, dequantize(to_int4(first, DEVICE)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_each_choice_gets_the_input_scales_of_its_own_matrix(tokens, dtype):
    """A choice of no matrix gives zeros. A row of `x` serves a token's two choices, or only one of them."""
    backend, reference = kernels(dtype, quantization="int4"), ReferenceKernels(DEVICE, int4=True)
    weights = [normal(9, 70, seed=seed) * normal(70, seed=seed + 3).exp() / 16 for seed in range(3)]
    choices = integers([2, 1, -1, 0, 3][index % 5] for index in range(2 * tokens)).view(tokens, 2)

    def multiply(each, x):
        return each.grouped_linear(x.to(each.dtype), each.pack_group(weights, 3), each.group_rows(choices, 3))

    for x in (normal(tokens, 70, dtype=dtype), normal(2 * tokens, 70, dtype=dtype)):
        torch.testing.assert_close(multiply(backend, x).float(), multiply(reference, x), atol=0.01, rtol=0.01)


@both
def test_embeddings_and_exact_odd_and_quantized_matrices_stay_as_they_are(backend):
    weight, odd, int8 = normal(9, 32), normal(9, 31), random_weight("int8", 9, 32)
    assert_close(backend.embed(backend.pack_embedding(weight), integers([8, 0])), weight[[8, 0]], torch.float32)
    assert_holds(backend, backend.pack(weight, exact=True), weight)
    assert_holds(backend, backend.pack(odd), odd)
    assert_holds(backend, backend.pack(int8), dequantize(int8))
    backend.repack(adapters := backend.pack_group([weight * 0] * 2, 2, exact=True), 1, weight)
    assert_holds(backend, adapters, weight)


@both
def test_the_platform_knows_what_a_quantized_matrix_takes(backend):
    matrix = backend.pack(normal(8, 64).bfloat16())
    held = sum(field.nbytes for field in matrix if isinstance(field, torch.Tensor))
    input_scales = 0 if matrix.input_scales is None else 64 * 4
    assert held - input_scales == 8 * 64 * backend.platform.weight_itemsize


def test_the_quantizer_gets_a_few_rows_at_a_time(monkeypatch):
    weight, quantizer = normal(7, 40), mock.Mock(wraps=quantize_on_load._quantize_groups)
    whole = to_int4(weight, DEVICE)
    monkeypatch.setattr(quantize_on_load, "_INT4_CHUNK_ELEMENTS", 130)
    monkeypatch.setattr(quantize_on_load, "_quantize_groups", quantizer)
    assert torch.equal(dequantize(to_int4(weight, DEVICE)), dequantize(whole))
    assert [len(call.args[0]) for call in quantizer.call_args_list] == [3, 3, 1]
