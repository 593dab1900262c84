"""With drafts, a request gets the same outputs to the bit as without."""

import dataclasses
import itertools
import json
import random
import shutil
from collections import Counter
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.hub import open_draft
from steadylm.config.settings import Settings
from steadylm.engine.builder import load_engine
from steadylm.engine.warmup import warm_up
from steadylm.kernels.reference import ReferenceKernels
from steadylm.models.architectures import load_model
from steadylm.scheduler.speculation import DraftModelPlanner, NGramPlanner, SpecDecodeConfig
from steadylm.system.errors import SetupError
from steadylm.text.structured_output.grammar import build_grammar
from tests.support.engines import EngineFactory, make_request, run_requests
from tests.support.models import write_tiny_model

FEW = {"logit_bias_ids": (4, 5, 6), "logit_bias_values": (14.0, 12.0, 11.0)}
"""A random model repeats itself only when it is made to."""


@pytest.fixture(scope="module")
def near_copy(tiny_model, tmp_path_factory, engines):
    """A draft model that is often right and often wrong."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("draft") / "model")
    generator, tensors = torch.Generator().manual_seed(0), load_file(folder / "model.safetensors")
    noisy = {name: each + 0.005 * torch.randn(each.shape, generator=generator) for name, each in tensors.items()}
    save_file({name: each.bfloat16() for name, each in noisy.items()}, folder / "model.safetensors")
    return load_model(Checkpoint.open(folder), engines.kernels)


@pytest.fixture(params=["NGram", "DraftTarget"])
def drafting(request, near_copy):
    """Options for an engine whose drafts cost so little that it never backs off."""
    if request.param == "NGram":
        return {"speculation": SpecDecodeConfig(NGramPlanner(3, True), 4, 16, 0.01)}
    return {"speculation": SpecDecodeConfig(DraftModelPlanner(2048), 4, 16, 0.01), "draft_model": near_copy}


@pytest.fixture(scope="module")
def requests(compiler):
    kinds = {
        "greedy": {},
        "biased": FEW,
        "sampled": FEW | {"temperature": 0.8, "top_k": 30, "top_p": 0.95, "seed": 2**64 - 1},
        "penalised": FEW | {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3},
        "bad words": FEW | {"bad_words": ((4, 4, 4), (5, 5), (6,))},
        "min_tokens": FEW | {"min_tokens": 31, "stop_token_ids": (4,)},
        "stop words": FEW | {"temperature": 2.0, "min_tokens": 40, "stop_words_list": ((4, 4),)},
        "structured": {"grammar": build_grammar(compiler, "regex", "(7 (8|9) ){12}[a-z]{20}"), "stop_token_ids": (2,)},
        "allowed": {"allowed_token_ids": (2, 7, 8, 9), "temperature": 2.0, "min_tokens": 60, "stop_token_ids": (2,)},
    }
    rng = random.Random(0)
    return [
        make_request(rng.choices(range(3, 400), k=rng.choice([1, 9, 20])), max_tokens=130, num_top_tokens=2, **fields)
        for fields in kinds.values()
    ]


def outputs_of(engine, requests, compiler):
    """All that is reported of each request, and the last step's statistics."""
    outputs = {each.id: [] for each in requests}
    for each in requests:
        engine.scheduler.add(each, compiler.create_matcher(each.grammar, each.output_ids) if each.grammar else None)
    while engine.has_work:
        report = engine.step()
        for each in report.outputs:
            outputs[each.sequence_id].append(each)
    return list(outputs.values()), report.stats


@pytest.fixture(scope="module")
def plain(engines, requests, compiler):
    return outputs_of(engines.new(), requests, compiler)[0]


