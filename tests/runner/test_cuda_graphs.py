"""Steps of every kind replay from graphs, and give the bits that they give without."""

import dataclasses
import itertools
import random

import pytest

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine import builder
from steadylm.runner.cuda_graphs import NO_GRAPHS, GraphConfig, token_buckets
from steadylm.runner.input_batch import InputBatch, NumPyInputBatch
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.speculation import DraftModelPlanner, NGramPlanner, SpecDecodeConfig
from tests.support.engines import make_request, run_requests

REPEATING = {"logit_bias_ids": (4, 5), "logit_bias_values": (14.0, 13.0)}


def staggered(**fields):
    """Prompts that take several steps, and outputs that end at different times, so that many steps are mixed."""
    rng = random.Random(0)
    return [
        make_request(rng.choices(range(3, 400), k=length), max_tokens=3 + length % 7, temperature=length % 2, **fields)
        for length in (30, 1, 11, 2, 19, 6, 13)
    ]


def python_passes(engine, monkeypatch):
    """A list that grows whenever the Python of a forward pass runs, the served model's or a draft model's."""
    passes, batches = [], engine.runner.input_batch.attention_metadata
    monkeypatch.setattr(
        engine.runner.input_batch, "attention_metadata", lambda *given: passes.append(given) or batches(*given)
    )
    return passes


@pytest.mark.parametrize(
    "drafter", [None, NGramPlanner(2, True), DraftModelPlanner(512)], ids=["plain", "NGram", "model"]
)
def test_every_step_is_replayed_and_keeps_its_bits(engines, monkeypatch, drafter):
    fields = REPEATING if isinstance(drafter, NGramPlanner) else {}
    expected, _ = run_requests(engines.new(), *staggered(**fields))
    engine = engines.new(
        batch_slots=3,
        token_budget=16,
        overlap=True,
        graphs=(1, 3),
        speculation=drafter and SpecDecodeConfig(drafter, 3, 3, 0.01, parallel_verification=True),
        draft_model=engines.model if isinstance(drafter, DraftModelPlanner) else None,
    )
    passes = python_passes(engine, monkeypatch)
    outputs, stats = run_requests(engine, *staggered(**fields))
    assert (outputs, passes) == (expected, [])
    assert (stats.total_accepted_tokens > 0) == (drafter is not None)
    if isinstance(drafter, DraftModelPlanner):  # it drafts for itself, so only a wrong graph could make it miss
        assert stats.total_accepted_tokens == stats.total_draft_tokens


def test_a_value_planted_in_a_graph_changes_the_answers(engines, monkeypatch):
    """The mistake is right while its Python runs, so only a real replay can show it."""
    advance, update, longest = InputBatch.advance, InputBatch.update, [1]

    def remember_longest(input_batch, plan):
        longest[0] = int(plan.counts.max())
        update(input_batch, plan)

    def advance_with_host_value(input_batch, layout):
        return advance(input_batch, layout._replace(offsets=layout.offsets.clamp(max=longest[0])))

    expected, _ = run_requests(engines.new(token_budget=16), *staggered())
    monkeypatch.setattr(InputBatch, "update", remember_longest)
    for kind in (InputBatch, NumPyInputBatch):
        monkeypatch.setattr(kind, "advance", advance_with_host_value)
    graphed = engines.new(token_budget=16, graphs=(8,))
    assert run_requests(engines.new(token_budget=16), *staggered())[0] == expected
    assert run_requests(graphed, *staggered())[0] != expected


def test_a_step_that_no_graph_fits_is_launched_kernel_by_kernel(engines, monkeypatch):
    long_prompt = make_request(range(5, 75), max_tokens=2)
    engine = engines.new(graphs=(1,))
    passes = python_passes(engine, monkeypatch)
    assert run_requests(engine, long_prompt)[0] == run_requests(engines.new(), long_prompt)[0]
    assert len(passes) == 1


@pytest.mark.parametrize("max_num_tokens", [2, 5, 700, 8192, 20_000, 10**6])
def test_buckets_are_few_and_pad_little(max_num_tokens):
    buckets = token_buckets(Settings(), max_num_tokens)
    assert buckets == sorted(set(buckets))
    assert (buckets[-1], len(buckets) < 80) == (max_num_tokens, True)
    if max_num_tokens <= 8192:
        assert all(size - below <= max(16, below // 8) for below, size in itertools.pairwise(buckets))


def test_the_settings_turn_each_kind_of_graph_off():
    capacity, drafts = Capacity(64, 8192, 100, 1, 32), SpecDecodeConfig(DraftModelPlanner(100), 7, 32, 0.1)
    usual = GraphConfig.of(Settings(), capacity, drafts)
    assert (usual.token_buckets[-1], usual.max_logits, usual.for_drafting().batch_sizes[-1]) == (8192, 256, 32)
    assert GraphConfig.of(Settings(enable_draft_graphs=False), capacity, drafts).for_drafting() == NO_GRAPHS
    assert GraphConfig.of(Settings(cuda_graph_max_num_tokens=100), capacity, drafts).token_buckets[-2:] == (96, 100)
    decode_only = GraphConfig.of(Settings(cuda_graph_max_num_tokens=0), capacity, drafts)
    assert decode_only == dataclasses.replace(usual, token_buckets=())


def test_a_restarted_engine_skips_the_profiling_run_and_answers_alike(tiny_model, engines, monkeypatch):
    settings = Settings(max_batch_size=2, max_num_tokens=8, cuda_graph_batch_sizes=(2,), kv_cache_max_tokens=256)
    like_a_gpu = {"supports_cuda_graphs": True, "overlap_by_default": True, "profiles_memory": True}
    monkeypatch.setattr(engines.kernels, "platform", dataclasses.replace(engines.kernels.platform, **like_a_gpu))
    monkeypatch.setattr(builder, "choose_kernels", lambda *_: engines.kernels)
    made, runner = [], builder.ModelRunner
    monkeypatch.setattr(builder, "ModelRunner", lambda *given: made.append(given) or runner(*given))
    loaded = builder.EngineBuilder.load(Checkpoint.open(tiny_model), settings)
    first = loaded.start()
    assert len(made) == 2
    restarted = loaded.start(first.scheduler.capacity)
    assert len(made) == 3
    assert run_requests(restarted, *staggered())[0] == run_requests(first, *staggered())[0]
