"""Real models whose windowed layers give back blocks, against the same models keeping every block."""

import random
from types import SimpleNamespace

import pytest
import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.runner.device import Device
from steadylm.runner.kv_cache import PagedKVCache
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.kv_cache.spec import (
    FullAttentionSpec,
    MLASpec,
    SlidingWindowSpec,
    attention_groups,
)
from steadylm.scheduler.output import BlockCopy
from steadylm.scheduler.speculation import DraftModelPlanner, SpecDecodeConfig
from tests.models.test_architectures import KERNELS
from tests.support.engines import EngineFactory, make_request, run_requests

KEEPING_ALL = (0,)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 300), k=length)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaN
@pytest.mark.parametrize("kernels", ["cpu", "reference", pytest.param("triton", marks=pytest.mark.long)])
def test_what_a_block_holds_once_it_is_given_back_does_not_matter(checkpoint_of, kernels):
    engines = EngineFactory(checkpoint_of("mistral" if kernels == "triton" else "gemma3"), KERNELS[kernels]())
    (expected,), _ = run_requests(
        engines.new(token_budget=21, block_size=1, windows=KEEPING_ALL), make_request(prompt(26), max_tokens=2)
    )

    engine, outputs, spoilt = engines.new(token_budget=21, block_size=1, blocks=40), [], set()
    pool = engine.scheduler.block_pool
    engine.scheduler.add(make_request(prompt(26), max_tokens=2))
    while engine.has_work:
        free = [block for block in range(pool.num_blocks) if not pool.ref_count(block)]
        spoilt |= {block for block in free if block < pool.num_touched}
        for layer_cache in engine.runner.kv_cache.layer_caches:
            layer_cache.cache.keys[free] = layer_cache.cache.values[free] = torch.nan
        outputs += [(each.token, each.logprob) for each in engine.step().outputs]
    assert outputs == expected
    assert len(spoilt) >= 15


@pytest.mark.parametrize("name", ["gemma3", "mistral", "qwen2"])
def test_the_next_turn_has_the_same_bits_from_the_host_with_overlap_and_graphs(checkpoint_of, name):
    engines = EngineFactory(checkpoint_of(name))
    engine = engines.new(
        batch_slots=2, token_budget=16, blocks=22, block_size=4, cpu_blocks=99, overlap=True, graphs=(2,)
    )
    (answer,), _ = run_requests(engine, make_request(prompt(50), max_tokens=20))
    run_requests(engine, *(make_request(prompt(20, seed), max_tokens=1) for seed in range(1, 9)))
    assert engine.scheduler.cpu_cache.cpu_blocks.total_allocated

    turn = prompt(50) + [token for token, _ in answer] + prompt(5)
    outputs, stats = run_requests(engine, make_request(turn))
    assert outputs == run_requests(engines.new(windows=KEEPING_ALL), make_request(turn))[0]
    assert stats.total_reused_blocks == 17 * len(engine.scheduler.capacity.groups)


@pytest.mark.parametrize(("target", "draft"), [("gemma3", "gemma3"), ("gemma3", "llama"), ("mistral", "qwen2")])
def test_a_draft_model_drafts_the_same_whatever_the_target_gives_back(checkpoint_of, target, draft):
    engines = EngineFactory(checkpoint_of(target))
    drafting = {
        "speculation": SpecDecodeConfig(DraftModelPlanner(512), 3, 4, 0.01),
        "draft_model": EngineFactory(checkpoint_of(draft), engines.kernels).model,
    }

    def outcome(**options):
        requests = [make_request(prompt(40) + prompt(9, seed), max_tokens=25, temperature=1) for seed in (1, 2)]
        outputs, stats = run_requests(engines.new(block_size=4, **options), *requests)
        return outputs, stats.total_draft_tokens, stats.total_accepted_tokens

    outputs, drafted, accepted = outcome(**drafting)
    assert (outputs, drafted, accepted) == outcome(**drafting, windows=KEEPING_ALL)
    assert outputs == outcome()[0]
    assert accepted == drafted > 0 if target == draft else accepted < drafted


@pytest.mark.parametrize(("name", "longest"), [("gemma3", 3 * 64 - 2 * 28), ("mistral", 2048)])
def test_a_request_may_be_longer_than_kv_cache_max_tokens(checkpoint_of, name, longest):
    folder = checkpoint_of(name)
    settings = Settings(device="cpu", threads=2, kv_cache_max_tokens=64, kv_cache_tokens_per_block=4)
    engine = EngineBuilder.load(Checkpoint.open(folder), settings).start()
    assert (engine.scheduler.capacity.kv_cache_tokens, engine.scheduler.capacity.max_seq_len) == (64, longest)
    expected, _ = run_requests(EngineFactory(folder).new(windows=KEEPING_ALL), make_request(prompt(124)))
    assert run_requests(engine, make_request(prompt(124)))[0] == expected


def test_layers_of_different_shapes_share_a_pool_and_come_back_from_the_host():
    layers = [FullAttentionSpec(2, 2, 4), SlidingWindowSpec(2, 1, 3, 5), MLASpec(2, 1, 7)]
    kernels = SimpleNamespace(allocate=lambda shape, dtype: torch.zeros(shape, dtype=dtype), kv_cache=lambda x, *_: x)
    pool = PagedKVCache(
        kernels, Device(), Capacity(1, 1, 9, 4, 3, 2, groups=attention_groups(0, 5)), layers, torch.float32
    )
    caches = [layer_cache.cache for layer_cache in pool.layer_caches]
    assert [tuple(cache.shape) for cache in caches] == [(2, 5, 24), (2, 5, 9), (1, 5, 21)]
    before = [cache.normal_().clone() for cache in caches]
    pool.start_copy(BlockCopy(0, True, (0, 1), (1, 0)))
    pool.start_copy(BlockCopy(1, False, (2, 3), (0, 1)))
    assert all(torch.equal(cache, old[:, [0, 1, 1, 0, 4]]) for cache, old in zip(caches, before, strict=True))
