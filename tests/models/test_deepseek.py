"""Tests that are specific to DeepSeek. `test_architectures.py` also runs it through those that all families get."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from steadylm.kernels.cuda import mla_prefill
from steadylm.kernels.interface import FP8
from steadylm.kernels.weights import QuantizedWeight, dequantize
from steadylm.models.layers.mla import split_kv_b_proj
from steadylm.models.quantization import QUANT_FORMATS
from steadylm.system.errors import SetupError
from tests.kernels.cuda import cases
from tests.support.deepseek import write_deepseek
from tests.support.engines import EngineFactory, make_request, run_with_logits
from tests.support.quantized import write_quantized


@pytest.mark.parametrize("dtype", [torch.float32, FP8], ids=["float32", "fp8"])
def test_a_block_holds_only_the_compressed_vectors(checkpoint_of, dtype):
    engine = EngineFactory(checkpoint_of("deepseek-v3")).new(block_size=8, kv_dtype=dtype)
    assert engine.runner.kv_cache.block_bytes == 2 * 8 * (35 + 10) * dtype.itemsize


@pytest.mark.parametrize(
    ("kind", "rows_alike", "stay_packed"), [("fp8", 4, True), ("fp8", 1, False), ("nvfp4", 4, False)], ids=str
)
def test_kv_b_proj_is_split_exactly_and_its_keys_stay_packed_where_their_rows_share_scales(
    kind, rows_alike, stay_packed
):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(0, 120, (3 * 12, 48 if kind == "fp8" else 24), dtype=torch.uint8, generator=generator)
    scales = torch.rand(36 // rows_alike, 3, generator=generator).repeat_interleave(rows_alike, 0)
    scales = scales if kind == "fp8" else scales.to(torch.float8_e4m3fn).view(torch.uint8)
    weight = QuantizedWeight(QUANT_FORMATS[kind], codes, scales, 20 if kind == "fp8" else 16, torch.full((36,), 0.3))
    keys, values = split_kv_b_proj(weight, 3, nope_dim=4)
    assert torch.equal(
        torch.cat(
            [part for key, value in zip(keys, values, strict=True) for part in (dequantize(key).T, dequantize(value))]
        ),
        dequantize(weight),
    )
    assert [isinstance(each, QuantizedWeight) for each in keys + values] == [stay_packed] * 3 + [True] * 3


@pytest.mark.parametrize("scheme", ["deepseek-fp8", "modelopt-nvfp4"])
def test_a_quantized_checkpoint_equals_its_dequantized_weights_in_transformers(tmp_path, scheme):
    """As in the published FP8 weights, a head's keys are one block high."""
    floats = write_deepseek(tmp_path / "floats", heads=3, qk_nope_head_dim=16)
    folder, dequantized = write_quantized(floats, tmp_path, scheme, exclude=["*.1.*.q_a_proj"], block=(16, 32))
    prompt = list(range(5, 25))
    tokens, logits = run_with_logits(EngineFactory(folder).new(), make_request(prompt, max_tokens=3))

    theirs = AutoModelForCausalLM.from_pretrained(dequantized, dtype=torch.float32, experts_implementation="eager")
    expected = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "scheme", [None, *(pytest.param(each, marks=pytest.mark.long) for each in ("deepseek-fp8", "modelopt-nvfp4"))]
)
def test_prefill_over_decompressed_keys_and_values_equals_transformers(tmp_path, monkeypatch, scheme):
    """The prompt takes two chunks, which count as long here. The next token is decoded in the absorbed form."""
    monkeypatch.setattr(mla_prefill, "MAX_SPLIT_KV_TOKENS", 2)
    steps, attend = [], mla_prefill.Decompressor.attend

    def counting(decompressor, queries, batch, *others):
        steps.append(len(batch.positions))
        attend(decompressor, queries, batch, *others)

    monkeypatch.setattr(mla_prefill.Decompressor, "attend", counting)
    floats = write_deepseek(tmp_path / "floats", heads=2, qk_nope_head_dim=16, first_k_dense_replace=3)
    folder, dequantized = write_quantized(floats, tmp_path, scheme, block=(16, 32)) if scheme else (floats, floats)
    prompt, kernels = list(range(5, 12)), cases.kernels(deterministic=False, enable_fp8_matmul=False)
    tokens, logits = run_with_logits(
        EngineFactory(folder, kernels).new(batch_slots=1, token_budget=4), make_request(prompt, max_tokens=2)
    )

    theirs = AutoModelForCausalLM.from_pretrained(dequantized, dtype=torch.float32, experts_implementation="eager")
    expected = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert steps == [4, 4, 3, 3]


def test_another_way_of_routing_is_refused_by_name(checkpoint_of, tmp_path):
    path = shutil.copytree(checkpoint_of("deepseek-v3"), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"scoring_func": "softmax"}))
    with pytest.raises(SetupError, match=r"scoring_func is .softmax."):
        EngineFactory(path.parent)
