"""Images in a real engine: the caches, the budget, failures, and a start without the tower."""

import dataclasses
import json
import shutil
import threading

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings, format_lora_setting
from steadylm.engine import vision
from steadylm.engine.builder import load_engine
from steadylm.engine.dry_run import check_checkpoint
from steadylm.engine.grammar_queue import GrammarQueue
from steadylm.engine.messages import CheckUpdate
from steadylm.engine.sibling_queue import SiblingQueue
from steadylm.engine.update_checker import UpdateChecker
from steadylm.protocol.outputs import FinishReason
from steadylm.scheduler.speculation import DraftModelPlanner, SpecDecodeConfig
from steadylm.system.errors import SetupError
from tests.support.beams import DrivenEngine, make_beams, run_beams
from tests.support.engines import make_request, run_requests, run_with_logits
from tests.support.image_files import png
from tests.support.lora import write_lora_adapter
from tests.support.tensor_parallel import run_in_tp_group, run_rounds
from tests.support.vision import (
    VISION_MODELS,
    VisionEngineFactory,
    transformers_logits,
    write_vision_checkpoint,
)

IMAGE, TWIN = png(73, 31), png(73, 31, seed=1)
TEXT = range(10, 40)
TOWER_TENSOR = "model.visual.merger.norm.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("vision"), **VISION_MODELS["qwen3-vl"])


@pytest.fixture(scope="module")
def engines(folder):
    return VisionEngineFactory(folder)


def damaged(request):
    """The frontend would have refused this file."""
    *others, last = request.images
    return dataclasses.replace(request, images=(*others, dataclasses.replace(last, data=last.data[:90], digest=b"cut")))


def beams_for(request):
    beams = make_beams(request.prompt_ids, max_tokens=6)
    return [dataclasses.replace(beam, images=request.images) for beam in beams]


def start(folder, **settings):
    notices, usual = [], {"device": "cpu", "threads": 2, "max_seq_len": 256, "max_batch_size": 4}
    builder, engine = load_engine(
        Checkpoint.open(folder), Settings(model=str(folder), **usual | settings), notices.append
    )
    return builder, engine, "\n".join(notices)


def copy_without(folder, target, name):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    del tensors[name]
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.usefixtures("untimed_encoder")
def test_an_image_is_encoded_once_whatever_text_is_around_it(engines):
    engine = engines.new()
    run_requests(engine, engines.request([5], IMAGE, TEXT))
    _, stats = run_requests(engine, engines.request([6], IMAGE, TEXT, IMAGE))
    assert (stats.total_images, stats.total_encoder_cache_hits, stats.total_images_encoded) == (3, 2, 1)


@pytest.mark.usefixtures("untimed_encoder")
def test_neither_cache_confuses_two_images_or_two_salts(engines):
    engine = engines.new(block_size=4)
    (first,), _ = run_requests(engine, engines.request([5], IMAGE, TEXT))
    salted = dataclasses.replace(engines.request([5], IMAGE, TEXT), cache_salt="other")
    (twin, again), stats = run_requests(engine, engines.request([5], TWIN, TEXT), salted)
    assert first == again != twin
    assert (stats.total_reused_blocks, stats.total_encoder_cache_hits, stats.total_images_encoded) == (0, 0, 3)


@pytest.mark.usefixtures("untimed_encoder")
def test_an_image_inside_a_prefix_hit_is_not_encoded(engines):
    engine = engines.new(encoder_cache_bytes=0)
    cold, stats = run_requests(engine, engines.request([5], IMAGE, TEXT))
    assert stats.encoder_cache_bytes == 0
    warm, stats = run_requests(engine, engines.request([5], IMAGE, TEXT))
    assert warm == cold
    assert (stats.total_images_in_prefix, stats.total_images_encoded) == (1, 1)


def test_a_stream_gets_a_token_in_every_step_while_an_image_is_decoded_and_encoded(engines, monkeypatch):
    may_decode, preprocess = threading.Event(), engines.vision.processor.preprocess
    monkeypatch.setattr(engines.vision.processor, "preprocess", lambda data: may_decode.wait(60) and preprocess(data))
    stream, looker = make_request([5, 6], max_tokens=500), engines.request([7], png(140, 140), max_tokens=1)
    driven = DrivenEngine(engines.new(token_budget=8), [stream, looker])
    for _ in range(20):
        driven.step()
    may_decode.set()
    driven.engine.runner._encoder._thread.submit(int).result()
    while not driven.stats.total_images_encoded:
        driven.step()
    assert len(driven.outputs[stream.id]) == len(driven.plans) > 30


@pytest.mark.usefixtures("untimed_encoder")
def test_a_damaged_image_ends_only_the_requests_that_need_it(engines):
    (expected,), _ = run_requests(engines.new(), engines.request([5], IMAGE, TEXT))
    good, bad = engines.request([5], IMAGE, TEXT), damaged(engines.request([5], IMAGE, [6], TWIN))
    failing = [bad, *beams_for(bad)]
    driven = DrivenEngine(engines.new(overlap=True), [*failing, good]).finish()
    assert [(output.token, output.logprob) for output in driven.outputs[good.id]] == expected
    for (output,) in driven.outputs_of(failing):
        assert output.finish_reason is FinishReason.ERROR
        assert output.error.startswith("Image 2 could not be encoded: ")
    assert driven.stats.total_encoder_failures == 1


@pytest.mark.usefixtures("untimed_encoder")
def test_a_cancel_drops_a_half_encoded_image(engines):
    request = engines.request([7], png(140, 140))
    driven = DrivenEngine(engines.new(token_budget=8), [request])
    driven.step()
    assert driven.stats.encoding == 1
    driven.driver.cancel(request.id)
    driven.step()
    encoder = driven.engine.runner._encoder
    assert not driven.engine.has_work
    assert (driven.stats.encoder_cache_bytes, encoder._jobs, encoder.outputs) == (0, {}, {})