def test_each_kind_of_request_has_drafts_both_accepted_and_rejected(engines, requests, compiler, plain):
    for each, expected in zip(requests, plain, strict=True):
        engine = engines.new(speculation=SpecDecodeConfig(NGramPlanner(3, False), 4, 1, 0.01))
        (outputs,), stats = outputs_of(engine, [each], compiler)
        assert outputs == expected
        assert 0 < stats.total_accepted_tokens < stats.total_draft_tokens


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "room", [{}, {"token_budget": 11, "block_size": 3, "blocks": 400}], ids=["roomy", "small steps"]
)
def test_in_a_batch(engines, requests, compiler, plain, drafting, overlap, room):
    outputs, stats = outputs_of(engines.new(overlap=overlap, graphs=(8,), **room, **drafting), requests, compiler)
    assert outputs == plain
    assert 0 < stats.total_accepted_tokens < stats.total_draft_tokens


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "with grammars and bad words"])
def test_with_all_positions_sampled_at_once(engines, requests, compiler, plain, drafting, masked):
    """A step falls back to drawing in turn only where a mask changes within a draft, as at `min_tokens`."""
    drafting["speculation"] = dataclasses.replace(drafting["speculation"], parallel_verification=True)
    chosen = [index for index, each in enumerate(requests) if masked or not (each.grammar or each.bad_words)]
    engine = engines.new(overlap=True, **drafting)
    with mock.patch.object(engine.runner, "sample", wraps=engine.runner.sample) as sample:
        outputs, stats = outputs_of(engine, [requests[index] for index in chosen], compiler)
    assert outputs == [plain[index] for index in chosen]
    assert 0 < stats.total_accepted_tokens < stats.total_draft_tokens
    in_parallel = Counter(call.args[0].verifies_in_parallel for call in sample.mock_calls if call.args[0].verifies)
    assert in_parallel[False] > 0
    assert masked or in_parallel[True] > 5 * in_parallel[False]


def test_a_draft_that_is_sampled_at_once_takes_one_draw_and_one_wait(engines):
    perfect = SpecDecodeConfig(DraftModelPlanner(2048), 4, 1, 0.01, parallel_verification=True)
    engine = engines.new(speculation=perfect, draft_model=engines.model)
    with mock.patch.object(engine.runner._sampler, "sample", wraps=engine.runner._sampler.sample) as sample:
        _, stats = run_requests(engine, make_request([9, 8, 7], max_tokens=21, presence_penalty=0.5))
    assert sample.call_count == stats.iteration < 21 - 4


@pytest.mark.parametrize("overlap", [False, True])
def test_with_preemption_and_the_host_cache(engines, requests, compiler, plain, drafting, overlap):
    engine = engines.new(blocks=88, block_size=4, cpu_blocks=200, overlap=overlap, **drafting)
    outputs, stats = outputs_of(engine, requests, compiler)
    assert outputs == plain
    assert min(stats.total_preemptions, stats.total_reused_blocks, stats.total_accepted_tokens) > 0


def test_resumed_in_another_engine_from_the_blocks_that_drafts_filled(engines, requests, compiler, plain, drafting):
    resumed = [
        dataclasses.replace(each, output_ids=tuple(output.token for output in outputs[:-3]))
        for each, outputs in zip(requests, plain, strict=True)
    ]
    cold, warm = (engines.new(block_size=2, blocks=700, **drafting) for _ in range(2))
    outputs_of(warm, requests, compiler)
    for engine in (cold, warm):
        outputs, stats = outputs_of(engine, resumed, compiler)
        assert outputs == [each[-3:] for each in plain]
    assert stats.total_reused_blocks >= sum((len(each.prompt_ids + each.output_ids) - 1) // 2 for each in resumed)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_ends_at_any_position_in_a_draft(engines, overlap):
    perfect = {"speculation": SpecDecodeConfig(DraftModelPlanner(2048), 4, 1, 0.01), "draft_model": engines.model}
    prompt = [9, 8, 7]
    ((whole,), _) = run_requests(engines.new(), make_request(prompt))
    for length, limit in itertools.product(range(3, 9), ("max_tokens", "stop_token_ids", "max_seq_len")):
        fields = {"max_tokens": {limit: length}, "stop_token_ids": {limit: (whole[length][0],)}}.get(limit, {})
        room = {"blocks": 1, "block_size": len(prompt) + length} if limit == "max_seq_len" else {}
        outputs, stats = run_requests(engines.new(overlap=overlap, **room, **perfect), make_request(prompt, **fields))
        assert outputs == run_requests(engines.new(**room), make_request(prompt, **fields))[0]
        assert stats.total_accepted_tokens > 0


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}], ids=["greedy", "sampled"])
def test_a_model_that_drafts_for_itself_is_never_wrong(engines, sampling):
    """Only this shows that the draft model's KV is right: in chunks, from the prefix cache and after a restore."""
    perfect = {"speculation": SpecDecodeConfig(DraftModelPlanner(2048), 3, 4, 0.01), "draft_model": engines.model}
    engine = engines.new(token_budget=16, blocks=24, block_size=4, cpu_blocks=99, **perfect)
    for first in (10, 10, 100, 200, 10):
        pair = [make_request(range(first, first + length), max_tokens=20, **sampling) for length in (50, 3)]
        _, stats = run_requests(engine, *pair)
    assert stats.total_accepted_tokens == stats.total_draft_tokens > 100


