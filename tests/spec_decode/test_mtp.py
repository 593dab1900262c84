"""Drafts from DeepSeek's multi-token prediction layer."""

import dataclasses
import random
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder, load_engine
from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.interface import FP8
from steadylm.kernels.platform import KernelOptions
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.speculation import MTPPlanner, SpecDecodeConfig
from steadylm.system.errors import SetupError
from tests.kernels.cuda.cases import DEVICE
from tests.runner.test_cuda_runner import Blind, NoStrayCopies, ShapesOnly
from tests.support.beams import make_beams, run_beams
from tests.support.deepseek import MTP_LAYER, write_deepseek
from tests.support.engines import EngineFactory, make_request, run_requests
from tests.support.lora import load_with_lora, make_lora_request, write_lora_adapter

MTP = Settings(speculative_decoding_type="MTP", max_batch_size=2, max_seq_len=64)
SIZES = {"heads": 3, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}


def drafting(max_concurrency=16, parallel=False):
    """Returns a speculation config whose drafts cost so little that the scheduler never backs off."""
    return SpecDecodeConfig(MTPPlanner(), 3, max_concurrency, 1e-9, parallel)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("random"), **SIZES)


@pytest.fixture(scope="module")
def engines(folder):
    return EngineFactory(folder, load_mtp=True)


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("predictable"), predictable=True, **SIZES)


@pytest.fixture(scope="module")
def expected_logits(folder):
    """A function that gives the MTP logits after a sequence's tokens and its draft so far.

    It uses transformers' decoder layer and none of steadylm's code.
    """
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    layer = AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=3, **options).model
    own = {name.removeprefix(MTP_LAYER): each.float() for name, each in load_file(folder / "model.safetensors").items()}
    layer.layers, layer.norm.weight.data = layer.layers[2:], own[".shared_head.norm.weight"]

    def normalised(x, name):
        return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * own[f".{name}.weight"]

    @cache
    @torch.no_grad()
    def states(tokens, drafted):
        """Returns hidden states: the model's for all accepted tokens but the last, and then the MTP layer's."""
        if drafted < 0:
            return model.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
        earlier = states(tokens[:-1], drafted - 1)
        embedded = own[".embed_tokens.weight"][list(tokens[1:])]
        pairs = torch.cat([normalised(embedded, "enorm"), normalised(earlier, "hnorm")], dim=1)
        out = layer(inputs_embeds=functional.linear(pairs, own[".eh_proj.weight"])[None], use_cache=False)
        return torch.cat([earlier, out.last_hidden_state[0, -1:]])

    return lambda tokens, drafted: own[".shared_head.head.weight"] @ states(tokens, drafted)[-1]


def watch_drafts(engine):
    """Returns a list that records each proposal: the tokens before it, how many of those are drafts, and its logits."""
    runner, proposals, passes = engine.runner, [], []
    forward, sample_drafts = runner.forward, runner._sampler.sample_drafts

    def record_drafts(logits, batch_slots, positions):
        for each, batch_slot, position in zip(logits.cpu(), batch_slots, positions, strict=True):
            proposals.append(
                (tuple(runner.input_batch.tokens[batch_slot, :position].tolist()), len(passes), each.clone())
            )
        passes.append(batch_slots)
        sample_drafts(logits, batch_slots, positions)

    runner.forward, runner._sampler.sample_drafts = lambda plan: passes.clear() or forward(plan), record_drafts
    return proposals


def assert_proposals_match_reference(proposals, expected_logits):
    assert {drafted for _, drafted, _ in proposals} >= {0, 1}
    for tokens, drafted, logits in proposals:
        torch.testing.assert_close(logits, expected_logits(tokens, drafted), atol=3e-4, rtol=0)


@pytest.mark.parametrize("parallel", [False, True], ids=["in turn", "in parallel"])
def test_draft_logits_equal_a_plain_layers_after_accepted_and_rejected_tokens(engines, expected_logits, parallel):
    """At this temperature a draw is mostly decided by its random number, which the draft shares."""
    engine = engines.new(
        token_budget=9, block_size=4, overlap=True, graphs=(2,), speculation=drafting(parallel=parallel)
    )
    proposals = watch_drafts(engine)
    _, stats = run_requests(engine, *(make_request(range(5, end), max_tokens=12, temperature=200.0) for end in (6, 25)))
    assert 0 < stats.total_accepted_tokens < stats.total_draft_tokens
    assert_proposals_match_reference(proposals, expected_logits)


@pytest.mark.parametrize("evicted", [False, True], ids=["from the pool", "from the host"])
def test_draft_logits_stay_exact_after_a_prefix_hit(engines, expected_logits, evicted):
    """The prompts part within a block, between two, and just before their last token."""
    engine = engines.new(blocks=8, block_size=4, cpu_blocks=40, speculation=drafting())
    proposals = watch_drafts(engine)
    for prompt in ([*range(5, 20)], [*range(5, 19), 50, 51], [*range(5, 17), 60, 61], [*range(5, 18)]):
        if evicted:
            run_requests(engine, make_request(range(100 + len(prompt), 128 + len(prompt)), max_tokens=1))
        _, stats = run_requests(engine, make_request(prompt, max_tokens=4))
    assert stats.total_reused_blocks == 3 + 2 + 3
    assert_proposals_match_reference(proposals, expected_logits)


