"""Beam search in a real engine: transformers' beams, the same bits however it runs, and one token a step for a beam."""

import random
from dataclasses import replace

import pytest

from steadylm.kernels.interface import FP8
from steadylm.protocol.outputs import NO_TOKEN, FinishReason
from steadylm.scheduler.scheduler import Scheduler
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig
from tests.support.beams import DrivenEngine, make_beams, run_beams, transformers_beams
from tests.support.engines import EngineFactory, make_request
from tests.support.lora import load_base_model, write_lora_adapter
from tests.support.models import SIZES, write_tiny_model
from tests.support.tensor_parallel import run_in_tp_group

PROMPT = random.Random(0).choices(range(3, 400), k=37)
END_TOKENS = tuple(range(100, 120))  # so many that beams end at different lengths


@pytest.fixture(scope="module")
def reference(tiny_model):
    return load_base_model(tiny_model)


def sampled_ids(outputs):
    return [[each.end_token if each.token == NO_TOKEN else each.token for each in beam] for beam in outputs]


def long_search(prompt=PROMPT):
    return make_beams(prompt, 4, max_tokens=40, repetition_penalty=1.2, return_token_scores=True, num_top_tokens=2)


@pytest.fixture(scope="module")
def alone(engines):
    return run_beams(engines.new(), long_search())


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("width", [2, 7])
def test_beams_equal_transformers(engines, reference, width, length_penalty, early_stopping):
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    wanted, scores = transformers_beams(reference, PROMPT, width, 24, END_TOKENS, **options)
    requests = make_beams(
        PROMPT, width, length_penalty, str(early_stopping).lower(), max_tokens=24, stop_token_ids=END_TOKENS
    )
    outputs = run_beams(engines.new(), requests)
    assert sampled_ids(outputs) == wanted
    found = [sum(each.logprob for each in beam) / len(beam) ** length_penalty for beam in outputs]
    assert found == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"min_tokens": 9}, {"min_new_tokens": 9}),
        ({"logit_bias_ids": (7,), "logit_bias_values": (4.5,)}, {"sequence_bias": [[[7], 4.5]]}),
        ({"allowed_token_ids": tuple(range(60, 104))}, {"suppress_tokens": [*range(60), *range(104, 1000)]}),
    ],
    ids=["repetition_penalty", "min_tokens", "logit_bias", "allowed_token_ids"],
)
def test_options_act_as_in_transformers(engines, reference, ours, theirs):
    def search(**sampling):
        requests = make_beams(PROMPT * 3, 4, 0.5, max_tokens=16, stop_token_ids=END_TOKENS, **sampling)
        return sampled_ids(run_beams(engines.new(), requests))

    wanted, _ = transformers_beams(reference, PROMPT * 3, 4, 16, END_TOKENS, length_penalty=0.5, **theirs)
    assert search(**ours) == wanted != search()


def test_bad_words_and_stop_sequences(engines, reference):
    plain = sampled_ids(run_beams(engines.new(), make_beams(PROMPT, stop_token_ids=(2,))))
    word = tuple(plain[0][2:4])
    banned = [replace(each, bad_words=(word,)) for each in make_beams(PROMPT, stop_token_ids=(2,))]
    wanted, _ = transformers_beams(reference, PROMPT, 3, 12, [2], bad_words_ids=[list(word)])
    assert sampled_ids(run_beams(engines.new(), banned)) == wanted != plain
    best = run_beams(engines.new(), make_beams(PROMPT, length_penalty=0.0, stop_words_list=(word,)))[0]
    assert (sampled_ids([best]), best[-1].finish_reason) == ([plain[0][:4]], FinishReason.STOP)


@pytest.mark.parametrize("reuse_prefixes", [True, False])
def test_a_beam_computes_one_token_a_step_and_shares_its_prefix(engines, alone, reuse_prefixes):
    engine = engines.new(block_size=8)
    engine.scheduler = Scheduler(engine.scheduler.capacity, reuse_prefixes)
    run = DrivenEngine(engine, requests := long_search()).finish()
    assert run.outputs_of(requests) == alone
    assert [plan.counts.tolist() for plan in run.plans] == [[len(PROMPT)]] + [[1] * 4] * 39
    # Apart, each beam would take ten blocks. Each of the 156 copies would take one too, if it stayed in the cache.
    assert engine.scheduler.block_pool.num_touched < 4 * 10
    assert (run.stats.total_reused_blocks, run.stats.total_recomputed_tokens) == (0, 0)
    (started,) = run.started
    assert [each.sequence_id for each in started.admitted] == [each.id for each in requests]


