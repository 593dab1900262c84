from types import SimpleNamespace

import pytest

from steadylm.kernels.interface import Heads
from steadylm.models.interface import MLPShape
from steadylm.runner.memory_plan import attention_costs, count_active_weights, step_bytes, token_flops
from steadylm.scheduler.kv_cache.spec import MLASpec, attention_spec


def model(layers, width, vocab_size, **config):
    return SimpleNamespace(
        kv_cache_specs=layers, hidden_size=width, vocab_size=vocab_size, mlp_shape=MLPShape.from_config(config, width)
    )


LLAMA = model([attention_spec(Heads(32, 8, 128))] * 32, 4096, 128_256, intermediate_size=14336)
MIXTRAL = model(LLAMA.kv_cache_specs, 4096, 32_000, intermediate_size=14336, num_experts_per_tok=2)
DEEPSEEK = model(
    [MLASpec(128, 1, 576)] * 61,
    7168,
    129_280,
    intermediate_size=18432,
    moe_intermediate_size=2048,
    num_experts_per_tok=8,
    n_shared_experts=1,
)


@pytest.mark.parametrize(("each", "active_weights"), [(LLAMA, 8e9), (MIXTRAL, 12.9e9), (DEEPSEEK, 37e9)])
def test_the_weights_that_a_token_reads_are_about_the_models_active_ones(each, active_weights):
    assert count_active_weights(each) == pytest.approx(active_weights, rel=0.07)


def test_a_window_bounds_the_cost_of_attention():
    mistral = model([attention_spec(Heads(32, 8, 128), 4096)] * 32, 4096, 32_000, intermediate_size=14336)
    assert token_flops(mistral, 32768) == token_flops(LLAMA, 4096) < token_flops(LLAMA, 32768)


def test_attention_is_costed_for_each_window_and_alike_on_any_number_of_ranks():
    def smollm2(heads, windows=(0,)):
        layers = [attention_spec(heads, window) for window in windows] * (30 // len(windows))
        return model(layers, 576, 49_152, intermediate_size=1536)

    assert attention_costs(smollm2(Heads(9, 3, 64)), 8192) == ((8192, 1 / 3072),)
    assert attention_costs(smollm2(Heads(9, 3, 64), (0, 512)), 8192) == ((8192, 1 / 6144), (512, 1 / 6144))
    (sharded,) = attention_costs(smollm2(Heads(3, 1, 64)), 8192, tp_size=3)
    assert sharded.per_position == pytest.approx(1 / 3072, rel=0.25)


def test_a_steps_memory_covers_latent_queries_and_every_experts_rows():
    queries_and_results, experts = 2 * 128 * 576, 8 * (3 * 2048 + 7168)
    assert step_bytes(DEEPSEEK, 1000, 0) > 1000 * 4 * (queries_and_results + experts)