@pytest.mark.usefixtures("untimed_encoder")
def test_a_beam_search_is_the_same_when_its_image_must_be_encoded_again(engines):
    request = engines.request([5], IMAGE)
    expected = run_beams(engines.new(block_size=4), beams_for(request))
    assert (
        run_beams(engines.new(batch_slots=2, blocks=2, block_size=32, encoder_cache_bytes=0), beams_for(request))
        == expected
    )


@pytest.mark.usefixtures("untimed_encoder")
def test_a_draft_model_that_sees_no_image_changes_no_answer(engines):
    expected, _ = run_requests(engines.new(), engines.request([5], IMAGE, TEXT))
    speculation = SpecDecodeConfig(DraftModelPlanner(512), 3, 16, 0.01)
    outputs, stats = run_requests(
        engines.new(speculation=speculation, draft_model=engines.model), engines.request([5], IMAGE, TEXT)
    )
    assert outputs == expected
    assert stats.total_draft_tokens


@pytest.mark.usefixtures("untimed_encoder")
def test_a_lora_adapter_of_the_language_model_applies_to_image_tokens(engines, folder, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    adapter = write_lora_adapter(tmp_path / "adapter", model)
    merged = shutil.copytree(folder, tmp_path / "merged")
    base = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(merged)

    request = dataclasses.replace(engines.request([5], IMAGE, TEXT, max_tokens=3), lora_name="tuned")
    tokens, logits = run_with_logits(start(folder, lora=format_lora_setting({"tuned": str(adapter)}))[1], request)
    expected = transformers_logits(merged, VISION_MODELS["qwen3-vl"]["processor"], request, tokens)
    torch.testing.assert_close(logits, expected, atol=5e-4, rtol=0)


@pytest.mark.usefixtures("untimed_encoder")
def test_the_samples_of_a_prompt_compute_its_image_tokens_once(engines):
    engine, first = engines.new(block_size=4), engines.request([5], IMAGE, TEXT, max_tokens=2)
    queue, prefill_tokens, ended = SiblingQueue(engine.scheduler, GrammarQueue(engine.scheduler, None)), 0, []
    samples = [dataclasses.replace(first, id=10**7 + index, sample_index=index) for index in range(4)]
    for sample in samples:
        queue.add(sample)
    queue.cancel(samples[2].id)
    while engine.has_work or queue:
        queue.promote_ready()
        report = engine.step()
        prefill_tokens += report.stats.prefill_tokens
        ended += [output.sequence_id for output in report.outputs if output.finish_reason]
    assert ended == [samples[index].id for index in (0, 1, 3)]
    assert prefill_tokens <= len(first.prompt_ids) + 2 * 4


@pytest.mark.long
@pytest.mark.parametrize("settings", [{}, {"enable_attention_dp": True}])
@pytest.mark.usefixtures("untimed_encoder")
def test_ranks_get_an_images_features_from_the_first(engines, folder, settings):
    requests = [engines.request([5], IMAGE, TEXT), make_request(TEXT), engines.request(TEXT, TWIN, [6], IMAGE)]
    expected, _ = run_requests(engines.new(), *requests)
    outputs, _ = run_in_tp_group(folder, run_rounds, None, requests, tp_size=2, max_num_tokens=16, **settings)
    assert [[(token, logprob) for token, logprob, _ in each] for each in outputs] == expected


def test_text_is_served_alike_with_the_tower_without_it_and_with_a_broken_one(folder, tmp_path, monkeypatch):
    _, engine, _ = start(folder)
    assert engine.scheduler.capacity.vision
    expected, _ = run_requests(engine, make_request(TEXT))
    starts = {
        "": start(folder, enable_images=False),
        f"Serving text only. The checkpoint lacks the tensor {TOWER_TENSOR}": start(
            copy_without(folder, tmp_path, TOWER_TENSOR)
        ),
    }
    monkeypatch.setattr(vision, "_MIN_SPARE_BYTES", 2**50)
    starts["Serving text only. Images need"] = start(folder)
    for notice, (builder, engine, notices) in starts.items():
        assert notice in notices
        assert builder.vision is engine.scheduler.capacity.vision is None
        assert run_requests(engine, make_request(TEXT))[0] == expected


def test_the_check_says_whether_images_are_served(folder, tmp_path):
    assert dict(check_checkpoint(Settings(model=str(folder))))["Images"].startswith("up to ")
    broken = copy_without(folder, tmp_path, TOWER_TENSOR)
    assert TOWER_TENSOR in dict(check_checkpoint(Settings(model=str(broken))))["Images"]


def test_an_update_must_keep_the_tower_and_needs_no_processor(folder, tmp_path):
    builder, engine, _ = start(folder, weights_update_dir=str(tmp_path))
    checker = UpdateChecker(builder, Checkpoint.open(folder))
    broken = copy_without(folder, tmp_path / "broken", TOWER_TENSOR)
    assert TOWER_TENSOR in checker.check(CheckUpdate(folder=str(broken))).problem

    trained = shutil.copytree(folder, tmp_path / "trained", ignore=shutil.ignore_patterns("*processor*"))
    assert checker.check(CheckUpdate(folder=str(trained))).problem == ""
    reloaded, _ = load_engine(Checkpoint.open(trained), builder.settings, lambda line: None, engine.scheduler.capacity)
    assert reloaded.vision


def test_a_language_model_other_than_llama_is_refused_for_smolvlm(tmp_path):
    config = {"model_type": "idefics3", "text_config": {"model_type": "qwen2"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match="language model's type is 'qwen2'"):
        list(check_checkpoint(Settings(model=str(tmp_path))))
