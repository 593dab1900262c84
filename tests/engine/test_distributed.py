"""A tensor-parallel engine in real processes gives the bits of one rank, under any load."""

import random
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.tensor_parallel import check_tp_size
from steadylm.config.settings import Settings, format_lora_setting
from steadylm.system.errors import EngineFault, SetupError
from steadylm.text.structured_output.grammar import build_grammar
from steadylm.text.structured_output.matcher import GrammarCompiler
from steadylm.text.tokenizer import ModelTokenizer
from tests.support.architectures import ARCHITECTURES, VARIANTS, write_checkpoint
from tests.support.deepseek import write_deepseek
from tests.support.engines import EngineFactory, make_request, run_with_logits
from tests.support.lora import make_lora_request, peft_logits, write_lora_adapter
from tests.support.quantized import NVFP4_SIZES, write_quantized
from tests.support.quantized_integers import INT4_SIZES
from tests.support.tensor_parallel import (
    assert_same_bits,
    logits_at_every_position,
    run_in_tp_group,
    run_rounds,
    run_with_a_stopped_rank,
    run_with_logits_and_memory,
)

DP = {"enable_attention_dp": True}
ALL_REDUCE = {"all_reduce": True}
"""The GPU's default mode, on CPU ranks."""
PROMPT = range(5, 400, 11)


def quantized(write, scheme):
    return lambda folder: write_quantized(write(folder / "plain"), folder, scheme).folder


WRITERS = {name: partial(write_checkpoint, **config) for name, config in (ARCHITECTURES | VARIANTS).items()}
WRITERS |= {
    "narrow-mixtral": partial(WRITERS["mixtral"], intermediate_size=16),
    "smallest": partial(WRITERS["llama"], num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1),
    "mistral-nvfp4": quantized(partial(WRITERS["mistral"], **NVFP4_SIZES), "compressed-nvfp4"),
    "moe-gptq": quantized(
        partial(WRITERS["qwen3-moe"], **INT4_SIZES, moe_intermediate_size=192, initializer_range=0.1), "gptq-ordered"
    ),
    "deepseek": partial(write_deepseek, predictable=True),
    "deepseek-fp8": quantized(write_deepseek, "deepseek-fp8"),
    "deepseek-nvfp4": quantized(write_deepseek, "modelopt-nvfp4"),
}
LAYOUTS = [
    ("deepseek-v3", {"tp_size": 2, "ep_size": 2}),
    ("deepseek-v3", {"tp_size": 4, "ep_size": 4, **DP}),
    ("deepseek-nvfp4", {"tp_size": 2, "ep_size": 2, **DP}),
    ("deepseek-fp8", {"tp_size": 4, "ep_size": 2}),  # two ranks have none of the shared expert
    ("narrow-mixtral", {"tp_size": 2}),  # the second rank has none of any expert
    ("llama-biases", {"tp_size": 2}),
    ("llama-float16-tied", {"tp_size": 3}),  # two KV heads for six, so that a rank's queries need both
    ("mistral-nvfp4", {"tp_size": 2}),
    ("moe-gptq", {"tp_size": 2}),
    ("gpt2", {"tp_size": 2, **DP}),
    ("deepseek-fp8", {"tp_size": 4, "ep_size": 2, **ALL_REDUCE}),
    ("narrow-mixtral", {"tp_size": 2, **ALL_REDUCE}),
    ("llama-biases", {"tp_size": 2, **ALL_REDUCE}),  # only one rank adds a bias
    ("mistral-nvfp4", {"tp_size": 2, **ALL_REDUCE}),  # the heads' features part a group
    ("moe-gptq", {"tp_size": 2, **ALL_REDUCE}),  # with activation order, a rank has some inputs of every group
]


def named(value):
    return "-".join(f"{key}={each}" for key, each in value.items()) if isinstance(value, dict) else value


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    return cache(lambda name: WRITERS[name](tmp_path_factory.mktemp(name)))


