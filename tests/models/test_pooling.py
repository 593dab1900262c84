"""Embedding models and rerankers equal transformers, and keep the same bits under any load."""

import dataclasses
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import load_engine
from steadylm.engine.dry_run import check_checkpoint
from steadylm.protocol.outputs import FinishReason
from steadylm.system.errors import SetupError
from tests.support.architectures import GEMMA3
from tests.support.models import sentencepiece_tokenizer
from tests.support.pooling_checkpoints import (
    ENCODERS,
    MAX_SEQ_LEN,
    PAD_ID,
    VOCAB_SIZE,
    load_builder,
    new_engine,
    pooling_request,
    run_pooling,
    write_modules,
    write_pooling_checkpoint,
)

KERNELS = {
    "cpu": {},
    "reference": {"kernels": "reference", "threads": 1},
    "triton": {"kernels": "triton", "deterministic": True},
}
LENGTHS = {"cpu": (1, 37, MAX_SEQ_LEN), "reference": (1, 37, MAX_SEQ_LEN), "triton": (3, 21)}
"""The interpreter takes about a second a step."""
POOL = {
    "cls": lambda states: states[0],
    "mean": lambda states: states.mean(0),
    "last": lambda states: states[-1],
    "max": lambda states: states.amax(0),
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 11},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": GEMMA3,
    "gpt2": {},
}


def random_prompts(lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(3, VOCAB_SIZE), k=length) for length in lengths]


def hidden_states(model, prompt):
    return model.base_model(torch.tensor([prompt])).last_hidden_state[0]


def assert_close(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(np.stack(ours), torch.stack(list(theirs)).numpy(), atol=tolerance, rtol=0)


def as_bits(results):
    assert all(map(len, results))
    return [each.tobytes() for each in results]


def _cases(model_types, on_triton):
    """Every case runs on the CPU and reference kernels. In the interpreter, only `on_triton` are in the fast suite."""
    for model_type in model_types:
        for kernels in KERNELS:
            is_long = kernels == "triton" and model_type not in on_triton
            yield pytest.param(model_type, kernels, marks=[pytest.mark.long] if is_long else [])


@pytest.mark.parametrize(("model_type", "kernels"), list(_cases([*ENCODERS, *DECODERS], ["bert"])))
def test_every_pooling_type_equals_transformers(tmp_path, model_type, kernels):
    model = write_pooling_checkpoint(tmp_path, model_type, **DECODERS.get(model_type, {}))
    prompts = random_prompts(LENGTHS[kernels])
    prompts[1][5] = PAD_ID  # RoBERTa gives it no position
    states = [hidden_states(model, prompt) for prompt in prompts]
    for pooling_type, pool in POOL.items():
        builder = load_builder(tmp_path, task="embed", pooling_type=pooling_type, **KERNELS[kernels])
        ours, _ = run_pooling(new_engine(builder), list(map(pooling_request, prompts)))
        assert_close(ours, map(pool, states))


@pytest.mark.parametrize(("model_type", "kernels"), list(_cases([*ENCODERS, "llama", "qwen3", "gpt2"], ["roberta"])))
@pytest.mark.parametrize("num_labels", [1, 3])
def test_classifiers_equal_transformers(tmp_path, model_type, kernels, num_labels):
    model = write_pooling_checkpoint(tmp_path, model_type, AutoModelForSequenceClassification, num_labels=num_labels)
    prompts = random_prompts(LENGTHS[kernels])
    prompts[1][-2:] = PAD_ID, PAD_ID  # a decoder reads the token before these

    def logits(prompt):
        types = {"token_type_ids": (torch.arange(len(prompt))[None] >= 2).long()} if model_type == "bert" else {}
        return model(torch.tensor([prompt]), **types).logits[0]

    requests = [
        pooling_request(prompt, second_segment_start=2, sigmoid=index == 0) for index, prompt in enumerate(prompts)
    ]
    ours, _ = run_pooling(new_engine(load_builder(tmp_path, **KERNELS[kernels])), requests)
    assert_close(ours, [logits(prompts[0]).sigmoid(), *map(logits, prompts[1:])])


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        ("bert", AutoModelForMaskedLM),
        ("xlm-roberta", AutoModelForMaskedLM),
        ("distilbert", AutoModelForMaskedLM),
        ("roberta", AutoModelForSequenceClassification),
        ("qwen3", AutoModelForCausalLM),
        ("llama", AutoModelForSequenceClassification),
    ],
)
def test_a_model_with_another_head_can_embed(tmp_path, model_type, kind):
    model, prompts = write_pooling_checkpoint(tmp_path, model_type, kind), random_prompts([9])
    ours, _ = run_pooling(new_engine(load_builder(tmp_path, task="embed")), [pooling_request(prompts[0])])
    assert_close(ours, [POOL["mean" if model_type in ENCODERS else "last"](hidden_states(model, prompts[0]))])