def test_draft_logits_stay_exact_after_a_preemption_and_a_time_without_drafts(engines, expected_logits):
    engine = engines.new(blocks=34, block_size=4, overlap=True, graphs=(2,), speculation=drafting(max_concurrency=1))
    proposals = watch_drafts(engine)
    _, stats = run_requests(engine, make_request([5], max_tokens=73), make_request([6], max_tokens=73))
    assert stats.total_preemptions
    assert {tokens[0] for tokens, _, _ in proposals} == {5, 6}
    assert_proposals_match_reference(proposals, expected_logits)


@pytest.mark.long
def test_the_gpu_kernels_draft_alike(folder, expected_logits):
    engines = EngineFactory(
        folder, CudaKernels(DEVICE, torch.float32, KernelOptions(deterministic=True)), load_mtp=True
    )
    proposals = watch_drafts(engine := engines.new(overlap=True, speculation=drafting()))
    engine.scheduler.add(make_request([5, 6, 7], max_tokens=4))
    while not proposals:
        engine.step()
    assert_proposals_match_reference(proposals, expected_logits)


@pytest.mark.parametrize("kv_dtype", [torch.float32, FP8], ids=["float32", "fp8"])
def test_a_predictable_model_accepts_most_drafts_under_any_load_and_answers_alike(predictable, kv_dtype):
    rng = random.Random(0)
    shared = rng.choices(range(3, 300), k=60)
    prompts = [shared[:length] + rng.choices(range(3, 300), k=own) for length in (48, 60) for own in (1, 9)]
    requests = [make_request(each, max_tokens=140, seed=n, temperature=n % 2 / 4) for n, each in enumerate(prompts)]
    plain, _ = run_requests(EngineFactory(predictable).new(kv_dtype=kv_dtype), *requests)

    room = {"token_budget": 24, "blocks": 100, "block_size": 4, "cpu_blocks": 200, "overlap": True, "graphs": (4,)}
    engine = EngineFactory(predictable, load_mtp=True).new(**room, kv_dtype=kv_dtype, speculation=drafting())
    outputs, stats = run_requests(engine, *requests)
    assert outputs == plain
    assert min(stats.total_preemptions, stats.total_reused_blocks) > 0
    assert stats.total_accepted_tokens > 0.8 * stats.total_draft_tokens > 300


def test_requests_with_and_without_an_adapter_answer_alike(predictable, tmp_path):
    adapters = {
        "tuned": write_lora_adapter(tmp_path, predictable, target_modules=["q_b_proj", "kv_a_proj_with_mqa", "o_proj"])
    }
    requests = [make_lora_request("tuned", range(5, 40)), make_request(range(5, 40))]
    (plain, _), (outputs, stats) = (
        run_requests(
            load_with_lora(predictable, adapters, speculative_decoding_type=kind).build(Capacity(2, 32, 64, 32, 4)),
            *requests,
        )
        for kind in (None, "MTP")
    )
    assert outputs == plain
    assert outputs[0] != outputs[1]
    assert stats.total_accepted_tokens > 0


def test_predictions_reach_the_host_only_by_downloads(folder):
    class LatentShapesOnly(ShapesOnly):
        def attend_mla(self, queries, batch, cache, scale):
            return queries.nope

        def grouped_linear(self, x, group, grouping):
            return x.new_empty(grouping.choices.numel(), group.out_features)

    engines = EngineFactory(folder, LatentShapesOnly(torch.device("meta")), load_mtp=True)
    with NoStrayCopies():
        engine = engines.new(overlap=True, graphs=(1,), device=Blind(), speculation=drafting())
        _, stats = run_requests(engine, make_request([5, 6], max_tokens=3))
    assert stats.total_accepted_tokens > 0


def test_the_layer_is_read_only_for_mtp_and_its_absence_is_refused_by_name(folder, tmp_path):
    spoilt = shutil.copytree(folder, tmp_path / "model")
    tensors = load_file(spoilt / "model.safetensors")
    save_file(tensors | {f"{MTP_LAYER}.mlp.gate.weight": torch.zeros(1)}, spoilt / "model.safetensors")
    plain = dataclasses.replace(MTP, speculative_decoding_type=None)
    assert len(EngineBuilder.load(Checkpoint.open(spoilt), plain).model.kv_cache_specs) == 2
    with pytest.raises(SetupError, match=f"{MTP_LAYER}.mlp.gate.weight is"):
        EngineBuilder.load(Checkpoint.open(spoilt), MTP)

    save_file({name: each for name, each in tensors.items() if MTP_LAYER not in name}, spoilt / "model.safetensors")
    with pytest.raises(SetupError, match=f"^speculative_config.decoding_type MTP .* {MTP_LAYER}.eh_proj.weight"):
        EngineBuilder.load(Checkpoint.open(spoilt), MTP)


def test_a_family_without_such_a_layer_drafts_from_n_grams_and_says_so(tiny_model):
    notices = []
    _, engine = load_engine(Checkpoint.open(tiny_model), MTP, notices.append)
    _, stats = run_requests(engine, make_request([4, 4], logit_bias_ids=(4,), logit_bias_values=(30.0,)))
    assert stats.total_accepted_tokens > 0
    assert sum("MTP" in each and "NGram" in each for each in notices) == 1


def test_beams_are_the_same_with_mtp(folder, engines):
    requests = make_beams(range(5, 30), max_tokens=20)
    drafted = run_beams(engines.new(block_size=4, speculation=drafting()), requests)
    assert drafted == run_beams(EngineFactory(folder).new(block_size=4), requests)
