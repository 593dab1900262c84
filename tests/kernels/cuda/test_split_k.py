"""Split-K: where it is used, and that it leaves the matmul batch-invariant."""

import pytest
import torch

from steadylm.kernels.cuda import matmul
from steadylm.kernels.cuda.language import ceil_div
from steadylm.kernels.cuda.matmul_plan import plan_matmul
from steadylm.kernels.cuda.tile_table import TileTable
from steadylm.kernels.integer_formats import INT8
from steadylm.kernels.interface import PackedMatrix
from steadylm.kernels.platform import GpuInfo, KernelOptions
from steadylm.kernels.weights import dequantize
from tests.kernels.cuda.cases import DEVICE, assert_close, assert_same_bits, integers, kernels, normal, on_card
from tests.kernels.test_grouped_and_quantized_matmul import random_weight

H100, L4 = GpuInfo(132, 227 * 1024, 90, TileTable()), GpuInfo(58, 99 * 1024, 89, TileTable())
NARROW = [(4096, 4096), (4096, 14336), (1536, 7168), (576, 7168), (256, 7168), (2048, 4096)]
"""Llama 3.1 8B's output and down projections, DeepSeek-V3's first projections and router, and Qwen3's output."""


def _plan(*shape, card=H100, deterministic=False, group_size=0):
    data = torch.empty(shape, device="meta")
    matrix = PackedMatrix(data, *shape[-2:], group_size=group_size, format=INT8 if group_size else None)
    return plan_matmul(matrix, torch.bfloat16, card, KernelOptions(deterministic))


@pytest.mark.parametrize("shape", NARROW, ids=str)
def test_a_narrow_matrix_has_parallel_splits_for_one_token_and_no_workspace_for_many(shape):
    plan = _plan(*shape)
    alone, prefill = plan.tile(1, H100), plan.tile(8192, H100)
    assert (alone.parallel_splits, prefill.parallel_splits) == (1, 0)
    assert H100.processors * 0.4 < ceil_div(shape[0], alone.features) * plan.splits <= H100.processors


def test_wide_and_shallow_matrices_are_not_split():
    assert [_plan(*shape).splits for shape in [(28672, 4096), (128256, 4096), (64, 1023)]] == [1, 1, 1]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("card", [H100, L4], ids=["H100", "L4"])
@pytest.mark.parametrize("group_size", [0, 4096])
@pytest.mark.parametrize("shape", [(28672, 4096), (4096, 4096), (16, 4096), (4, 16, 4096), (128, 1536, 4096)], ids=str)
def test_the_rules_choose_only_tiles_that_packing_compiles_and_that_fit(shape, group_size, card, deterministic):
    plan = _plan(*shape, card=card, deterministic=deterministic, group_size=group_size)
    chosen = {plan.tile(rows, card) for rows in [*range(300), *range(300, 70_000, 97)]}
    assert chosen <= plan.possible_tiles(card) <= set(plan.candidates)
    assert len(plan.candidates) <= 12
    for tile in plan.candidates:
        assert plan.split_size % tile.depth == 0
        assert 0 < 2 * (tile.features + tile.tokens) * tile.depth * tile.stages <= card.shared_bytes


@pytest.mark.parametrize(
    ("kind", "dtype", "depth"),
    [
        ("float16", torch.float16, 1600),
        ("nvfp4", torch.float16, 1536),
        ("int4/96", torch.float16, 1600),
        on_card("float32", torch.float32, 1600),
    ],
    ids=str,
)
def test_every_tile_adds_the_splits_in_the_same_order(kind, dtype, depth):
    """It takes three splits for their order to matter. The last is cut short in one case and whole in the other."""
    backend, weight = kernels(dtype), random_weight(kind, 20, depth)
    x, matrix = normal(3, depth, dtype=dtype), backend.pack(weight)
    whole, plan = backend.logits(x, matrix), backend.plan(matrix)
    assert plan.splits == 3
    assert {tile.parallel_splits for tile in plan.defaults + plan.candidates} == {0, 1}
    assert_close(whole, x.float() @ dequantize(weight).to(DEVICE).T, dtype if "int4" in kind else torch.float32)
    for tile in plan.candidates:
        assert_same_bits(matmul.matmul(x[1:].clone(), matrix, torch.float32, plan, tile, backend.gpu), whole[1:])


def test_splits_are_separate_sums_and_the_setting_turns_them_off():
    split, unsplit = kernels(torch.float16), kernels(torch.float16, enable_split_k=False)
    x, weights = normal(2, 1536, dtype=torch.float16), normal(40, 1536, seed=1)
    parts = zip(x.split(512, 1), weights.split(512, 1), strict=True)
    first, second, third = (unsplit.logits(inputs.contiguous(), unsplit.pack(part)) for inputs, part in parts)
    assert_same_bits(split.logits(x, split.pack(weights)), first + second + third)
    plan = unsplit.plan(unsplit.pack(weights))
    assert plan.splits == 1
    assert not any(tile.parallel_splits for tile in plan.candidates)


@pytest.mark.parametrize("parallel_splits", [0, 1])
def test_a_split_group_gives_zeros_for_no_choice(parallel_splits):
    backend, weights = kernels(torch.float16), normal(2, 5, 1030, dtype=torch.float16) / 32
    x, group = normal(4, 1030, dtype=torch.float16, seed=1), backend.pack_group(weights, 2)
    expected = torch.zeros(4, 5, device=DEVICE)
    expected[0], expected[3] = weights[1].float() @ x[0].float(), weights[0].float() @ x[3].float()
    x[1:3] = torch.nan
    plan, grouping = backend.plan(group), backend.group_rows(integers([1, -1, 2, 0])[:, None], 2)
    tile = plan.defaults[-1]._replace(parallel_splits=parallel_splits)
    assert_close(matmul.grouped_matmul(x, group, grouping, x.dtype, plan, tile, backend.gpu), expected, x.dtype)


@pytest.mark.on_card
@pytest.mark.parametrize("kind", ["bfloat16", "fp8", "fp8/128", "nvfp4", "int4/32", "int8"])
@pytest.mark.parametrize("shape", [(4096, 14336), (576, 7168)], ids=str)
def test_a_token_has_the_same_bits_alone_and_among_8192(shape, kind):
    backend = kernels(torch.bfloat16)
    x, matrix = normal(8192, shape[1], dtype=torch.bfloat16), backend.pack(random_weight(kind, *shape))
    whole = backend.logits(x, matrix)
    for tokens in (1, 16, 17, 64, 100, 256, 1000):
        assert_same_bits(backend.logits(x[-tokens:], matrix), whole[-tokens:])
