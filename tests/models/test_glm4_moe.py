"""GLM-4-MoE's MTP layer, quantized weights, ranks and adapters. `test_architectures.py` has the rest."""

import numpy as np
import pytest
import torch

from steadylm.scheduler.capacity import Capacity
from tests.models.test_gpt_oss import PROMPT, expected_logits
from tests.spec_decode.test_mtp import drafting
from tests.support.deepseek import write_deepseek
from tests.support.engines import EngineFactory, make_request, run_requests, run_with_logits
from tests.support.lora import ATTENTION, load_with_lora, make_lora_request, peft_logits, write_lora_adapter
from tests.support.moe_families import GLM4_MOE
from tests.support.quantized import write_quantized
from tests.support.tensor_parallel import assert_same_bits, run_in_tp_group, run_with_logits_and_memory

SIZES = {"num_key_value_heads": 2, "moe_intermediate_size": 64, "n_group": 1, "topk_group": 1, "rope_parameters": None}


def write_glm(folder, predictable=False):
    """GLM's MTP layer has the same names and place as DeepSeek's."""
    return write_deepseek(folder, predictable=predictable, **GLM4_MOE | SIZES)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    """In the scheme of the published FP8 checkpoints."""
    folder = tmp_path_factory.mktemp("fp8")
    return write_quantized(write_glm(folder / "plain"), folder, "compressed-fp8-channel")


def test_the_mtp_layer_drafts_for_a_predictable_model_and_changes_no_answer(tmp_path):
    folder = write_glm(tmp_path, predictable=True)
    requests = [make_request(range(5 + each, 70), max_tokens=60) for each in range(3)]
    plain, _ = run_requests(EngineFactory(folder).new(), *requests)
    engine = EngineFactory(folder, load_mtp=True).new(token_budget=24, overlap=True, speculation=drafting())
    outputs, stats = run_requests(engine, *requests)
    assert outputs == plain
    assert stats.total_accepted_tokens > 0.7 * stats.total_draft_tokens > 70


def test_fp8_on_two_ranks_equals_its_dequantized_weights_in_transformers(fp8):
    request = make_request(PROMPT, max_tokens=4)
    tokens, logits, _ = run_in_tp_group(fp8.folder, run_with_logits_and_memory, request, tp_size=2, ep_size=2)
    np.testing.assert_allclose(logits, expected_logits(fp8.dequantized, PROMPT, tokens), atol=1e-4, rtol=0)
    assert_same_bits(logits, run_with_logits(EngineFactory(fp8.folder).new(), request)[1])


def test_an_adapter_on_fp8_equals_peft(fp8, tmp_path):
    adapter = write_lora_adapter(tmp_path, fp8.dequantized, target_modules=ATTENTION)
    engine = load_with_lora(fp8.folder, {"tuned": adapter}).build(Capacity(2, 32, 64, 32, 4))
    tokens, logits = run_with_logits(engine, make_lora_request("tuned", PROMPT, max_tokens=4))
    torch.testing.assert_close(logits, peft_logits(fp8.dequantized, adapter, PROMPT, tokens), atol=1e-4, rtol=0)