SETUPS = {
    "one-slot": {"batch_slots": 1},
    "small-steps": {"token_budget": 3, "block_size": 5},
    "room-for-one": {"blocks": 7},
    "host-cache": {"blocks": 16, "block_size": 8, "cpu_blocks": 12},
    "overlap": {"overlap": True, "graphs": (2, 8)},
    "overlap-without-room": {"overlap": True, "blocks": 9},
    "speculation": {"speculation": SpecDecodeConfig(NGramPlanner(2, False), 4, 16, 0.01)},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_the_same_bits_under_load(engines, alone, setup):
    def others():
        plain = [make_request([5, 6, 7, 8] * count, max_tokens=70) for count in (2, 5, 9)]
        return plain + make_beams(PROMPT[:20], 5, max_tokens=30)

    requests, load = long_search(), others()
    run = DrivenEngine(engines.new(**SETUPS[setup]), load + requests).finish()
    assert run.outputs_of(requests) == alone
    assert run.outputs_of(load) == run_beams(engines.new(), others())


def test_statistics_show_the_beams_and_their_blocks(engines):
    run = DrivenEngine(engines.new(), long_search())
    run.step()
    run.step()
    assert (run.stats.running, run.stats.queued, run.stats.used_blocks) == (4, 0, len(PROMPT) // 16 + 4)


def test_the_same_bits_after_preemption(engines):
    def search():
        return make_beams(PROMPT * 3, 4)

    run = DrivenEngine(engines.new(batch_slots=1, token_budget=16), requests := search())
    run.step()
    run.driver.add(replace(make_request(PROMPT[::-1]), priority=1))
    assert run.finish().outputs_of(requests) == run_beams(engines.new(), search())
    assert [each for started in run.started for each in started.preempted] == [requests[0].id]


@pytest.mark.parametrize("kv_dtype", [None, FP8], ids=["float32", "fp8"])
def test_forks_with_sliding_windows(tmp_path, kv_dtype):
    """Blocks of one token are never partial, and so never copied."""
    from transformers import Qwen2Config, Qwen2ForCausalLM

    folder = write_tiny_model(tmp_path)
    layers = {"use_sliding_window": True, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    (folder / "model.safetensors").unlink()
    Qwen2ForCausalLM(Qwen2Config(vocab_size=420, **SIZES, **layers)).save_pretrained(folder)
    engines = EngineFactory(folder)
    run = DrivenEngine(engines.new(block_size=8, kv_dtype=kv_dtype), requests := long_search()).finish()
    assert len(run.engine.scheduler.capacity.groups) == 2
    assert all(plan.counts.max() == 1 for plan in run.plans[1:])
    assert run.outputs_of(requests) == run_beams(engines.new(block_size=1, blocks=512, kv_dtype=kv_dtype), requests)


@pytest.mark.parametrize("attention_dp", [False, True])
def test_under_tensor_parallelism(tiny_model, alone, attention_dp):
    outputs = run_in_tp_group(tiny_model, run_beams, long_search(), tp_size=2, enable_attention_dp=attention_dp)
    assert outputs == alone


def test_with_an_adapter(tiny_model, tmp_path, alone):
    from peft import PeftModel

    adapter = write_lora_adapter(tmp_path, tiny_model)
    requests = [replace(each, lora_name="a") for each in make_beams(PROMPT, stop_token_ids=(2,))]
    outputs = run_in_tp_group(tiny_model, run_beams, requests, lora=f"a={adapter}")
    wanted, _ = transformers_beams(PeftModel.from_pretrained(load_base_model(tiny_model), adapter), PROMPT, 3, 12, [2])
    assert sampled_ids(outputs) == wanted


def test_a_resumed_search_sends_only_what_is_missing(engines, alone):
    sent = [tuple(ids[:count]) for ids, count in zip(sampled_ids(alone), (39, 0, 20, 5), strict=True)]
    requests = [replace(each, output_ids=ids) for each, ids in zip(long_search(), sent, strict=True)]
    assert run_beams(engines.new(), requests[1:]) == [alone[1], alone[2][20:], alone[3][5:]]
    assert run_beams(engines.new(), requests[:1]) == [alone[0][39:]]


def test_a_resumed_search_that_disagrees_fails(engines, alone):
    request = replace(long_search()[0], output_ids=(alone[0][0].token, alone[0][1].token + 1))
    ((output,),) = run_beams(engines.new(), [request])
    assert output.finish_reason is FinishReason.ERROR


def test_a_beam_that_is_submitted_late_catches_up(engines, alone):
    requests = long_search()
    run = DrivenEngine(engines.new(), requests[3:])
    for _ in range(30):
        run.step()
    for request in requests[:3]:
        run.driver.add(request)
    assert run.finish().outputs_of(requests) == alone
    assert len(run.plans) == 40


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("steps", range(5))
def test_a_cancel_releases_everything_and_the_search_can_begin_again(engines, alone, overlap, steps):
    run = DrivenEngine(engines.new(batch_slots=3, overlap=overlap), requests := long_search())
    for _ in range(steps):
        run.step()
    for request in requests:
        run.driver.cancel(request.id)
    assert not run.driver
    run.outputs.clear()
    run.driver.add(requests[1])
    assert run.finish().outputs_of(requests) == [[], alone[1], [], []]


def test_fewer_outputs_than_beams_repeat_the_last_and_none_is_an_error(engines):
    outputs = run_beams(engines.new(), make_beams(PROMPT, 3, max_tokens=1, allowed_token_ids=(8, 9)))
    assert sampled_ids(outputs) in ([[8], [9], [9]], [[9], [8], [8]])
    banned = [replace(each, bad_words=((8,),)) for each in make_beams(PROMPT, 2, allowed_token_ids=(8,))]
    assert [beam[-1].finish_reason for beam in run_beams(engines.new(), banned)] == [FinishReason.ERROR] * 2


def test_a_loop_ends_a_beam(tiny_model):
    requests = make_beams([5], 2, max_tokens=1500, allowed_token_ids=(8,))
    best, _ = run_in_tp_group(tiny_model, run_beams, requests, max_seq_len=2048, kv_cache_tokens_per_block=32)
    assert (len(best), best[-1].finish_reason) == (1040, FinishReason.REPETITION)
