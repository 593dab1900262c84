from unittest import mock

import pytest
import torch

from steadylm.kernels.cuda import matmul
from steadylm.kernels.cuda.tile_table import TileKey, TileTable
from tests.kernels.cuda.cases import DEVICE, DTYPES, assert_close, assert_same_bits, integers, kernels, normal, on_card

LLAMA_MATRICES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]


def _operands(backend, tokens, out_features, in_features):
    weights = normal(out_features, in_features, seed=1) / in_features**0.5
    return normal(tokens, in_features, dtype=backend.dtype), backend.pack(weights)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(0, 8, 8), (1, 65, 257), (17, 3, 5), (33, 64, 256), on_card((300, 6144, 4096))], ids=str
)
def test_matmuls_match_float64(shape, dtype, deterministic):
    backend = kernels(dtype, deterministic)
    x, matrix = _operands(backend, *shape)
    out, logits = backend.linear(x, matrix), backend.logits(x, matrix)
    expected = (x.double() @ matrix.data.double().T).float()
    assert (out.dtype, logits.dtype) == (dtype, torch.float32)
    assert_close(out, expected, dtype)
    torch.testing.assert_close(logits, expected, atol=3e-4, rtol=3e-4)


def test_more_tokens_than_a_group_of_tiles_are_all_multiplied():
    backend = kernels()
    x, matrix = _operands(backend, 9 * 32 + 1, 70, 20)
    assert_close(backend.linear(x, matrix), x @ matrix.data.T, torch.float32)


@pytest.mark.parametrize("dtype", [on_card(torch.float32), torch.float16, on_card(torch.bfloat16)], ids=str)
def test_every_tile_gives_a_row_the_same_bits(dtype):
    x, matrix = _operands(backend := kernels(dtype), 70, 130, 300)
    whole, plan = backend.logits(x, matrix), backend.plan(matrix)
    assert_close(whole, x.float() @ matrix.data.float().T, dtype)
    for index, tile in enumerate(plan.candidates):
        part = matmul.matmul(x[1 + index :].clone(), matrix, torch.float32, plan, tile, backend.gpu)
        assert_same_bits(part, whole[1 + index :])


def test_a_float32_row_has_the_same_bits_alone():
    x, matrix = _operands(kernels(), 40, 70, 100)
    assert_same_bits(kernels().linear(x[37:38].clone(), matrix), kernels().linear(x, matrix)[37:38])


@pytest.mark.parametrize("shape", [on_card(shape) for shape in LLAMA_MATRICES], ids=str)
def test_a_row_has_the_same_bits_in_a_batch_of_any_size(shape):
    backend = kernels(torch.bfloat16)
    x, matrix = _operands(backend, 2100, *shape)
    whole = backend.logits(x, matrix)
    for tokens in (1, 16, 17, 64, 100, 256, 500, 1000):
        assert_same_bits(backend.logits(x[-tokens:], matrix), whole[-tokens:])


def test_packing_copies_and_embedding_reads_the_rows():
    backend, weights = kernels(torch.float16), normal(9, 12, dtype=torch.float16).T
    matrix, expected = backend.pack(weights), weights[[11, 0, 11]]
    weights.zero_()
    assert matrix.data.is_contiguous()
    assert_same_bits(backend.embed(matrix, integers([11, 0, 11])), expected)


def test_cublas_is_told_to_add_in_float32():
    flags = ["allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"]
    for flag in flags:
        setattr(torch.backends.cuda.matmul, flag, True)
    kernels(torch.bfloat16, deterministic=False)
    assert not any(getattr(torch.backends.cuda.matmul, flag) for flag in flags)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_tuned_tile_is_compiled_by_packing_and_used_in_its_bucket_alone(grouped):
    backend, weights = kernels(torch.float16), normal(8, 300)

    def pack():
        return backend.pack_group([weights], 1) if grouped else backend.pack(weights)

    def multiply(tokens):
        x, grouping = normal(tokens, 300, dtype=backend.dtype), backend.group_rows(integers([0] * tokens)[:, None], 1)
        return backend.grouped_linear(x, matrix, grouping) if grouped else backend.linear(x, matrix)

    def tiles_launched(work):
        with mock.patch.object(matmul, "_launch") as launch:
            work()
        return {call.args[-2] for call in launch.call_args_list}

    plan = backend.plan(matrix := pack())
    tuned = plan.candidates[-1]
    assert tuned not in tiles_launched(pack)
    backend.gpu = backend.gpu._replace(tiles=TileTable({TileKey(plan.kernel, plan.shape, 4): tuned}))
    assert tuned in tiles_launched(pack)
    assert [tiles_launched(lambda n=n: multiply(n)) == {tuned} for n in (2, 3, 4, 5)] == [False, True, True, False]


def test_only_repacking_goes_through_pinned_memory():
    backend, weights, empty, pinned = kernels(torch.float16), torch.randn(2, 3, 16), torch.empty, []

    def note_pinned(*size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        if pin_memory:
            pinned.append(tensor)
        return tensor

    with mock.patch.object(torch, "empty", note_pinned):
        group = backend.pack_group([weights[0]], 1)
        assert not pinned
        backend.device = torch.device("cuda")
        backend.repack(group, 0, weights[1])
    (staged,) = pinned
    assert torch.equal(staged, weights[1].half())
    assert_same_bits(group.data[0], staged.to(DEVICE))
