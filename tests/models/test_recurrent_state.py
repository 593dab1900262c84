"""Every feature of the engine on models with recurrent layers, to the bit, and the memory that their state takes."""

import dataclasses
import random
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine import builder, dry_run
from steadylm.engine.warmup import warm_up
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.interface import FP8
from steadylm.models.architectures import load_model
from steadylm.runner.recurrent_state import state_bytes
from steadylm.scheduler.kv_cache.spec import FullAttentionSpec
from steadylm.scheduler.speculation import DraftModelPlanner, NGramPlanner, SpecDecodeConfig
from steadylm.spec_decode import create_proposer
from steadylm.system.errors import SetupError
from tests.support.architectures import write_checkpoint
from tests.support.beams import DrivenEngine, make_beams
from tests.support.engines import EngineFactory, make_request, run_requests, run_with_logits
from tests.support.hybrids import GRANITE, QWEN3_5
from tests.support.pooling_checkpoints import load_builder, new_engine, pooling_request, run_pooling
from tests.support.tensor_parallel import run_in_tp_group, run_rounds

MODELS = {"hybrid": QWEN3_5, "no attention": GRANITE | {"layer_types": ["linear_attention"] * 3}}
DRAFT_LEN = 3
FEW = {"logit_bias_ids": (4, 5, 6), "logit_bias_values": (14.0, 12.0, 11.0)}
"""A random model repeats itself only when it is made to."""


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 300), k=count)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_checkpoint(tmp_path_factory.mktemp("model"), **MODELS[name]))


@pytest.fixture(scope="module")
def engines_of(folder_of):
    return cache(lambda name: EngineFactory(folder_of(name), max_rewind=DRAFT_LEN))


@pytest.fixture(params=MODELS)
def engines(request, engines_of):
    return engines_of(request.param)


def roomy(engines, **options):
    return engines.new(**{"blocks": 1000} | options)


def alone(engines, *requests, **options):
    """Each request in a new engine that has no room for a snapshot, so that its prompt is one step."""
    outputs = []
    for request in requests:
        engine = roomy(engines, token_budget=512, **options)
        engine.scheduler._snapshots = None
        outputs += run_requests(engine, request)[0]
    return outputs


def run_and_count(engine, *requests):
    """Returns the outputs, the tokens that each admission reused, and the plans."""
    run = DrivenEngine(engine, requests).finish()
    outputs = [[(each.token, each.logprob) for each in output] for output in run.outputs_of(requests)]
    return outputs, [each.cached_tokens for plan in run.plans for each in plan.admissions], run.plans


def next_turn(request, output, **sampling):
    return make_request([*request.prompt_ids, *(token for token, _ in output), *tokens(5)], **sampling)


def test_a_model_without_attention_equals_transformers(folder_of, engines_of):
    prompt = tokens(75)
    output, logits = run_with_logits(roomy(engines_of("no attention"), token_budget=32), make_request(prompt))
    theirs = AutoModelForCausalLM.from_pretrained(
        folder_of("no attention"), dtype=torch.float32, experts_implementation="eager"
    )
    expected = theirs(torch.tensor([prompt + output]), use_cache=False).logits[0, len(prompt) - 1 : -1].detach()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("overlap", [False, True])
def test_later_turns_start_from_the_last_answer_or_the_last_prompt(engines, overlap):
    engine, first = roomy(engines, overlap=overlap, token_budget=24), make_request(tokens(75), max_tokens=60)
    (output,), _, _ = run_and_count(engine, first)
    turns = [next_turn(first, output), make_request([*first.prompt_ids[:-4], *tokens(9, seed=1)])]
    outputs, reused, _ = run_and_count(engine, *turns)
    assert [output, *outputs] == alone(engines, first, *turns)
    assert reused == [128, 64]


