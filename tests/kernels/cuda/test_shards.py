"""In deterministic mode, a rank's shard has the whole's bits: no reduction order depends on what sharding changes."""

import inspect
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from perf.gpu.checks import shards
from perf.gpu.job import Job
from perf.gpu.stages import SHARDED_KERNELS
from perf.gpu.sweep.recording import ModelCase, Recording, StepShape
from steadylm.kernels.cuda import elementwise
from steadylm.kernels.cuda.language import INTERPRETED, row_sums
from steadylm.kernels.cuda.tile_table import KERNELS, ORDER_SETTING_KERNELS, TileKey, TileTable
from steadylm.kernels.interface import Heads
from steadylm.kernels.platform import GpuInfo
from tests.kernels.cuda.cases import Pool, assert_close, assert_same_bits, kernels, normal
from tests.kernels.machine_code.deployments import Deployment

H100 = GpuInfo(132, 227 * 1024, 90, TileTable(), "H100")
STEPS = [StepShape(2, 1, 500), StepShape(1, 1024, 0)]
interpreted_only = pytest.mark.skipif(not INTERPRETED, reason="With a GPU, gpu-check's part `shards` covers this.")


def _matmul_order(given):
    split_size = min(given["split_steps"] * given["DEPTH"], given["in_features"])
    return given["in_features"], split_size, given["CODES"], given["GROUP"]


def _named(*names):
    return lambda given: tuple(given[name] for name in names)


def _everything(given):
    return tuple((name, value) for name, value in given.items() if not isinstance(value, torch.Tensor))


ORDERS = {
    "_matmul": _matmul_order,
    "_grouped_matmul": _matmul_order,
    "_attend": _named("SIZE", "WINDOW", "ROWS", "STEP", "FOLDS", "num_warps", "num_stages"),
    "_attend_mla": lambda given: (given["SPAN"] * given["GROUP"], *_named("STEP", "FOLDS", "num_warps")(given)),
    "_rms_norm": _named("SIZE", "PAIRWISE"),
    "_gated_rms_norm": _named("SIZE", "PAIRWISE"),
    "_prepare_scan": _named("KEY_SIZE", "PAIRWISE"),
    "_scan": _named("KEY_SIZE", "PAIRWISE"),
    **dict.fromkeys(("_add_norm", "_route", "_sample", "_logprobs"), _everything),
}
"""What sets each kernel's reduction order, from the arguments of a launch."""
ORDER_IN_THE_SOURCE = {
    *("_activate", "_prepare_inputs", "_rope_and_store", "_split_and_rotate", "_store_latent", "_store_pending"),
    *("_add_splits", "_merge", "_combine", "_causal_conv", "_adjust", "_plan", "_uniforms"),
}
"""These sum no floats, or add them one at a time."""


def orders_of(deployment, **settings):
    """The reduction orders of all that a model's first rank launches, and the tile table's keys that can set one."""
    orders = set()

    def note(function, *arguments, grid, warmup, **options):
        name, given = (
            function.fn.__name__,
            dict(zip(inspect.signature(function.fn).parameters, arguments, strict=False)),
        )
        if name not in ORDER_IN_THE_SOURCE:
            assert given.get("PAIRWISE", True)
            orders.add((name, ORDERS[name](given | options)))

    config = deployment.config()
    config |= {key: 16 for key in ("n_routed_experts", "num_experts", "num_local_experts") if config.get(key)}
    settings = {"deterministic": True, **deployment.settings, **settings}
    case = ModelCase(deployment.name, config, deployment.weight_format, settings)
    with mock.patch.object(type(elementwise.program_rows), "run", note):
        recording = Recording(case, STEPS, torch.device("meta"), H100)
    return orders | {key for key in recording.choices() if key.kernel in ORDER_SETTING_KERNELS}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@interpreted_only
@pytest.mark.parametrize(
    ("deployment", "tp_sizes"),
    [
        (Deployment("llama-3.1-8b"), (2, 4, 8)),
        (Deployment("deepseek-v3", "fp8-block"), (8,)),
        (Deployment("granite-4-h-tiny"), (3, 6)),
        long(Deployment("llama-3.1-8b", "int4-act-order"), (8,)),
        long(Deployment("glm-4.5-air"), (2, 3, 6, 8)),
        long(Deployment("qwen3-30b-a3b", "nvfp4"), (4, 8)),
        long(Deployment("gemma-3-27b", "fp8"), (8,)),
        long(Deployment("gemma-4-26b-a4b", dtype="float32"), (8,)),
        long(Deployment("gpt-oss-20b", "mxfp4"), (8,)),
        long(Deployment("qwen3-next-80b-a3b"), (2, 8)),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_real_models_launches_have_one_ranks_reduction_orders(deployment, tp_sizes):
    expected = orders_of(deployment)
    for tp_size in tp_sizes:
        assert orders_of(deployment, tp_size=tp_size) ^ expected == set()
    if "num_experts_per_tok" in deployment.config():
        assert orders_of(deployment, tp_size=2, ep_size=2) ^ expected == set()


@interpreted_only
@pytest.mark.parametrize("name", SHARDED_KERNELS)
def test_a_shard_has_the_wholes_bits(name, tmp_path):
    job = Job.of(None, True, tmp_path / "report.md")
    shards.check_shards(job, name)
    assert not job.failures


def test_gpu_check_runs_every_case():
    assert set(SHARDED_KERNELS) == shards.CASES.keys()


def test_query_heads_that_outnumber_a_tiles_rows_are_divided_among_programs():
    """float32 has tiles of 32 rows, so each KV head has two programs of 17 heads."""
    pool, chunks = Pool([20, 9], Heads(68, 2, 16), 4, torch.float32), [(0, 18, 20), (1, 8, 9)]
    assert_close(pool.attend(kernels(), chunks), pool.expected(chunks), torch.float32)


@triton.jit
def _sum_rows(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.arange(0, ROWS)[:, None]
    tl.store(out + row, row_sums(tl.load(x + row * COLUMNS + tl.arange(0, COLUMNS)[None, :]), True))


@pytest.mark.parametrize("columns", [1, 128, 4096])
def test_a_pairwise_sum_adds_neighbors(columns):
    expected = x = normal(4, columns)
    _sum_rows[(1,)](x, out := x.new_empty(4, 1), 4, columns)
    while expected.shape[1] > 1:
        expected = expected[:, ::2] + expected[:, 1::2]
    assert_same_bits(out, expected)


def test_only_tiles_that_set_a_reduction_order_count_in_the_fingerprint():
    def digest(**tiles):
        return TileTable({TileKey(kernel, "4096", 0): tile for kernel, tile in tiles.items()}).digest()

    tile = {"rows": 1, "warps": 8}
    assert digest() == digest(matmul=tile) == "default"
    assert digest(add_norm=tile) == digest(rope=tile, add_norm=elementwise.RowTile(1, 8)) != "default"
    assert digest(add_norm=tile) != digest(add_norm=tile | {"warps": 4})
    assert ORDER_SETTING_KERNELS <= KERNELS