def test_a_draft_model_reads_a_preempted_sequence_again(engines):
    perfect = {"speculation": SpecDecodeConfig(DraftModelPlanner(2048), 3, 4, 0.01), "draft_model": engines.model}
    pair = [make_request([first], max_tokens=140, temperature=1.0) for first in (5, 6)]
    _, stats = run_requests(engines.new(blocks=40, block_size=4, **perfect), *pair)
    assert stats.total_preemptions > 0
    assert stats.total_accepted_tokens == stats.total_draft_tokens > 100


def test_the_profiling_run_reaches_the_most_logits_that_drafts_can_need(engines, drafting, monkeypatch):
    rows, head = [], engines.model.compute_logits
    monkeypatch.setattr(engines.model, "compute_logits", lambda states: rows.append(len(states)) or head(states))
    warm_up(engines.new(batch_slots=16, token_budget=128, **drafting), engines.model.vocab_size)
    assert max(rows) == 16 * (1 + 4)


def start(model, draft):
    settings = Settings(speculative_decoding_type="DraftTarget", speculative_model=str(draft), max_batch_size=2)
    return load_engine(Checkpoint.open(model), settings, print)[1]


def test_a_draft_model_of_another_shape_drafts_within_its_own_context(engines, tiny_model, tmp_path):
    sizes = {"num_hidden_layers": 1, "head_dim": 8, "num_key_value_heads": 3, "max_position_embeddings": 9}
    each = make_request([5, 6, 7], max_tokens=200)
    outputs, stats = run_requests(start(tiny_model, write_tiny_model(tmp_path, **sizes)), each)
    assert outputs == run_requests(engines.new(), each)[0]
    assert stats.total_draft_tokens > 0


@pytest.mark.parametrize(("served_size", "draft_size"), [(1000, 500), (500, 1000)])
def test_a_draft_model_may_pad_the_same_vocabulary_to_another_size(tmp_path, served_size, draft_size):
    """The reference kernels raise on a token that is past an embedding's end."""
    served, draft = (write_tiny_model(tmp_path / str(size), vocab_size=size) for size in (served_size, draft_size))
    settings = Settings(speculative_decoding_type="DraftTarget", speculative_model=str(draft))
    engines = EngineFactory(served, ReferenceKernels(torch.device("cpu")))
    model = load_model(open_draft(Checkpoint.open(served), settings), engines.kernels)
    engine = engines.new(
        speculation=SpecDecodeConfig(DraftModelPlanner(model.context_length), 4, 16, 0.01), draft_model=model
    )
    each = make_request([5, served_size - 1, 7], temperature=1, return_log_probs=False)
    outputs, stats = run_requests(engine, each)
    assert outputs == run_requests(engines.new(), each)[0]
    assert stats.total_draft_tokens > 0


def resize_without_a_tokenizer(folder):
    (write_tiny_model(folder, vocab_size=500) / "tokenizer.json").unlink()


def swap_two_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["e"] = vocab["e"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"x"), "is damaged"),
        (resize_without_a_tokenizer, "vocabulary has 500 tokens"),
        (swap_two_tokens, "tokenizer.json is not the served model's"),
    ],
)
def test_a_draft_model_that_cannot_draft_is_refused_by_name(tiny_model, tmp_path, spoil, cause):
    spoil(folder := shutil.copytree(tiny_model, tmp_path / "draft"))
    with pytest.raises(SetupError, match=f"^speculative_config.speculative_model cannot be used. .*{cause}"):
        start(tiny_model, folder)
