"""Adapters equal peft, and keep their bits beside any others."""

import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from steadylm.kernels.interface import PackedMatrix
from steadylm.models.lora import LoRALayer
from steadylm.models.tensor_parallel import Shard
from steadylm.scheduler.capacity import Capacity
from tests.support.architectures import ARCHITECTURES, write_checkpoint
from tests.support.engines import run_requests, run_with_logits
from tests.support.lora import ATTENTION, load_with_lora, make_lora_request, peft_logits, write_lora_adapter
from tests.support.quantized import NVFP4_SIZES, write_quantized

ROOMY = Capacity(8, 32, 256, 256, 4)
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\..*up_proj": 11},
    "alpha_pattern": {"layers.0.mlp.down_proj": 20, "v_proj": 0.5},
}
GPT2 = {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
CASES = {
    "every projection": ("llama", "auto", {}),
    "some projections": ("llama", "auto", {"target_modules": ["q_proj", "v_proj", "up_proj"], "r": 37}),
    "one layer, in bfloat16": ("llama", "auto", {"layers_to_transform": 1, "dtype": torch.bfloat16}),
    "rsLoRA and patterns": ("llama", "auto", {"use_rslora": True, **PATTERNS}),
    "biases": ("qwen2", "auto", {}),
    "normalised heads": ("qwen3", "auto", {}),
    "gpt2": ("gpt2", "auto", GPT2),
    "gemma3": ("gemma3", "auto", {}),
    "multimodal": ("gemma3-multimodal", "auto", {"target_modules": ATTENTION}),
    "experts": ("qwen3-moe", "auto", {"target_modules": ATTENTION}),
    "latent attention": ("deepseek-v3", "auto", {"target_modules": LATENT}),
    "reference kernels": ("llama", "reference", PATTERNS),
    "GPU kernels": ("llama", "triton", PATTERNS),
}


@pytest.fixture(scope="module")
def llama(checkpoint_of):
    return checkpoint_of("llama")


@pytest.fixture(scope="module")
def trio(llama, tmp_path_factory):
    configs = {
        "x": {},
        "y": {"r": 16, "target_modules": ["v_proj", "down_proj"], "layers_to_transform": 1},
        "z": {"r": 1, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": 1},
    }
    return {
        name: write_lora_adapter(tmp_path_factory.mktemp(name), llama, seed, **config)
        for seed, (name, config) in enumerate(configs.items())
    }


@pytest.mark.parametrize("case", CASES)
def test_logits_and_greedy_tokens_equal_pefts(checkpoint_of, tmp_path, case):
    name, kernels, config = CASES[case]
    base, (length, max_tokens) = checkpoint_of(name), (6, 2) if kernels == "triton" else (45, 6)
    adapter, prompt = write_lora_adapter(tmp_path, base, **config), range(5, 5 + length)
    engine = load_with_lora(base, {"a": adapter}, kernels=kernels, use_cuda_graph=False).build(ROOMY)
    tokens, logits = run_with_logits(engine, make_lora_request("a", prompt, max_tokens=max_tokens))
    expected = peft_logits(base, adapter, prompt, tokens)
    assert tokens == expected.argmax(1).tolist()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("scheme", ["deepseek-fp8", "modelopt-nvfp4", "gptq-v2-ordered"])
def test_over_a_quantized_checkpoint_an_adapter_equals_pefts_over_the_dequantized(tmp_path, scheme):
    plain = write_checkpoint(tmp_path / "plain", **ARCHITECTURES["mistral"] | NVFP4_SIZES)
    (base, dequantized), prompt = write_quantized(plain, tmp_path, scheme), range(5, 25)
    adapter = write_lora_adapter(tmp_path / "adapter", plain)
    tokens, logits = run_with_logits(load_with_lora(base, {"a": adapter}).build(ROOMY), make_lora_request("a", prompt))
    torch.testing.assert_close(logits, peft_logits(dequantized, adapter, prompt, tokens), atol=1e-4, rtol=0)


def mixed_requests():
    rng = random.Random(0)
    shared = rng.choices(range(3, 300), k=30)
    return [
        make_lora_request(name, shared + shared[:own], max_tokens=80 if own == 9 else 12, seed=own, temperature=own % 2)
        for own in (9, 2)
        for name in ("x", "", "y", "z")
    ]


@pytest.fixture(scope="module")
def alone(llama, trio):
    """The output of each mixed request, from an engine that serves no adapter but that request's."""
    loaded = {name: load_with_lora(llama, {name: trio[name]} if name else {}) for name in ("", *trio)}
    outputs = [run_requests(loaded[each.lora_name].build(ROOMY), each)[0][0] for each in mixed_requests()]
    assert len({tuple(output) for output in outputs}) == len(outputs)
    return outputs


@pytest.mark.parametrize("max_loras", [1, 2, 3])
def test_answers_keep_their_bits_beside_other_adapters_and_from_the_cache(llama, trio, alone, max_loras):
    engine = load_with_lora(llama, trio, max_loras=max_loras).build(ROOMY)
    (cold, first), (warm, second) = (
        run_requests(engine, *mixed_requests()),
        run_requests(engine, *reversed(mixed_requests())),
    )
    assert cold == warm[::-1] == alone
    assert second.total_reused_blocks > first.total_reused_blocks


def test_answers_keep_their_bits_with_overlap_drafts_and_preemption(llama, trio, alone):
    settings = {"max_loras": 2, "disable_overlap_scheduler": False, "speculative_max_draft_len": 3}
    drafting = {"speculative_decoding_type": "DraftTarget", "speculative_model": str(llama)}
    engine = load_with_lora(llama, trio, **settings, **drafting).build(Capacity(4, 13, 128, 54, 4, 200))
    outputs, stats = run_requests(engine, *mixed_requests())
    assert outputs == alone
    assert stats.total_preemptions
    assert 0 < stats.total_accepted_tokens < stats.total_draft_tokens


@pytest.mark.long
def test_the_gpu_kernels_keep_their_bits_in_graphs_and_in_a_slot_that_changes_hands(llama, trio):
    def requests():
        return [make_lora_request(name, [7, 8, 9], max_tokens=2) for name in ("y", "", "z")]

    gpu = {"kernels": "triton", "deterministic": True}
    expected, _ = run_requests(
        load_with_lora(llama, {"z": trio["z"]}, **gpu, use_cuda_graph=False).build(ROOMY), *requests()[1:]
    )
    engine = load_with_lora(
        llama, {name: trio[name] for name in "yz"}, **gpu, max_loras=1, cuda_graph_batch_sizes=(2,)
    ).build(ROOMY)
    (other, *outputs), _ = run_requests(engine, *requests())
    assert outputs == expected
    assert other != expected[1]


def test_an_adapter_and_a_salt_of_one_name_share_no_prefix(llama, trio):
    engine, prompt = load_with_lora(llama, trio).build(ROOMY), range(5, 30)
    strangers = (
        make_lora_request("x", prompt),
        replace(make_lora_request("", prompt), cache_salt="x"),
        make_lora_request("", prompt),
    )
    assert [run_requests(engine, each)[1].total_reused_blocks for each in strangers] == [0, 0, 0]
    assert run_requests(engine, make_lora_request("x", prompt))[1].total_reused_blocks == 6


def test_with_int8_weights_an_adapter_stays_far_closer_to_peft_than_the_base_is(llama, trio):
    engine, prompt = load_with_lora(llama, trio, quantization="int8").build(ROOMY), range(5, 30)
    expected = peft_logits(llama, trio["x"], prompt, [0])
    ours, base = (run_with_logits(engine, make_lora_request(name, prompt, max_tokens=1))[1] for name in ("x", ""))
    assert (ours - expected).norm() < (base - expected).norm() / 5


def test_a_load_hands_over_the_slots_own_type_and_skips_matrices_that_stay_zero():
    kernels = mock.Mock()
    kernels.pack_group.side_effect = lambda *_, exact: PackedMatrix(torch.zeros(1, dtype=torch.bfloat16), 0, 0)
    adaptation = LoRALayer(kernels, 2, 3, Shard.of(8), {"q_proj": Shard.of(4)})
    tensors = {"down": torch.randn(3, 8), "up": torch.randn(4, 3)}
    target = SimpleNamespace(lora_a="down", lora_b="up", rank=3, outputs=range(4), scale=0.3)

    def written(slot, targets):
        kernels.repack.reset_mock()
        adaptation.load(slot, targets, tensors.get)
        return [call.args[2] for call in kernels.repack.mock_calls]

    expected = [tensors["down"].bfloat16(), (tensors["up"] * 0.3).bfloat16()]
    torch.testing.assert_close(written(0, {"q_proj": target}), expected, rtol=0, atol=0)
    assert written(1, {"v_proj": target}) == []
    assert [matrix.any() for matrix in written(0, {"v_proj": target})] == [False, False]
    assert written(0, {"v_proj": target}) == []
