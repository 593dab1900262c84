"""Gemma 2 and 4 with ranks, adapters and quantized weights, and Gemma 4's checkpoints in their published forms."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.platform import KernelOptions
from steadylm.scheduler.capacity import Capacity
from steadylm.system.errors import SetupError
from tests.engine.test_distributed import DP, PROMPT, assert_like_one_rank, named
from tests.models.test_architectures import DEVICE
from tests.support.architectures import write_checkpoint
from tests.support.engines import EngineFactory, make_request, run_with_logits
from tests.support.gemma import GEMMAS
from tests.support.lora import (
    EVERY_PROJECTION,
    load_base_model,
    load_with_lora,
    make_lora_request,
    peft_logits,
    write_lora_adapter,
)
from tests.support.quantized import NEVER, write_quantized


def assert_equals_transformers(folder, reference=None):
    tokens, logits = run_with_logits(EngineFactory(folder).new(), make_request(PROMPT, max_tokens=2))
    expected = load_base_model(reference or folder)(torch.tensor([[*PROMPT, *tokens]])).logits
    torch.testing.assert_close(logits, expected[0, len(PROMPT) - 1 : -1].detach(), atol=1e-4, rtol=0)


def copy_with_config(source, folder, changes, without=()):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - set(without)}))
    return folder


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gemma2", {"tp_size": 2}),
        ("gemma4-everything", {"tp_size": 3}),  # the global layers' one KV head is on every rank
        ("gemma4-everything", {"tp_size": 2, "ep_size": 2, **DP}),
    ],
    ids=named,
)
def test_ranks_give_the_logits_of_one(checkpoint_of, name, layout):
    assert_like_one_rank(checkpoint_of(name), PROMPT, **layout)


@pytest.mark.parametrize("name", GEMMAS)
def test_an_adapter_equals_pefts(checkpoint_of, tmp_path, name):
    base, modules = checkpoint_of(name), [*EVERY_PROJECTION, "per_layer_input_gate", "per_layer_projection"]
    adapter = write_lora_adapter(tmp_path, base, target_modules=modules)
    engine = load_with_lora(base, {"a": adapter}).build(Capacity(2, 16, 64, 64, 4))
    tokens, logits = run_with_logits(engine, make_lora_request("a", PROMPT, max_tokens=3))
    torch.testing.assert_close(logits, peft_logits(base, adapter, PROMPT, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "scheme"), [("gemma2", "deepseek-fp8"), ("gemma4", "gptq-ordered"), ("gemma4-moe", "modelopt-nvfp4")]
)
def test_a_quantized_checkpoint_equals_its_dequantized_weights(tmp_path, name, scheme):
    sizes = {"hidden_size": 192, "intermediate_size": 64, "head_dim": 32, "initializer_range": 0.05}
    if name != "gemma2":
        sizes |= {"global_head_dim": 64, "hidden_size_per_layer_input": 32}
    plain = write_checkpoint(tmp_path / "plain", **GEMMAS[name] | sizes | {"vocab_size_per_layer_input": 500})
    never = (*NEVER, "*.embed_tokens_per_layer", "*.router.proj")
    assert_equals_transformers(*write_quantized(plain, tmp_path, scheme, never=never))


def test_experts_may_be_modules_of_their_own(checkpoint_of, tmp_path):
    """Quantizers save them so, because they take only linear modules."""
    stacked = checkpoint_of("gemma4-moe")
    tensors = load_file(copy_with_config(stacked, tmp_path, {}) / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        experts, _, projection = name.rpartition(".")
        parts = ["down_proj"] if projection == "down_proj" else ["gate_proj", "up_proj"]
        for index, weight in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                tensors[f"{experts}.{index}.{part}.weight"] = rows.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    assert_equals_transformers(tmp_path, stacked)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma4", {"num_global_key_value_heads": 1}),  # it counts only with attention_k_eq_v
        ("gemma4-moe", {"num_global_key_value_heads": 1}),
        ("gemma4-moe", {"num_global_key_value_heads": 1, "layer_types": ["sliding_attention"] * 2}),
        ("gemma4-moe", {"num_global_key_value_heads": 1, "layer_types": None}),
    ],
)
def test_global_layers_may_be_described_as_in_published_configs(checkpoint_of, tmp_path, name, changes):
    changes = changes | {"global_head_dim": GEMMAS[name]["global_head_dim"]}
    assert_equals_transformers(copy_with_config(checkpoint_of(name), tmp_path, changes, without=["per_layer_config"]))


def test_the_unused_keys_and_values_of_a_sharing_layer_are_passed_over(checkpoint_of, tmp_path):
    tensors = load_file(copy_with_config(checkpoint_of("gemma4"), tmp_path, {}) / "model.safetensors")
    for module in ("k_proj", "v_proj", "k_norm"):
        name = f"model.layers.{{}}.self_attn.{module}.weight"
        tensors[name.format(2)] = -tensors[name.format(0)]
    save_file(tensors, tmp_path / "model.safetensors")
    assert_equals_transformers(tmp_path, checkpoint_of("gemma4"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "sets use_bidirectional_attention"),
        ({"num_kv_shared_layers": 3}, "layer 1 shares a KV cache, and no earlier layer has one of its kind"),
        ({"num_kv_shared_layers": 9}, "layer 0 shares a KV cache"),
        ({"vocab_size_per_layer_input": 100}, "per-layer embeddings for only 100"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config may give"),
        ({"per_layer_config": [36]}, "per_layer_config may give"),
        ({"final_logit_softcapping": "high"}, "final_logit_softcapping must be a number"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_with_its_cause(checkpoint_of, tmp_path, changes, cause):
    with pytest.raises(SetupError, match=cause):
        EngineFactory(copy_with_config(checkpoint_of("gemma4"), tmp_path, changes))


@pytest.mark.long
def test_the_gpu_kernels_take_16_bit_activations_beside_the_float32_residual_stream(checkpoint_of):
    folder, prompt = checkpoint_of("gemma4-everything"), [5, 6, 7]
    engines = EngineFactory(folder, CudaKernels(DEVICE, torch.float16, KernelOptions(deterministic=True)))
    _, logits = run_with_logits(engines.new(), make_request(prompt, max_tokens=1))
    expected = load_base_model(folder)(torch.tensor([prompt])).logits[0, -1:].detach()
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)