@pytest.mark.parametrize(("precision", "kv_dtype"), [("float32", FP8), ("int8", None)])
def test_a_snapshots_bytes_survive_in_blocks_of_any_format_and_spoil_no_later_keys(folder_of, precision, kv_dtype):
    engines = EngineFactory(folder_of("hybrid"), CpuKernels(2, precision))
    engine, requests = engines.new(blocks=60, kv_dtype=kv_dtype), [make_request(tokens(75, n // 2)) for n in range(12)]
    outputs, reused, _ = zip(*(run_and_count(engine, each) for each in requests), strict=True)
    assert [each[0] for each in outputs] == alone(engines, *requests, kv_dtype=kv_dtype)
    assert [each[0] for each in reused] == [0, 64] * 6
    assert engine.scheduler.block_pool.num_touched == 60


def test_a_snapshot_comes_back_from_the_host_cache(engines):
    size = roomy(engines).scheduler.capacity.snapshot_blocks
    engine, requests = (
        engines.new(blocks=size + 8, cpu_blocks=1000),
        [make_request(tokens(75, n)) for n in (0, 1, 2, 0)],
    )
    runs = [run_and_count(engine, each) for each in requests]
    outputs, reused, plans = runs[-1]
    assert (outputs, reused) == (alone(engines, requests[0]), [64])
    assert sum(len(copy.blocks) for plan in plans for copy in plan.copies if not copy.to_cpu) >= size


def test_a_preempted_sequence_resumes_from_its_latest_snapshot(engines):
    engine, request = roomy(engines, batch_slots=1), make_request(tokens(40), max_tokens=50, temperature=1)
    run, urgent = DrivenEngine(engine, [request]), dataclasses.replace(make_request(tokens(9, seed=1)), priority=1)
    while len(run.outputs[request.id]) < 27:
        run.step()
    run.driver.add(urgent)
    outputs = [[(each.token, each.logprob) for each in output] for output in run.finish().outputs_of([request, urgent])]
    assert outputs == alone(engines, request, urgent)
    assert [each.cached_tokens for plan in run.plans for each in plan.admissions] == [0, 0, 64]


def test_a_request_goes_on_in_a_new_engine_whose_rows_a_warm_up_has_used(engines):
    request, engine = make_request(tokens(40), max_tokens=30, temperature=1), roomy(engines, token_budget=16)
    (expected,) = alone(engines, request)
    warm_up(engine, engines.model.vocab_size)
    resumed = dataclasses.replace(request, output_ids=tuple(token for token, _ in expected[:13]))
    assert run_requests(engine, resumed)[0] == [expected[13:]]


@pytest.fixture(scope="module")
def near_copy(folder_of, engines_of, tmp_path_factory):
    """A recurrent draft model that is often right and often wrong."""
    folder = shutil.copytree(folder_of("hybrid"), tmp_path_factory.mktemp("draft") / "model")
    generator, tensors = torch.Generator().manual_seed(0), load_file(folder / "model.safetensors")
    noisy = {name: each + 0.005 * torch.randn(each.shape, generator=generator) for name, each in tensors.items()}
    save_file({name: each.bfloat16() for name, each in noisy.items()}, folder / "model.safetensors")
    return load_model(Checkpoint.open(folder), engines_of("hybrid").kernels, max_rewind=DRAFT_LEN)


def drafting(draft_model, **options):
    planner = DraftModelPlanner(512, is_recurrent=True) if draft_model else NGramPlanner(2, True)
    return {"speculation": SpecDecodeConfig(planner, DRAFT_LEN, 8, 0.01, **options), "draft_model": draft_model}


@pytest.mark.parametrize("graphs", [(), (1, 4)], ids=["eager", "graphs"])
@pytest.mark.parametrize("uses_model", [False, True], ids=["NGram", "DraftTarget"])
def test_rejected_drafts_leave_no_trace_in_a_state_or_in_its_snapshots(engines_of, near_copy, uses_model, graphs):
    engines, options = engines_of("hybrid"), drafting(uses_model and near_copy, parallel_verification=bool(graphs))
    engine = roomy(engines, token_budget=24, overlap=bool(graphs), graphs=graphs, **options)
    sampling = {} if uses_model else FEW | {"temperature": 1}
    requests = [make_request(tokens(20 + n, n), max_tokens=30, seed=n, **sampling) for n in range(3)]
    outputs, stats = run_requests(engine, *requests)
    assert 0 < stats.total_accepted_tokens < stats.total_draft_tokens
    turns = list(map(next_turn, requests, outputs))
    later, reused, _ = run_and_count(engine, *turns)
    assert outputs + later == alone(engines, *requests, *turns)
    assert reused == [48] * 3


def test_a_model_that_drafts_for_itself_is_always_right_also_after_a_prefix_hit(engines):
    """No answer would show that a draft model's state was wrong."""
    engine = roomy(engines, token_budget=24, **drafting(engines.model))
    for _ in range(2):
        _, stats = run_requests(engine, make_request(tokens(75), max_tokens=30))
    assert stats.total_reused_blocks
    assert stats.total_accepted_tokens == stats.total_draft_tokens > 30


def test_drafts_that_the_state_could_not_undo_are_refused(engines):
    settings = Settings(speculative_decoding_type="NGram", speculative_max_draft_len=DRAFT_LEN + 1)
    with pytest.raises(ValueError, match="loaded with max_rewind=4"):
        create_proposer(settings, engines.model, None)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_beam_computes_one_token_a_step(engines, overlap):
    requests = make_beams(tokens(37), 3, max_tokens=20)
    recomputing = roomy(engines)
    recomputing.scheduler._snapshots = None
    expected, _, _ = run_and_count(recomputing, *requests)
    outputs, _, plans = run_and_count(roomy(engines, overlap=overlap), *requests)
    assert outputs == expected
    assert sum(int(plan.counts.sum()) for plan in plans) == 37 + 3 * 19


def test_embeddings_share_an_instruction_and_keep_their_bits(folder_of):
    loaded = load_builder(folder_of("hybrid"), task="embed")
    inputs = [tokens(60) + tokens(9, seed) for seed in (1, 2, 3)]
    expected = [run_pooling(new_engine(loaded), [pooling_request(each)])[0][0] for each in inputs]
    results, stats = run_pooling(new_engine(loaded, token_budget=17), list(map(pooling_request, inputs)))
    np.testing.assert_array_equal(results, expected)
    assert stats.total_reused_blocks == 60 // 4


@pytest.mark.long
@pytest.mark.parametrize("layout", [{"tp_size": 3}, {"tp_size": 2, "enable_attention_dp": True}], ids=["TP", "DP"])
def test_each_rank_saves_restores_and_rewinds_its_own_state(folder_of, layout):
    folder, layout = folder_of("hybrid"), layout | {"kv_cache_tokens_per_block": 16}
    requests = [make_request(tokens(75, n), max_tokens=8, temperature=n % 2, seed=n) for n in range(8)]
    without_reuse = {"kv_cache_enable_block_reuse": False}
    expected, _ = run_in_tp_group(folder, run_rounds, None, *([each] for each in requests), **without_reuse)

    crowded = {"max_batch_size": 2, "max_num_tokens": 40, "disable_overlap_scheduler": False}
    crowded |= {"kv_cache_max_tokens": 512, "kv_cache_host_cache_size": 10**8}
    crowded |= {"speculative_decoding_type": "DraftTarget", "speculative_model": str(folder)}
    again = [dataclasses.replace(each, id=each.id + 10**6) for each in requests]
    reported, counts = run_in_tp_group(
        folder, run_rounds, None, requests, again, **layout, **crowded, speculative_max_draft_len=2
    )
    assert reported == expected + expected
    assert all(counts.values()), counts


def test_memory_at_ten_times_the_context_grows_only_with_the_attention_layers(engines):
    """Only the longer sequence's further keys and values take more room. The state is the same tensor throughout."""
    engine, specs, held = roomy(engines, batch_slots=1, token_budget=16), engines.model.kv_cache_specs, {}
    for length in (48, 480):
        run = DrivenEngine(engine, [request := make_request(tokens(length - 1, length), max_tokens=2)])
        while not run.outputs[request.id]:
            run.step()
        held[length] = run.stats.used_blocks * engine.runner.kv_cache.block_bytes
        run.finish()
    attention = [spec for spec in specs if isinstance(spec, FullAttentionSpec)]
    token_bytes = sum(2 * spec.num_kv_heads * spec.head_size * 4 for spec in attention)
    assert held[480] - held[48] == (480 - 48) * token_bytes
    assert sum(layer[0].nbytes for layer in engine.runner.kv_cache.recurrent_state.layers) <= state_bytes(specs)


@pytest.mark.parametrize("profiles_memory", [False, True], ids=["CPU", "GPU"])
def test_state_and_blocks_share_one_budget(folder_of, monkeypatch, profiles_memory):
    settings = Settings(device="cpu", max_batch_size=1000, max_num_tokens=8, kv_cache_free_gpu_memory_fraction=0.25)
    loaded, notices = builder.EngineBuilder.load(Checkpoint.open(folder_of("hybrid")), settings), []
    platform, each = (
        dataclasses.replace(loaded.kernels.platform, profiles_memory=profiles_memory),
        loaded.state_size.live_bytes,
    )
    monkeypatch.setattr(loaded.kernels, "platform", platform)
    assert each == loaded.state_size.snapshot_blocks * loaded.block_bytes > state_bytes(loaded.model.kv_cache_specs)
    budget = 100 * each
    # As on a GPU, the first reading is before the profiling engine takes its state, and the second is after that.
    readings = iter([0, 50 * each] if profiles_memory else [0])
    monkeypatch.setattr(type(platform), "free_memory", lambda _: 256 * 2**20 + 4 * budget - next(readings, 0))
    capacity = loaded.start(notify=notices.append).scheduler.capacity
    assert (capacity.max_batch_size, capacity.num_blocks) == (49, budget // 2 // loaded.block_bytes)
    assert notices[0].startswith("max_batch_size is lowered from 1,000 to 49, so that the recurrent state")
    assert loaded.start(capacity).scheduler.capacity == capacity  # a restart

    budget = each
    with pytest.raises(SetupError, match=r"left for the KV cache beside \d+ MB of recurrent state"):
        loaded.start()


def test_the_start_says_when_no_snapshot_fits_and_check_gives_the_states_size(folder_of):
    folder, notices = folder_of("hybrid"), []
    settings = Settings(model=str(folder), device="cpu", kv_cache_max_tokens=64)
    _, engine = builder.load_engine(Checkpoint.open(folder), settings, notices.append)
    assert any(notice.startswith("No prefix can be reused: a snapshot") for notice in notices)
    assert len(run_requests(engine, make_request(tokens(50)))[0][0]) == 12
    assert "MB of recurrent state for each batch slot" in dict(dry_run.check_checkpoint(settings))["State"]
