"""A replay reports what generation reports, to the bit, and ends at the first token that differs from its claim."""

import itertools
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from steadylm.protocol.outputs import NO_TOKEN, FinishReason
from steadylm.runner.sampler import LOGPROBS_CHUNK_SIZE
from steadylm.scheduler import sequence
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.speculation import DraftModelPlanner, MTPPlanner, NGramPlanner, SpecDecodeConfig
from steadylm.text.structured_output.grammar import build_grammar
from tests.runner.test_cuda_runner import Blind, NoStrayCopies, ShapesOnly
from tests.support.architectures import write_checkpoint
from tests.support.deepseek import write_deepseek
from tests.support.engines import EngineFactory, make_request, run_to_end
from tests.support.hybrids import QWEN3_5
from tests.support.image_files import png
from tests.support.lora import load_with_lora, write_lora_adapter
from tests.support.tensor_parallel import run_in_tp_group
from tests.support.vision import VISION_MODELS, VisionEngineFactory, write_vision_checkpoint

FEW = {"logit_bias_ids": (4, 5, 6), "logit_bias_values": (14.0, 12.0, 11.0)}
"""A random model repeats itself only when it is made to."""
SAMPLED = {"temperature": 0.9, "seed": 7, "repetition_penalty": 1.2}
_ids = itertools.count(10**6)


def claim_of(outputs):
    return tuple(each.end_token if each.token == NO_TOKEN else each.token for each in outputs)


def replay_of(request, outputs, changed_at=None, changed_to=None):
    claim = list(claim_of(outputs))
    if changed_at is not None:
        claim[changed_at] = claim[changed_at] ^ 1 if changed_to is None else changed_to
    return replace(request, id=next(_ids), replay_ids=tuple(claim))


def ending_at(outputs, index):
    last = outputs[index]
    return [*outputs[:index], last._replace(finish_reason=last.finish_reason or FinishReason.LENGTH)]