def assert_like_one_rank(folder, prompt, max_tokens=6, **settings):
    """Returns each rank's own memory. Only an all-reduce may change the logits' bits."""
    asked = make_request(prompt, max_tokens=max_tokens)
    expected_tokens, expected = run_with_logits(EngineFactory(folder).new(), asked)
    tokens, logits, memory = run_in_tp_group(
        folder, run_with_logits_and_memory, asked, **{"max_num_tokens": 24} | settings
    )
    assert tokens == expected_tokens
    if settings.get("all_reduce"):
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
    else:
        assert_same_bits(logits, expected)
    return memory


@pytest.mark.parametrize(("name", "layout"), LAYOUTS, ids=named)
def test_logits_and_greedy_tokens_equal_those_of_one_rank(checkpoint_of, name, layout):
    assert_like_one_rank(checkpoint_of(name), PROMPT, **layout)


def test_smollm2_on_three_ranks_equals_one_and_each_holds_about_a_third(real_model):
    memory = assert_like_one_rank(real_model, [504, 3575, 282, 4649, 314], max_tokens=4, tp_size=3, max_seq_len=32)
    weights = (real_model / "model.safetensors").stat().st_size
    assert [0.33 < each / weights < 0.5 for each in memory] == [True] * 3, memory


def test_the_gpu_kernels_and_graphs_attend_to_a_ranks_own_sequences(checkpoint_of):
    folder, requests = checkpoint_of("smallest"), [make_request([7 + each], max_tokens=2) for each in range(3)]
    small = {"max_batch_size": 2, "max_num_tokens": 1, "max_seq_len": 4, "cuda_graph_batch_sizes": (4,)}
    expected, _ = run_in_tp_group(folder, run_rounds, None, requests)
    reported, _ = run_in_tp_group(folder, run_rounds, None, requests, kernels="triton", tp_size=2, **small, **DP)
    assert_close(reported, expected)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_row_parallel_quantized_shards_stay_as_near_to_the_exact_logits_as_the_whole(checkpoint_of, quantization):
    """The rounding error of one position varies fourfold by chance, so this takes the error over all positions."""
    rounded = {"quantization": quantization}
    exact, whole, sharded = (
        run_in_tp_group(checkpoint_of("llama"), logits_at_every_position, PROMPT, **settings)
        for settings in ({}, rounded, {"tp_size": 2, **rounded, **ALL_REDUCE})
    )
    assert 0 < np.std(sharded - exact) < 1.25 * np.std(whole - exact)


@pytest.mark.parametrize("layout", [{"tp_size": 3}, {"tp_size": 2, **DP}, {"tp_size": 2, **ALL_REDUCE}], ids=named)
def test_an_adapter_equals_pefts(checkpoint_of, tmp_path, layout):
    folder = checkpoint_of("llama")
    assert_adapter_like_one_rank(folder, write_lora_adapter(tmp_path, folder), **layout)


def assert_adapter_like_one_rank(folder, adapter, **layout):
    request, lora = make_lora_request("a", PROMPT, max_tokens=3), format_lora_setting({"a": str(adapter)})
    tokens, logits, _ = run_in_tp_group(folder, run_with_logits_and_memory, request, lora=lora, **layout)
    np.testing.assert_allclose(logits, peft_logits(folder, adapter, PROMPT, tokens), atol=1e-4, rtol=0)
    if not layout.get("all_reduce"):
        assert_same_bits(logits, run_in_tp_group(folder, run_with_logits_and_memory, request, lora=lora)[1])


def test_a_collective_gives_up_on_a_stopped_rank_and_names_it(checkpoint_of):
    with pytest.raises(EngineFault, match="Rank 1 is stopped"):
        run_in_tp_group(
            checkpoint_of("smallest"), run_with_a_stopped_rank, make_request([7]), tp_size=2, stall_timeout_s=1, **DP
        )


def assert_close(reported, expected):
    """For the GPU's kernels against the CPU's."""
    for own, theirs in zip(reported, expected, strict=True):
        assert [each[:2] for each in own] == [(token, pytest.approx(logprob, abs=1e-4)) for token, logprob, _ in theirs]


