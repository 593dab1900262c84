import pytest

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError
from steadylm.core.settings import Settings
from steadylm.runner.sizing import check_weights_fit, plan_capacity
from tests.support.engines import Engines

MIB = 2**20
BYTES_PER_TOKEN = 2 * 2 * 2 * 22 * 4  # keys and values, layers, KV heads, head size, float32


@pytest.fixture(scope="module")
def model(tiny_model):
    return Engines(tiny_model).model


@pytest.mark.parametrize(
    ("settings", "free", "pool_tokens", "max_seq_len"),
    [
        ({}, 276 * MIB, 10 * MIB // BYTES_PER_TOKEN // 32 * 32, 2048),
        ({"kv_cache_free_gpu_memory_fraction": 0.25}, 276 * MIB, 5 * MIB // BYTES_PER_TOKEN // 32 * 32, 2048),
        ({"kv_cache_max_tokens": 100}, 2**40, 96, 96),
        ({"max_batch_size": 3}, 2**40, 3 * 2048, 2048),
        ({"max_batch_size": 3, "max_seq_len": 40}, 2**40, 3 * 64, 40),
    ],
)
def test_the_pool_is_what_memory_allows_and_the_settings_can_use(model, settings, free, pool_tokens, max_seq_len):
    capacity = plan_capacity(Settings(**settings), model, free)
    assert (capacity.num_blocks * capacity.block_size, capacity.max_seq_len) == (pool_tokens, max_seq_len)


def test_too_little_memory_is_said_in_a_sentence(tiny_model, model):
    with pytest.raises(SetupError, match="The model needs 269 MB of memory and 105 MB is available"):
        check_weights_fit(Checkpoint.open(tiny_model), 100 * MIB)
    with pytest.raises(SetupError, match="0 MB is left for the KV cache"):
        plan_capacity(Settings(), model, 200 * MIB)