def check_replays(engine, requests, compiler=None):
    """True and false claims run beside ordinary traffic, and after it. The false ones go first, to poison the cache."""
    expected, _ = run_to_end(engine, requests, compiler)
    pairs = list(zip(requests, expected, strict=True))
    false = [replay_of(each, outputs, len(outputs) // 2) for each, outputs in pairs]
    again = [replace(each, id=next(_ids)) for each in requests]
    reported, stats = run_to_end(engine, [*false, *itertools.starmap(replay_of, pairs), *again], compiler)
    assert reported == [*(ending_at(outputs, len(outputs) // 2) for outputs in expected), *expected, *expected]
    return stats


@pytest.fixture(scope="module")
def requests(compiler):
    kinds = {
        "greedy": {"num_top_tokens": 2},
        "no logprobs": {"return_log_probs": False, "temperature": 1.0, "sample": 5},
        "sampled": {"temperature": 1.2, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 2**64 - 1, "sample": 1},
        "penalized": FEW | {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3},
        "bad words": FEW | {"bad_words": ((4, 4, 4), (5, 5), (6,))},
        "min_tokens": FEW | {"min_tokens": 31, "stop_token_ids": (4,), "num_top_tokens": 3},
        "stop words": FEW | {"temperature": 2.0, "min_tokens": 40, "stop_words_list": ((4, 4),)},
        "grammar": {"grammar": build_grammar(compiler, "regex", "(7 (8|9) ){16}[a-z]{20}"), "stop_token_ids": (2,)},
        "allowed": {"allowed_token_ids": (2, 7, 8, 9), "temperature": 2.0, "min_tokens": 60, "stop_token_ids": (2,)},
    }
    rng = random.Random(0)
    return {
        kind: make_request(rng.choices(range(3, 400), k=rng.choice([1, 9, 36])), max_tokens=90, **fields)
        for kind, fields in kinds.items()
    }


@pytest.fixture(scope="module")
def generated(engines, requests, compiler):
    return dict(zip(requests, run_to_end(engines.new(), requests.values(), compiler)[0], strict=True))


def test_the_requests_end_in_every_way(generated):
    endings = {(outputs[-1].finish_reason, outputs[-1].token == NO_TOKEN) for outputs in generated.values()}
    assert endings == {("length", False), ("stop", False), ("stop", True)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"token_budget": 7, "block_size": 5, "blocks": 200},
        {"token_budget": 40, "overlap": True, "graphs": (2, 8)},
        {"speculation": SpecDecodeConfig(NGramPlanner(3, True), 4, 16, 0.01), "overlap": True},
    ],
    ids=["roomy", "small steps", "overlap and graphs", "speculation"],
)
def test_every_sampling_parameter_replays_beside_ordinary_traffic(engines, requests, compiler, options):
    check_replays(engines.new(**options), list(requests.values()), compiler)


def test_a_claim_takes_one_step_and_few_rows_of_logits_at_a_time(engines, requests, generated):
    with mock.patch.object(engines.model, "compute_logits", wraps=engines.model.compute_logits) as compute_logits:
        _, stats = run_to_end(engines.new(), [replay_of(requests["greedy"], generated["greedy"])])
    assert stats.iteration == 1
    assert [len(call.args[0]) for call in compute_logits.call_args_list] == [LOGPROBS_CHUNK_SIZE, 25, 1]


@pytest.mark.parametrize("kind", ["sampled", "penalized", "min_tokens", "grammar"])
def test_a_changed_token_ends_the_replay_exactly_there(engines, requests, compiler, generated, kind):
    outputs = generated[kind]
    indices = [index for index in (0, 1, 63, 64) if index < len(outputs)] + [len(outputs) - 2, len(outputs) - 1]
    claims = [replay_of(requests[kind], outputs, index) for index in indices]
    assert run_to_end(engines.new(), claims, compiler)[0] == [ending_at(outputs, index) for index in indices]


def test_a_claim_may_break_its_grammar_with_any_token(engines, requests, compiler, generated):
    request, outputs = requests["grammar"], generated["grammar"]
    claims = [replay_of(request, outputs, 3, token) for token in (0, 1, 2, 200, engines.model.vocab_size - 1)]
    assert run_to_end(engines.new(), claims, compiler)[0] == [ending_at(outputs, 3)] * len(claims)


def test_a_short_claim_is_not_continued_and_a_long_one_ends_where_generation_does(engines, requests, generated):
    for kind in ("greedy", "min_tokens", "stop words"):
        replay, outputs = replay_of(requests[kind], generated[kind]), generated[kind]
        claims = [replay.replay_ids[:1], replay.replay_ids[:20], replay.replay_ids + (9,) * 30]
        reported, _ = run_to_end(engines.new(), [replace(replay, id=next(_ids), replay_ids=each) for each in claims])
        assert reported == [ending_at(outputs, 0), ending_at(outputs, 19), outputs]


def test_a_loop_is_detected_at_the_same_token(engines, monkeypatch):
    monkeypatch.setattr(sequence, "_LOOP_LIMITS", ((40, 8),))
    request = make_request([5], max_tokens=100, logit_bias_ids=(7,), logit_bias_values=(50.0,))
    (outputs,), _ = run_to_end(engines.new(), [request])
    assert outputs[-1].finish_reason == FinishReason.REPETITION
    assert run_to_end(engines.new(), [replace(request, replay_ids=(7,) * 100)])[0] == [outputs]


def test_the_prompt_comes_from_the_prefix_cache_and_the_claim_never_does(engines):
    engine, request = engines.new(), make_request(range(10, 58), max_tokens=70, **SAMPLED)
    expected, _ = run_to_end(engine, [request])
    reported, stats = run_to_end(engine, [replay_of(request, expected[0])])
    assert (reported, stats.total_reused_blocks) == (expected, 2)


def test_the_blocks_of_a_false_claim_serve_only_a_prompt_that_has_its_tokens(engines, requests, generated):
    engine, request = engines.new(), requests["greedy"]
    run_to_end(engine, [false := replay_of(request, generated["greedy"], 0)])
    prompts = [make_request(request.prompt_ids + each) for each in (claim_of(generated["greedy"]), false.replay_ids)]
    reported, stats = run_to_end(engine, prompts)
    assert stats.total_reused_blocks >= 5
    assert reported == run_to_end(engines.new(), prompts)[0]


def test_prompt_logprobs_come_with_a_replay(engines):
    def prompt_logprobs(request):
        engine, found = engines.new(token_budget=16), []
        engine.scheduler.add(request)
        while engine.has_work:
            found += [each for part in engine.step().prompt_logprobs for each in part.logprobs]
        return found

    request = make_request(range(10, 35), return_prompt_scores=True, num_top_tokens=2)
    replay = replay_of(request, (outputs := run_to_end(engines.new(), [request])[0])[0])
    assert prompt_logprobs(replay) == prompt_logprobs(request) != []
    assert run_to_end(engines.new(token_budget=16), [replay])[0] == outputs


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", ["penalized", "bad words", "grammar"])
def test_a_preempted_replay_goes_on_where_it_was(engines, requests, compiler, generated, kind, overlap):
    engine, steps = engines.new(batch_slots=1, token_budget=13, overlap=overlap), itertools.count(1)
    urgent = [replace(make_request([5, 6], max_tokens=1), priority=1) for _ in range(3)]
    replay, outputs = replay_of(requests[kind], generated[kind]), []
    engine.scheduler.add(replay, compiler.create_matcher(replay.grammar) if replay.grammar else None)
    while engine.has_work:
        report = engine.step()
        outputs += [each._replace(sequence_id=0) for each in report.outputs if each.sequence_id == replay.id]
        if urgent and outputs and next(steps) % 3 == 1:
            engine.scheduler.add(urgent.pop())
    assert report.stats.total_preemptions > 0
    assert outputs == generated[kind]


def test_a_replay_resumes_in_another_engine(engines, requests, compiler, generated):
    replays = [replay_of(requests[kind], outputs) for kind, outputs in generated.items()]
    for done in (1, 25, -1):
        resumed = [replace(each, output_ids=each.replay_ids[:done]) for each in replays]
        assert run_to_end(engines.new(), resumed, compiler)[0] == [outputs[done:] for outputs in generated.values()]


def test_a_cancelled_replay_leaves_nothing_to_its_batch_slot(engines, requests, generated):
    engine = engines.new(batch_slots=1, token_budget=50, overlap=True)
    engine.scheduler.add(replay := replay_of(requests["penalized"], generated["penalized"]))
    engine.step()
    engine.scheduler.cancel(replay.id)
    assert run_to_end(engine, [requests["greedy"]])[0] == [generated["greedy"]]


def test_a_replay_never_makes_the_host_wait_for_a_gpu(tiny_model, requests, compiler):
    """This device has no values to wait for, and every download is all sevens."""
    engines = EngineFactory(tiny_model, ShapesOnly(torch.device("meta")))
    replays = [replace(requests[kind], replay_ids=(7,) * 5) for kind in ("greedy", "penalized", "grammar")]
    with NoStrayCopies():
        reported, _ = run_to_end(engines.new(overlap=True, device=Blind()), replays, compiler)
    assert list(map(claim_of, reported)) == [(7,) * 5] * 3


def some_requests():
    greedy = make_request(range(5, 42), max_tokens=70, num_top_tokens=1)
    return [greedy, make_request([7], max_tokens=40, **FEW | SAMPLED)]


def test_with_sliding_windows(tmp_path):
    engines = EngineFactory(write_checkpoint(tmp_path, model_type="mistral", sliding_window=11))
    check_replays(engines.new(token_budget=29, block_size=4, overlap=True), some_requests())


def test_with_recurrent_state(tmp_path):
    engines = EngineFactory(write_checkpoint(tmp_path, **QWEN3_5))
    assert check_replays(engines.new(token_budget=29, blocks=1000), some_requests()).total_reused_blocks


def test_with_a_draft_model(engines):
    speculation = SpecDecodeConfig(DraftModelPlanner(2048), 4, 16, 0.01)
    engine = engines.new(speculation=speculation, draft_model=engines.model)
    assert check_replays(engine, some_requests()).total_accepted_tokens


def test_with_an_mtp_layer(tmp_path):
    engines = EngineFactory(write_deepseek(tmp_path, predictable=True), load_mtp=True)
    engine = engines.new(token_budget=29, block_size=4, speculation=SpecDecodeConfig(MTPPlanner(), 3, 16, 0.01))
    assert check_replays(engine, some_requests()).total_draft_tokens


def test_with_an_adapter(tiny_model, tmp_path):
    builder = load_with_lora(tiny_model, {"a": write_lora_adapter(tmp_path, tiny_model)})
    adapted = [replace(each, lora_name="a") for each in some_requests()]
    check_replays(builder.build(Capacity(8, 100, 128, 64, 16)), [*adapted, *some_requests()])


@pytest.mark.usefixtures("untimed_encoder")
def test_with_images(tmp_path):
    engines = VisionEngineFactory(write_vision_checkpoint(tmp_path, **VISION_MODELS["qwen3-vl"]))
    request = engines.request([5], png(73, 31), range(10, 14), max_tokens=30, **SAMPLED)
    (outputs,), _ = run_to_end(engines.new(), [request])
    placeholder = request.prompt_ids[request.images[0].spans[0].start]
    claims = [replay_of(request, outputs), replay_of(request, outputs, 9, placeholder)]
    assert run_to_end(engines.new(token_budget=23), claims)[0] == [outputs, ending_at(outputs, 9)]


@pytest.mark.parametrize("dp_attention", [False, True], ids=["tensor parallel", "DP attention"])
def test_on_two_ranks(tiny_model, dp_attention):
    settings = {"tp_size": 2, "enable_attention_dp": dp_attention, "max_num_tokens": 80}
    run_in_tp_group(tiny_model, check_replays, some_requests(), **settings)