@pytest.mark.parametrize("kernels", KERNELS)
def test_dense_layers_skipped_tokens_and_dimensions(tmp_path, kernels):
    model, (prompt,) = write_pooling_checkpoint(tmp_path, "bert"), random_prompts([12])
    first, second = torch.nn.Linear(66, 40).requires_grad_(False), torch.nn.Linear(40, 24, False).requires_grad_(False)
    write_modules(
        tmp_path,
        ("Pooling", {"pooling_mode_mean_tokens": True}),
        ("Dense", {"in_features": 66, "out_features": 40, "activation_function": "torch.nn.modules.activation.Tanh"}),
        ("Dense", {"in_features": 40, "out_features": 24, "bias": False, "activation_function": "torch.nn.Identity"}),
    )
    with pytest.raises(SetupError, match=r"2_Dense/model\.safetensors is missing\. Pickles"):
        load_builder(tmp_path)
    for name, layer in (("2_Dense", first), ("3_Dense", second)):
        save_file(
            {f"linear.{key}": value for key, value in layer.state_dict().items()}, tmp_path / name / "model.safetensors"
        )

    def head(start):
        return second(first(hidden_states(model, prompt)[start:].mean(0)).tanh())

    cases = [{}, {"num_skipped_tokens": 4}, {"num_skipped_tokens": 99}, {"dimensions": 5, "normalize": True}]
    requests = [pooling_request(prompt, **params) for params in cases]
    ours, _ = run_pooling(new_engine(load_builder(tmp_path, **KERNELS[kernels])), requests)
    assert_close(ours[:3], [head(0), head(4), head(11)], 1e-5)
    assert_close(ours[3:], [torch.nn.functional.normalize(head(0)[:5], dim=0)], 1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (AutoModel, {"pooling_type": "mean"}),
        (AutoModel, {"pooling_type": "cls", "disable_overlap_scheduler": False}),
        (AutoModelForSequenceClassification, {}),
        pytest.param(AutoModel, {"dtype": "bfloat16"}, marks=pytest.mark.long),
        pytest.param(AutoModel, {"quantization": "int8"}, marks=pytest.mark.long),
        pytest.param(AutoModel, KERNELS["triton"], marks=pytest.mark.long),
    ],
)
def test_an_encoder_gives_the_same_bits_alone_and_in_any_batch(tmp_path, kind, settings):
    write_pooling_checkpoint(tmp_path, "xlm-roberta", kind, num_labels=1)
    lengths = (5, 70, 1) if "kernels" in settings else (5, 300, 1, 64, 33, 257, 2, 16, 100, 17)
    prompts, builder = random_prompts(lengths), load_builder(tmp_path, **settings)
    engine = new_engine(builder)
    alone = [run_pooling(engine, [pooling_request(prompt)])[0][0] for prompt in prompts]
    for crowded in (engine, new_engine(builder, batch_slots=3), new_engine(builder, batch_slots=64, token_budget=1000)):
        for order in (1, -1):
            together, _ = run_pooling(crowded, list(map(pooling_request, prompts[::order])))
            assert as_bits(together[::order]) == as_bits(alone)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("model_type", "pooling_type"), [("qwen3", "last"), ("qwen3", "mean"), ("mistral", "mean"), ("llama", "max")]
)
def test_a_decoder_keeps_its_bits_through_chunks_prefix_hits_and_preemption(
    tmp_path, model_type, pooling_type, overlap
):
    write_pooling_checkpoint(tmp_path, model_type, **DECODERS[model_type])
    builder = load_builder(tmp_path, pooling_type=pooling_type, disable_overlap_scheduler=not overlap)
    (shared,), tails = random_prompts([20]), random_prompts([1, 60, 44, 9, 76, 30], seed=1)

    def requests(priority=50):
        return [pooling_request(shared + tail, priority, num_skipped_tokens=10) for tail in tails]

    alone = [run_pooling(new_engine(builder), [request])[0][0] for request in requests()]
    engine = new_engine(builder, batch_slots=2, token_budget=13, blocks=24, cpu_blocks=100)
    results, all_requests = {}, []
    for priority in (90, 50, 10):  # each wave arrives in the middle of the one before
        all_requests += (wave := requests(priority))
        for request in wave:
            engine.scheduler.add(request)
        for _ in range(4):
            results |= {output.sequence_id: output.pooled for output in engine.step().outputs}
    while engine.has_work:
        step = engine.step()
        results |= {output.sequence_id: output.pooled for output in step.outputs}
    assert [results[request.id] for request in all_requests] == 3 * as_bits(alone)
    assert step.stats.total_preemptions
    assert step.stats.total_reused_blocks
    assert not step.stats.used_blocks


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_every_input_ends_once_among_priorities_users_and_cancels(tmp_path, model_type, overlap):
    write_pooling_checkpoint(tmp_path, model_type)
    builder = load_builder(tmp_path, pooling_type="mean", disable_overlap_scheduler=not overlap)
    prompts, rng = random_prompts([1, 2, 7, 20, 39, 40]), random.Random(0)
    expected = as_bits(run_pooling(new_engine(builder), list(map(pooling_request, prompts)))[0])
    engine, live = new_engine(builder, batch_slots=3, token_budget=40 if model_type == "bert" else 9, blocks=10), {}
    for step in range(5000):
        for index in rng.choices(range(len(prompts)), k=rng.randrange(2) if step < 300 else 0):
            request = pooling_request(prompts[index], priority=rng.choice([10, 50, 90]))
            engine.scheduler.add(dataclasses.replace(request, user=rng.choice("ab")))
            live[request.id] = expected[index]
        if live and rng.random() < 0.1:
            engine.scheduler.cancel(cancelled := rng.choice(list(live)))
            del live[cancelled]
        outputs = engine.step()
        assert outputs.stats.prefill_tokens <= engine.scheduler.capacity.max_num_tokens
        for output in outputs.outputs:
            assert (output.finish_reason, output.pooled) == (FinishReason.STOP, live.pop(output.sequence_id))
        if step > 300 and not engine.has_work:
            break
    assert not live
    assert len(engine.scheduler.free_batch_slots) == 3
    assert not outputs.stats.used_blocks