def mixed_requests(tokenizer_info):
    rng = random.Random(0)
    kinds = [
        {"temperature": 1.0},
        {"return_prompt_scores": True, "num_top_tokens": 2},
        {"temperature": 0.8, "top_k": 9, "repetition_penalty": 1.3},
        {"grammar": build_grammar(GrammarCompiler(tokenizer_info), "regex", "(7 (8|9) ){12}"), "stop_token_ids": (2,)},
        {},
    ]
    return [
        make_request(rng.choices(range(3, 300), k=34), max_tokens=7, seed=n, **kind) for n, kind in enumerate(kinds)
    ]


@pytest.mark.parametrize(
    ("name", "layout", "drafts"),
    [
        ("gemma3", {"tp_size": 3}, "DraftTarget"),
        ("deepseek", {"tp_size": 2, "ep_size": 2, **DP}, "MTP"),
    ],
    ids=named,
)
def test_every_feature_keeps_the_bits_of_a_request_alone_on_one_rank(checkpoint_of, name, layout, drafts):
    """Under attention data parallelism, the requests come in the opposite order, and so land on other ranks."""
    folder = checkpoint_of(name)
    tokenizer_info = ModelTokenizer.load(Settings(model=str(folder))).tokenizer_info()
    requests = mixed_requests(tokenizer_info)
    alone, _ = run_in_tp_group(folder, run_rounds, tokenizer_info, *([each] for each in requests))

    crowded = {"max_batch_size": 3, "max_num_tokens": 19, "disable_overlap_scheduler": False}
    crowded |= {"kv_cache_max_tokens": 64, "kv_cache_host_cache_size": 10**7, "speculative_decoding_type": drafts}
    crowded |= {"speculative_model": str(folder), "speculative_max_draft_len": 2}
    again = [replace(each, id=each.id + 10**6) for each in requests]
    turned = [replace(each, priority=9 - index) for index, each in enumerate(requests)]
    reported, counts = run_in_tp_group(folder, run_rounds, tokenizer_info, turned, again, **layout, **crowded)
    assert reported == alone + alone
    assert all(counts.values()), counts


@pytest.mark.parametrize(
    ("config", "settings", "refusal"),
    [
        ({}, {"tp_size": 2}, r"tp_size 2 does not divide the model's 9 attention heads; use 1, 3 or 9\.$"),
        ({"model_type": "olmo2"}, {"tp_size": 3}, "tp_size 3 needs one of steadylm's own architectures, not 'olmo2'"),
        ({}, {"tp_size": 3, "ep_size": 2}, "ep_size 2 must divide tp_size, which is 3"),
        ({}, {"tp_size": 9, "ep_size": 3, "moe_tensor_parallel_size": 9}, "times ep_size must be tp_size, which is 9"),
        ({}, {"tp_size": 9, "gpus_per_node": 8}, "more than gpus_per_node 8, and ranks cannot span machines"),
    ],
)
def test_a_layout_that_cannot_be_is_refused_with_what_can(real_model, config, settings, refusal):
    checkpoint = Checkpoint.open(real_model)
    with pytest.raises(SetupError, match=refusal):
        check_tp_size(replace(checkpoint, config=checkpoint.config | config), Settings(**settings))


def test_prefill_and_verifying_steps_replay_from_graphs_with_a_ranks_own_sequences(checkpoint_of):
    """The prompts differ in length, so that the two ranks' tokens lie unevenly in the padded steps."""
    fields = {"max_tokens": 5, "logit_bias_ids": (4,), "logit_bias_values": (30.0,)}
    folder, requests = checkpoint_of("smallest"), [make_request([4] * length, **fields) for length in (3, 1, 2)]
    small = {"max_batch_size": 2, "max_num_tokens": 4, "max_seq_len": 8, "cuda_graph_batch_sizes": (4,)}
    expected, _ = run_in_tp_group(folder, run_rounds, None, requests)
    reported, counts = run_in_tp_group(
        folder,
        run_rounds,
        None,
        requests,
        kernels="triton",
        tp_size=2,
        speculative_decoding_type="NGram",
        **small,
        **DP,
    )
    assert_close(reported, expected)
    assert counts["accepted drafts"] > 0
