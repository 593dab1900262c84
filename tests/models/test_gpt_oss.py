"""gpt-oss in MXFP4, on several ranks and with adapters. `test_architectures.py` has the tests that all families get."""

import json
import shutil

import numpy as np
import pytest
import torch

from steadylm.checkpoint.checkpoint import Checkpoint, read_headers
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.models.loader import NAME_ONLY
from steadylm.scheduler.capacity import Capacity
from steadylm.system.errors import SetupError
from tests.models.test_architectures import KERNELS, SIZES
from tests.support.architectures import write_checkpoint
from tests.support.engines import EngineFactory, make_request, run_requests, run_with_logits
from tests.support.lora import (
    ATTENTION,
    load_base_model,
    load_with_lora,
    make_lora_request,
    peft_logits,
    write_lora_adapter,
)
from tests.support.moe_families import GPT_OSS, MXFP4_SIZES, write_mxfp4
from tests.support.tensor_parallel import assert_same_bits, run_in_tp_group, run_with_logits_and_memory

PROMPT = list(range(5, 400, 11))
EXPERT_WEIGHTS = 2 * 5 * 3 * 96 * 160
"""Layers, experts, matrices and their size."""


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp4")
    return write_mxfp4(write_checkpoint(folder / "plain", **GPT_OSS | MXFP4_SIZES, initializer_range=0.1), folder)


def expected_logits(folder, prompt, tokens):
    return load_base_model(folder)(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()


def with_config(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.mark.parametrize("kernels", KERNELS)
def test_mxfp4_equals_its_dequantized_weights_in_transformers(mxfp4, kernels):
    prompt_length, max_tokens = SIZES[kernels]
    prompt, engine = PROMPT[:prompt_length], EngineFactory(mxfp4.folder, KERNELS[kernels]()).new()
    tokens, logits = run_with_logits(engine, make_request(prompt, max_tokens=max_tokens))
    expected = expected_logits(mxfp4.dequantized, prompt, tokens)
    assert tokens == expected.argmax(1).tolist()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
def test_mxfp4_keeps_its_bits_in_a_batch_and_in_chunks(mxfp4, precision):
    engines = EngineFactory(mxfp4.folder, CpuKernels(2, precision))
    requests = [make_request(PROMPT[start:], temperature=1, seed=start) for start in (0, 9, 35)]
    alone = [run_requests(engines.new(), request)[0][0] for request in requests]
    assert run_requests(engines.new(token_budget=13), *requests)[0] == alone


def test_mxfp4_stays_packed_and_an_index_alone_shows_it(mxfp4):
    checkpoint = Checkpoint.open(mxfp4.folder)
    tensors = read_headers(checkpoint.weight_files())
    whole = EngineBuilder.dry_run(checkpoint, Settings(), tensors)
    assert whole.weight_counts["mxfp4"] == EXPERT_WEIGHTS
    other_bytes = 2 * whole.weight_counts[torch.bfloat16]
    assert whole.held_bytes(CpuKernels(2).platform) - other_bytes < 0.57 * EXPERT_WEIGHTS
    names = dict.fromkeys(tensors, NAME_ONLY)
    assert EngineBuilder.dry_run(checkpoint, Settings(), names).weight_counts == whole.weight_counts


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"quantization_config": None}, "down_proj_blocks is MXFP4, which config.json's quantization_config must"),
        ({"intermediate_size": 150}, "has 150 inputs, and needs a multiple of 32"),
        ({"intermediate_size": 128}, r"is \[5, 96, 5, 16\], but config.json makes it \[5, 96, 4, 16\]"),
    ],
)
def test_a_config_that_does_not_fit_the_mxfp4_tensors_is_refused(mxfp4, tmp_path, changes, error):
    with pytest.raises(SetupError, match=error):
        EngineFactory(with_config(mxfp4.folder, tmp_path, **changes), KERNELS["reference"]())


@pytest.mark.parametrize(
    ("stored", "layout"),
    [
        ("folder", {"tp_size": 3}),
        ("folder", {"tp_size": 3, "all_reduce": True}),  # shards of 64, 64 and 32 features
        ("dequantized", {"tp_size": 2, "ep_size": 2}),
        pytest.param("folder", {"tp_size": 4, "ep_size": 2, "enable_attention_dp": True}, marks=pytest.mark.long),
        pytest.param("dequantized", {"tp_size": 2, "ep_size": 2, "all_reduce": True}, marks=pytest.mark.long),
        pytest.param("folder", {"tp_size": 6, "all_reduce": True}, marks=pytest.mark.long),  # the last has no expert
    ],
    ids=str,
)
def test_ranks_add_each_bias_and_sink_once(mxfp4, stored, layout):
    request = make_request(PROMPT, max_tokens=4)
    tokens, logits, _ = run_in_tp_group(folder := getattr(mxfp4, stored), run_with_logits_and_memory, request, **layout)
    np.testing.assert_allclose(logits, expected_logits(mxfp4.dequantized, PROMPT, tokens), atol=1e-4, rtol=0)
    if not layout.get("all_reduce"):
        assert_same_bits(logits, run_with_logits(EngineFactory(folder).new(), request)[1])


def test_an_adapter_on_mxfp4_equals_peft(mxfp4, tmp_path):
    adapter = write_lora_adapter(tmp_path, mxfp4.dequantized, target_modules=ATTENTION)
    engine = load_with_lora(mxfp4.folder, {"tuned": adapter}).build(Capacity(2, 32, 64, 32, 4))
    tokens, logits = run_with_logits(engine, make_lora_request("tuned", PROMPT, max_tokens=4))
    torch.testing.assert_close(logits, peft_logits(mxfp4.dequantized, adapter, PROMPT, tokens), atol=1e-4, rtol=0)


def test_an_adapter_on_the_experts_is_refused(mxfp4, tmp_path):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}
    with pytest.raises(SetupError, match="target_parameters"):
        load_with_lora(mxfp4.folder, {"tuned": write_lora_adapter(tmp_path, mxfp4.dequantized, **targets)})