@pytest.mark.parametrize("pooling_type", ["mean", "max"])
def test_a_result_that_is_not_finite_fails_only_its_own_sequence(tmp_path, pooling_type):
    write_pooling_checkpoint(tmp_path, "bert")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][2] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    engine, (prompt,) = new_engine(load_builder(tmp_path, pooling_type=pooling_type)), random_prompts([9])
    for each in (prompt, [5, 2, 6], prompt):
        engine.scheduler.add(pooling_request(each))
    before, spoiled, after = engine.step().outputs
    assert (spoiled.finish_reason, spoiled.pooled) == (FinishReason.ERROR, b"")
    assert [before.pooled, after.pooled] == 2 * as_bits(run_pooling(engine, [pooling_request(prompt)])[0])


def test_an_encoder_has_no_kv_cache_and_steps_with_room_for_its_longest_input(tmp_path):
    write_pooling_checkpoint(tmp_path, "roberta")
    settings, notices = Settings(device="cpu", threads=2, max_num_tokens=64, max_seq_len=9999), []
    builder, engine = load_engine(Checkpoint.open(tmp_path), settings, notices.append)
    capacity = engine.scheduler.capacity
    assert (capacity.num_blocks, capacity.groups, builder.block_bytes) == (0, (), 0)
    assert capacity.max_num_tokens == capacity.max_seq_len == MAX_SEQ_LEN
    assert sum("max_num_tokens is raised" in each or "max_seq_len is lowered" in each for each in notices) == 2


