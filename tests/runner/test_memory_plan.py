import copy
import re

import pytest
import torch

from steadylm.config.settings import Settings
from steadylm.kernels.platform import CpuPlatform, CudaPlatform
from steadylm.models.interface import MLPShape
from steadylm.runner.memory_plan import check_weights_fit, plan_capacity
from steadylm.system.errors import SetupError
from tests.support.engines import EngineFactory

PLATFORMS = {"cpu": CpuPlatform(torch.device("cpu")), "cuda": CudaPlatform(torch.device("cuda"))}
MIB = 2**20
BYTES_PER_TOKEN = 2 * 2 * 2 * 22 * 4  # keys and values, layers, KV heads, head size, float32


@pytest.fixture(scope="module")
def model(tiny_model):
    return EngineFactory(tiny_model).model


@pytest.mark.parametrize(
    ("settings", "free", "pool_tokens", "max_seq_len"),
    [
        ({}, 276 * MIB, 10 * MIB // BYTES_PER_TOKEN // 32 * 32, 2048),
        ({"kv_cache_free_gpu_memory_fraction": 0.25}, 276 * MIB, 5 * MIB // BYTES_PER_TOKEN // 32 * 32, 2048),
        ({"memory_share": 0.5}, 276 * MIB, 5 * MIB // BYTES_PER_TOKEN // 32 * 32, 2048),
        ({"reserved_memory_bytes": 10 * MIB}, 276 * MIB, 5 * MIB // BYTES_PER_TOKEN // 32 * 32, 2048),
        ({"kv_cache_max_tokens": 100}, 2**40, 96, 96),
        ({"max_batch_size": 3}, 2**40, 3 * 2048, 2048),
        ({"max_batch_size": 3, "max_seq_len": 40}, 2**40, 3 * 64, 40),
    ],
)
def test_the_pool_is_what_memory_allows_and_the_settings_can_use(model, settings, free, pool_tokens, max_seq_len):
    capacity = planned(model, free, **settings)[0]
    assert (capacity.num_blocks * capacity.block_size, capacity.max_seq_len) == (pool_tokens, max_seq_len)


def test_too_little_memory_is_said_in_a_sentence(model):
    with pytest.raises(SetupError, match="The model needs 269 MB of memory and 105 MB is available"):
        check_weights_fit(MIB, 100 * MIB)
    with pytest.raises(SetupError, match="0 MB is left for the KV cache"):
        planned(model, 200 * MIB)


def planned(model, free, on="cpu", **settings):
    notices = []
    return plan_capacity(
        Settings(**settings), model, PLATFORMS[on], 32 * BYTES_PER_TOKEN, free, notices.append
    ), notices


def test_on_cuda_the_pool_takes_nine_tenths_of_what_the_profiling_run_leaves(model):
    capacity, notices = planned(model, 356 * MIB, on="cuda")
    assert (capacity.num_blocks, capacity.max_num_tokens, notices) == (90 * MIB // (32 * BYTES_PER_TOKEN), 8192, [])
    assert capacity.max_prefill_while_decoding is None


def test_a_draft_models_kv_comes_out_of_the_pool_and_not_out_of_the_host_cache(model):
    settings, size = Settings(kv_cache_host_cache_size=MIB), 32 * BYTES_PER_TOKEN
    alone, both = (
        plan_capacity(settings, model, PLATFORMS["cpu"], size, 356 * MIB, draft_block_bytes=draft)
        for draft in (0, size)
    )
    assert (both.num_blocks, both.num_cpu_blocks) == (alone.num_blocks // 2, alone.num_cpu_blocks)


def test_the_host_cache_leaves_half_of_the_free_memory(model):
    capacity, (notice,) = planned(model, 356 * MIB, kv_cache_host_cache_size=60 * 10**9)
    assert capacity.num_cpu_blocks == pytest.approx(25 * MIB / (32 * BYTES_PER_TOKEN), abs=1)
    assert notice.startswith("host_cache_size is lowered from 60,000 MB to 26 MB")


def test_the_defaults_get_no_notice_however_tight_the_machine(model):
    capacity, notices = planned(model, 257 * MIB, threads=1, stall_timeout_s=1)
    assert (capacity.max_num_tokens, capacity.max_prefill_while_decoding, notices) == (512, 320, [])


def test_a_model_whose_default_step_might_be_taken_for_a_stall_gets_a_warning(model):
    wide = copy.copy(model)
    wide.hidden_size, wide.mlp_shape = 16_384, MLPShape(65_536)
    capacity, (notice,) = planned(wide, 2**40, threads=1)
    assert capacity.max_num_tokens == 512
    advised = int(re.fullmatch(r".* might outlast stall_timeout_s.* max_num_tokens to (\d+)\.", notice)[1])
    assert planned(wide, 2**40, threads=1, max_num_tokens=advised)[1] == []


def test_a_context_beyond_the_models_is_lowered_with_a_notice(model):
    capacity, notices = planned(model, 2**40, max_seq_len=32768)
    assert capacity.max_seq_len == 2048
    assert notices == ["max_seq_len is lowered from 32,768 to the model's context, 2,048 tokens."]


@pytest.mark.parametrize(
    ("free", "settings", "danger"),
    [(300 * MIB, {}, "need more memory"), (2**40, {"stall_timeout_s": 1}, "outlast stall_timeout_s")],
)
def test_a_step_is_kept_within_the_memory_and_the_stall_timeout(model, free, settings, danger):
    capacity, (notice,) = planned(model, free, max_num_tokens=32768, max_batch_size=4096, threads=1, **settings)
    assert 512 < capacity.max_num_tokens < 32768
    assert capacity.max_prefill_while_decoding is None
    assert notice.startswith(f"max_num_tokens is lowered from 32,768 to {capacity.max_num_tokens:,}: ")
    assert danger in notice


def test_a_large_step_stands_where_it_is_safe(model):
    capacity, notices = planned(model, 2**40, max_num_tokens=32768, threads=1)
    assert (capacity.max_num_tokens, notices) == (32768, [])


def test_a_gpus_share_of_a_cpus_memory_is_pointed_out_if_the_pool_would_use_it(model):
    _, (notice,) = planned(model, 356 * MIB, kv_cache_free_gpu_memory_fraction=0.88)
    assert "grow to 92 MB of the 373 MB" in notice
    assert planned(model, 2**40, kv_cache_free_gpu_memory_fraction=0.88)[1] == []