def test_a_decoders_input_may_fill_a_small_kv_cache(tmp_path):
    model = write_pooling_checkpoint(tmp_path, "qwen3")
    with pytest.raises(SetupError, match="set task to embed"):
        list(check_checkpoint(Settings(model=str(tmp_path), device="cpu")))
    settings = Settings(device="cpu", threads=2, kv_cache_max_tokens=64, task="embed")
    _, engine = load_engine(Checkpoint.open(tmp_path), settings, lambda notice: None)
    assert engine.scheduler.capacity.max_seq_len == 64
    prompts = random_prompts([64, 64])
    ours, _ = run_pooling(engine, list(map(pooling_request, prompts)))
    assert_close(ours, (hidden_states(model, prompt)[-1] for prompt in prompts))


def test_the_dry_run_reports_the_task(tmp_path):
    write_pooling_checkpoint(tmp_path, "bert")
    facts = dict(check_checkpoint(Settings(model=str(tmp_path), device="cpu")))
    assert facts["Task"] == "embed, with mean pooling, 66 dimensions, not normalized, for inputs of up to 320 tokens"
    assert facts["Passed over"] == "pooler.dense.* (2)"


def test_layer_norms_may_have_tensorflows_names(tmp_path):
    model, (prompt,) = write_pooling_checkpoint(tmp_path, "bert"), random_prompts([9])
    renamed = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in model.state_dict().items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    ours, _ = run_pooling(new_engine(load_builder(tmp_path)), [pooling_request(prompt)])
    assert_close(ours, [hidden_states(model, prompt).mean(0)])


def test_relative_positions_are_refused(tmp_path):
    write_pooling_checkpoint(tmp_path, "bert")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"position_embedding_type": "alibi"}))
    with pytest.raises(SetupError, match="position_embedding_type is 'alibi'"):
        load_builder(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(("model_type", "mode"), [("bert", "cls"), ("xlm-roberta", "max"), ("qwen3", "lasttoken")])
def test_a_model_that_sentence_transformers_has_saved_equals_it(tmp_path, model_type, mode):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    tokenizer = sentencepiece_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = None, "</s>"
    write_pooling_checkpoint(tmp_path / "base", model_type, vocab_size=len(tokenizer), pad_token_id=2)
    tokenizer.save_pretrained(tmp_path / "base")
    modules = [Transformer(str(tmp_path / "base"), max_seq_length=48), Pooling(66, mode), Dense(66, 20), Normalize()]
    theirs = SentenceTransformer(modules=modules, prompts={"query": "dog: "}, device="cpu")
    theirs.save_pretrained(str(tmp_path / "saved"), create_model_card=False)

    builder, texts = load_builder(tmp_path / "saved"), ["The quick brown fox", "def add(first, second):"]
    pooling = builder.model.pooling
    assert (pooling.max_seq_len, pooling.output_size, pooling.prompts["query"]) == (48, 20, "dog: ")
    requests = [pooling_request(tokenizer.encode(text), normalize=pooling.normalize) for text in texts]
    assert_close(run_pooling(new_engine(builder), requests)[0], theirs.encode(texts, convert_to_tensor=True), 1e-5)
